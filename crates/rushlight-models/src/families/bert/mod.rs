//! The settings of BERT and its relatives: RoBERTa, XLM-RoBERTa, DistilBERT and MPNet.

mod names;
mod network;
mod relative;

use std::sync::Arc;

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use self::names::Family;
use self::network::Bert;
use self::relative::BUCKETS;
use crate::checks::{self, refuse_settings};
use crate::errors::invalid;
use crate::layers::Layers;
use crate::small_file::SmallFile;
use crate::{Architecture, ModelKind, Network, Sizes, WeightMap};

/// Fields have the names and defaults of BERT's `config.json`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Settings {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    hidden_act: String,
    pub hidden_dropout_prob: f64,
    pub attention_probs_dropout_prob: f64,
    pub classifier_dropout: Option<f64>,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    initializer_range: f64,
    pub layer_norm_eps: f64,
    pub pad_token_id: Option<usize>,
    position_embedding_type: Option<String>,
    is_decoder: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            vocab_size: 30522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: "gelu".into(),
            hidden_dropout_prob: 0.1,
            attention_probs_dropout_prob: 0.1,
            classifier_dropout: None,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            initializer_range: 0.02,
            layer_norm_eps: 1e-12,
            pad_token_id: Some(0),
            position_embedding_type: None,
            is_decoder: false,
        }
    }
}

/// The settings that DistilBERT has names or defaults of its own for. Its sinusoidal positions are
/// stored like learned ones.
#[derive(Deserialize)]
struct Distil {
    dim: Option<usize>,
    n_layers: Option<usize>,
    num_hidden_layers: Option<usize>,
    n_heads: Option<usize>,
    hidden_dim: Option<usize>,
    activation: Option<String>,
    dropout: Option<f64>,
    attention_dropout: Option<f64>,
    seq_classif_dropout: Option<f64>,
}

impl Distil {
    fn over(self, shared: Settings) -> Settings {
        let bert = Settings::default();
        Settings {
            hidden_size: self.dim.unwrap_or(shared.hidden_size),
            num_hidden_layers: self.n_layers.or(self.num_hidden_layers).unwrap_or(6),
            num_attention_heads: self.n_heads.unwrap_or(shared.num_attention_heads),
            intermediate_size: self.hidden_dim.unwrap_or(bert.intermediate_size),
            hidden_act: self.activation.unwrap_or(bert.hidden_act),
            hidden_dropout_prob: self.dropout.unwrap_or(0.1),
            attention_probs_dropout_prob: self.attention_dropout.unwrap_or(0.1),
            classifier_dropout: self.seq_classif_dropout.or(Some(0.2)),
            layer_norm_eps: bert.layer_norm_eps,
            ..shared
        }
    }
}

#[derive(Clone)]
pub(crate) struct BertConfig {
    pub(super) kind: ModelKind,
    pub(super) family: Family,
    pub(super) settings: Settings,
    pub(super) activation: Activation,
}

pub(super) fn parse(file: &SmallFile, family: Family) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(BertConfig::checked(file, family)?))
}

