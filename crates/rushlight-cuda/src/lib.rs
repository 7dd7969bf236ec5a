//! Rushlight's CUDA back end: it runs a plan on an NVIDIA GPU.
//!
//! This crate is internal. Its API changes without notice; depend on `rushlight` instead.
//!
//! Nothing here needs CUDA to build: the driver, NVRTC, cuBLASLt and cuDNN are loaded at run time.

mod attention;
mod collectives;
mod convolution;
mod cudnn;
mod device;
mod disk_cache;
mod driver;
mod graph;
mod kernels;
mod lanes;
mod launch;
mod libraries;
mod matmul;
mod memory;
mod modules;
pub mod nccl;
mod nvrtc;
mod offline;
mod ordering;
mod own_kernels;
mod program;
mod provider;
mod replay;
mod run;
mod shared;
mod streams;
mod target;
mod tensor_map;
#[cfg(test)]
mod tests;
mod threads;
mod transfer;

use std::path::Path;

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Backend, Result};

pub use libraries::run_within_python;
pub use offline::{OFFLINE_H100, Offline, check_compiles};

/// Opens the GPU with this number. Each call gives a device with its own queue and memory pool.
pub fn open(ordinal: usize) -> Result<Box<dyn Backend>> {
    Ok(Box::new(device::Device::open(ordinal)?))
}

/// The GPUs that the driver shows. This loads no other library and creates no context.
pub fn list() -> Result<Vec<DeviceInfo>> {
    Ok(target::cards()?.iter().map(|card| card.info.clone()).collect())
}

/// Whether this machine has an NVIDIA GPU or driver at all, usable or not.
pub fn hardware_present() -> bool {
    driver::is_installed() || has_nvidia_display_controller(Path::new("/sys/bus/pci/devices"))
}

fn has_nvidia_display_controller(pci_devices: &Path) -> bool {
    std::fs::read_dir(pci_devices).into_iter().flatten().flatten().any(|device| {
        let read = |name| std::fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").starts_with("0x10de") && read("class").starts_with("0x03")
    })
}
