//! Finding and opening devices.

use rushlight_ir::Backend;

use super::executor::block_on;
use super::info::DeviceInfo;
use super::{cuda, wgpu};
use crate::error::invalid;
use crate::{Device, Error, Result};

/// What the id of a wgpu device may start with.
const WGPU_PREFIXES: [&str; 6] = ["wgpu", "vulkan", "metal", "dx12", "gl", "webgpu"];

impl Device {
    /// The processor that runs this program.
    pub fn cpu() -> Result<Device> {
        Ok(Device::from_backend(open_cpu()?, Vec::new()))
    }

    /// The NVIDIA GPU with this number, through CUDA.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        let named = |error| Error::from_backend(&format!("cuda:{ordinal}"), error);
        Ok(Device::from_backend(cuda::open(ordinal).map_err(named)?, Vec::new()))
    }

    /// The first of these that opens: CUDA, a discrete GPU, an integrated GPU, the CPU. It is never
    /// a software adapter. See [`Device::passed_over`].
    pub fn best() -> Result<Device> {
        Device::open("auto")
    }

    /// The device that `id` names.
    ///
    /// | Id | Device |
    /// |---|---|
    /// | `auto` | [`Device::best`] |
    /// | `cpu` | the processor |
    /// | `cuda:N` | an NVIDIA GPU, through CUDA |
    /// | `wgpu:N` | any adapter in the order of [`Device::list`], through its preferred API |
    /// | `vulkan:N`, `metal:N`, `dx12:N`, `gl:N`, `webgpu:N` | an adapter of that API |
    ///
    /// `:0` may be left out. In a browser, use [`Device::open_async`].
    pub fn open(id: &str) -> Result<Device> {
        block_on(Device::open_async(id))?
    }

    /// [`Device::open`], for a browser and other async code.
    pub async fn open_async(id: &str) -> Result<Device> {
        let (prefix, number) = id.split_once(':').unwrap_or((id, "0"));
        match (prefix, number.parse()) {
            _ if id == "auto" => open_best().await,
            _ if id == "cpu" => Device::cpu(),
            ("cuda", Ok(ordinal)) => Device::cuda(ordinal),
            (_, Ok(number)) if WGPU_PREFIXES.contains(&prefix) => wgpu::open(prefix, number).await,
            _ => Err(invalid(format!(
                "unknown device {id:?}: use auto, cpu, or one of cuda, {} with an optional :N",
                WGPU_PREFIXES.join(", ")
            ))),
        }
    }

    /// The devices of this machine, and the reason of each back end that found none.
    ///
    /// CUDA's come first, then wgpu's from the best down, then the CPU. An NVIDIA card appears once
    /// for each of the two back ends. In a browser, use [`Device::list_async`].
    pub fn list() -> (Vec<DeviceInfo>, Vec<String>) {
        block_on(Device::list_async()).unwrap_or_else(|error| {
            (vec![DeviceInfo(rushlight_cpu::info())], vec![error.to_string()])
        })
    }

    /// [`Device::list`], for a browser and other async code.
    pub async fn list_async() -> (Vec<DeviceInfo>, Vec<String>) {
        let (mut devices, mut reasons) = (Vec::new(), Vec::new());
        for found in [cuda::list(), wgpu::list().await, Ok(vec![rushlight_cpu::info()])] {
            match found {
                Ok(found) => devices.extend(found.into_iter().map(DeviceInfo)),
                Err(error) => reasons.push(error.to_string()),
            }
        }
        (devices, reasons)
    }
}

async fn open_best() -> Result<Device> {
    let mut passed_over = Vec::new();
    match Device::cuda(0) {
        Ok(device) => return Ok(device),
        Err(error) if cuda::hardware_present() => passed_over.push(error.to_string()),
        Err(_) => {}
    }
    match wgpu::open_best(&mut passed_over).await {
        Some(device) => Ok(device),
        None => Ok(Device::from_backend(open_cpu()?, passed_over)),
    }
}

fn open_cpu() -> Result<Box<dyn Backend>> {
    rushlight_cpu::open().map_err(|error| Error::from_backend("cpu", error))
}
