//! Gemma 3: norms before and after each branch, and five layers with a window for each one without.

use std::sync::Arc;

use rushlight::nn::{Activation, Module};
use rushlight::{Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::decoder::{Blocks, Body, Decoder, Defaults, Ends, Settings, Stored};
use crate::checks::{activation, check_factors, check_sizes, refuse_settings};
use crate::export::{GgufLayout, Ropes};
use crate::layers::{
    Angles, Attention, AttentionSettings, GatedMlp, Layers, MlpNames, RmsForm, RmsNorm, Rope,
    RopeSettings, StoredRope,
};
use crate::small_file::SmallFile;
use crate::{Architecture, Pass, Tokens, WeightMap};

pub(super) const DEFAULTS: Defaults = Defaults {
    class: "Gemma3ForCausalLM",
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 26,
    num_attention_heads: 8,
    num_key_value_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-6,
    pad_token_id: Some(0),
    tie_word_embeddings: true,
    sliding_window: Some(4096),
};

/// What both generations have.
#[derive(Deserialize)]
struct Common {
    hidden_activation: Option<String>,
    final_logit_softcapping: Option<f64>,
}

pub(super) fn common_settings(
    file: &SmallFile,
    defaults: Defaults,
) -> Result<(Stored, Settings, Ends)> {
    let (mut stored, common): (Stored, Common) = (file.json()?, file.json()?);
    let name =
        stored.hidden_act.insert(common.hidden_activation.unwrap_or("gelu_pytorch_tanh".into()));
    activation(file, "hidden_activation", name)?;
    let settings = stored.checked(file, defaults)?;
    let final_logit_softcapping = common.final_logit_softcapping;
    check_factors(file, &[("final_logit_softcapping", final_logit_softcapping)])?;
    let embedding_multiplier = Some((settings.hidden_size as f64).sqrt());
    Ok((
        stored,
        settings,
        Ends { embedding_multiplier, final_logit_softcapping, ..Ends::default() },
    ))
}

/// What both generations tell llama.cpp, from the `ropes` of the layers without and with a window.
pub(super) fn common_gguf(
    architecture: &'static str,
    settings: &Settings,
    ends: Ends,
    ropes: &[RopeSettings; 2],
    known: Ropes,
) -> Result<GgufLayout, String> {
    let mut layout = settings.gguf(architecture, Activation::GeluTanh)?;
    layout.names = &[("post_attention_layernorm", "post_attention_norm")];
    layout.set("attention.sliding_window", settings.sliding_window.unwrap_or(0));
    layout.set("final_logit_softcapping", ends.final_logit_softcapping.unwrap_or(0.0));
    ropes[0].add_to(&mut layout, known)?;
    ropes[1].add_to_windowed(&mut layout)?;
    Ok(layout)
}

#[derive(Deserialize)]
struct Own {
    query_pre_attn_scalar: Option<f64>,
    sliding_window_pattern: Option<usize>,
    attn_logit_softcapping: Option<f64>,
    use_bidirectional_attention: Option<bool>,
    rope_theta: Option<f64>,
    rope_local_base_freq: Option<f64>,
    rope_scaling: Option<Map<String, Value>>,
}

#[derive(Serialize)]
struct Gemma3 {
    windows: Vec<Option<usize>>,
    /// Of the layers without a window, and of those with one.
    ropes: [RopeSettings; 2],
    attention_bias: bool,
    query_pre_attn_scalar: f64,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let ((stored, settings, ends), own) = (common_settings(file, DEFAULTS)?, file.json::<Own>()?);
    refuse_settings(
        file,
        &[
            // No published model has it, and `transformers` reads it but does not apply it.
            ("attn_logit_softcapping", own.attn_logit_softcapping.is_some()),
            ("use_bidirectional_attention", own.use_bidirectional_attention == Some(true)),
            ("sliding_window: null", settings.sliding_window.is_none()),
        ],
    )?;
    let period = own.sliding_window_pattern.unwrap_or(6);
    check_sizes(file, &[("sliding_window_pattern", period)])?;
    check_factors(file, &[("query_pre_attn_scalar", own.query_pre_attn_scalar)])?;

    let mut global = StoredRope::of_layers(file, "full_attention")?;
    global.own.extend(own.rope_scaling.unwrap_or_default());
    let local = StoredRope::of_layers(file, "sliding_attention")?;
    let checked = |rope: StoredRope<'_>, theta: f64| {
        rope.or("rope_theta", theta).checked(settings.head_dim, settings.max_position_embeddings)
    };
    let blocks = Gemma3 {
        windows: stored.windows(file, &settings, |layer| !(layer + 1).is_multiple_of(period))?,
        ropes: [
            checked(global, own.rope_theta.unwrap_or(1e6))?,
            checked(local, own.rope_local_base_freq.unwrap_or(1e4))?,
        ],
        attention_bias: stored.attention_bias == Some(true),
        query_pre_attn_scalar: own.query_pre_attn_scalar.unwrap_or(256.0),
    };
    Decoder { ends, class_stem: "Gemma3Text", ..Decoder::new(settings, blocks) }.finished()
}

