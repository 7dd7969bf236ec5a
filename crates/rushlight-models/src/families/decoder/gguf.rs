//! The settings of Llama and its relatives in the terms of llama.cpp.

use rushlight::nn::Activation;

use super::Settings;
use crate::export::GgufLayout;
use crate::layers::ExpertSettings;

impl ExpertSettings {
    /// Adds its keys. An error names what llama.cpp lacks.
    pub(in crate::families) fn add_to(&self, layout: &mut GgufLayout) -> Result<(), String> {
        if !self.renormalizes {
            return Err("norm_topk_prob: false".into());
        }
        if self.bounded.is_some_and(|it| it != [1.702, 7.0]) {
            return Err("another swiglu_alpha or swiglu_limit than gpt-oss has".into());
        }
        layout.set("expert_count", self.count);
        layout.set("expert_used_count", self.chosen);
        layout.set("expert_feed_forward_length", self.inner);
        layout.alternates_gates = self.bounded.is_some();
        Ok(())
    }
}

impl Settings {
    /// The keys that all have. An error names what llama.cpp's `architecture`, which has only `activation`, lacks.
    pub fn gguf(
        &self,
        architecture: &'static str,
        activation: Activation,
    ) -> Result<GgufLayout, String> {
        if self.activation != activation {
            return Err(format!("the activation {} in this family", self.hidden_act));
        }
        let mut layout = GgufLayout { architecture, ..GgufLayout::default() };
        layout.set("feed_forward_length", self.intermediate_size);
        layout.set("attention.head_count", self.num_attention_heads);
        layout.set("attention.head_count_kv", self.num_key_value_heads);
        layout.set("attention.key_length", self.head_dim);
        layout.set("attention.value_length", self.head_dim);
        layout.set("attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        Ok(layout)
    }

    /// For an architecture of llama.cpp that works the size of a head out from the width.
    pub fn check_heads_split_width(&self) -> Result<(), String> {
        if self.num_attention_heads * self.head_dim != self.hidden_size {
            return Err(format!("the head_dim {} in this family", self.head_dim));
        }
        Ok(())
    }
}
