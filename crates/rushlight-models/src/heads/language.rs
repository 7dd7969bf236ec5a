//! The head that predicts tokens, whose logits are too large to exist whole.

use rushlight::nn::{Embedding, Linear};
use rushlight::{DType, Tensor, custom_gradient, recompute};

use crate::layers::TokenTable;
use crate::layers::token_table::Table;

/// The logits of one chunk, which take 256 MiB in 16 bits.
const CHUNK_ELEMENTS: usize = 1 << 27;
/// Multiples of this many rows keep a GPU's tiles full.
const TILE_ROWS: usize = 128;

/// A language model's output layer, or its embedding in that role.
#[derive(Clone, Copy)]
pub struct LanguageHead<'a> {
    embedding: &'a TokenTable<Embedding>,
    output: Option<&'a TokenTable<Linear>>,
    /// What the logits are divided by.
    pub divisor: Option<f64>,
    /// Bounds the logits after that: each `z` becomes `cap * tanh(z / cap)`.
    pub soft_cap: Option<f64>,
    /// What they are divided by at last.
    pub(crate) temperature: Option<f64>,
}

impl<'a> LanguageHead<'a> {
    /// The head of a model that reads its tokens from `embedding`. Without an `output`, it is tied to that.
    pub fn new(
        embedding: &'a TokenTable<Embedding>,
        output: Option<&'a TokenTable<Linear>>,
    ) -> Self {
        Self { embedding, output, divisor: None, soft_cap: None, temperature: None }
    }

    /// Maps states `[.., width]` to the logits `[.., vocabulary]` of each next token.
    pub fn logits(self, states: &Tensor) -> Tensor {
        // There are far fewer states to divide than logits.
        let states = &self.divisor.map_or_else(|| states.clone(), |divisor| states / divisor);
        let logits = match self.output {
            Some(output) => output.logits(states),
            None => self.embedding.logits(states),
        };
        let logits = match self.soft_cap {
            Some(cap) => ((logits.to(DType::F32) * cap.recip()).tanh() * cap).to(logits.dtype()),
            None => logits,
        };
        match self.temperature {
            Some(temperature) => logits.to(DType::F32) / temperature,
            None => logits,
        }
    }

    /// `[scored]` in f32: the log-probability of each of `targets` after states `[scored, width]`, or
    /// 0 for `IGNORED_LABEL`.
    ///
    /// Whatever loss is made of them, only one chunk of logits exists at a time.
    pub fn token_log_probs(self, states: &Tensor, targets: &Tensor) -> Tensor {
        -self.by_chunks([states, targets], 1, |logits, targets| {
            logits.cross_entropy_per_label(targets)
        })
    }

    /// `[scored]`: what `of_logits` makes of each token's logits, and of its row of `beside`. It may
    /// hold those of so many `heads` at once.
    ///
    /// A token's value depends on no other's state. So a frozen head finds each value's gradient while its
    /// chunk is there, and the backward pass only scales that. Any other computes the chunk again, as
    /// does one in f16, whose gradients need the loss's scale.
    pub(crate) fn by_chunks(
        self,
        [states, beside]: [&Tensor; 2],
        heads: usize,
        of_logits: impl Fn(Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        let (vocabulary, count) = (self.embedding.table().weight.shape()[0], states.size(0));
        let rows = (CHUNK_ELEMENTS / heads / vocabulary / TILE_ROWS).max(1) * TILE_ROWS;
        let sizes = Vec::from_iter((0..count.max(1)).step_by(rows).map(|at| rows.min(count - at)));
        let unmoved = Self { temperature: None, ..self }.logits(&states.detach());
        let looks_ahead =
            states.requires_grad() && !unmoved.requires_grad() && unmoved.dtype() != DType::F16;
        let of_chunk = |(states, beside): (Tensor, Tensor)| {
            if !looks_ahead {
                return recompute(|| of_logits(self.logits(&states), &beside));
            }
            let watched = states.detach().requiring_grad();
            let values = of_logits(self.logits(&watched), &beside);
            let [slopes] = values.sum().grad([&watched]);
            custom_gradient(
                [&states, &slopes.detach()],
                |_| values.detach(),
                |[_, slopes], _, gradient| {
                    [Some((gradient.unsqueeze(1) * slopes).to(slopes.dtype())), None]
                },
            )
        };
        let chunks = states.split(&sizes, 0).into_iter().zip(beside.split(&sizes, 0));
        Tensor::cat(&Vec::from_iter(chunks.map(of_chunk)), 0)
    }

    /// Minus the sum of [`token_log_probs`](Self::token_log_probs), in one product less where the head is trained.
    ///
    /// The gradient of a sum is known beforehand, so the compiler takes each chunk of logits to its
    /// loss and its gradient at once.
    pub fn summed_loss(self, states: &Tensor, targets: &Tensor) -> Tensor {
        self.logits(states).cross_entropy_per_label(targets).sum()
    }

    /// The embedding, and then the output unless it is tied.
    pub(crate) fn tables(self) -> impl Iterator<Item = Table<'a>> {
        [self.embedding.table()].into_iter().chain(self.output.map(TokenTable::<Linear>::table))
    }
}
