//! What an architecture provides to become a [`Model`](crate::Model).

use std::sync::Arc;

use rushlight::nn::Module;
use rushlight::{Result, Tensor};

use crate::layers::Layers;
use crate::{Backbone, ModelKind, WeightMap};

/// The sizes that code outside an architecture needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens in a row.
    pub context: usize,
    /// The width of the states that pass from block to block.
    pub width: usize,
    /// The blocks.
    pub layers: usize,
    /// The height and width of an image, if it reads only one size.
    pub image: Option<[usize; 2]>,
}

/// An architecture with its settings, read from a config and checked.
///
/// [`ModelFiles::with_family`](crate::ModelFiles::with_family) adds one of your own.
pub trait Architecture: Send + Sync {
    /// What the model does.
    fn kind(&self) -> ModelKind {
        ModelKind::CausalLm
    }

    /// An encoder with the head of another `kind`, if it has one. A language model needs none of
    /// this to become a classifier or an embedder.
    fn with_kind(&self, _kind: ModelKind) -> Option<Arc<dyn Architecture>> {
        None
    }

    /// Its sizes.
    fn sizes(&self) -> Sizes;

    /// What a language model keeps of each token in generation: a count of numbers for each call of
    /// [`Pass`](crate::Pass) that keeps any, in their order. Attention keeps its keys and its values.
    fn cache_widths(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The same for what it keeps of each text, whatever its length. Texts with such states share no prompt.
    fn state_sizes(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The length past which generation reads a text again from its start, since its positions change there.
    fn rereads_past(&self) -> Option<usize> {
        None
    }

    /// What `transformers` calls this model with the head of another `kind`, if it has such a class.
    fn class_as(&self, kind: ModelKind) -> Option<String> {
        let own = self.weight_map().class;
        let stem = own.split("For").next().unwrap_or(own).trim_end_matches("LMHeadModel");
        Some(format!("{stem}{}", kind.class_ending()))
    }

    /// The settings that it has dealt with, of those that are refused in any other config.
    fn accounts_for(&self) -> &'static [&'static str] {
        &[]
    }

    /// Its settings as llama.cpp wants them, or else what that lacks.
    #[doc(hidden)]
    fn gguf(&self) -> Result<crate::GgufLayout, String> {
        Err("an architecture of your own".into())
    }

    /// How its parameters are kept in files.
    fn weight_map(&self) -> WeightMap;

    /// An object of the settings that it reads, with the defaults filled in. A run resumes only
    /// while they stay the same.
    fn describe(&self) -> serde_json::Value;

    /// Roughly the number of elements in its large matrices.
    fn parameter_estimate(&self) -> f64 {
        let Sizes { vocabulary, width, layers, .. } = self.sizes();
        (12.0 * layers as f64 * width as f64 + vocabulary as f64) * width as f64
    }

    /// Stored names and shapes that together fix the model's size, so that a config that does not
    /// fit its weights is refused before anything is allocated.
    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        Vec::new()
    }

    /// The standard deviation of the matrix `name` in an untrained model.
    fn initial_spread(&self, _name: &str) -> f64 {
        0.02
    }

    /// Builds the network, whose matrices the caller then fills.
    fn build(&self, layers: &Layers<'_>) -> Result<Network>;
}

/// A network whose parameters have the names that its files give them.
#[derive(Module)]
#[non_exhaustive]
pub enum Network {
    /// One that reads tokens.
    Tokens(Box<dyn Backbone>),
    /// One that labels images.
    Images(Box<dyn ImageNetwork>),
}

/// The network of an [`ImageClassifier`](crate::ImageClassifier).
pub trait ImageNetwork: Module + Send + Sync {
    /// The logits `[images, labels]`.
    fn logits(&self, images: &Tensor) -> Tensor;
}
