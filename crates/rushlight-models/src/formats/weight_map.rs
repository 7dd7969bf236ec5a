//! The names and forms that an architecture's parameters have in files.

use rushlight::{Parameter, Tensor};

use super::adapter;

/// How an architecture's parameters are kept in Hugging Face files.
#[derive(Default)]
pub struct WeightMap {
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
    /// The modules of a language model's embedding and head. The head is named even if it is tied.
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
    /// Modules that no result depends on, and that other tools expect. They are frozen, and are random
    /// where the files lack them.
    pub unused: &'static [&'static str],
    /// The layers that LoRA adapts by default, and that can be held in four bits.
    pub lora_targets: &'static [&'static str],
}

impl WeightMap {
    pub(crate) fn is_in_head(&self, name: &str) -> bool {
        self.head.iter().any(|module| lies_in(name, module))
    }

    pub(crate) fn is_unused(&self, name: &str) -> bool {
        self.unused.iter().any(|module| lies_in(name, module))
    }

    /// Whether `name` is the weight of a linear layer in a block.
    pub(crate) fn is_block_matrix(&self, name: &str) -> bool {
        let is_target = |layer| self.lora_targets.iter().any(|target| ends_in(layer, target));
        name.strip_suffix(".weight").is_some_and(is_target) && !self.is_in_head(name)
    }

    pub(crate) fn is_in_output(&self, name: &str) -> bool {
        lies_in(name, self.output)
    }

    pub(crate) fn is_transposed(&self, name: &str) -> bool {
        self.transposed.iter().any(|end| name.ends_with(end))
    }

    /// Takes the tensor `name` from the orientation of files to that of its parameter, or back.
    pub(crate) fn turned(&self, name: &str, value: Tensor) -> Tensor {
        if self.is_transposed(name) { value.t() } else { value }
    }

    pub(super) fn stored_shape(&self, name: &str, parameter: &Parameter) -> Vec<usize> {
        let mut shape = parameter.shape();
        if self.is_transposed(name) {
            shape.reverse();
        }
        shape
    }

    pub(super) fn older_name(&self, name: &str) -> String {
        self.renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(new, old))
    }

    /// What `transformers` 5 calls the parameter `name` in memory, and so `peft` in its files.
    pub(crate) fn newer_name(&self, name: &str) -> String {
        self.renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
    }

    /// The spelling that the forms of a name have in common.
    pub(crate) fn key(&self, name: &str) -> String {
        let name = name.strip_prefix(adapter::PREFIX).unwrap_or(name);
        let name = name.strip_prefix(self.prefix).unwrap_or(name);
        // The first BERT files have TensorFlow's names, and `peft` nests a layer that it adapts.
        (self.older_name(name).replace("LayerNorm.gamma", "LayerNorm.weight"))
            .replace("LayerNorm.beta", "LayerNorm.bias")
            .replace(".token_adapter.base_layer.", ".")
            .replace(".base_layer.", ".")
    }

    pub(super) fn is_unwanted(&self, key: &str) -> bool {
        self.ignored.iter().any(|end| key.ends_with(end))
            || self.other_heads.iter().any(|start| key.starts_with(start))
    }
}

/// Whether `names` are the last whole names of `path`, as a target of LoRA must be.
pub(super) fn ends_in(path: &str, names: &str) -> bool {
    path.strip_suffix(names).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn lies_in(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}
