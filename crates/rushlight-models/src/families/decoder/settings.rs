//! The settings that Llama and all its relatives have.

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Deserializer, Serialize};

use crate::checks::{self, lacking, refuse_settings};
use crate::errors::invalid;
use crate::layers::{
    AttentionSettings, FeedForward, GatedMlp, Layers, Mixture, MixtureSettings, MlpNames,
};
use crate::small_file::SmallFile;

/// What a family's config means where it is silent.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub class: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub pad_token_id: Option<i64>,
    pub tie_word_embeddings: bool,
    pub sliding_window: Option<usize>,
}

/// `config.json`. An absent setting takes its family's default, which a null need not mean. A family
/// that fixes something pays no heed to its setting, in `transformers` too.
#[derive(Deserialize)]
pub struct Stored {
    vocab_size: Option<usize>,
    hidden_size: Option<usize>,
    pub intermediate_size: Option<usize>,
    num_hidden_layers: Option<usize>,
    num_attention_heads: Option<usize>,
    #[serde(default, deserialize_with = "nullable")]
    num_key_value_heads: Option<Option<usize>>,
    head_dim: Option<usize>,
    pub hidden_act: Option<String>,
    max_position_embeddings: Option<usize>,
    initializer_range: Option<f64>,
    pub rms_norm_eps: Option<f64>,
    #[serde(default, deserialize_with = "nullable")]
    pad_token_id: Option<Option<i64>>,
    pub tie_word_embeddings: Option<bool>,
    pub attention_bias: Option<bool>,
    pub mlp_bias: Option<bool>,
    pub attention_dropout: Option<f64>,
    #[serde(default, deserialize_with = "nullable")]
    sliding_window: Option<Option<usize>>,
    pub use_sliding_window: Option<bool>,
    pub layer_types: Option<Vec<String>>,
    rope_interleaved: Option<bool>,
}

/// Tells a null from an absent setting.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    source: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(source).map(Some)
}

/// Those that are skipped stand in the description of the family's blocks.
#[derive(Serialize)]
pub struct Settings {
    #[serde(skip)]
    pub class: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    #[serde(skip)]
    pub layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub hidden_act: String,
    #[serde(skip)]
    pub activation: Activation,
    #[serde(skip)]
    pub max_position_embeddings: usize,
    pub initializer_range: f64,
    pub rms_norm_eps: f64,
    pub pad_token_id: Option<i64>,
    pub tie_word_embeddings: bool,
    pub attention_dropout: f64,
    #[serde(skip)]
    pub sliding_window: Option<usize>,
}

impl Stored {
    pub fn checked(&self, file: &SmallFile, defaults: Defaults) -> Result<Settings> {
        let vocab_size = self.vocab_size.unwrap_or(defaults.vocab_size);
        let hidden_size = self.hidden_size.unwrap_or(defaults.hidden_size);
        let intermediate_size = self.intermediate_size.unwrap_or(defaults.intermediate_size);
        let layers = self.num_hidden_layers.unwrap_or(defaults.num_hidden_layers);
        let heads = self.num_attention_heads.unwrap_or(defaults.num_attention_heads);
        let key_value_heads =
            self.num_key_value_heads.unwrap_or(defaults.num_key_value_heads).unwrap_or(heads);
        let context = self.max_position_embeddings.unwrap_or(defaults.max_position_embeddings);
        let head_dim = self.head_dim.or(defaults.head_dim).unwrap_or(hidden_size / heads.max(1));
        let rms_norm_eps = self.rms_norm_eps.unwrap_or(defaults.rms_norm_eps);
        let attention_dropout = self.attention_dropout.unwrap_or(0.0);

        checks::check_sizes(
            file,
            &[
                ("vocab_size", vocab_size),
                ("hidden_size", hidden_size),
                ("intermediate_size", intermediate_size),
                ("num_attention_heads", heads),
                ("max_position_embeddings", context),
            ],
        )?;
        check_heads(file, heads, key_value_heads, head_dim)?;
        checks::check_layers(file, ("num_hidden_layers", layers))?;
        checks::check_fractions(
            file,
            &[("rms_norm_eps", rms_norm_eps), ("attention_dropout", attention_dropout)],
        )?;
        refuse_settings(file, &[("rope_interleaved", self.rope_interleaved == Some(true))])?;

        let hidden_act = self.hidden_act.clone().unwrap_or("silu".into());
        let padding = self.pad_token_id.unwrap_or(defaults.pad_token_id);
        Ok(Settings {
            class: defaults.class,
            vocab_size,
            hidden_size,
            intermediate_size,
            layers,
            num_attention_heads: heads,
            num_key_value_heads: key_value_heads,
            head_dim,
            activation: checks::activation(file, "hidden_act", &hidden_act)?,
            hidden_act,
            max_position_embeddings: context,
            initializer_range: self.initializer_range.unwrap_or(0.02),
            rms_norm_eps,
            // PyTorch counts a negative index from the end.
            pad_token_id: padding.map(|id| if id < 0 { id + vocab_size as i64 } else { id }),
            tie_word_embeddings: self.tie_word_embeddings.unwrap_or(defaults.tie_word_embeddings),
            attention_dropout,
            sliding_window: self.sliding_window.unwrap_or(defaults.sliding_window),
        })
    }

