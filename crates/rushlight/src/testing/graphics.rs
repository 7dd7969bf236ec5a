//! The wgpu devices that tests run on.

use std::sync::Once;

use super::unless_missing;
use crate::Device;

pub(super) const NAMES: [&str; 3] = ["wgpu", "wgpu-default", "gl"];

/// A fresh device of the kind `wgpu`, `wgpu-default` or `gl`, whatever `RUSHLIGHT_TEST_DEVICES` says.
///
/// All of one kind share a `wgpu::Device`, and with it their compiled pipelines, except on OpenGL.
///
/// # Panics
/// If it is missing and `RUSHLIGHT_TEST_REQUIRE` names it.
pub fn wgpu(name: &str) -> Option<Device> {
    static SKIPPED: [Once; 3] = [const { Once::new() }; 3];
    let kind = NAMES.iter().position(|known| *known == name).expect("a kind of wgpu device");
    unless_missing(name, &SKIPPED[kind], open(kind))
}

/// A device with a `wgpu::Device` of its own, under WebGPU's default limits but with storage buffers
/// of at most `bytes`. It gets the shaders of a discrete GPU, whatever the adapter is.
#[cfg(feature = "wgpu")]
pub fn wgpu_with_buffers_of(bytes: u64) -> Option<Device> {
    wgpu("wgpu")?;
    let open = async {
        let found = rushlight_wgpu::adapters::find(None, 0).await.expect("it was found before");
        let mut descriptor = crate::wgpu::DeviceDescriptor::default();
        let limits = &mut descriptor.required_limits;
        limits.max_storage_buffer_binding_size = bytes;
        // Eight storage buffers as on Metal: by a limit that they share with the uniform one.
        limits.max_storage_buffers_per_shader_stage =
            found.adapter.limits().max_storage_buffers_per_shader_stage;
        limits.max_buffers_and_acceleration_structures_per_shader_stage = 9;
        let handles = crate::WgpuHandles::request(&found, &descriptor).await?;
        let info = rushlight_ir::backend::DeviceInfo { kind: "discrete", ..found.info };
        handles.into_device(info, &[])
    };
    Some(pollster::block_on(open).expect("the adapter opens under lower limits"))
}

/// A device of the kind `wgpu`, if its adapter has cooperative matrices. It uses them even where
/// they are emulated.
///
/// # Panics
/// If it has none and `RUSHLIGHT_TEST_REQUIRE` names `wgpu-matrices`.
#[cfg(feature = "wgpu")]
pub fn wgpu_with_tensor_cores() -> Option<Device> {
    static SKIPPED: Once = Once::new();
    let device = wgpu("wgpu")?;
    let handles = device.wgpu_handles()?.clone();
    let wanted = crate::wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    let mut info = device.engine().backend.info().clone();
    info.kind = if info.kind == "software" { "integrated" } else { info.kind };
    let found = if handles.device().features().contains(wanted) {
        Ok(handles.into_device(info, &[]).expect("it was opened before"))
    } else {
        Err("the adapter has no cooperative matrices")
    };
    unless_missing("wgpu-matrices", &SKIPPED, found)
}

/// A device of the kind `wgpu` that has `bytes` of memory.
#[cfg(feature = "wgpu")]
pub fn wgpu_with_memory_of(bytes: usize) -> Option<Device> {
    let device = wgpu("wgpu")?;
    let mut info = device.engine().backend.info().clone();
    info.memory_bytes = Some(bytes);
    Some(device.wgpu_handles()?.clone().into_device(info, &[]).expect("it was opened before"))
}

#[cfg(feature = "wgpu")]
fn open(kind: usize) -> crate::Result<Device> {
    use std::sync::OnceLock;

    use rushlight_ir::backend::DeviceInfo;

    use crate::{Error, WgpuHandles, wgpu};

    // The pipelines last as long as any device that uses them.
    type Opened = crate::Result<(WgpuHandles, DeviceInfo, Device)>;
    static OPENED: [OnceLock<Opened>; 3] = [const { OnceLock::new() }; 3];
    let name = NAMES[kind];
    let open = || async {
        let api = (name == "gl").then_some(wgpu::Backend::Gl);
        let found = rushlight_wgpu::adapters::find(api, 0).await;
        let found = found.map_err(|error| Error::from_backend(name, error))?;
        let descriptor = match name {
            "wgpu-default" => wgpu::DeviceDescriptor::default(),
            _ => rushlight_wgpu::device_descriptor(&found.adapter),
        };
        let handles = WgpuHandles::request(&found, &descriptor).await?;
        let info = DeviceInfo { id: name.into(), ..found.info };
        Ok((handles.clone(), info.clone(), handles.into_device(info, &[])?))
    };
    let (handles, info, _) = OPENED[kind].get_or_init(|| pollster::block_on(open())).clone()?;
    if handles.device().adapter_info().backend == wgpu::Backend::Gl {
        // wgpu panics when one test waits long for a context that another holds.
        return pollster::block_on(open()).map(|(_, _, device)| device);
    }
    handles.into_device(info, &[])
}

#[cfg(not(feature = "wgpu"))]
fn open(_: usize) -> crate::Result<Device> {
    Device::open("wgpu")
}
