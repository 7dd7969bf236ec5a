//! The settings that any architecture's config may have.

use rushlight::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::packing::Quantization;
use crate::checks::refuse_settings;
use crate::small_file::SmallFile;
use crate::{Architecture, ModelKind};

#[derive(Deserialize)]
pub(super) struct Common {
    pub model_type: Option<String>,
    pub dtype: Option<String>,
    pub torch_dtype: Option<String>,
    pub quantization_config: Option<Quantization>,
    auto_map: Option<Value>,
    is_causal: Option<bool>,
    pruned_heads: Option<Map<String, Value>>,
    per_layer_config: Option<Map<String, Value>>,
    add_cross_attention: Option<bool>,
}

impl Common {
    pub fn refuse_what_is_lacking(
        &self,
        file: &SmallFile,
        architecture: &dyn Architecture,
    ) -> Result<()> {
        let is_decoder = architecture.kind() == ModelKind::CausalLm;
        let has_entries = |map: &Option<Map<_, _>>| map.as_ref().is_some_and(|map| !map.is_empty());
        let is_open = |key| !architecture.accounts_for().contains(&key);
        refuse_settings(
            file,
            &[
                (
                    "quantization_config (other than FP8, the 4 bits of bitsandbytes, and experts in MXFP4)",
                    self.quantization_config.as_ref().is_some_and(|it| {
                        !it.is_supported()
                            || (it.is_mxfp4() && architecture.weight_map().experts.is_none())
                    }),
                ),
                ("auto_map (a model's own code)", self.auto_map.is_some() && is_open("auto_map")),
                (&format!("is_causal: {}", !is_decoder), self.is_causal == Some(!is_decoder)),
                ("add_cross_attention", self.add_cross_attention == Some(true)),
                ("pruned_heads", has_entries(&self.pruned_heads)),
                (
                    "per_layer_config",
                    has_entries(&self.per_layer_config) && is_open("per_layer_config"),
                ),
            ],
        )
    }
}
