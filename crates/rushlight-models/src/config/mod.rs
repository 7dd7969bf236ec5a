//! A model's `config.json` and `generation_config.json`.

mod common;
mod embedding;
mod generation;
mod head;
mod labels;
mod packing;
mod saved;

use std::path::PathBuf;
use std::sync::Arc;

use rushlight::nn::Lora;
use rushlight::{DType, Error, ErrorKind, Result};
use serde_json::{Map, Value, json};

use self::common::Common;
use self::embedding::Embedding;
use self::generation::GenerationDefaults;
use self::labels::Labels;
pub use self::labels::Problem;
pub use self::packing::Fp8Layers;
pub(crate) use self::packing::Packing;
use crate::errors::invalid;
use crate::families::{self, Family, TEXT_CONFIG};
use crate::file_names::CONFIG;
use crate::files::ModelFiles;
use crate::formats::{adapter, weights};
use crate::small_file::{SmallFile, pretty};
use crate::{Architecture, ModelKind, Savings, Tokenizer};

const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const DTYPE_NAMES: [(DType, &str); 3] =
    [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];

/// A model's architecture and settings, checked and without its weights.
#[derive(Clone)]
pub struct ModelConfig {
    /// With the head that the model is to have.
    pub(crate) architecture: Arc<dyn Architecture>,
    /// With its family's usual head.
    family: Arc<dyn Architecture>,
    /// If the folder has such files. Only an embedder fails for what is wrong with them.
    embedding: Option<Result<Embedding>>,
    pub(crate) dropout: Option<f64>,
    pub(crate) labels: Labels,
    pub(crate) lora: Option<Lora>,
    pub(crate) has_chosen_targets: bool,
    /// The added tokens that the data holds, and those of them that it scores.
    pub(crate) data_tokens: [Vec<u32>; 2],
    /// In a model with LoRA, the ids whose rows are trained in the embedding and in an untied head.
    pub(crate) trained_rows: [Vec<u32>; 2],
    pub(crate) is_untied_by_adapter: bool,
    pub(crate) weights_dtype: DType,
    pub(crate) packing: Packing,
    pub(crate) fp8_layers: Fp8Layers,
    /// Whether its experts are stored in MXFP4, and so held.
    pub(crate) has_mxfp4: bool,
    /// The rows and columns that share a scale, if weights are stored in FP8 by blocks.
    pub(crate) fp8_block: Option<[usize; 2]>,
    pub(crate) savings: Savings,
    pub(crate) declared_dtype: Option<DType>,
    pub(crate) generation: GenerationDefaults,
    path: PathBuf,
    /// The configs as read, so that saving keeps the settings that only other tools use.
    json: Map<String, Value>,
    generation_json: Option<Map<String, Value>>,
}

