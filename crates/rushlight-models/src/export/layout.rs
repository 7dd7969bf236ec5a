//! How llama.cpp wants a family's settings and weights.

use rushlight_gguf::Value;

/// The end of a module's path here, and its name in GGUF. The first that fits counts.
const NAMES: [(&str, &str); 40] = [
    ("embed_tokens", "token_embd"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("lm_head", "output"),
    ("norm", "output_norm"),
    ("ln_f", "output_norm"),
    ("embedding_norm", "token_embd_norm"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("input_layernorm", "attn_norm"),
    ("operator_norm", "attn_norm"),
    ("ln_1", "attn_norm"),
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qkv_proj", "attn_qkv"),
    ("c_attn", "attn_qkv"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("o_proj", "attn_output"),
    ("attn.c_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("ffn_norm", "ffn_norm"),
    ("ln_2", "ffn_norm"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("gate_up_proj", "ffn_up"),
    ("c_fc", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("mlp.c_proj", "ffn_down"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale"),
    ("conv.conv", "shortconv.conv"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.out_proj", "shortconv.out_proj"),
];

/// Which stretchings of rotary positions an architecture of llama.cpp has, beyond the linear one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ropes {
    /// A factor for each pair.
    pub by_pair: bool,
    pub long: bool,
    pub yarn: bool,
    /// YaRN that blends other pairs than the usual ones.
    pub own_blend: bool,
}

/// Only the built-in families can make one.
#[derive(Default)]
pub struct GgufLayout {
    pub(crate) architecture: &'static str,
    /// The most tokens on which llama.cpp computes what Rushlight does.
    pub(crate) context: usize,
    /// Without the architecture's name before them.
    pub(crate) keys: Vec<(&'static str, Value)>,
    /// Vectors that follow from the settings.
    pub(crate) tables: Vec<(&'static str, Vec<f32>)>,
    /// These come before [`NAMES`].
    pub(crate) names: &'static [(&'static str, &'static str)],
    pub(crate) takes_biases: bool,
    /// The size of a head, if llama.cpp turns neighbouring numbers together, and not its halves.
    pub(crate) interleaved_heads: Option<usize>,
    /// Whether each norm scales by one plus its weight, which llama.cpp wants added.
    pub(crate) norms_add_one: bool,
    /// On the queries' norm, where llama.cpp scales the scores otherwise.
    pub(crate) query_factor: Option<f32>,
}

impl GgufLayout {
    /// Replaces any value that `key` has.
    pub(crate) fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.retain(|(other, _)| *other != key);
        self.keys.push((key, value.into()));
    }

    /// What GGUF calls a parameter, if llama.cpp has a place for it.
    pub(super) fn name(&self, parameter: &str) -> Option<String> {
        let (module, part) = match parameter.rsplit_once('.')? {
            (module, "bias") if self.takes_biases => (module, "bias"),
            (module, "weight") => (module, "weight"),
            _ => (parameter, "weight"),
        };
        let dotted = format!(".{module}");
        let (_, own) =
            self.names.iter().chain(&NAMES).find(|it| dotted.ends_with(&format!(".{}", it.0)))?;
        Some(match module.split('.').find_map(|name| name.parse::<usize>().ok()) {
            Some(block) => format!("blk.{block}.{own}.{part}"),
            None => format!("{own}.{part}"),
        })
    }
}