impl Blocks for Gemma3 {
    fn context(&self) -> usize {
        self.ropes[0].context()
    }

    fn weight_map(&self, usual: WeightMap) -> WeightMap {
        WeightMap { outgrows_f16: true, ..usual }
    }

    fn gguf(&self, settings: &Settings, ends: Ends) -> Result<GgufLayout, String> {
        let mut layout = common_gguf("gemma3", settings, ends, &self.ropes, Ropes::default())?;
        let period = 1 + self.windows.iter().take_while(|window| window.is_some()).count();
        if (1..)
            .zip(&self.windows)
            .any(|(number, window)| (number % period == 0) != window.is_none())
        {
            return Err("layer_types that do not repeat".into());
        }
        layout.set("attention.sliding_window_pattern", period);
        // llama.cpp reads no such scalar, and knows that of the largest model by its depth.
        let assumed = if settings.layers == 62 {
            settings.hidden_size / settings.num_attention_heads
        } else {
            settings.head_dim
        };
        layout.query_factor = Some((assumed as f64 / self.query_pre_attn_scalar).sqrt() as f32);
        Ok(GgufLayout { norms_add_one: true, ..layout })
    }

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>> {
        let form = RmsForm { eps: settings.rms_norm_eps, adds_one: true };
        let norm = || layers.rms_norm_of(settings.hidden_size, form);
        let block = |&window: &Option<usize>| {
            let attention = AttentionSettings {
                qkv_bias: self.attention_bias,
                output_bias: self.attention_bias,
                head_norm: Some(form),
                window,
                scale: Some(self.query_pre_attn_scalar.powf(-0.5)),
                ..settings.attention()
            };
            Ok(Block {
                input_layernorm: norm()?,
                self_attn: Attention::new(attention, layers)?,
                post_attention_layernorm: norm()?,
                pre_feedforward_layernorm: norm()?,
                mlp: settings.mlp(false, MlpNames::USUAL, layers)?,
                post_feedforward_layernorm: norm()?,
            })
        };
        let blocks = self.windows.iter().map(block).collect::<Result<_>>()?;
        Ok(Box::new(Gemma3Body {
            layers: blocks,
            norm: norm()?,
            ropes: self.ropes.clone().map(Rope::scaled),
        }))
    }
}

#[derive(Module)]
struct Gemma3Body {
    layers: Vec<Block<Attention>>,
    norm: RmsNorm,
    #[module(skip)]
    ropes: [Rope; 2],
}

/// That of both generations, which differ in their attention.
#[derive(Module)]
pub(super) struct Block<A> {
    pub input_layernorm: RmsNorm,
    pub self_attn: A,
    pub post_attention_layernorm: RmsNorm,
    pub pre_feedforward_layernorm: RmsNorm,
    pub mlp: GatedMlp,
    pub post_feedforward_layernorm: RmsNorm,
}

impl Body for Gemma3Body {
    fn states(&self, mut x: Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let angles = self.ropes.each_ref().map(|rope| rope.angles(tokens));
        for block in &self.layers {
            let angles = &angles[usize::from(block.self_attn.has_window())];
            x = pass.block(|pass| block.forward(&x, tokens, angles, pass));
        }
        self.norm.forward(&tokens.scored(&x))
    }
}

impl Block<Attention> {
    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor {
        let mixed = self.self_attn.forward(&self.input_layernorm.forward(x), tokens, angles, pass);
        self.feed_forward(&self.add_mixed(x, &mixed), pass)
    }
}

impl<A> Block<A> {
    /// The states `x` with the result of attention.
    pub fn add_mixed(&self, x: &Tensor, mixed: &Tensor) -> Tensor {
        x + self.post_attention_layernorm.forward_wide(mixed)
    }

    /// The second half of a block without experts.
    pub fn feed_forward(&self, x: &Tensor, pass: &Pass<'_>) -> Tensor {
        pass.by_tiles(x, self.mlp.inner(), |x| self.add_fed(x, &self.fed(x)))
    }

    pub fn fed(&self, x: &Tensor) -> Tensor {
        self.mlp.forward(&self.pre_feedforward_layernorm.forward(x))
    }

    pub fn add_fed(&self, x: &Tensor, fed: &Tensor) -> Tensor {
        x + self.post_feedforward_layernorm.forward_wide(fed)
    }
}
