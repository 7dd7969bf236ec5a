//! An opened device.

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Backend, Error, Result};

/// What to request of `adapter`: its real limits, and the optional features that kernels use.
pub fn device_descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let wanted = wgpu::Features::SUBGROUP | wgpu::Features::TIMESTAMP_QUERY;
    wgpu::DeviceDescriptor {
        label: Some("rushlight"),
        required_features: adapter.features() & wanted,
        required_limits: adapter.limits(),
        ..Default::default()
    }
}

/// A back end on `device`, within the limits and features that it was opened with.
///
/// It sets none of the device's callbacks, so an application may go on using the device.
pub fn open(info: DeviceInfo, _: wgpu::Device, _: wgpu::Queue) -> Result<Box<dyn Backend>> {
    Err(Error::Unavailable(format!("{}: this build has no WGSL kernels", info.id)))
}
