//! The ways in which a model trades time for a device's memory.

/// How a model saves memory. By default it does not. Only [`tile_elements`](Self::tile_elements)
/// changes the rounding.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Savings {
    /// Whether blocks keep only their input, and are computed again in the backward pass.
    pub recomputes: bool,
    /// The last blocks of a model of tokens are spared that, while their number times the tokens of
    /// the pass stays within this.
    pub spared_tokens: usize,
    /// Whether such a block keeps the result of its attention too.
    pub keeps_attention: bool,
    /// The most elements of a feed-forward layer's inner states that are computed at once.
    pub tile_elements: Option<usize>,
    /// Whether embeddings wait [on the host](rushlight::on_host), unless the head is tied to them.
    pub offloads_embedding: bool,
    /// The share of the blocks' linear layers that do, evenly spread. At 1, all weights do.
    pub offloaded_share: f64,
}

impl Savings {
    /// How many of a model's first `blocks` are recomputed in a pass of so many `tokens`.
    pub fn recomputed_blocks(&self, blocks: usize, tokens: usize) -> usize {
        if self.recomputes { blocks.saturating_sub(self.spared_tokens / tokens.max(1)) } else { 0 }
    }

    pub(crate) fn offloads_all(&self) -> bool {
        self.offloaded_share >= 1.0
    }
}
