//! The flags and the kinds of number that commands share.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use rushlight::nn::Lora;
use rushlight::{DType, Device, Error, ErrorKind, Result};
use rushlight_models::ModelFiles;

use crate::{output, progress};

#[derive(Args)]
pub struct ModelFlag {
    /// A Hugging Face folder, or a hub id such as distilbert/distilgpt2
    #[arg(long, value_name = "MODEL")]
    model: PathBuf,
    /// Round the linear layers of the model's blocks to NF4 as they load, to save memory
    #[arg(long, value_enum)]
    bits: Option<Bits>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Bits {
    #[value(name = "4")]
    Four,
}

impl ModelFlag {
    pub fn open(&self) -> Result<ModelFiles> {
        open_model(&self.model)
    }

    pub fn four_bits(&self) -> bool {
        self.bits.is_some()
    }
}

pub fn open_model(name: &Path) -> Result<ModelFiles> {
    ModelFiles::open(name, progress::download)
}

#[derive(Args)]
#[command(next_help_heading = "Saving memory")]
pub struct MemoryFlags {
    /// Train only LoRA adapters of this rank, such as 8
    #[arg(long, value_name = "RANK", value_parser = positive)]
    lora: Option<usize>,
    /// An adapter's output is scaled by alpha / rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = non_negative, requires = "lora")]
    lora_alpha: Option<f64>,
    /// The dropout rate on an adapter's input [default: 0]
    #[arg(long, value_name = "P", value_parser = fraction, requires = "lora")]
    lora_dropout: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: all-linear, which is every linear layer but the head]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "lora")]
    lora_targets: Vec<String>,
    /// Hold the frozen linear layers in NF4, which takes a quarter of their memory in bf16 (QLoRA)
    #[arg(long, value_enum, requires = "lora")]
    bits: Option<Bits>,
    /// Compute activations again in the backward pass [default: in as many blocks as the memory makes necessary]
    #[arg(long)]
    recompute: bool,
    /// Keep all activations
    #[arg(long, conflicts_with = "recompute")]
    no_recompute: bool,
}

impl MemoryFlags {
    pub fn lora(&self) -> Option<Lora> {
        let mut lora = Lora::new(self.lora?);
        self.adjust(&mut lora);
        Some(lora)
    }

    pub fn adjusts_lora(&self) -> bool {
        self.lora_alpha.is_some() || self.lora_dropout.is_some() || !self.lora_targets.is_empty()
    }

    /// Sets what the flags say of `lora`, beside its rank.
    pub fn adjust(&self, lora: &mut Lora) {
        if let Some(alpha) = self.lora_alpha {
            *lora = lora.clone().alpha(alpha);
        }
        lora.dropout = self.lora_dropout.unwrap_or(lora.dropout);
        match &self.lora_targets[..] {
            [] => {}
            // This is `peft`'s name for the default.
            [all] if all.trim() == "all-linear" => lora.targets.clear(),
            names => lora.targets = names.iter().map(|name| name.trim().to_owned()).collect(),
        }
    }

    pub fn four_bits(&self) -> bool {
        self.bits.is_some()
    }

