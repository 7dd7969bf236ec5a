//! Which format each tensor of a GGUF file gets.

use rushlight_gguf::Format;

/// The precision of an exported model's matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are their usual names")]
pub enum Quant {
    /// Half precision.
    F16,
    /// Half precision with the range of f32.
    BF16,
    /// 8.5 bits for each weight.
    Q8_0,
    /// About 4.8 bits: llama.cpp's usual mixture of four and six.
    Q4_K_M,
}

/// llama.cpp wants these in f32, like all vectors.
const WIDE: [&str; 5] = [
    "position_embd.weight",
    "shortconv.conv.weight",
    "ssm_conv1d.weight",
    "ffn_gate_inp.weight",
    ".bias",
];

impl Quant {
    /// `general.file_type`.
    pub(super) fn file_type(self) -> usize {
        match self {
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Q4_K_M => 15,
            Self::BF16 => 32,
        }
    }

    /// The format of the tensor `name`, in a file that has all of `names` in the order of the blocks.
    pub(super) fn format(self, name: &str, shape: &[usize], names: &[&str]) -> Format {
        let choices: &[Format] = match self {
            _ if shape.len() == 1 || WIDE.iter().any(|end| name.ends_with(end)) => &[Format::F32],
            Self::BF16 => &[Format::BF16],
            _ if name.starts_with("per_layer_model_proj") => &[],
            Self::F16 => &[],
            Self::Q8_0 => &[Format::Q8_0],
            Self::Q4_K_M if is_sensitive(name, names) => &[Format::Q6_K, Format::Q8_0],
            Self::Q4_K_M => &[Format::Q4_K, Format::Q5_0],
        };
        let fits = |format: &Format| shape[shape.len() - 1].is_multiple_of(format.block());
        choices.iter().copied().find(fits).unwrap_or(Format::F16)
    }
}

/// Those are the head, and half of the layers that make values or end a block: the first and last
/// eighth, and each third one between.
fn is_sensitive(name: &str, names: &[&str]) -> bool {
    let kinds = ["attn_v.weight", "attn_qkv.weight", "ffn_down.weight", "ffn_down_exps.weight"];
    let Some(kind) = kinds.into_iter().find(|kind| name.ends_with(kind)) else {
        let is_tied = !names.contains(&"output.weight");
        return name == "output.weight" || (is_tied && name.ends_with("token_embd.weight"));
    };
    let alike = Vec::from_iter(names.iter().filter(|other| other.ends_with(kind)));
    let (number, count) = (alike.iter().take_while(|other| ***other != name).count(), alike.len());
    !(count / 8..7 * count / 8).contains(&number) || (number - count / 8) % 3 == 2
}
