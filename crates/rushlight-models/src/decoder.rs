//! What an architecture provides to become a [`CausalLm`](crate::CausalLm).

use rushlight::nn::Module;
use rushlight::{Device, Result, Tensor};

use crate::kv_cache::CacheView;

/// The sizes that code outside an architecture needs.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub vocabulary: usize,
    pub context: usize,
    pub layers: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
}

/// How an architecture's parameters are kept in Hugging Face files.
pub(crate) struct Storage {
    /// The class that `transformers` loads the saved model as.
    pub class: &'static str,
    /// The start of each name that files saved from the bare decoder leave out.
    pub prefix: &'static str,
    /// The ends of the names of matrices that are stored input-first.
    pub transposed: &'static [&'static str],
    /// The ends of the names of entries that are not parameters.
    pub ignored: &'static [&'static str],
    /// Pairs of a parameter's name and another name that it may be stored under.
    pub tied: &'static [(&'static str, &'static str)],
}

/// An architecture with its settings, read from a config and checked.
pub(crate) trait Architecture: Send + Sync {
    fn sizes(&self) -> Sizes;

    fn storage(&self) -> Storage;

    /// The settings that it reads, with the defaults filled in.
    fn describe(&self) -> serde_json::Value;

    /// Stored names and shapes that together fix the model's size, so that a config that does not
    /// fit its weights is refused before anything is allocated.
    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)>;

    /// The standard deviation of the matrix `name` in an untrained model.
    fn initial_spread(&self, name: &str) -> f64;

    /// Builds the network, whose matrices and biases the caller then fills. `dropout` overrides every rate.
    fn build(&self, dropout: Option<f64>, device: &Device) -> Result<Box<dyn Decoder>>;
}

/// A network whose parameters have the names that `transformers` gives them.
pub(crate) trait Decoder: Module + Send + Sync {
    /// Maps ids `[batch, positions]` to states `[batch, positions, width]`.
    fn states(&self, ids: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor;

    /// Maps states to the logits of each next token.
    fn head(&self, states: &Tensor) -> Tensor;
}
