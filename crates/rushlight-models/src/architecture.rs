//! What an architecture provides to become a [`Model`](crate::Model).

use rushlight::nn::Module;
use rushlight::{Result, Tensor};

use crate::kv_cache::CacheView;
use crate::layers::Layers;
use crate::token_table::Tables;
use crate::vision::ImageNetwork;
use crate::{ModelKind, TextBatch};

/// The sizes that code outside an architecture needs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub layers: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
    /// The height and width of an image, if it reads only one size.
    pub image: Option<[usize; 2]>,
}

/// How an architecture's parameters are kept in Hugging Face files.
#[derive(Default)]
pub(crate) struct Storage {
    /// The class that `transformers` loads the saved model as.
    pub class: &'static str,
    /// The start of each name that files saved from the bare network leave out.
    pub prefix: &'static str,
    /// The ends of the names of matrices that are stored input-first.
    pub transposed: &'static [&'static str],
    /// The ends of the names of entries that are not parameters.
    pub ignored: &'static [&'static str],
    /// The starts of the names, less the prefix, of heads for other tasks.
    pub other_heads: &'static [&'static str],
    /// The modules of a language model's embedding and head.
    pub tables: Option<[&'static str; 2]>,
    /// Whether those share one weight, which may be stored under either name.
    pub is_tied: bool,
    /// Parts of names as files have them, and as `transformers` 5 changes them in loading.
    pub renamed: &'static [(&'static str, &'static str)],
    /// The modules of a classifier's head. A pretrained folder may lack them, and LoRA trains
    /// them whole.
    pub head: &'static [&'static str],
    /// The module of the head whose size is the number of labels.
    pub output: &'static str,
    /// The layers that LoRA adapts by default.
    pub lora_targets: &'static [&'static str],
}

impl Storage {
    pub fn is_in_head(&self, name: &str) -> bool {
        self.head.iter().any(|module| lies_in(name, module))
    }

    pub fn is_in_output(&self, name: &str) -> bool {
        lies_in(name, self.output)
    }
}

fn lies_in(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}

/// An architecture with its settings, read from a config and checked.
pub(crate) trait Architecture: Send + Sync {
    fn kind(&self) -> ModelKind;

    fn sizes(&self) -> Sizes;

    fn storage(&self) -> Storage;

    /// The settings that it reads, with the defaults filled in.
    fn describe(&self) -> serde_json::Value;

    /// The number of elements in its large matrices.
    fn parameter_estimate(&self) -> f64;

    /// Stored names and shapes that together fix the model's size, so that a config that does not
    /// fit its weights is refused before anything is allocated.
    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)>;

    /// The standard deviation of the matrix `name` in an untrained model.
    fn initial_spread(&self, name: &str) -> f64;

    /// Builds the network, whose matrices the caller then fills.
    fn build(&self, layers: &Layers<'_>) -> Result<Network>;
}

/// A network whose parameters have the names that `transformers` gives them.
#[derive(Module)]
pub(crate) enum Network {
    Decoder(Box<dyn Decoder>),
    Encoder(Box<dyn Encoder>),
    Images(Box<dyn ImageNetwork>),
}

/// The network of a [`CausalLm`](crate::CausalLm).
pub(crate) trait Decoder: Module + Send + Sync {
    /// Maps ids `[batch, positions]` to states `[batch, positions, width]`.
    fn states(&self, ids: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor;

    fn tables(&self) -> Tables<'_>;
}

/// The network of a [`TextClassifier`](crate::TextClassifier).
pub(crate) trait Encoder: Module + Send + Sync {
    /// The logits `[rows, labels]`.
    fn logits(&self, batch: &TextBatch) -> Tensor;
}
