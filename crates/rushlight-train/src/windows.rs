//! Cuts a stream of tokens into the rows that a model reads.

use std::path::Path;

use rushlight::{Device, IGNORED_LABEL, Result, Tensor};
use rushlight_models::{ModelConfig, Tokenizer};

use crate::errors::{invalid, require_positive};
use crate::text::read_documents;

/// Long enough for a few paragraphs, and short enough for quick steps on a CPU.
pub(crate) const DEFAULT_SEQ: usize = 256;
/// Past this, even the ids would strain the host before the device could refuse their logits.
const MOST_TOKENS_IN_A_BATCH: usize = 1 << 26;

/// The size of one forward pass.
#[derive(Clone, Copy)]
pub(crate) struct BatchShape {
    pub rows: usize,
    pub seq: usize,
}

impl BatchShape {
    /// Checks the sizes against the model. Without `seq`, takes `default_seq` or all of a shorter context.
    pub fn new(
        rows: usize,
        seq: Option<usize>,
        default_seq: usize,
        config: &ModelConfig,
    ) -> Result<Self> {
        let context = config.context_length();
        let seq = seq.unwrap_or(default_seq.min(context));
        require_positive(&[("batch", rows), ("seq", seq)])?;
        if seq > context {
            return Err(invalid(format_args!(
                "seq is {seq}, but the model's context holds {context} tokens; lower --seq to {context} or less"
            )));
        }
        if rows.saturating_mul(seq) > MOST_TOKENS_IN_A_BATCH {
            let message = format!("a batch of {rows} × {seq} tokens fits in no device's memory");
            return Err(rushlight::Error::new(rushlight::ErrorKind::OutOfMemory, message));
        }
        Ok(Self { rows, seq })
    }

    pub fn tokens(self) -> usize {
        self.rows * self.seq
    }
}

/// Window `i` reads the tokens `[i·seq, (i+1)·seq)` and predicts the next of each.
pub(crate) struct Windows {
    tokens: Vec<u32>,
    shape: BatchShape,
}

impl Windows {
    pub fn new(tokens: Vec<u32>, shape: BatchShape) -> Self {
        Self { tokens, shape }
    }

    pub fn read(
        path: &Path,
        tokenizer: &Tokenizer,
        config: &ModelConfig,
        shape: BatchShape,
    ) -> Result<Self> {
        let tokens = tokenizer.encode_documents(&read_documents(path)?)?;
        config.check_tokens(&tokens)?;
        if tokens.len() < 2 {
            let path = path.display();
            return Err(invalid(format_args!(
                "the model's tokenizer finds no tokens in {path}; give other text"
            )));
        }
        Ok(Self::new(tokens, shape))
    }

    /// The number of tokens that are predicted: all but the first.
    pub fn scored(&self) -> usize {
        self.tokens.len() - 1
    }

    pub fn count(&self) -> usize {
        self.scored().div_ceil(self.shape.seq)
    }

    /// What tells these tokens from others.
    pub fn fingerprint(&self) -> serde_json::Value {
        let mut checksum = crc32fast::Hasher::new();
        for chunk in self.tokens.chunks(1 << 12) {
            checksum.update(&chunk.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        }
        serde_json::json!({"tokens": self.scored(), "checksum": checksum.finalize()})
    }

    /// Moves the last `scored` predictions to windows of their own.
    pub fn split_off(&mut self, scored: usize) -> Self {
        let first = self.scored() - scored;
        let tail = self.tokens[first..].to_vec();
        self.tokens.truncate(first + 1);
        Self::new(tail, self.shape)
    }

    /// The given windows in batches. The last is padded, so that all share one plan.
    pub fn batches(
        &self,
        windows: &[usize],
        device: &Device,
    ) -> impl ExactSizeIterator<Item = Batch> {
        windows.chunks(self.shape.rows).map(|rows| self.batch(rows, device))
    }

    /// One batch of `windows`, whose other rows are ignored.
    pub fn batch(&self, windows: &[usize], device: &Device) -> Batch {
        let (shape, seq) = (self.shape, self.shape.seq);
        let (mut ids, mut labels) = (vec![0; shape.tokens()], vec![IGNORED_LABEL; shape.tokens()]);
        let mut scored = 0;
        for (row, window) in windows.iter().enumerate() {
            for (at, pair) in (row * seq..).zip(self.tokens[window * seq..].windows(2).take(seq)) {
                (ids[at], labels[at]) = (pair[0].into(), pair[1].into());
                scored += 1;
            }
        }
        let [ids, labels] =
            [ids, labels].map(|values| Tensor::from_vec(values, [shape.rows, seq], device));
        Batch { ids, labels, scored }
    }
}

/// The input of one forward pass.
pub(crate) struct Batch {
    pub ids: Tensor,
    pub labels: Tensor,
    /// How many labels are not ignored.
    pub scored: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: BatchShape = BatchShape { rows: 2, seq: 3 };
    const NO: i64 = IGNORED_LABEL;

    #[test]
    fn short_windows_and_batches_are_padded_and_masked() {
        let windows = Windows::new((10..18).collect(), SHAPE);
        assert_eq!(windows.count(), 3);
        let (device, read) = (Device::cpu().unwrap(), |ids: Tensor| ids.to_vec::<i64>().unwrap());
        let batches = windows.batches(&[1, 0, 2], &device);
        let batches: Vec<_> = batches.map(|b| (read(b.ids), read(b.labels), b.scored)).collect();
        assert_eq!(batches[0], (vec![13, 14, 15, 10, 11, 12], vec![14, 15, 16, 11, 12, 13], 6));
        assert_eq!(batches[1], (vec![16, 0, 0, 0, 0, 0], vec![17, NO, NO, NO, NO, NO], 1));
    }

    #[test]
    fn a_split_predicts_each_token_on_exactly_one_side() {
        let mut head = Windows::new((0..8).collect(), SHAPE);
        let tail = head.split_off(2);
        assert_eq!((head.tokens, tail.tokens), (vec![0, 1, 2, 3, 4, 5], vec![5, 6, 7]));
    }
}
