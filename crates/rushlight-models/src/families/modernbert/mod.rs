//! The settings of ModernBERT.

mod network;

use std::sync::Arc;

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::network::ModernBert;
use crate::checks::{self, lacking, refuse_settings};
use crate::errors::invalid;
use crate::heads::Pooling;
use crate::layers::Layers;
use crate::small_file::SmallFile;
use crate::{Architecture, ModelKind, Network, Sizes, WeightMap};

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
enum LayerType {
    #[serde(rename = "full_attention")]
    Global,
    #[serde(rename = "sliding_attention")]
    Local,
}

/// Fields have the names and defaults of its `config.json`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(default)]
struct Settings {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_activation: String,
    max_position_embeddings: usize,
    initializer_range: f64,
    norm_eps: f64,
    norm_bias: bool,
    pad_token_id: Option<i64>,
    attention_bias: bool,
    attention_dropout: f64,
    layer_types: Option<Vec<LayerType>>,
    global_attn_every_n_layers: usize,
    global_rope_theta: f64,
    local_rope_theta: Option<f64>,
    /// A token of a local layer sees half of this many on each side.
    local_attention: usize,
    embedding_dropout: f64,
    mlp_bias: bool,
    mlp_dropout: f64,
    classifier_pooling: Pooling,
    classifier_dropout: f64,
    classifier_bias: bool,
    classifier_activation: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            vocab_size: 50368,
            hidden_size: 768,
            intermediate_size: 1152,
            num_hidden_layers: 22,
            num_attention_heads: 12,
            hidden_activation: "gelu".into(),
            max_position_embeddings: 8192,
            initializer_range: 0.02,
            norm_eps: 1e-5,
            norm_bias: false,
            pad_token_id: Some(50283),
            attention_bias: false,
            attention_dropout: 0.0,
            layer_types: None,
            global_attn_every_n_layers: 3,
            global_rope_theta: 160_000.0,
            local_rope_theta: Some(10_000.0),
            local_attention: 128,
            embedding_dropout: 0.0,
            mlp_bias: false,
            mlp_dropout: 0.0,
            classifier_pooling: Pooling::First,
            classifier_dropout: 0.0,
            classifier_bias: false,
            classifier_activation: "gelu".into(),
        }
    }
}

impl Settings {
    fn layer_type(&self, layer: usize) -> LayerType {
        match &self.layer_types {
            Some(types) => types[layer],
            None if layer.is_multiple_of(self.global_attn_every_n_layers) => LayerType::Global,
            None => LayerType::Local,
        }
    }

    /// Version 5 of `transformers` keeps the two bases in `rope_parameters`.
    fn read_rope(&mut self, file: &SmallFile) -> Result<()> {
        let config: Value = file.json()?;
        refuse_settings(file, &[("rope_scaling", !config["rope_scaling"].is_null())])?;
        let mut bases =
            [self.global_rope_theta, self.local_rope_theta.unwrap_or(self.global_rope_theta)];
        for (base, layers) in bases.iter_mut().zip(["full_attention", "sliding_attention"]) {
            let own = &config["rope_parameters"][layers];
            if let Some(kind) = own["rope_type"].as_str().filter(|&kind| kind != "default") {
                return Err(lacking(file, &format!("rope_parameters with the rope_type {kind}")));
            }
            *base = own["rope_theta"].as_f64().unwrap_or(*base);
            if *base <= 1.0 {
                return Err(invalid(&file.path, "each rope_theta must be a number above 1"));
            }
        }
        (self.global_rope_theta, self.local_rope_theta) = (bases[0], Some(bases[1]));
        Ok(())
    }

