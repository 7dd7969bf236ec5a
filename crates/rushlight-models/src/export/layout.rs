//! How llama.cpp wants a family's settings and weights.

use rushlight_gguf::Value;

use crate::layers::DeltaNetSettings;

/// The end of a module's path here, and its name in GGUF. The first that fits counts.
const NAMES: [(&str, &str); 60] = [
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.out_proj", "ssm_out"),
    ("in_proj_qkv", "attn_qkv"),
    ("in_proj_z", "attn_gate"),
    ("in_proj_a", "ssm_alpha"),
    ("in_proj_b", "ssm_beta"),
    ("sinks", "attn_sinks"),
    ("mlp.gate", "ffn_gate_inp"),
    ("router", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
    ("experts.gate_up_proj", GATE_AND_UP),
    ("experts.down_proj", "ffn_down_exps"),
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("shared_expert.gate_proj", "ffn_gate_shexp"),
    ("shared_expert.up_proj", "ffn_up_shexp"),
    ("shared_expert.down_proj", "ffn_down_shexp"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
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

/// The same for the whole names of parameters that are no module's weight or bias.
const LOOSE_NAMES: [(&str, &str); 6] = [
    ("A_log", "ssm_a"),
    ("dt_bias", "ssm_dt.bias"),
    ("gate_up_proj_bias", "ffn_gate_up_exps.bias"),
    ("down_proj_bias", "ffn_down_exps.bias"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("per_expert_scale", "ffn_down_exps.scale"),
];
const GATE_AND_UP: &str = "ffn_gate_up_exps";

/// Which stretchings of rotary positions an architecture of llama.cpp has, beyond the linear one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ropes {
    /// A factor for each pair.
    pub by_pair: bool,
    pub long: bool,
    pub yarn: bool,
    /// YaRN that blends other pairs than the usual ones.
    pub own_blend: bool,
    /// Whether it stands for YaRN without `truncate` too, as in the files that its makers publish.
    pub rounds_blend: bool,
    /// Whether positions have three axes.
    pub three_axes: bool,
}

impl Ropes {
    pub const YARN: Self = Self {
        by_pair: false,
        long: false,
        yarn: true,
        own_blend: false,
        rounds_blend: false,
        three_axes: false,
    };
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
    /// Whether the experts' gates alternate with what they gate, and do not come first.
    pub(crate) alternates_gates: bool,
    /// Whether those stay in one tensor with what they gate.
    pub(crate) joins_gates: bool,
    pub(crate) delta_net: Option<DeltaNetSettings>,
}

impl GgufLayout {
    /// Replaces any value that `key` has.
    pub(crate) fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.retain(|(other, _)| *other != key);
        self.keys.push((key, value.into()));
    }

    /// What GGUF calls a parameter or its two halves, if llama.cpp has a place for it.
    pub(super) fn names_of(&self, parameter: &str) -> Option<Vec<String>> {
        let name = self.name(parameter)?;
        if !name.contains(GATE_AND_UP) || self.joins_gates {
            return Some(vec![name]);
        }
        Some(["ffn_gate_exps", "ffn_up_exps"].map(|half| name.replace(GATE_AND_UP, half)).into())
    }

    fn name(&self, parameter: &str) -> Option<String> {
        let (module, part) = match parameter.rsplit_once('.')? {
            (module, "bias") if self.takes_biases => (module, "bias"),
            (module, "weight") => (module, "weight"),
            _ => (parameter, "weight"),
        };
        let dotted = format!(".{module}");
        let fits = |(end, _): &&(&str, &str)| dotted.ends_with(&format!(".{end}"));
        let own = match LOOSE_NAMES.iter().find(fits) {
            Some((_, whole)) => whole.to_string(),
            None => format!("{}.{part}", self.names.iter().chain(&NAMES).find(fits)?.1),
        };
        Some(match module.split('.').find_map(|name| name.parse::<usize>().ok()) {
            Some(block) => format!("blk.{block}.{own}"),
            None => own,
        })
    }
}