impl BertConfig {
    fn checked(file: &SmallFile, family: Family) -> Result<Self> {
        let mut settings: Settings = file.json()?;
        let is_distil = family == Family::DistilBert;
        if is_distil {
            settings = file.json::<Distil>()?.over(settings);
        } else if family.follows_roberta() {
            let given: Value = file.json()?;
            if given["vocab_size"].is_null() {
                settings.vocab_size = match family {
                    Family::Roberta => 50265,
                    Family::MpNet => 30527,
                    _ => settings.vocab_size,
                };
            }
            if given["pad_token_id"].is_null() || family == Family::MpNet {
                settings.pad_token_id = Some(1);
            }
        }
        if family == Family::MpNet {
            let buckets = file.json::<Value>()?["relative_attention_num_buckets"].take();
            let is_other = !buckets.is_null() && buckets != BUCKETS;
            refuse_settings(
                file,
                &[(&format!("relative_attention_num_buckets: {buckets}"), is_other)],
            )?;
            settings.classifier_dropout = None;
        }
        let named = |bert, distil| if is_distil { distil } else { bert };
        let activation =
            checks::activation(file, named("hidden_act", "activation"), &settings.hidden_act)?;
        let positions = settings.position_embedding_type.get_or_insert("absolute".into());
        refuse_settings(
            file,
            &[
                (&format!("position_embedding_type: {positions}"), positions != "absolute"),
                ("is_decoder", settings.is_decoder),
            ],
        )?;
        let width = (named("hidden_size", "dim"), settings.hidden_size);
        let heads = (named("num_attention_heads", "n_heads"), settings.num_attention_heads);
        checks::check_layers(
            file,
            (named("num_hidden_layers", "n_layers"), settings.num_hidden_layers),
        )?;
        checks::check_sizes(
            file,
            &[
                width,
                heads,
                ("vocab_size", settings.vocab_size),
                (named("intermediate_size", "hidden_dim"), settings.intermediate_size),
                ("max_position_embeddings", settings.max_position_embeddings),
                ("type_vocab_size", settings.type_vocab_size),
            ],
        )?;
        checks::check_multiple(file, width, heads)?;
        let attention_dropout = named("attention_probs_dropout_prob", "attention_dropout");
        let head_dropout = named("classifier_dropout", "seq_classif_dropout");
        checks::check_fractions(
            file,
            &[
                (named("hidden_dropout_prob", "dropout"), settings.hidden_dropout_prob),
                (attention_dropout, settings.attention_probs_dropout_prob),
                (head_dropout, settings.classifier_dropout.unwrap_or(0.0)),
                ("layer_norm_eps", settings.layer_norm_eps),
            ],
        )?;
        let config = Self { kind: ModelKind::TextClassifier, family, settings, activation };
        if config.sizes().context == 0 {
            let problem =
                "positions count from pad_token_id + 1, which is past max_position_embeddings";
            return Err(invalid(&file.path, problem));
        }
        Ok(config)
    }

    /// The id after which RoBERTa's positions start.
    pub(super) fn position_padding(&self) -> Option<usize> {
        if self.family.follows_roberta() { self.settings.pad_token_id } else { None }
    }
}

impl Architecture for BertConfig {
    fn kind(&self) -> ModelKind {
        self.kind
    }

    fn with_kind(&self, kind: ModelKind) -> Option<Arc<dyn Architecture>> {
        super::suits_encoder(kind).then(|| Arc::new(Self { kind, ..self.clone() }) as _)
    }

    fn sizes(&self) -> Sizes {
        let unused = self.position_padding().map_or(0, |padding| padding.saturating_add(1));
        Sizes {
            vocabulary: self.settings.vocab_size,
            context: self.settings.max_position_embeddings.saturating_sub(unused),
            width: self.settings.hidden_size,
            layers: self.settings.num_hidden_layers,
            image: None,
        }
    }

    fn weight_map(&self) -> WeightMap {
        self.family.weight_map(self.kind)
    }

    fn describe(&self) -> Value {
        serde_json::json!(self.settings)
    }

    fn parameter_estimate(&self) -> f64 {
        let settings = &self.settings;
        let block = 4 * settings.hidden_size + 2 * settings.intermediate_size;
        let tables = settings.vocab_size + settings.max_position_embeddings;
        (settings.num_hidden_layers * block + tables) as f64 * settings.hidden_size as f64
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let (settings, names) = (&self.settings, self.family.block_names());
        let (prefix, last) = (self.weight_map().prefix, settings.num_hidden_layers - 1);
        let matrices = [
            ("embeddings.word_embeddings".to_owned(), settings.vocab_size),
            ("embeddings.position_embeddings".to_owned(), settings.max_position_embeddings),
            (format!("{}.{last}.{}", names.list, names.query), settings.hidden_size),
            (format!("{}.{last}.{}", names.list, names.widen), settings.intermediate_size),
        ];
        let stored =
            |(name, rows)| (format!("{prefix}{name}.weight"), vec![rows, settings.hidden_size]);
        matrices.map(stored).into()
    }

    fn initial_spread(&self, _: &str) -> f64 {
        self.settings.initializer_range
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        Ok(Network::Tokens(Box::new(Bert::new(self, layers)?)))
    }
}
