//! The names and forms that an architecture's parameters have in files.

use rushlight::Tensor;

use super::expert_names::{self, ExpertFiles, STACKS};

/// How an architecture's parameters are kept in Hugging Face files.
#[derive(Clone, Default)]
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
    /// Those of them that this model has no layer for. [`without_targets`](Self::without_targets) adds some.
    pub absent_targets: Vec<&'static str>,
    /// The modules of [tables that are only looked up](crate::layers::Layers::lookup_table).
    pub lookups: &'static [&'static str],
    /// The starts of the names, less the prefix, of entries that no parameter holds and that a saved
    /// model gets as they are.
    pub carried: Vec<String>,
    /// Where a multimodal checkpoint has this model. All its other entries are carried too.
    pub nesting: Option<Nesting>,
    /// How its [`Experts`](crate::layers::Experts) are kept, if it has any. [`with_experts`](Self::with_experts) sets it.
    pub experts: Option<ExpertFiles>,
    /// Whether its states pass the range of f16. Other tools compute in the type that its config names, so that is never f16.
    pub outgrows_f16: bool,
}

/// Where the files of a multimodal model have its text model's `model` and `lm_head`. Either is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nesting {
    /// `model.language_model` and `lm_head`, as `transformers` has them in memory.
    Within,
    /// `language_model.model` and `language_model.lm_head`.
    Beside,
}

/// What `peft` puts before each parameter's name.
pub(crate) const ADAPTER_PREFIX: &str = "base_model.model.";
const NESTED: &str = "language_model.";
const HEAD: &str = "lm_head";

impl WeightMap {
    /// The map of a model whose modules named `experts` are kept in this way.
    #[must_use]
    pub fn with_experts(self, files: ExpertFiles) -> Self {
        let transposed = if files == ExpertFiles::InputsFirst { &STACKS } else { self.transposed };
        Self { experts: Some(files), transposed, ..self }
    }

    /// The map of a model that lacks these of its family's [`lora_targets`](Self::lora_targets).
    #[must_use]
    pub fn without_targets(mut self, targets: &[&'static str]) -> Self {
        self.absent_targets.extend(targets);
        self
    }

    /// The targets that the model has layers for.
    pub(crate) fn targets(&self) -> impl Iterator<Item = &'static str> {
        self.lora_targets.iter().copied().filter(|target| !self.absent_targets.contains(target))
    }

    pub(crate) fn is_in_head(&self, name: &str) -> bool {
        self.head.iter().any(|module| lies_in(name, module))
    }

    pub(crate) fn is_unused(&self, name: &str) -> bool {
        self.unused.iter().any(|module| lies_in(name, module))
    }

    /// Whether `name` is the weight of a linear layer in a block.
    pub(crate) fn is_block_matrix(&self, name: &str) -> bool {
        let is_target = |layer| self.targets().any(|target| ends_in(layer, target));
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

    /// The same for its `shape`.
    pub(crate) fn stored_shape(&self, name: &str, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        if self.is_transposed(name)
            && let [.., rows, cols] = &mut shape[..]
        {
            std::mem::swap(rows, cols);
        }
        shape
    }

    /// What the parameter is called whose name in any file is `name`.
    pub(crate) fn own_name(&self, name: &str) -> String {
        let name = self.unnested(name).unwrap_or_else(|| name.to_owned());
        let name = if self.experts.is_some() { expert_names::own_name(name) } else { name };
        self.renamed.iter().fold(name, |name, (old, new)| name.replace(new, old))
    }

    fn unnested(&self, name: &str) -> Option<String> {
        self.nesting?;
        let inner = name.strip_prefix(self.prefix).unwrap_or(name).strip_prefix(NESTED)?;
        let is_whole = inner.starts_with(self.prefix) || inner.starts_with(HEAD);
        Some(format!("{}{inner}", if is_whole { "" } else { self.prefix }))
    }

    fn nested(&self, name: &str, nesting: Option<Nesting>) -> String {
        match (nesting, name.strip_prefix(self.prefix)) {
            (Some(Nesting::Within), Some(inner)) => format!("{}{NESTED}{inner}", self.prefix),
            (Some(Nesting::Beside), _) => format!("{NESTED}{name}"),
            _ => name.to_owned(),
        }
    }

    /// What a saved model calls the parameter `name`.
    pub(crate) fn stored_name(&self, name: &str) -> String {
        let name = self.nested(name, self.nesting);
        match self.experts {
            Some(files) => files.stored_name(name),
            None => name,
        }
    }

    /// What `transformers` 5 calls the parameter `name` in memory, and so `peft` in its files.
    pub(crate) fn newer_name(&self, name: &str) -> String {
        let name = self.nested(name, self.nesting.and(Some(Nesting::Within)));
        self.renamed.iter().fold(name, |name, (old, new)| name.replace(old, new))
    }

    /// Whether the entry `name` of a model's or an adapter's file is of a part that is carried over.
    pub(crate) fn is_carried(&self, name: &str) -> bool {
        let is_of_tower =
            self.nesting.is_some() && self.unnested(name).is_none() && !lies_in(name, HEAD);
        let key = self.key(name);
        is_of_tower || self.carried.iter().any(|start| key.starts_with(start))
    }

    pub(crate) fn is_lookup(&self, name: &str) -> bool {
        self.lookups.iter().any(|module| lies_in(name, module))
    }

    /// The spelling that the forms of a name have in common.
    pub(crate) fn key(&self, name: &str) -> String {
        let name = self.own_name(name.strip_prefix(ADAPTER_PREFIX).unwrap_or(name));
        let name = name.strip_prefix(self.prefix).unwrap_or(&name);
        // The first BERT files have TensorFlow's names, and `peft` nests a layer that it adapts.
        (name.replace("LayerNorm.gamma", "LayerNorm.weight"))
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
pub(crate) fn ends_in(path: &str, names: &str) -> bool {
    path.strip_suffix(names).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn lies_in(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}
