//! Devices of the wgpu back end, and sharing them with an application that draws.

use rushlight_ir as ir;
use rushlight_ir::backend::DeviceInfo;
use rushlight_wgpu::adapters::{self, Found};
use rushlight_wgpu::wgpu;

use super::{Device, Shared};
use crate::{Error, Result};

/// The wgpu objects behind a [`Device`], from [`Device::wgpu_handles`].
#[derive(Clone, Debug)]
pub struct WgpuHandles {
    device: wgpu::Device,
    queue: wgpu::Queue,
    origin: Option<(wgpu::Instance, wgpu::Adapter)>,
}

impl WgpuHandles {
    /// The device. Its `adapter_info` tells what hardware it is.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// The queue that steps are submitted to.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.queue
    }

    /// The instance to create a window's surface with, or `None` after [`Device::from_wgpu`].
    ///
    /// Use [`adapter`](Self::adapter) rather than request another from it: on OpenGL the two would
    /// share a context but not its lock, and wgpu panics when two threads use them.
    pub fn instance(&self) -> Option<&wgpu::Instance> {
        self.origin.as_ref().map(|(instance, _)| instance)
    }

    /// The adapter, or `None` after [`Device::from_wgpu`].
    pub fn adapter(&self) -> Option<&wgpu::Adapter> {
        self.origin.as_ref().map(|(_, adapter)| adapter)
    }

    pub(crate) async fn request(
        found: &Found,
        descriptor: &wgpu::DeviceDescriptor<'_>,
    ) -> Result<WgpuHandles> {
        let opened = found.request(descriptor).await;
        let (device, queue) = opened.map_err(|error| Error::from_backend(&found.info.id, error))?;
        let origin = Some((found.instance.clone(), found.adapter.clone()));
        Ok(WgpuHandles { device, queue, origin })
    }

    pub(crate) fn into_device(self, info: DeviceInfo, passed_over: &[String]) -> Result<Device> {
        let id = info.id.clone();
        let (device, queue) = (self.device.clone(), self.queue.clone());
        let backend = rushlight_wgpu::open(with_memory(info), device, queue, self.adapter());
        let backend = backend.map_err(|error| Error::from_backend(&id, error))?;
        let shared = Shared { wgpu: Some(self), ..Shared::new(backend, passed_over.to_vec()) };
        Ok(Device(shared.into()))
    }
}

impl Device {
    /// A device that computes on an application's own wgpu device and queue.
    ///
    /// It keeps within the limits and features that `device` was requested with, and leaves its
    /// callbacks alone. Its id is the API's name and `:shared`.
    ///
    /// ```no_run
    /// use rushlight::{Device, wgpu};
    ///
    /// # async fn share() -> Result<(), Box<dyn std::error::Error>> {
    /// let adapter = wgpu::Instance::default().request_adapter(&Default::default()).await?;
    /// let (gpu, queue) = adapter.request_device(&Default::default()).await?;
    /// let device = Device::from_wgpu(&gpu, &queue)?;
    /// # Ok(()) }
    /// ```
    pub fn from_wgpu(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Device> {
        let handles = WgpuHandles { device: device.clone(), queue: queue.clone(), origin: None };
        handles.into_device(adapters::describe_shared(&device.adapter_info()), &[])
    }

    /// The wgpu objects that this device runs on, or `None` on another back end.
    pub fn wgpu_handles(&self) -> Option<&WgpuHandles> {
        self.0.wgpu.as_ref()
    }
}

pub(super) async fn list() -> ir::Result<Vec<DeviceInfo>> {
    Ok(adapters::list().await?.into_iter().map(with_memory).collect())
}

/// An adapter that works in the host's memory has all of it, unless its API names a size.
fn with_memory(mut info: DeviceInfo) -> DeviceInfo {
    if info.memory_bytes.is_none() && matches!(info.kind, "integrated" | "software") {
        info.memory_bytes = rushlight_cpu::info().memory_bytes;
    }
    info
}

/// Opens `prefix:number`, where a prefix that names no API leaves the choice to the platform.
pub(super) async fn open(prefix: &str, number: usize) -> Result<Device> {
    let api = wgpu::Backend::ALL.into_iter().find(|api| api.to_str() == prefix);
    let named = |error: ir::Error| Error::from_backend(&format!("{prefix}:{number}"), error);
    open_found(adapters::find(api, number).await.map_err(named)?, &[]).await
}

/// The best GPU that opens. Adds to `passed_over` why each better one did not.
pub(super) async fn open_best(passed_over: &mut Vec<String>) -> Option<Device> {
    let (candidates, left_out) = adapters::automatic().await;
    for found in candidates {
        match open_found(found, passed_over).await {
            Ok(device) => return Some(device),
            Err(error) => passed_over.push(error.to_string()),
        }
    }
    passed_over.extend(left_out);
    None
}

async fn open_found(found: Found, passed_over: &[String]) -> Result<Device> {
    let descriptor = rushlight_wgpu::device_descriptor(&found.adapter);
    WgpuHandles::request(&found, &descriptor).await?.into_device(found.info, passed_over)
}
