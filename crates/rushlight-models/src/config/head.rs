//! Which head a model has: the one that its folder holds, or another on the same backbone.

use rushlight::Result;

use super::embedding::{self, Embedding};
use super::labels::{self, Labels};
use super::{ModelConfig, Problem};
use crate::errors::{invalid, unsupported};
use crate::families::decoder_heads;
use crate::file_names::ADAPTER_CONFIG;
use crate::formats::{adapter, weights};
use crate::heads::Pooling;
use crate::small_file::SmallFile;
use crate::{ModelFiles, ModelKind};

impl ModelConfig {
    /// The same backbone with another head, which is new unless the folder holds it. An encoder
    /// becomes any kind but a language model, and a language model a text classifier or an embedder.
    pub fn with_kind(mut self, kind: ModelKind) -> Result<Self> {
        if kind == self.kind() {
            return Ok(self);
        }
        let other = match self.family.kind() {
            own if own == kind => Some(self.family.clone()),
            ModelKind::CausalLm => decoder_heads::on(&self.family, kind),
            _ => self.family.with_kind(kind),
        };
        let Some(architecture) = other else {
            let problem = format_args!("this is the config of {}, not of {kind}", self.kind());
            return Err(invalid(&self.path, problem));
        };
        if self.class(kind).is_none() {
            let class = self.family.weight_map().class;
            let problem = if self.is_multimodal() {
                format!(
                    "a {class} is trained only as a language model, and not as {kind}; use a model of text alone for this task"
                )
            } else {
                format!(
                    "transformers has no class that would load a {class} as {kind}; use another model for this task"
                )
            };
            return Err(unsupported(&self.path, problem));
        }
        self.architecture = architecture;
        self.labels = match self.labels {
            labels if labels.are_chosen && kind.has_labels() => Labels { are_new: true, ..labels },
            _ => Labels::default(),
        };
        if let Some(lora) = &mut self.lora {
            let head = self.architecture.weight_map().head;
            lora.excluded.extend(head.iter().map(|&module| module.to_owned()));
        }
        Ok(self)
    }

    /// Whether it has been given [labels](Self::labels) that its files have no head for.
    pub fn has_new_head(&self) -> bool {
        self.labels.are_new
    }

    /// Whether each token sees only those before it.
    pub fn is_decoder(&self) -> bool {
        self.family.kind() == ModelKind::CausalLm
    }

    /// What `transformers` calls the family's model of this `kind`.
    pub(super) fn class(&self, kind: ModelKind) -> Option<String> {
        if kind == self.family.kind() {
            Some(self.family.weight_map().class.into())
        } else {
            self.family.class_as(kind)
        }
    }

    /// Takes the head whose class `file`, the config, names.
    pub(super) fn with_stored_head(mut self, file: &SmallFile) -> Result<Self> {
        let kinds = [ModelKind::TextClassifier, ModelKind::TokenClassifier, self.kind()];
        let classes = self.json.get("architectures").and_then(|classes| classes.as_array());
        let stored = match classes {
            Some(classes) => kinds
                .into_iter()
                .find(|&it| self.class(it).is_some_and(|class| classes.contains(&class.into()))),
            None => self.json.contains_key("id2label").then(|| self.kind()),
        };
        // A decoder's head of tokens is left out, like any other that is not supported.
        let is_lacking = self.is_decoder() && stored == Some(ModelKind::TokenClassifier);
        if let Some(kind) = stored
            && kind.has_labels()
            && !is_lacking
        {
            self = self.with_kind(kind)?;
            self.labels = Labels::parse(file)?;
        }
        Ok(self)
    }

    /// Takes the head that an adapter, or the files of `sentence-transformers`, put on the model.
    pub(super) fn with_added_head(mut self, files: &ModelFiles) -> Result<Self> {
        if files.contains(embedding::MODULES) {
            self.embedding = Some(Embedding::read(files));
        }
        let task = files.adapter().and_then(|adapter| adapter.task.as_deref());
        let labelling = [ModelKind::TextClassifier, ModelKind::TokenClassifier];
        let adapted = labelling.into_iter().find(|kind| kind.peft_task() == task);
        let is_embedder = self.embedding.is_some()
            && (self.labels.names.is_empty() || files.adapter_contains(embedding::MODULES))
            && task != ModelKind::CausalLm.peft_task();
        let stored = adapter::labels(files)?;
        match adapted {
            _ if self.kind() == ModelKind::ImageClassifier => {}
            Some(kind) => self = self.with_kind(kind)?,
            None if is_embedder && stored.is_none() => {
                self = self.with_kind(ModelKind::Embedder)?
            }
            None => {}
        }
        if let Some(adapter::Labels { labels, problem_type, reads_pairs }) = stored {
            (self.labels.names, self.labels.problem) = (labels, problem_type);
            self.labels.reads_pairs = reads_pairs;
        } else if let Some(count) =
            weights::adapter_outputs(files, &self.architecture.weight_map())?
            && count != self.labels.names.len()
        {
            let file = files.read(ADAPTER_CONFIG)?;
            self.labels.names = labels::numbered(&file, "the head's size", count)?;
            self.labels.problem = Problem::usual(count);
        }
        Ok(self)
    }

    pub(crate) fn embedding(&self) -> Result<Embedding> {
        let pooling = if self.is_decoder() { Pooling::Last } else { Pooling::Mean };
        self.embedding.clone().unwrap_or_else(|| Ok(Embedding::new(pooling, self.hidden_size())))
    }

    /// The tokens to which a text is cut by default: the context, or for an embedder the length that
    /// its files name, if that is less.
    pub fn usual_length(&self) -> usize {
        let context = self.context_length();
        if self.kind() == ModelKind::Embedder
            && let Ok(Embedding { longest: Some(longest), .. }) = self.embedding()
        {
            return context.min(longest);
        }
        context
    }

    /// The id that `transformers` passes over at the end of a row.
    pub(crate) fn padding(&self) -> Option<u32> {
        self.setting("pad_token_id")?.as_u64()?.try_into().ok()
    }

    pub(crate) fn require_kind(&self, kind: ModelKind) -> Result<()> {
        let problem = format_args!("this is the config of {}, not of {kind}", self.kind());
        if self.kind() == kind { Ok(()) } else { Err(invalid(&self.path, problem)) }
    }

    /// Fails unless a model can be built from this.
    pub(crate) fn check_complete(&self) -> Result<()> {
        let fewest_labels = if self.labels.problem == Problem::OneLabel { 2 } else { 1 };
        let problem = if self.lora.as_ref().is_some_and(|lora| lora.targets.is_empty()) {
            "the model's blocks have no linear layers for LoRA; train it whole".into()
        } else if self.has_four_bits() && self.architecture.weight_map().targets().next().is_none()
        {
            "the model's blocks have no linear layers to hold in four bits".into()
        } else if self.kind() == ModelKind::Embedder {
            return self.embedding().map(drop);
        } else if !self.kind().has_labels() || self.labels.names.len() >= fewest_labels {
            return Ok(());
        } else if self.labels.are_chosen {
            format!("a classifier needs two labels or more, not {:?}", self.labels.names)
        } else {
            let setting = self.json.get("problem_type").and_then(|it| it.as_str());
            let note = setting.map(|it| format!(" (its problem_type is {it})")).unwrap_or_default();
            format!("the model has no head that picks a label{note}; train it on labelled data")
        };
        Err(invalid(&self.path, problem))
    }
}
