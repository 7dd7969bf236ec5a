//! The flags that commands share.

use std::path::{Path, PathBuf};

use clap::Args;
use rushlight::{DType, Device, Error, ErrorKind, Result};
use rushlight_models::{GenerateSettings, ModelFiles};
use rushlight_train::{Bits, Computing, Sampling};

use crate::{output, progress};

#[derive(Args)]
pub struct ModelFlag {
    /// A Hugging Face folder, a hub id such as distilbert/distilgpt2, or a run's folder or checkpoint
    #[arg(long, value_name = "MODEL")]
    model: PathBuf,
    /// Round the linear layers of the model's blocks to NF4 as they load, to save memory
    #[arg(long, value_enum)]
    bits: Option<Bits>,
}

impl ModelFlag {
    pub fn open(&self) -> Result<ModelFiles> {
        open_model(&self.model)
    }

    pub fn four_bits(&self) -> bool {
        self.bits.is_some()
    }
}

/// For the commands that have no other use for a seed, unlike `train`.
#[derive(Args)]
pub struct WritingFlags {
    #[command(flatten)]
    pub sampling: Sampling,
    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Writing")]
    pub seed: u64,
}

impl WritingFlags {
    /// `defaults` with what these say, but for the stop strings.
    pub fn over(&self, mut defaults: GenerateSettings) -> GenerateSettings {
        defaults.seed = self.seed;
        self.sampling.over(defaults)
    }
}

pub fn open_model(name: &Path) -> Result<ModelFiles> {
    ModelFiles::open(name, progress::download)
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceNames<const TAKES_LIST: bool> {
    /// auto, cpu, or cuda, wgpu, vulkan, metal, dx12 or gl with an optional :N, and for train a list such as cuda:0,cuda:1; see `rushlight devices`
    #[arg(long, default_value = "auto", value_parser = device_names::<TAKES_LIST>)]
    device: String,
}

impl DeviceNames<true> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.device.split(',')
    }
}

#[derive(Args)]
pub struct DeviceFlags {
    #[command(flatten)]
    name: DeviceNames<false>,
    #[command(flatten)]
    pub computing: Computing,
}

impl DeviceFlags {
    pub fn open(&self) -> Result<(Device, DType)> {
        if self.computing.is_fp8() {
            let message = "--dtype fp8 is only for training; use --dtype bf16";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (device, dtype) = self.open_to_train()?;
        if let Some(bytes) = self.computing.memory_bytes() {
            device.limit_memory(bytes);
        }
        Ok((device, dtype))
    }

    /// It leaves `--memory` to the run's plan.
    pub fn open_to_train(&self) -> Result<(Device, DType)> {
        let device = open_device(&self.name.device)?;
        let dtype = self.computing.dtype_on(&device);
        announce(&device, &self.computing.precision(dtype));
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

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
