//! Qwen3.5: most blocks mix their tokens by the gated delta rule, and the others by gated attention. It may have experts.

use std::sync::Arc;

use rushlight::nn::{Activation, Module, Visitor};
use rushlight::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::decoder::{
    Blocks, Body, Decoder, Defaults, Ends, RotaryBlock, RotaryBody, Settings, Stored, StoredExperts,
};
use super::llama;
use crate::checks::{check_count, check_multiple, check_sizes, refuse_settings};
use crate::export::{GgufLayout, Ropes};
use crate::layers::{
    Angles, Attention, AttentionSettings, DeltaNet, DeltaNetSettings, ExpertSettings, FeedForward,
    Layers, MixtureSettings, MlpNames, RmsForm, RmsNorm, Rope, RopeSettings, ShortConv, StoredRope,
};
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles, Pass, Tokens, WeightMap};

const DEFAULTS: Defaults = Defaults {
    class: "Qwen3_5ForCausalLM",
    vocab_size: 248_320,
    intermediate_size: 12_288,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 32_768,
    ..llama::DEFAULTS
};
const WITH_EXPERTS: Defaults = Defaults {
    class: "Qwen3_5MoeForCausalLM",
    hidden_size: 2048,
    num_hidden_layers: 40,
    num_key_value_heads: Some(2),
    ..DEFAULTS
};
const LORA_TARGETS: [&str; 11] = [
    "in_proj_qkv",
    "in_proj_z",
    "out_proj",
    "gate_up_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
];
/// In generation, a thread holds a number for each element of a key.
const LARGEST_HEAD: usize = 256;

#[derive(Deserialize)]
struct Own {
    linear_conv_kernel_dim: Option<usize>,
    linear_key_head_dim: Option<usize>,
    linear_value_head_dim: Option<usize>,
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    full_attention_interval: Option<usize>,
    shared_expert_intermediate_size: Option<usize>,
}

#[derive(Serialize)]
struct Qwen35 {
    /// For each layer.
    is_linear: Vec<bool>,
    linear: DeltaNetSettings,
    attention_bias: bool,
    rope: RopeSettings,
    mixture: Option<MixtureSettings>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let decoder = file.json::<Own>()?.checked(file, DEFAULTS, None)?;
    Decoder { class_stem: "Qwen3_5Text", ..decoder }.finished()
}

pub(super) fn parse_with_experts(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (own, stored): (Own, StoredExperts) = (file.json()?, file.json()?);
    let experts = stored.checked(file, [256, 8], stored.moe_intermediate_size.unwrap_or(512))?;
    let shared = own.shared_expert_intermediate_size.unwrap_or(512);
    check_sizes(file, &[("shared_expert_intermediate_size", shared)])?;
    let mixture = MixtureSettings { shared_inner: Some(shared), ..experts.named(["mlp", "gate"]) };
    let decoder = own.checked(file, WITH_EXPERTS, Some(mixture))?;
    Decoder { class_stem: "Qwen3_5MoeText", classifies_texts: false, ..decoder }.finished()
}

impl Own {
    fn checked(
        &self,
        file: &SmallFile,
        defaults: Defaults,
        mixture: Option<MixtureSettings>,
    ) -> Result<Decoder<Qwen35>> {
        let stored: Stored = file.json()?;
        let settings = stored.checked(file, defaults)?;
        let interval = self.full_attention_interval.unwrap_or(4);
        let linear = DeltaNetSettings {
            key_heads: self.linear_num_key_heads.unwrap_or(16),
            key_size: self.linear_key_head_dim.unwrap_or(128),
            heads: self.linear_num_value_heads.unwrap_or(32),
            value_size: self.linear_value_head_dim.unwrap_or(128),
            taps: self.linear_conv_kernel_dim.unwrap_or(4),
        };
        let heads =
            [("linear_num_value_heads", linear.heads), ("linear_num_key_heads", linear.key_heads)];
        check_sizes(file, &[heads[0], heads[1], ("full_attention_interval", interval)])?;
        check_multiple(file, heads[0], heads[1])?;
        check_count(file, ("linear_key_head_dim", linear.key_size), LARGEST_HEAD)?;
        check_count(file, ("linear_value_head_dim", linear.value_size), LARGEST_HEAD)?;
        check_count(file, ("linear_conv_kernel_dim", linear.taps), ShortConv::MOST_TAPS)?;
        refuse_settings(file, &[("linear_conv_kernel_dim: 1", linear.taps == 1)])?;
        let is_usually_linear = |layer: usize| !(layer + 1).is_multiple_of(interval);
        // Its positions have three axes, which are the same for text.
        let rope = StoredRope::of_all_layers(file)?.or("partial_rotary_factor", 0.25);
        let blocks = Qwen35 {
            is_linear: stored.layers_of_type(
                file,
                &settings,
                "linear_attention",
                is_usually_linear,
            )?,
            linear,
            attention_bias: stored.attention_bias == Some(true),
            rope: rope.checked_partial(settings.head_dim, settings.max_position_embeddings)?,
            mixture,
        };
        Ok(Decoder::new(settings, blocks))
    }
}

impl Qwen35 {
    fn linear_layers(&self) -> usize {
        self.is_linear.iter().filter(|&&is_linear| is_linear).count()
    }
}

impl Blocks for Qwen35 {
    fn context(&self) -> usize {
        self.rope.context()
    }

    fn cache_widths(&self, settings: &Settings) -> Vec<usize> {
        vec![settings.cache_width(); settings.layers - self.linear_layers()]
    }

    fn state_sizes(&self) -> Vec<usize> {
        self.linear.state_sizes().repeat(self.linear_layers())
    }

