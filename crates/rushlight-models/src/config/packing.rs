//! Whether a model's weights are held in four bits.

use serde::Deserialize;

/// How the linear layers of a model's blocks are held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    Dense,
    /// In four bits, to which they are rounded as they load.
    Rounded,
    /// As bitsandbytes has stored each.
    Stored,
}

/// A config's `quantization_config`. All else that decides a weight's values is stored beside it.
#[derive(Deserialize)]
pub(super) struct Quantization {
    quant_method: Option<String>,
    load_in_4bit: Option<bool>,
}

impl Quantization {
    /// The first files of bitsandbytes name no method.
    pub fn is_supported(&self) -> bool {
        self.quant_method.as_deref().is_none_or(|method| method == "bitsandbytes")
            && self.load_in_4bit == Some(true)
    }
}
