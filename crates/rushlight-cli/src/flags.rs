//! The flags and the kinds of number that commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rushlight::{DType, Device, Error, Result};
use rushlight_models::ModelFiles;

use crate::{output, progress};

#[derive(Args)]
pub struct ModelFlag {
    /// A Hugging Face folder, or a hub id such as distilbert/distilgpt2
    #[arg(long, value_name = "MODEL")]
    model: PathBuf,
}

impl ModelFlag {
    pub fn open(&self) -> Result<ModelFiles> {
        ModelFiles::open(&self.model, progress::download)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto, cpu, or cuda, wgpu, vulkan, metal, dx12 or gl with an optional :N; see `rushlight devices`
    #[arg(long, default_value = "auto", value_parser = device_name)]
    device: String,
    /// The type to compute in; auto is bf16 on CUDA devices that have it, and f32 elsewhere
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    dtype: Precision,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    Auto,
    F32,
    Bf16,
}

impl DeviceFlags {
    /// Opens the device, and says which it is and why it is not a GPU.
    pub fn open(&self) -> Result<(Device, DType)> {
        let device = Device::open(&self.device).map_err(|error| {
            let advice = "`rushlight devices` lists what is here, and --device cpu always works";
            Error::new(error.kind(), format!("{error}\n{advice}."))
        })?;
        let info = device.info();
        let dtype = match self.dtype {
            Precision::Auto => info.preferred_dtype(),
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        };
        output::note(format_args!("device: {} ({}), computing in {dtype}", info.id(), info.name()));
        for reason in device.passed_over() {
            output::note(format_args!("passed over a GPU: {reason}"));
        }
        Ok((device, dtype))
    }
}

/// Checks the name's form only: whether such a device exists is not a matter of usage.
fn device_name(text: &str) -> Result<String, &'static str> {
    const GPUS: [&str; 6] = ["cuda", "wgpu", "vulkan", "metal", "dx12", "gl"];
    let (backend, index) = text.split_once(':').unwrap_or((text, "0"));
    if matches!(text, "auto" | "cpu") || (GPUS.contains(&backend) && index.parse::<usize>().is_ok())
    {
        Ok(text.to_owned())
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

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    non_negative(text)
        .ok()
        .filter(|&value| value < 1.0)
        .ok_or("expected a number from 0 to below 1")
}
