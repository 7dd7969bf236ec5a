//! Llama, whose blocks its closest relatives share.

use std::sync::Arc;

use rushlight::nn::{Activation, Dropout, Module, Visitor};
use rushlight::{DType, Result, Tensor};
use serde::Serialize;

use super::decoder::{
    Blocks, Body, Decoder, Defaults, Ends, RotaryBlock, RotaryBody, Settings, Stored,
};
use crate::export::{GgufLayout, Ropes};
use crate::layers::{
    Angles, Attention, AttentionSettings, ExpertSettings, FeedForward, Layers, MixtureSettings,
    MlpNames, RmsForm, RmsNorm, Rope, RopeSettings, StoredRope,
};
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles, Pass, Tokens, WeightMap};

pub(super) const DEFAULTS: Defaults = Defaults {
    class: "LlamaForCausalLM",
    vocab_size: 32_000,
    hidden_size: 4096,
    intermediate_size: 11_008,
    num_hidden_layers: 32,
    num_attention_heads: 32,
    num_key_value_heads: None,
    head_dim: None,
    max_position_embeddings: 2048,
    rms_norm_eps: 1e-6,
    pad_token_id: None,
    tie_word_embeddings: false,
    sliding_window: None,
};
pub(super) const GGUF: GgufForm = GgufForm {
    architecture: "llama",
    ropes: Ropes { by_pair: true, long: true, ..Ropes::YARN },
    interleaves_heads: true,
    takes_biases: true,
    has_windows: false,
    finish: |_, _, _, _| Ok(()),
};
const JOINED_TARGETS: [&str; 4] = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"];
const SPARSE_TARGETS: [&str; 8] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj", "gate_proj", "up_proj"];

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    without_windows(file, DEFAULTS)?.exported_as(GGUF).finished()
}

/// A model that has biases where its config asks for them.
pub(super) fn without_windows(file: &SmallFile, defaults: Defaults) -> Result<Decoder<Llama>> {
    let stored: Stored = file.json()?;
    let mut settings = stored.checked(file, defaults)?;
    settings.sliding_window = None;
    let windows = stored.windows(file, &settings, |_| false)?;
    let mut decoder = Llama::plain(settings, windows, StoredRope::of_all_layers(file)?)?;
    decoder.blocks.take_biases(&stored);
    Ok(decoder)
}

#[derive(Serialize)]
pub(super) struct Llama {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    /// The sliding window of each layer.
    pub windows: Vec<Option<usize>>,
    rope: RopeSettings,
    #[serde(skip_serializing_if = "Variations::are_none")]
    pub variations: Variations,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sparse: Option<Sparse>,
    /// A family without one is not exported.
    #[serde(skip)]
    gguf: Option<GgufForm>,
}

/// What llama.cpp calls a relative of Llama, and how it wants that stored.
#[derive(Clone, Copy)]
pub(super) struct GgufForm {
    pub architecture: &'static str,
    pub ropes: Ropes,
    /// Whether it turns neighbouring numbers of a head together, and not its halves.
    pub interleaves_heads: bool,
    pub takes_biases: bool,
    /// Without them, the file's context ends at the smallest window.
    pub has_windows: bool,
    /// Adds the keys that only this family has. An error names what llama.cpp lacks.
    pub finish: fn(&Llama, &Settings, Ends, &mut GgufLayout) -> Result<(), String>,
}

impl Decoder<Llama> {
    pub fn exported_as(mut self, form: GgufForm) -> Self {
        self.blocks.gguf = Some(form);
        self
    }
}

/// What the relatives with experts add.
#[derive(Serialize)]
pub(super) struct Sparse {
    pub mixture: MixtureSettings,
    /// Those that have no experts. They are never all.
    pub dense_layers: Vec<usize>,
    /// As in [`AttentionSettings`].
    pub has_sinks: bool,
    #[serde(skip)]
    pub files: ExpertFiles,
}

/// What single relatives add.
#[derive(Default, PartialEq, Serialize)]
pub(super) struct Variations {
    /// Whether queries, keys and values come from one layer, and so do the gate and what it gates.
    pub is_joined: bool,
    pub layers_without_angles: Vec<usize>,
    /// As in [`AttentionSettings`].
    pub attention_scale: Option<f64>,
    pub query_growth: Option<(f64, usize)>,
    /// These apply to each branch before it joins the residual sum.
    pub branch_multiplier: Option<f64>,
    pub branch_dropout: Option<f64>,
}

impl Variations {
    fn are_none(&self) -> bool {
        *self == Self::default()
    }
}

impl Llama {
    /// A model without biases or norms on its heads.
    pub fn plain(
        settings: Settings,
        windows: Vec<Option<usize>>,
        rope: StoredRope<'_>,
    ) -> Result<Decoder<Self>> {
        let rope = rope.checked(settings.head_dim, settings.max_position_embeddings)?;
        Ok(Decoder::new(settings, Self::new(windows, rope)))
    }

    pub fn new(windows: Vec<Option<usize>>, rope: RopeSettings) -> Self {
        let variations = Variations::default();
        Self {
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            windows,
            rope,
            variations,
            sparse: None,
            gguf: None,
        }
    }

    fn mixture_of(&self, layer: usize) -> Option<MixtureSettings> {
        self.sparse.as_ref().filter(|it| !it.dense_layers.contains(&layer)).map(|it| it.mixture)
    }

    pub fn take_biases(&mut self, stored: &Stored) {
        self.qkv_bias = stored.attention_bias == Some(true);
        (self.output_bias, self.mlp_bias) = (self.qkv_bias, stored.mlp_bias == Some(true));
    }
}

