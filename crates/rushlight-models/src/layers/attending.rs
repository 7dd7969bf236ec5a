//! Takes flat tokens into the shapes of an attention, and back.

use rushlight::{AttentionOptions, Tensor};

use crate::Tokens;

/// Maps `[count, heads, head size]` to the `[batch, heads, positions, head size]` of an attention.
pub(crate) fn in_entries(heads: &Tensor, tokens: &Tokens) -> Tensor {
    let entries = tokens.entries();
    let shape = [entries, heads.size(0) / entries.max(1), heads.size(1), heads.size(2)];
    heads.reshape(shape).transpose(1, 2)
}

/// Attention in `heads` heads over queries, keys and values of `[entries, positions, width]`.
pub(crate) fn attend(parts: [Tensor; 3], heads: usize, options: &AttentionOptions) -> Tensor {
    let [query, key, value] =
        parts.map(|x| x.reshape([x.size(0), x.size(1), heads, x.size(2) / heads]).transpose(1, 2));
    query.attention(&key, &value, options).transpose(1, 2).flatten(2, 3)
}

/// Maps queries `[count, heads, head size]` to `[count, heads × head size]`. Each sees its range of keys
/// and values of `[1, heads, positions, head size]`, or the last `window` of that.
#[track_caller]
pub(crate) fn attend_in_ranges(
    query: &Tensor,
    [key, value]: [&Tensor; 2],
    [starts, ends]: [Tensor; 2],
    options: AttentionOptions,
    window: Option<usize>,
) -> Tensor {
    let starts = match window {
        Some(window) => starts.maximum(&ends - window.min(key.size(2))),
        None => starts,
    };
    let mixed =
        query.transpose(0, 1).unsqueeze(0).attention(key, value, &options.ranges(&starts, &ends));
    mixed.squeeze(0).transpose(0, 1).flatten(1, 2)
}

/// Maps `[count, heads × size]` to `[count, heads, size]`.
pub(crate) fn in_heads(all: &Tensor, size: usize) -> Tensor {
    all.reshape([all.size(0), all.size(1) / size, size])
}
