//! LFM2: most blocks mix their tokens by a gated short convolution, and the others by attention.

use std::sync::Arc;

use rushlight::nn::{Activation, Linear, Module};
use rushlight::{DType, Result, Tensor};
use serde::{Deserialize, Serialize};

use super::decoder::{
    Blocks, Body, Decoder, Defaults, Ends, RotaryBlock, RotaryBody, Settings, Stored, nullable,
};
use super::llama;
use crate::checks::{check_count, check_factors, check_sizes};
use crate::export::{GgufLayout, Ropes};
use crate::layers::{
    Angles, Attention, AttentionSettings, GatedMlp, Layers, MlpNames, RmsForm, RmsNorm, Rope,
    RopeSettings, ShortConv, StoredRope,
};
use crate::small_file::SmallFile;
use crate::{Architecture, Pass, Tokens, WeightMap};

const DEFAULTS: Defaults = Defaults {
    class: "Lfm2ForCausalLM",
    vocab_size: 65_536,
    hidden_size: 2560,
    intermediate_size: 12_288,
    num_key_value_heads: Some(8),
    max_position_embeddings: 128_000,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(0),
    tie_word_embeddings: true,
    ..llama::DEFAULTS
};
const MLP: MlpNames = MlpNames { apart: ["w1", "w3", "w2"], joined: None };

const LORA_TARGETS: [&str; 8] =
    ["in_proj", "out_proj", "w1", "w2", "w3", "q_proj", "k_proj", "v_proj"];

#[derive(Deserialize)]
struct Own {
    norm_eps: Option<f64>,
    tie_embedding: Option<bool>,
    block_ff_dim: Option<usize>,
    block_auto_adjust_ff_dim: Option<bool>,
    #[serde(default, deserialize_with = "nullable")]
    block_ffn_dim_multiplier: Option<Option<f64>>,
    block_multiple_of: Option<usize>,
    conv_bias: Option<bool>,
    #[serde(rename = "conv_L_cache")]
    taps: Option<usize>,
    full_attn_idxs: Option<Vec<usize>>,
}

#[derive(Serialize)]
struct Lfm2 {
    /// For each layer.
    convolves: Vec<bool>,
    taps: usize,
    conv_bias: bool,
    rope: RopeSettings,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (mut stored, own): (Stored, Own) = (file.json()?, file.json()?);
    stored.intermediate_size = Some(own.inner(file, stored.intermediate_size)?);
    stored.tie_word_embeddings = own.tie_embedding.or(stored.tie_word_embeddings);
    (stored.rms_norm_eps, stored.hidden_act, stored.attention_dropout) = (own.norm_eps, None, None);
    let settings = stored.checked(file, DEFAULTS)?;
    let convolves = |layer| own.full_attn_idxs.as_ref().is_some_and(|it| !it.contains(&layer));
    let rope = StoredRope::of_all_layers(file)?.or("rope_theta", 1_000_000.0);
    let blocks = Lfm2 {
        convolves: stored.layers_of_type(file, &settings, "conv", convolves)?,
        taps: own.taps.unwrap_or(3),
        conv_bias: own.conv_bias == Some(true),
        rope: rope.checked(settings.head_dim, settings.max_position_embeddings)?,
    };
    check_count(file, ("conv_L_cache", blocks.taps), ShortConv::MOST_TAPS)?;
    Decoder { classifies_texts: false, ..Decoder::new(settings, blocks) }.finished()
}

impl Own {
    /// The width within the feed-forward layers.
    fn inner(&self, file: &SmallFile, intermediate_size: Option<usize>) -> Result<usize> {
        let stated = self.block_ff_dim.or(intermediate_size).unwrap_or(DEFAULTS.intermediate_size);
        let multiplier = self.block_ffn_dim_multiplier.unwrap_or(Some(1.0));
        let step = self.block_multiple_of.unwrap_or(256);
        check_sizes(file, &[("block_ff_dim", stated), ("block_multiple_of", step)])?;
        check_factors(file, &[("block_ffn_dim_multiplier", multiplier)])?;
        let adjusted = 2 * stated / 3;
        Ok(match multiplier {
            _ if self.block_auto_adjust_ff_dim == Some(false) => stated,
            Some(multiplier) => {
                ((multiplier * adjusted as f64) as u32 as usize).next_multiple_of(step)
            }
            None => adjusted,
        })
    }
}

impl Blocks for Lfm2 {
    fn context(&self) -> usize {
        self.rope.context()
    }