    fn gguf(&self, settings: &Settings, _: Ends) -> Result<GgufLayout, String> {
        let DeltaNetSettings { key_heads, key_size, heads, value_size, taps } = self.linear;
        let interval = self.is_linear.iter().take_while(|&&is_linear| is_linear).count() + 1;
        if !(1..)
            .zip(&self.is_linear)
            .all(|(number, &is_linear)| is_linear == (number % interval != 0))
        {
            return Err("layer_types that do not repeat".into());
        }
        if key_size != value_size {
            return Err("another linear_value_head_dim than its linear_key_head_dim".into());
        }
        let mut layout = settings
            .gguf(if self.mixture.is_some() { "qwen35moe" } else { "qwen35" }, Activation::Silu)?;
        layout.names = &[("post_attention_layernorm", "post_attention_norm")];
        (layout.norms_add_one, layout.delta_net) = (true, Some(self.linear));
        self.rope.add_to(&mut layout, Ropes { three_axes: true, ..Ropes::YARN })?;
        layout.set("ssm.conv_kernel", taps);
        layout.set("ssm.state_size", key_size);
        layout.set("ssm.group_count", key_heads);
        layout.set("ssm.time_step_rank", heads);
        layout.set("ssm.inner_size", heads * value_size);
        layout.set("full_attention_interval", interval);
        if let Some(MixtureSettings { experts, shared_inner, .. }) = self.mixture {
            experts.add_to(&mut layout)?;
            layout.set("expert_shared_feed_forward_length", shared_inner.unwrap_or(0));
        }
        Ok(layout)
    }

    fn weight_map(&self, mut map: WeightMap) -> WeightMap {
        map.lora_targets = &LORA_TARGETS;
        if !self.is_linear.contains(&true) {
            map = map.without_targets(&["in_proj_qkv", "in_proj_z", "out_proj"]);
        }
        if !self.is_linear.contains(&false) {
            map = map.without_targets(&["q_proj", "k_proj", "v_proj", "o_proj"]);
        }
        // The layers that guess several tokens ahead, which some servers use.
        map.carried.push("mtp.".into());
        if self.mixture.is_some() {
            map.with_experts(ExpertFiles::Stacked)
        } else {
            map.without_targets(&["gate_up_proj"])
        }
    }

    fn defining_layers(&self, settings: &Settings) -> Vec<(&'static str, usize)> {
        let mixer = match self.is_linear.last() {
            Some(true) => ("linear_attn.in_proj_qkv", self.linear.channels()),
            _ => ("self_attn.q_proj", 2 * settings.num_attention_heads * settings.head_dim),
        };
        match self.mixture.and_then(|it| it.shared_inner) {
            Some(inner) => vec![mixer, ("mlp.shared_expert.up_proj", inner)],
            None => vec![mixer, ("mlp.up_proj", settings.intermediate_size)],
        }
    }

    fn last_experts(&self, settings: &Settings) -> Option<(usize, String, ExpertSettings)> {
        self.mixture.map(|it| (settings.layers - 1, "mlp.experts".into(), it.experts))
    }

    fn further_parameters(&self, settings: &Settings) -> f64 {
        let attention =
            2 * settings.num_attention_heads * settings.head_dim + settings.cache_width();
        let linear = self.linear.channels() + 2 * self.linear.widths()[2];
        self.linear_layers() as f64
            * (linear as f64 - attention as f64)
            * settings.hidden_size as f64
            + self.mixture.map_or(0.0, |it| settings.layers as f64 * settings.gain_by(it))
    }

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>> {
        let width = settings.hidden_size;
        let form = RmsForm { eps: settings.rms_norm_eps, adds_one: true };
        let attention = AttentionSettings {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            head_norm: Some(form),
            is_gated: true,
            ..settings.attention()
        };
        let block = |&is_linear: &bool| {
            let mixer = if is_linear {
                Mixer::Linear(DeltaNet::new(
                    width,
                    settings.activation,
                    form.eps,
                    self.linear,
                    layers,
                )?)
            } else {
                Mixer::Full(Attention::new(attention, layers)?)
            };
            Ok(Block {
                mixer,
                mlp: settings.feed_forward(self.mixture, false, MlpNames::USUAL, layers)?,
                input_layernorm: layers.rms_norm_of(width, form)?,
                post_attention_layernorm: layers.rms_norm_of(width, form)?,
            })
        };
        Ok(Box::new(RotaryBody {
            layers: self.is_linear.iter().map(block).collect::<Result<_>>()?,
            norm: layers.rms_norm_of(width, form)?,
            rope: Rope::scaled(self.rope.clone()),
        }))
    }
}

enum Mixer {
    Linear(DeltaNet),
    Full(Attention),
}

struct Block {
    mixer: Mixer,
    mlp: FeedForward,
    input_layernorm: RmsNorm,
    post_attention_layernorm: RmsNorm,
}

impl Module for Block {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        match &self.mixer {
            Mixer::Linear(layer) => visitor.field("linear_attn", layer),
            Mixer::Full(layer) => visitor.field("self_attn", layer),
        }
        self.mlp.visit_as_field(visitor);
        visitor.field("input_layernorm", &self.input_layernorm);
        visitor.field("post_attention_layernorm", &self.post_attention_layernorm);
    }
}

impl RotaryBlock for Block {
    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor {
        let normed = self.input_layernorm.forward(x);
        let mixed = match &self.mixer {
            Mixer::Linear(layer) => layer.forward(&normed, tokens, pass),
            Mixer::Full(layer) => layer.forward(&normed, tokens, angles, pass),
        };
        let join = |x: &Tensor, branch| x + branch;
        self.mlp.forward(&(x + mixed), &self.post_attention_layernorm, tokens, pass, join)
    }
}