    pub fn recompute(&self) -> Option<bool> {
        (self.recompute || self.no_recompute).then_some(self.recompute)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags<const TAKES_LIST: bool = false> {
    /// auto, cpu, or cuda, wgpu, vulkan, metal, dx12 or gl with an optional :N, and for train a list such as cuda:0,cuda:1; see `rushlight devices`
    #[arg(long, default_value = "auto", value_parser = device_names::<TAKES_LIST>)]
    device: String,
    /// The type to compute in; auto is bf16 on CUDA devices that have it, f16 on those such as the T4, and f32 elsewhere; fp8 trains large models faster on GPUs such as the H100 [default: auto]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,
    /// The most that the process takes on the device, as its driver counts it, in 10⁹ bytes [default: what is free]
    #[arg(long, value_name = "GB", value_parser = gigabytes)]
    memory: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Precision {
    Auto,
    F32,
    Bf16,
    F16,
    Fp8,
}

impl DeviceFlags {
    pub fn open(&self) -> Result<(Device, DType)> {
        if self.is_fp8() {
            let message = "--dtype fp8 is only for training; use --dtype bf16";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (device, dtype) = self.open_to_train()?;
        if let Some(bytes) = self.memory {
            device.limit_memory(bytes);
        }
        Ok((device, dtype))
    }

    /// It leaves `--memory` to the run's plan.
    pub fn open_to_train(&self) -> Result<(Device, DType)> {
        let device = open_device(&self.device)?;
        let dtype = self.dtype().unwrap_or(device.info().fastest_dtype());
        announce(&device, &self.precision(dtype));
        Ok((device, dtype))
    }
}

/// Says which device it is, what it computes in, and why it is not a GPU.
pub fn announce(device: &Device, precision: &str) {
    let (id, name) = (device.info().id(), device.info().name());
    output::note(format_args!("device: {id} ({name}), computing in {precision}"));
    for reason in device.passed_over() {
        output::note(format_args!("passed over a GPU: {reason}"));
    }
}

pub fn open_device(name: &str) -> Result<Device> {
    Device::open(name).map_err(|error| {
        let advice = "`rushlight devices` lists what is here, and --device cpu always works";
        Error::new(error.kind(), format!("{error}\n{advice}."))
    })
}

impl<const TAKES_LIST: bool> DeviceFlags<TAKES_LIST> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.device.split(',')
    }

    pub fn memory(&self) -> Option<u64> {
        self.memory
    }

    pub fn is_fp8(&self) -> bool {
        self.dtype == Some(Precision::Fp8)
    }

    /// What to call the precision of a step in `dtype`.
    pub fn precision(&self, dtype: DType) -> String {
        if self.is_fp8() { "fp8".into() } else { dtype.to_string() }
    }

    /// Whether `--dtype` was given, if only as `auto`.
    pub fn has_dtype(&self) -> bool {
        self.dtype.is_some()
    }

    /// The type to compute in, unless that is left to the device.
    pub fn dtype(&self) -> Option<DType> {
        match self.dtype? {
            Precision::Auto => None,
            Precision::F32 => Some(DType::F32),
            Precision::F16 => Some(DType::F16),
            Precision::Bf16 | Precision::Fp8 => Some(DType::BF16),
        }
    }
}

fn device_names<const TAKES_LIST: bool>(text: &str) -> Result<String, &'static str> {
    if text.contains(',') && !TAKES_LIST {
        return Err("this command takes one device");
    }
    text.split(',').try_for_each(device_name).map(|()| text.to_owned())
}

/// Checks the name's form only: whether such a device exists is not a matter of usage.
fn device_name(text: &str) -> Result<(), &'static str> {
    const GPUS: [&str; 6] = ["cuda", "wgpu", "vulkan", "metal", "dx12", "gl"];
    let (backend, index) = text.split_once(':').unwrap_or((text, "0"));
    if matches!(text, "auto" | "cpu") || (GPUS.contains(&backend) && index.parse::<usize>().is_ok())
    {
        Ok(())
    } else {
        Err("expected auto, cpu, or cuda, wgpu, vulkan, metal, dx12 or gl with an optional :N")
    }
}

pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number from 1 up")
}

pub fn non_negative(text: &str) -> Result<f64, &'static str> {
    let range = 0.0..=f64::from(f32::MAX);
    text.parse()
        .ok()
        .filter(|value| range.contains(value))
        .ok_or("expected a finite number from 0 up")
}

fn gigabytes(text: &str) -> Result<u64, &'static str> {
    let bytes = non_negative(text).map(|gigabytes| (gigabytes * 1e9).round() as u64);
    bytes
        .ok()
        .filter(|&bytes| bytes > 0)
        .ok_or("expected a number of gigabytes above 0, such as 7.5")
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    non_negative(text)
        .ok()
        .filter(|&value| value < 1.0)
        .ok_or("expected a number from 0 to below 1")
}

pub fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&value| value > 0.0 && value <= 1.0)
        .ok_or("expected a number above 0, up to 1")
}

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