    fn check(&self, file: &SmallFile) -> Result<()> {
        let width = ("hidden_size", self.hidden_size);
        let heads = ("num_attention_heads", self.num_attention_heads);
        checks::check_layers(file, ("num_hidden_layers", self.num_hidden_layers))?;
        checks::check_sizes(
            file,
            &[
                width,
                heads,
                ("vocab_size", self.vocab_size),
                ("intermediate_size", self.intermediate_size),
                ("max_position_embeddings", self.max_position_embeddings),
                ("global_attn_every_n_layers", self.global_attn_every_n_layers),
                ("local_attention", self.local_attention),
            ],
        )?;
        checks::check_multiple(file, width, ("twice num_attention_heads", 2 * heads.1))?;
        checks::check_fractions(
            file,
            &[
                ("norm_eps", self.norm_eps),
                ("attention_dropout", self.attention_dropout),
                ("embedding_dropout", self.embedding_dropout),
                ("mlp_dropout", self.mlp_dropout),
                ("classifier_dropout", self.classifier_dropout),
            ],
        )?;
        if self.layer_types.as_ref().is_some_and(|types| types.len() != self.num_hidden_layers) {
            return Err(invalid(&file.path, "layer_types needs an entry for each layer"));
        }
        Ok(())
    }
}

#[derive(Clone)]
struct ModernBertConfig {
    settings: Settings,
    activation: Activation,
    head_activation: Activation,
    kind: ModelKind,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let mut settings: Settings = file.json()?;
    settings.check(file)?;
    settings.read_rope(file)?;
    let activation = |key, name| checks::activation(file, key, name);
    Ok(Arc::new(ModernBertConfig {
        activation: activation("hidden_activation", &settings.hidden_activation)?,
        head_activation: activation("classifier_activation", &settings.classifier_activation)?,
        settings,
        kind: ModelKind::TextClassifier,
    }))
}

impl Architecture for ModernBertConfig {
    fn kind(&self) -> ModelKind {
        self.kind
    }

    fn with_kind(&self, kind: ModelKind) -> Option<Arc<dyn Architecture>> {
        super::suits_encoder(kind).then(|| Arc::new(Self { kind, ..self.clone() }) as _)
    }

    fn sizes(&self) -> Sizes {
        Sizes {
            vocabulary: self.settings.vocab_size,
            context: self.settings.max_position_embeddings,
            width: self.settings.hidden_size,
            layers: self.settings.num_hidden_layers,
            ..Sizes::default()
        }
    }

    fn weight_map(&self) -> WeightMap {
        let bare = WeightMap {
            class: "ModernBertForSequenceClassification",
            prefix: "model.",
            other_heads: &["decoder.", "head."],
            lora_targets: &["Wqkv", "Wi", "Wo"],
            ..WeightMap::default()
        };
        if !self.kind.has_labels() {
            return bare;
        }
        WeightMap {
            other_heads: &["decoder."],
            head: &["head", "classifier"],
            output: "classifier",
            ..bare
        }
    }

    fn describe(&self) -> Value {
        json!(self.settings)
    }

    fn parameter_estimate(&self) -> f64 {
        let settings = &self.settings;
        let block = 4 * settings.hidden_size + 3 * settings.intermediate_size;
        (settings.num_hidden_layers * block + settings.vocab_size) as f64
            * settings.hidden_size as f64
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let (settings, last) = (&self.settings, self.settings.num_hidden_layers - 1);
        let matrices = [
            ("embeddings.tok_embeddings".to_owned(), settings.vocab_size),
            (format!("layers.{last}.mlp.Wi"), 2 * settings.intermediate_size),
        ];
        matrices
            .map(|(name, rows)| (format!("model.{name}.weight"), vec![rows, settings.hidden_size]))
            .into()
    }

    fn initial_spread(&self, name: &str) -> f64 {
        let Settings { initializer_range, num_hidden_layers, hidden_size, .. } = self.settings;
        match name {
            "classifier.weight" => 1.0 / (hidden_size as f64).sqrt(),
            _ if name.ends_with(".Wo.weight") || name == "head.dense.weight" => {
                initializer_range / (2.0 * num_hidden_layers as f64).sqrt()
            }
            _ => initializer_range,
        }
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        Ok(Network::Tokens(Box::new(ModernBert::new(self, layers)?)))
    }
}
