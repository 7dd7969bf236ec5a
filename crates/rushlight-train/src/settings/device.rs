//! The settings that training shares with other commands: how it computes, and how it saves memory.

use clap::{Args, ValueEnum};
use rushlight::nn::Lora;
use rushlight::{DType, Device};
use serde::{Deserialize, Serialize};

use crate::parse::{fraction, gigabytes, non_negative, positive};

/// The ways to need less memory.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Saving memory")]
#[serde(default)]
#[non_exhaustive]
pub struct Fitting {
    /// Train only LoRA adapters of this rank, such as 8.
    #[arg(long, value_name = "RANK", value_parser = positive)]
    pub lora: Option<usize>,
    /// An adapter's output is scaled by alpha / rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = non_negative, requires = "lora")]
    pub lora_alpha: Option<f64>,
    /// The dropout rate on an adapter's input [default: 0]
    #[arg(long, value_name = "P", value_parser = fraction, requires = "lora")]
    pub lora_dropout: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: all-linear, which is every linear layer of the attention and the MLPs]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "lora")]
    pub lora_targets: Vec<String>,
    /// Hold the frozen linear layers in NF4, which takes a quarter of their memory in bf16 (QLoRA).
    #[arg(long, value_enum, requires = "lora")]
    pub bits: Option<Bits>,
    /// Compute activations again in the backward pass [default: in as many blocks as the memory makes necessary]
    #[arg(long)]
    pub recompute: bool,
    /// Keep all activations.
    #[arg(long, conflicts_with = "recompute")]
    pub no_recompute: bool,
}

/// The bits of a frozen weight.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[non_exhaustive]
pub enum Bits {
    /// NF4, with nested scales.
    #[value(name = "4")]
    #[serde(rename = "4")]
    Four,
}

impl Fitting {
    /// The adapters that these settings ask for.
    pub fn adapters(&self) -> Option<Lora> {
        let mut lora = Lora::new(self.lora?).dropout(self.lora_dropout.unwrap_or(0.0));
        if let Some(alpha) = self.lora_alpha {
            lora = lora.alpha(alpha);
        }
        let targets = Vec::from_iter(self.lora_targets.iter().map(|name| name.trim()));
        // This is `peft`'s name for the default.
        Some(if targets == ["all-linear"] { lora } else { lora.targets(targets) })
    }

    /// Whether to recompute, unless that is left to the plan.
    pub fn recomputes(&self) -> Option<bool> {
        (self.recompute || self.no_recompute).then_some(self.recompute)
    }
}

/// The type to compute in, and the memory to do it in.
#[derive(Args, Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Device")]
#[serde(default)]
#[non_exhaustive]
pub struct Computing {
    /// The type to compute in; auto is bf16 on CUDA devices that have it, f16 on those such as the T4, and f32 elsewhere; fp8 trains large models faster on GPUs such as the H100 [default: auto]
    #[arg(long, value_enum)]
    pub dtype: Option<Precision>,
    /// The most that the process takes on the device, as its driver counts it, in 10⁹ bytes [default: what is free]
    #[arg(long, value_name = "GB", value_parser = gigabytes)]
    pub memory: Option<f64>,
}

/// A type to compute in. Trained weights stay f32.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Precision {
    Auto,
    F32,
    Bf16,
    F16,
    Fp8,
}

impl From<DType> for Precision {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16,
            DType::F16 => Self::F16,
            _ => Self::F32,
        }
    }
}

impl Computing {
    /// The type to compute in, unless that is left to the device. Beside fp8 it is bf16.
    pub fn chosen_dtype(&self) -> Option<DType> {
        match self.dtype? {
            Precision::Auto => None,
            Precision::F32 => Some(DType::F32),
            Precision::F16 => Some(DType::F16),
            Precision::Bf16 | Precision::Fp8 => Some(DType::BF16),
        }
    }

    /// The type to compute in on `device`.
    pub fn dtype_on(&self, device: &Device) -> DType {
        self.chosen_dtype().unwrap_or_else(|| device.info().fastest_dtype())
    }

    /// Whether large products are in [fp8](rushlight::autocast_fp8).
    pub fn is_fp8(&self) -> bool {
        self.dtype == Some(Precision::Fp8)
    }

    /// What to call the precision of a step in `dtype`.
    pub fn precision(&self, dtype: DType) -> String {
        if self.is_fp8() { "fp8".into() } else { dtype.to_string() }
    }

    /// The limit on memory, in bytes.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory.map(|gigabytes| (gigabytes * 1e9).round() as u64)
    }
}