    /// For each layer, whether it is of the type `other` and not `full_attention`. Where the config
    /// lists no types, `usual` decides.
    pub fn layers_of_type(
        &self,
        file: &SmallFile,
        settings: &Settings,
        other: &str,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let layers = settings.layers;
        let Some(types) = &self.layer_types else { return Ok((0..layers).map(usual).collect()) };
        if types.len() != layers {
            let problem =
                format_args!("layer_types has {} entries for {layers} layers", types.len());
            return Err(invalid(&file.path, problem));
        }
        let is_other = |name: &String| match name.as_str() {
            "full_attention" => Ok(false),
            name if name == other => Ok(true),
            name => Err(lacking(file, &format!("layer_types: {name}"))),
        };
        types.iter().map(is_other).collect()
    }

    /// The sliding window of each layer.
    pub fn windows(
        &self,
        file: &SmallFile,
        settings: &Settings,
        usually_slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let slide = self.layers_of_type(file, settings, "sliding_attention", usually_slides)?;
        if let Some(window) = settings.sliding_window
            && slide.contains(&true)
        {
            checks::check_sizes(file, &[("sliding_window", window)])?;
        }
        Ok(slide
            .into_iter()
            .map(|slides| if slides { settings.sliding_window } else { None })
            .collect())
    }
}

pub fn check_heads(
    file: &SmallFile,
    heads: usize,
    key_value_heads: usize,
    head_dim: usize,
) -> Result<()> {
    checks::check_sizes(
        file,
        &[
            ("num_key_value_heads", key_value_heads),
            ("head_dim", head_dim),
            ("num_attention_heads × head_dim", heads.saturating_mul(head_dim)),
        ],
    )?;
    checks::check_multiple(
        file,
        ("num_attention_heads", heads),
        ("num_key_value_heads", key_value_heads),
    )?;
    checks::check_multiple(file, ("head_dim", head_dim), ("a rotary pair", 2))
}

impl Settings {
    /// Attention of these sizes, with no options.
    pub fn attention(&self) -> AttentionSettings {
        AttentionSettings {
            width: self.hidden_size,
            heads: self.num_attention_heads,
            key_value_heads: self.num_key_value_heads,
            head_size: self.head_dim,
            dropout: self.attention_dropout,
            ..AttentionSettings::default()
        }
    }

    pub fn mlp(&self, bias: bool, names: MlpNames, layers: &Layers<'_>) -> Result<GatedMlp> {
        GatedMlp::new(
            [self.hidden_size, self.intermediate_size],
            bias,
            self.activation,
            names,
            layers,
        )
    }

    /// That of a block, which has `experts` or else is dense.
    pub fn feed_forward(
        &self,
        experts: Option<MixtureSettings>,
        bias: bool,
        names: MlpNames,
        layers: &Layers<'_>,
    ) -> Result<FeedForward> {
        Ok(match experts {
            Some(settings) => FeedForward::Sparse(
                Mixture::new(self.hidden_size, self.activation, settings, layers)?.into(),
            ),
            None => FeedForward::Dense(self.mlp(bias, names, layers)?),
        })
    }

    /// How many more parameters a block has with these experts than with a dense layer.
    pub fn gain_by(&self, MixtureSettings { experts, shared_inner, .. }: MixtureSettings) -> f64 {
        let wider = shared_inner.unwrap_or(0) as f64 - self.intermediate_size as f64;
        experts.parameters(self.hidden_size) + 3.0 * wider * self.hidden_size as f64
    }

    /// The keys and values of a token in one layer.
    pub fn cache_width(&self) -> usize {
        2 * self.num_key_value_heads * self.head_dim
    }
}
