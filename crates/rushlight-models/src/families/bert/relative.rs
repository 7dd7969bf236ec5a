//! MPNet's attention, whose scores have a learned bias for each distance between two tokens.
//!
//! No fused kernel takes such a bias. So the packed tokens are cut into chunks as long as the longest
//! row, and each chunk's queries meet the keys of that chunk and of its two neighbours, which hold
//! all of their rows. The bias is the same for every chunk, and memory grows only with the tokens.

use rushlight::nn::Embedding;
use rushlight::{DType, Padding, Tensor, autocast, recompute};

use crate::Tokens;

/// `transformers` uses this many, whatever the config says. Half are for keys after the query.
pub(super) const BUCKETS: usize = 32;
/// The least distance in each bucket of one side: one each up to 8, and then factors of √2 apart.
const NEAREST: [i64; BUCKETS / 2] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
/// Far below any score, and finite, so that filler, which sees no key, stays finite too.
const UNSEEN: f64 = -1e30;

/// What all layers of one pass share.
pub(super) struct RelativeAttention {
    /// `[heads, queries, keys]` of a chunk.
    bias: Tensor,
    /// `[chunks, 1, queries, keys]`: whether the two are of one row.
    is_seen: Tensor,
    /// The tokens on each side of a chunk whose keys it meets.
    reach: usize,
}

impl RelativeAttention {
    /// `table` has the bias of each bucket and head.
    pub fn new(table: &Embedding, tokens: &Tokens) -> Self {
        let (count, device) = (tokens.count(), tokens.device());
        let longest = tokens.longest_row().max(1).next_multiple_of(16);
        let (queries, reach) = if 3 * longest < count { (longest, longest) } else { (count, 0) };
        let (chunks, keys) = (count.div_ceil(queries), queries + 2 * reach);

        let key_offsets = Tensor::arange(keys, device) - reach;
        let distances = &key_offsets - Tensor::arange(queries, device).unsqueeze(1);
        let distances = distances.reshape([queries * keys, 1]);
        let [lowest, highest] = bucket_bounds().map(|it| Tensor::from_vec(it, [BUCKETS], device));
        // A product sums the table's gradient much faster than a lookup would.
        let is_in_bucket = (distances.ge(&lowest) & distances.le(&highest)).to(DType::F32);
        let table = table.weight().tensor().narrow(0, 0, BUCKETS).to(DType::F32);
        let bias = autocast(DType::F32, || is_in_bucket.matmul(&table));

        let [starts, ends] = tokens.row_bounds().map(|bound| {
            let padded = bound.pad(&[[0, chunks * queries - count]], Padding::Constant(0.0));
            padded.reshape([chunks, 1, queries, 1])
        });
        let places =
            (Tensor::arange(chunks, device) * queries).reshape([chunks, 1, 1, 1]) + key_offsets;
        Self {
            bias: bias.t().reshape([table.size(1), queries, keys]),
            is_seen: places.ge(&starts) & places.lt(&ends),
            reach,
        }
    }

    /// Maps queries, keys and values of `[count, width]` to the same.
    pub fn attend(&self, [query, key, value]: [Tensor; 3], dropout: f64) -> Tensor {
        let (count, width) = (query.size(0), query.size(1));
        let (chunks, heads, length) = (self.is_seen.size(0), self.bias.size(0), self.bias.size(1));
        // Gives `[chunks, heads, length + 2 × reach, head size]`.
        let in_chunks = |x: &Tensor, reach: usize| {
            let after = chunks * length - count + reach;
            let padded = x.pad(&[[0, 0], [reach, after]], Padding::Constant(0.0));
            let shifted = |start| {
                padded.narrow(0, start, chunks * length).reshape([
                    chunks,
                    length,
                    heads,
                    width / heads,
                ])
            };
            Tensor::cat(&Vec::from_iter((0..=2 * reach).step_by(length).map(shifted)), 1)
                .transpose(1, 2)
        };
        recompute(|| {
            let scores = in_chunks(&query, 0).matmul(&in_chunks(&key, self.reach).transpose(2, 3));
            let scores = scores.to(DType::F32) / ((width / heads) as f64).sqrt() + &self.bias;
            let weights = self.is_seen.select(scores, UNSEEN).softmax(3).dropout(dropout);
            let mixed = weights.matmul(&in_chunks(&value, self.reach));
            mixed.transpose(1, 2).reshape([chunks * length, width]).narrow(0, 0, count)
        })
    }
}

/// The lowest and the highest distance of each bucket, counted from the query to the key.
fn bucket_bounds() -> [Vec<i64>; 2] {
    let farthest = |bucket: usize| NEAREST.get(bucket + 1).map_or(i32::MAX.into(), |next| next - 1);
    let before = (0..BUCKETS / 2).map(|bucket| (-farthest(bucket), -NEAREST[bucket]));
    let after = (0..BUCKETS / 2).map(|bucket| (NEAREST[bucket].max(1), farthest(bucket)));
    let (lowest, highest) = before.chain(after).unzip();
    [lowest, highest]
}