impl Blocks for Llama {
    fn context(&self) -> usize {
        self.rope.context()
    }

    fn gguf(&self, settings: &Settings, ends: Ends) -> Result<GgufLayout, String> {
        let form = self.gguf.ok_or("this model_type")?;
        let mut layout = settings.gguf(form.architecture, Activation::Silu)?;
        layout.interleaved_heads = form.interleaves_heads.then_some(settings.head_dim);
        layout.takes_biases = form.takes_biases;
        self.rope.add_to(&mut layout, form.ropes)?;
        if let Some(Sparse { mixture, dense_layers, .. }) = &self.sparse {
            if !dense_layers.is_empty() {
                return Err("layers without experts".into());
            }
            mixture.experts.add_to(&mut layout)?;
        }
        // A window changes nothing in a text that it spans.
        if !form.has_windows
            && let Some(&window) = self.windows.iter().flatten().min()
        {
            layout.context = layout.context.min(window);
        }
        (form.finish)(self, settings, ends, &mut layout)?;
        Ok(layout)
    }

    fn weight_map(&self, usual: WeightMap) -> WeightMap {
        match &self.sparse {
            Some(Sparse { dense_layers, files, .. }) => {
                let map = WeightMap { lora_targets: &SPARSE_TARGETS, ..usual }.with_experts(*files);
                if dense_layers.is_empty() {
                    map.without_targets(&["gate_proj", "up_proj"])
                } else {
                    map
                }
            }
            None if self.variations.is_joined => {
                WeightMap { lora_targets: &JOINED_TARGETS, ..usual }
            }
            None => usual,
        }
    }

    fn last_experts(&self, settings: &Settings) -> Option<(usize, String, ExpertSettings)> {
        let of_layer = |layer| {
            self.mixture_of(layer).map(|it| (layer, format!("{}.experts", it.names[0]), it.experts))
        };
        (0..settings.layers).rev().find_map(of_layer)
    }

    fn further_parameters(&self, settings: &Settings) -> f64 {
        (0..settings.layers)
            .filter_map(|layer| self.mixture_of(layer))
            .map(|it| settings.gain_by(it))
            .sum()
    }

    fn defining_layers(&self, settings: &Settings) -> Vec<(&'static str, usize)> {
        let queries = settings.num_attention_heads * settings.head_dim;
        let inner = settings.intermediate_size;
        if self.variations.is_joined {
            vec![
                ("self_attn.qkv_proj", queries + settings.cache_width()),
                ("mlp.gate_up_proj", 2 * inner),
            ]
        } else if self.mixture_of(settings.layers - 1).is_some() {
            vec![("self_attn.q_proj", queries)]
        } else {
            vec![("self_attn.q_proj", queries), ("mlp.up_proj", inner)]
        }
    }

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>> {
        let (eps, variations) = (settings.rms_norm_eps, &self.variations);
        let norm = || layers.rms_norm(settings.hidden_size, eps);
        let names =
            MlpNames { joined: variations.is_joined.then_some("gate_up_proj"), ..MlpNames::USUAL };
        let block = |(number, &window)| {
            let attention = AttentionSettings {
                qkv_bias: self.qkv_bias,
                output_bias: self.output_bias,
                is_joined: variations.is_joined,
                head_norm: self.qk_norm.then_some(RmsForm { eps, adds_one: false }),
                window,
                scale: variations.attention_scale,
                query_growth: variations.query_growth,
                ignores_angles: variations.layers_without_angles.contains(&number),
                has_sinks: self.sparse.as_ref().is_some_and(|it| it.has_sinks),
                ..settings.attention()
            };
            Ok(Block {
                input_layernorm: norm()?,
                self_attn: Attention::new(attention, layers)?,
                post_attention_layernorm: norm()?,
                mlp: settings.feed_forward(
                    self.mixture_of(number),
                    self.mlp_bias,
                    names,
                    layers,
                )?,
                multiplier: variations.branch_multiplier,
                dropout: variations.branch_dropout.map(|rate| layers.dropout(rate)),
            })
        };
        let blocks = self.windows.iter().enumerate().map(block).collect::<Result<_>>()?;
        Ok(Box::new(RotaryBody {
            layers: blocks,
            norm: norm()?,
            rope: Rope::scaled(self.rope.clone()),
        }))
    }
}

struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
    multiplier: Option<f64>,
    dropout: Option<Dropout>,
}

impl Module for Block {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.field("input_layernorm", &self.input_layernorm);
        visitor.field("self_attn", &self.self_attn);
        visitor.field("post_attention_layernorm", &self.post_attention_layernorm);
        self.mlp.visit_as_field(visitor);
        visitor.field("dropout", &self.dropout);
    }
}

impl RotaryBlock for Block {
    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor {
        let x = self.join(
            x,
            self.self_attn.forward(&self.input_layernorm.forward(x), tokens, angles, pass),
        );
        let join = |x: &Tensor, branch| self.join(x, branch);
        self.mlp.forward(&x, &self.post_attention_layernorm, tokens, pass, join)
    }
}

impl Block {
    /// Under autocast the branches are bf16, and adding them to `x` promotes them to f32.
    fn join(&self, x: &Tensor, mut branch: Tensor) -> Tensor {
        if let Some(dropout) = &self.dropout {
            branch = dropout.forward(&branch);
        }
        match self.multiplier {
            Some(multiplier) => x + branch.to(DType::F32) * multiplier,
            None => x + branch,
        }
    }
}