    fn cache_widths(&self, settings: &Settings) -> Vec<usize> {
        let width =
            |&convolves| if convolves { settings.hidden_size } else { settings.cache_width() };
        self.convolves.iter().map(width).collect()
    }

    fn gguf(&self, settings: &Settings, _: Ends) -> Result<GgufLayout, String> {
        let mut layout = settings.gguf("lfm2", Activation::Silu)?;
        settings.check_heads_split_width()?;
        layout.names = &[
            ("self_attn.out_proj", "attn_output"),
            ("q_layernorm", "attn_q_norm"),
            ("k_layernorm", "attn_k_norm"),
            ("w1", "ffn_gate"),
            ("w2", "ffn_down"),
            ("w3", "ffn_up"),
        ];
        let heads = self
            .convolves
            .iter()
            .map(|&convolves| if convolves { 0 } else { settings.num_key_value_heads });
        layout.set("attention.head_count_kv", rushlight_gguf::Value::from_iter(heads));
        layout.set("shortconv.l_cache", self.taps);
        self.rope.add_to(&mut layout, Ropes::YARN)?;
        Ok(layout)
    }

    fn weight_map(&self, usual: WeightMap) -> WeightMap {
        let map = WeightMap { lora_targets: &LORA_TARGETS, ..usual };
        if !self.convolves.contains(&true) {
            map.without_targets(&["in_proj"])
        } else if !self.convolves.contains(&false) {
            map.without_targets(&["q_proj", "k_proj", "v_proj"])
        } else {
            map
        }
    }

    fn defining_layers(&self, settings: &Settings) -> Vec<(&'static str, usize)> {
        vec![("feed_forward.w1", settings.intermediate_size)]
    }

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>> {
        let (width, eps, bias) = (settings.hidden_size, settings.rms_norm_eps, self.conv_bias);
        let attention = || {
            let head_norm = Some(RmsForm { eps, adds_one: false });
            let attention =
                Attention::new(AttentionSettings { head_norm, ..settings.attention() }, layers);
            attention.map(|it| it.named(["out_proj", "q_layernorm", "k_layernorm"]))
        };
        let convolution = || {
            Result::Ok(GatedConv {
                conv: ShortConv::new(width, self.taps, bias, layers)?,
                in_proj: layers.linear(width, 3 * width, bias)?,
                out_proj: layers.linear(width, width, bias)?,
            })
        };
        let block = |&convolves: &bool| {
            Ok(Block {
                self_attn: (!convolves).then(attention).transpose()?,
                conv: convolves.then(convolution).transpose()?,
                feed_forward: settings.mlp(false, MLP, layers)?,
                operator_norm: layers.rms_norm(width, eps)?,
                ffn_norm: layers.rms_norm(width, eps)?,
            })
        };
        Ok(Box::new(RotaryBody {
            layers: self.convolves.iter().map(block).collect::<Result<_>>()?,
            norm: layers.rms_norm(width, eps)?,
            rope: Rope::scaled(self.rope.clone()),
        }))
    }
}

/// It has one of the first two.
#[derive(Module)]
struct Block {
    self_attn: Option<Attention>,
    conv: Option<GatedConv>,
    feed_forward: GatedMlp,
    operator_norm: RmsNorm,
    ffn_norm: RmsNorm,
}

#[derive(Module)]
struct GatedConv {
    conv: ShortConv,
    in_proj: Linear,
    out_proj: Linear,
}

impl RotaryBlock for Block {
    // Despite its name, it comes last.
    const LAST_NORM: &'static str = "embedding_norm";

    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor {
        let normed = self.operator_norm.forward(x);
        let mixed = match (&self.self_attn, &self.conv) {
            (Some(attention), _) => attention.forward(&normed, tokens, angles, pass),
            (None, conv) => {
                conv.as_ref().expect("it has one of the two").forward(&normed, tokens, pass)
            }
        };
        let fed = |x: &Tensor| x + self.feed_forward.forward(&self.ffn_norm.forward(x));
        pass.by_tiles(&(x + mixed), self.feed_forward.inner(), fed)
    }
}

impl GatedConv {
    fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let parts = self.in_proj.forward(x).chunk(3, 1);
        let [before, after, x] = [0, 1, 2].map(|part| &parts[part]);
        self.out_proj
            .forward(&(after.to(DType::F32) * self.conv.forward(&(before * x), tokens, pass)))
    }
}