impl ModelConfig {
    /// Reads a model's config. An architecture that Rushlight lacks is refused, and so is a
    /// setting that it lacks and that would change the result.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let mut config = Self::parse(&files.read(CONFIG)?, &files.families)?
            .with_stored_ties(files)?
            .with_tables_of_adapter(files)?;
        if let Some(file) = files.read_optional(GENERATION_CONFIG)? {
            config.generation.update(config.generation_json.insert(file.json()?));
        }
        Ok(config.with_added_head(files)?.four_bits(adapter::has_rounded_base(files)?))
    }

    /// A wrapper's config may tie the tables only by its class's default. Where its text model's does not, the weights tell.
    fn with_stored_ties(mut self, files: &ModelFiles) -> Result<Self> {
        let is_disputed = self.is_multimodal()
            && self.architecture.weight_map().is_tied
            && self.json[TEXT_CONFIG]["tie_word_embeddings"] == false;
        if !is_disputed || !weights::has_one_that_ends_in(files, "lm_head.weight")? {
            return Ok(self);
        }
        self.json.insert("tie_word_embeddings".into(), false.into());
        self.parsed_again(files)
    }

    /// After a change to its settings.
    fn parsed_again(self, files: &ModelFiles) -> Result<Self> {
        let file = SmallFile { name: CONFIG, path: self.path, bytes: pretty(&self.json.into()) };
        Self::parse(&file, &files.families)
    }

    /// Whether its files also hold towers for images or sounds.
    #[doc(hidden)]
    pub fn is_multimodal(&self) -> bool {
        self.family.weight_map().nesting.is_some()
    }

    /// An adapter may resize a language model's tables, or untie them.
    fn with_tables_of_adapter(mut self, files: &ModelFiles) -> Result<Self> {
        let map = self.architecture.weight_map();
        let changes = adapter::TableChanges::read(files, &map, map.is_tied)?;
        if changes.vocabulary.is_none() && !changes.unties {
            return Ok(self);
        }
        if let Some(size) = changes.vocabulary {
            self.text_settings().insert("vocab_size".into(), size.into());
        }
        if changes.unties {
            self.json.insert("tie_word_embeddings".into(), false.into());
            self.json.remove("tie_embedding");
            self.text_settings().insert("tie_word_embeddings".into(), false.into());
        }
        Ok(Self { is_untied_by_adapter: changes.unties, ..self.parsed_again(files)? })
    }

    /// The part of the config that a multimodal model has for its text model, or else all.
    fn text_settings(&mut self) -> &mut Map<String, Value> {
        if !self.is_multimodal() {
            return &mut self.json;
        }
        self.json[TEXT_CONFIG].as_object_mut().expect("the text model was read from it")
    }

    /// A setting that a multimodal model may leave to its text model.
    fn setting(&self, key: &str) -> Option<&Value> {
        self.json
            .get(key)
            .filter(|it| !it.is_null())
            .or(self.json.get(TEXT_CONFIG).and_then(|it| it.get(key)))
    }

    /// The config of a well-known model, with no download: `gpt2` (GPT-2 124M), `smollm2-135m` or
    /// `resnet50`.
    pub fn preset(name: &str) -> Result<Self> {
        let json = match name {
            "gpt2" => json!({"model_type": "gpt2", "bos_token_id": 50256, "eos_token_id": 50256}),
            "smollm2-135m" => json!({
                "model_type": "llama", "vocab_size": 49152, "hidden_size": 576,
                "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
                "num_key_value_heads": 3, "tie_word_embeddings": true,
                "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0,
            }),
            "resnet50" => json!({
                "model_type": "resnet", "architectures": ["ResNetForImageClassification"],
                "num_labels": 1000,
            }),
            _ => {
                let message = format!(
                    "{name} is not a built-in model; give gpt2, smollm2-135m, resnet50 or a model's folder"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        Self::parse(
            &SmallFile { name: CONFIG, path: name.into(), bytes: json.to_string().into() },
            &[],
        )
    }

    fn parse(file: &SmallFile, own: &[Family<'_>]) -> Result<Self> {
        let json: Map<String, Value> = file.json()?;
        let common: Common = file.json()?;
        let Some(model_type) = &common.model_type else {
            return Err(invalid(&file.path, "model_type is missing; is this a model's config?"));
        };
        let (architecture, text) = families::parse(file, &json, model_type, own)?;
        common.refuse_what_is_lacking(file, &*architecture)?;
        let mut generation = GenerationDefaults::default();
        if let Some(text) = &text {
            text.json::<Common>()?.refuse_what_is_lacking(text, &*architecture)?;
            generation.update(&text.json()?);
        }
        let declared = common.dtype.or(common.torch_dtype);
        let declared = DTYPE_NAMES.iter().find(|(_, name)| declared.as_deref() == Some(name));
        generation.update(&json);
        let config = Self {
            family: architecture.clone(),
            architecture,
            embedding: None,
            dropout: None,
            labels: Labels::default(),
            lora: None,
            has_chosen_targets: false,
            data_tokens: Default::default(),
            trained_rows: Default::default(),
            is_untied_by_adapter: false,
            weights_dtype: DType::F32,
            fp8_layers: Fp8Layers::None,
            packing: Packing::of(common.quantization_config.as_ref()),
            has_mxfp4: common.quantization_config.as_ref().is_some_and(|it| it.is_mxfp4()),
            fp8_block: common.quantization_config.and_then(|it| it.block()),
            savings: Savings::default(),
            declared_dtype: declared.map(|(dtype, _)| *dtype),
            generation,
            path: file.path.clone(),
            json,
            generation_json: None,
        };
        config.with_stored_head(file)
    }

    /// Overrides every dropout rate in models built from this config. A saved model keeps the
    /// rates that were read.
    #[must_use]
    pub fn dropout(mut self, probability: f64) -> Self {
        self.dropout = Some(probability);
        self
    }

    /// Sets a classifier's labels. If the folder's head has the same ones, in any order or case, or
    /// with `LABEL_1` for `1`, it is kept along with its order. Otherwise the model gets a new head.
    /// Each text gets one of them, unless [`problem`](Self::problem) is called after this.
    #[must_use]
    pub fn labels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.problem = Problem::OneLabel;
        self.labels.choose(names.into_iter().map(Into::into).collect());
        self
    }

    /// Sets what a text classifier's logits stand for. A value needs one label, of any name.
    #[must_use]
    pub fn problem(mut self, problem: Problem) -> Self {
        self.labels.problem = problem;
        self
    }

    /// Records whether a text classifier learns from pairs of texts, or from single ones.
    #[must_use]
    pub fn pairs(mut self, reads_pairs: bool) -> Self {
        self.labels.reads_pairs = Some(reads_pairs);
        self
    }

    /// What [`pairs`](Self::pairs) recorded. A model from another tool does not say.
    pub fn reads_pairs(&self) -> Option<bool> {
        self.labels.reads_pairs
    }

    /// Freezes the model and gives it adapters. With no targets, they go on every linear layer of
    /// its blocks. A classifier's head is trained whole.
    ///
    /// A model that is loaded from an adapter's folder continues that adapter, with its own alpha
    /// and targets; asking for others is an error. Without this call, the adapter is added into the weights as they load.
    #[must_use]
    pub fn lora(mut self, mut lora: Lora) -> Self {
        let map = self.architecture.weight_map();
        self.has_chosen_targets = !lora.targets.is_empty();
        if lora.targets.is_empty() {
            lora = lora.targets(map.targets());
        }
        // The targets that people give for dense models mean the experts too, as in `peft`.
        let halves = ["gate_proj", "up_proj"].map(String::from);
        if map.experts.is_some() && halves.iter().all(|half| lora.targets.contains(half)) {
            lora.targets.retain(|it| !halves.contains(it) || map.targets().any(|own| own == it));
            if !lora.targets.iter().any(|it| it == "gate_up_proj") {
                lora.targets.push("gate_up_proj".into());
            }
        }
        lora.excluded.extend(map.head.iter().map(|&module| module.to_owned()));
        self.lora = Some(lora);
        self
    }

    /// Shows the config the training data: each token's id, and whether it is scored.
    ///
    /// A base model has never seen some of its tokenizer's added tokens, such as the one that ends
    /// a chat's turn, and cannot tell them apart. With [`lora`](Self::lora), a language model that
    /// is loaded also trains the rows of those that the data holds.
    #[must_use]
    pub fn learn_tokens(
        mut self,
        tokenizer: &Tokenizer,
        data: impl IntoIterator<Item = (u32, bool)>,
    ) -> Self {
        let mut uses = vec![[false; 2]; self.vocabulary_size()];
        for (id, is_scored) in data {
            if let Some(uses) = uses.get_mut(id as usize) {
                *uses = [true, uses[1] || is_scored];
            }
        }
        let added = tokenizer.added_tokens();
        self.data_tokens = [0, 1].map(|kind| {
            let is_used = |&id: &u32| uses.get(id as usize).is_some_and(|uses| uses[kind]);
            added.iter().copied().filter(is_used).collect()
        });
        self
    }

    /// Sets the type that the weights are held, multiplied and saved in; f32 by default. A narrow
    /// type suits inference and the frozen weights of LoRA, but is too coarse to train in.
    ///
    /// # Panics
    ///
    /// If `dtype` is not a float type.
    #[must_use]
    #[track_caller]
    pub fn weights_dtype(mut self, dtype: DType) -> Self {
        assert!(dtype.is_float(), "weights need a float type, not {dtype}");
        self.weights_dtype = dtype;
        self
    }

    /// With `true`, the linear layers of the model's blocks are rounded to NF4 as they load. They
    /// are frozen, so such a model trains only with [`lora`](Self::lora).
    ///
    /// A model that bitsandbytes stored in four bits, and the base of an adapter that was trained in
    /// four bits, are held so without this call, and `false` changes nothing.
    #[must_use]
    pub fn four_bits(mut self, rounds: bool) -> Self {
        if rounds && self.packing == Packing::Dense {
            self.packing = Packing::Rounded;
        }
        self
    }

    /// Which of the linear layers of the model's blocks are [held in FP8](rushlight::Parameter::pack_fp8), if it
    /// has [`lora`](Self::lora) and bf16 weights, and no four bits. Saving reads their stored weights again.
    #[must_use]
    pub fn fp8_layers(mut self, layers: Fp8Layers) -> Self {
        self.fp8_layers = layers;
        self
    }

    /// Whether the linear layers of the model's blocks, or its experts alone, are held in four bits.
    pub fn has_four_bits(&self) -> bool {
        self.packing != Packing::Dense || self.has_mxfp4
    }

    /// Whether each block keeps only its input, and is computed again in the backward pass.
    #[must_use]
    pub fn recompute(mut self, recompute: bool) -> Self {
        self.savings.recomputes = recompute;
        self
    }

    /// All the ways in which the model saves memory, of which [`recompute`](Self::recompute) is one.
    #[must_use]
    pub fn savings(mut self, savings: Savings) -> Self {
        self.savings = savings;
        self
    }

    /// The [`savings`](Self::savings) that it has been given.
    pub fn chosen_savings(&self) -> Savings {
        self.savings
    }

    /// The number of blocks in a model of tokens.
    pub fn blocks(&self) -> usize {
        self.architecture.sizes().layers
    }

    /// What the model does.
    pub fn kind(&self) -> ModelKind {
        self.architecture.kind()
    }

    /// A classifier's labels, in the order of its logits. An encoder with no head has none.
    pub fn label_names(&self) -> &[String] {
        &self.labels.names
    }

    /// What a classifier's logits stand for.
    pub fn label_problem(&self) -> Problem {
        self.labels.problem
    }

    /// The most tokens that the model can read at once.
    pub fn context_length(&self) -> usize {
        self.architecture.sizes().context
    }

    /// The number of token ids that the model knows.
    pub fn vocabulary_size(&self) -> usize {
        self.architecture.sizes().vocabulary
    }

    /// The width of the states that pass from block to block.
    pub fn hidden_size(&self) -> usize {
        self.architecture.sizes().width
    }

    /// The height and width of the images that the model reads, if it reads only one size.
    pub fn image_size(&self) -> Option<[usize; 2]> {
        self.architecture.sizes().image
    }

    /// Roughly how many parameters the model has, without building it.
    #[doc(hidden)]
    pub fn parameter_estimate(&self) -> f64 {
        self.architecture.parameter_estimate()
    }

    /// The settings that decide what the model computes, by which two configs can be compared.
    /// Entries that only other tools read are left out.
    #[doc(hidden)]
    pub fn describe(&self) -> Value {
        let mut settings = self.architecture.describe();
        settings["model_type"] = self.json["model_type"].clone();
        if !self.labels.names.is_empty() {
            settings["labels"] = json!(self.labels.names);
        }
        if self.kind() != self.family.kind() {
            settings["class"] = self.class(self.kind()).into();
        }
        if self.labels.problem != Problem::OneLabel {
            settings["problem_type"] = json!(self.labels.problem);
        }
        if let (ModelKind::Embedder, Ok(embedding)) = (self.kind(), self.embedding()) {
            settings["pooling"] = json!([embedding.pooling, embedding.normalizes]);
        }
        if let Some(Lora { rank, alpha, dropout, targets, .. }) = &self.lora {
            settings["lora"] =
                json!({"rank": rank, "alpha": alpha, "dropout": dropout, "targets": targets});
        }
        if self.packing == Packing::Rounded {
            settings["bits"] = 4.into();
        }
        if let Some(rows) = self.rows_by_table() {
            settings["lora"]["rows"] = rows;
        }
        settings
    }

    /// The ids of the trained rows under the names of their tables, if there are any.
    pub(crate) fn rows_by_table(&self) -> Option<Value> {
        let names = self.architecture.weight_map().tables?.map(|path| path.rsplit('.').next());
        let tables = names.into_iter().flatten().zip(self.trained_rows.clone());
        let tables: Vec<_> = tables.filter(|(_, ids)| !ids.is_empty()).collect();
        (!tables.is_empty()).then(|| tables.into_iter().collect())
    }

    /// Fails if `ids` holds one that the model has no embedding for.
    #[doc(hidden)]
    pub fn check_tokens(&self, ids: &[u32]) -> Result<()> {
        let size = self.vocabulary_size();
        match ids.iter().find(|&&id| id as usize >= size) {
            None => Ok(()),
            Some(id) => Err(Error::new(
                ErrorKind::Invalid,
                format!(
                    "the tokenizer gave the id {id}, but the model's vocab_size is {size}; use the tokenizer that belongs to the model"
                ),
            )),
        }
    }
}
