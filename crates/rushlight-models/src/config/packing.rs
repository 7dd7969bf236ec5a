//! Whether a model's weights are held in four or eight bits, and how they may be stored.

use serde::Deserialize;
use serde_json::{Map, Value};

/// How the linear layers of a model's blocks are held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    Dense,
    /// In four bits, to which they are rounded as they load.
    Rounded,
    /// As bitsandbytes has stored each.
    Stored,
}

/// See [`ModelConfig::fp8_layers`](crate::ModelConfig::fp8_layers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fp8Layers {
    /// All stay as they are.
    None,
    /// Those whose products gain by it.
    Large,
    /// All whose sizes allow it.
    All,
}

impl Fp8Layers {
    /// Whether a matrix of this shape is among them. With a few thousand rows, a large one
    /// has the reuse that any product in fp8 needs.
    pub(crate) fn include(self, [outputs, inputs]: [usize; 2]) -> bool {
        let is_large = || outputs.saturating_mul(inputs) / (outputs + inputs) >= 768;
        outputs.min(inputs) > 0
            && (outputs | inputs).is_multiple_of(16)
            && (self == Self::All || (self == Self::Large && is_large()))
    }
}

impl Packing {
    /// Weights in FP8 are widened as they load.
    pub(super) fn of(stored: Option<&Quantization>) -> Self {
        if stored.is_some_and(Quantization::has_four_bits) { Self::Stored } else { Self::Dense }
    }
}

/// A config's `quantization_config`. All else that decides a weight's values is stored beside it.
#[derive(Deserialize)]
pub(super) struct Quantization {
    quant_method: Option<String>,
    load_in_4bit: Option<bool>,
    weight_block_size: Option<[usize; 2]>,
    /// These belong to `compressed-tensors`.
    format: Option<String>,
    config_groups: Option<Map<String, Value>>,
    transform_config: Option<Map<String, Value>>,
}

impl Quantization {
    pub fn is_supported(&self) -> bool {
        match self.quant_method.as_deref() {
            Some("fp8" | "mxfp4") => true,
            Some("compressed-tensors") => {
                let is_fp8 = |group: &Value| {
                    group["weights"]["type"] == "float" && group["weights"]["num_bits"] == 8
                };
                let is_float = match self.format.as_deref() {
                    Some("naive-quantized") => {
                        self.config_groups.as_ref().is_some_and(|all| all.values().all(is_fp8))
                    }
                    format => format == Some("float-quantized"),
                };
                is_float && self.transform_config.as_ref().is_none_or(Map::is_empty)
            }
            _ => self.has_four_bits(),
        }
    }

    pub fn is_mxfp4(&self) -> bool {
        self.quant_method.as_deref() == Some("mxfp4")
    }

    /// The first files of bitsandbytes name no method.
    fn has_four_bits(&self) -> bool {
        self.quant_method.as_deref().is_none_or(|method| method == "bitsandbytes")
            && self.load_in_4bit == Some(true)
    }

    pub fn block(&self) -> Option<[usize; 2]> {
        let mut groups = self.config_groups.iter().flat_map(Map::values);
        let of_group =
            |group: &Value| Deserialize::deserialize(&group["weights"]["block_structure"]).ok();
        self.weight_block_size.or_else(|| groups.find_map(of_group))
    }
}
