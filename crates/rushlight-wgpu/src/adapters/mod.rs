//! Finding a machine's adapters, and requesting a device from one.
//!
//! Each search loads only the APIs that it needs, so a broken driver of another cannot harm it.

mod catalog;
mod identity;
mod memory_size;
mod platform;
#[cfg(test)]
mod tests;

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Error, Result};
use wgpu::Backend as Api;

use self::catalog::{Catalog, View};
use self::platform::Platform;

/// An adapter that has been chosen.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Found {
    pub info: DeviceInfo,
    pub instance: wgpu::Instance,
    pub adapter: wgpu::Adapter,
}

impl Found {
    /// Opens a device on the adapter.
    pub async fn request(
        &self,
        descriptor: &wgpu::DeviceDescriptor<'_>,
    ) -> Result<(wgpu::Device, wgpu::Queue)> {
        let DeviceInfo { id, name, .. } = &self.info;
        let abilities = self.adapter.get_downlevel_capabilities().flags;
        if !abilities.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS) {
            return Err(Error::Unavailable(format!(
                "{id} ({name}) has no compute shaders, which came with OpenGL 4.3 and OpenGL ES 3.1"
            )));
        }
        let opened = alone(|| self.adapter.request_device(descriptor)).await;
        opened.map_err(|error| Error::Unavailable(format!("{id} ({name}) did not open: {error}")))
    }
}

/// Every card under its preferred API, the best first: at least one.
pub async fn list() -> Result<Vec<DeviceInfo>> {
    Survey::of(Platform::CURRENT.apis()).await.catalog.list()
}

/// The adapter of `api` with this number, or with no API the card at this place in the [`list`].
pub async fn find(api: Option<Api>, number: usize) -> Result<Found> {
    let platform = Platform::CURRENT;
    let apis = api.as_ref().map_or(platform.default_apis(), std::slice::from_ref);
    if let Some(api) = api {
        platform.check(api)?;
    }
    let mut survey = Survey::of(apis).await;
    if api.is_none() && apis != platform.apis() && survey.catalog.choose(api, number).is_err() {
        survey = Survey::of(platform.apis()).await;
    }
    survey.catalog.choose(api, number).map(|view| survey.found(view))
}

/// The GPUs that an automatic choice tries, in order, and why it leaves out each other one.
pub async fn automatic() -> (Vec<Found>, Vec<String>) {
    let survey = Survey::of(Platform::CURRENT.default_apis()).await;
    let (views, reasons) = survey.catalog.automatic();
    (views.into_iter().map(|view| survey.found(view)).collect(), reasons)
}

/// Describes a device that an application opened. Its number among the adapters is not known.
pub fn describe_shared(adapter: &wgpu::AdapterInfo) -> DeviceInfo {
    identity::describe(format!("{}:shared", adapter.backend.to_str()), adapter)
}

struct Survey {
    adapters: Vec<(wgpu::Instance, wgpu::Adapter)>,
    catalog: Catalog,
}

impl Survey {
    async fn of(apis: &[Api]) -> Survey {
        let mut adapters = Vec::new();
        for &api in apis {
            let instance = alone(|| instance(api));
            let found = if api == Api::BrowserWebGpu {
                // A browser lists nothing. It offers one adapter, by default the weakest.
                let power_preference = wgpu::PowerPreference::HighPerformance;
                let options =
                    wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
                Vec::from_iter(instance.request_adapter(&options).await)
            } else {
                alone(|| instance.enumerate_adapters(api.into())).await
            };
            adapters.extend(found.into_iter().map(|adapter| (instance.clone(), adapter)));
        }
        let infos: Vec<_> = adapters.iter().map(|(_, adapter)| adapter.get_info()).collect();
        let mut catalog = Catalog::new(Platform::CURRENT, &infos);
        catalog.set_memory(|position| memory_size::of(&adapters[position].1));
        Survey { catalog, adapters }
    }

    fn found(&self, view: &View) -> Found {
        let (instance, adapter) = self.adapters[view.position].clone();
        Found { info: view.info(), instance, adapter }
    }
}

/// The last handle on an OpenGL adapter shuts its driver down.
impl Drop for Survey {
    fn drop(&mut self) {
        alone(|| self.adapters.clear());
    }
}

/// NVIDIA's Linux driver can crash when two threads start it at once. Outside a browser, wgpu does
/// the work of a future when it makes it, so the lock need not be held across an `await`.
fn alone<T>(call: impl FnOnce() -> T) -> T {
    static DRIVERS: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = crate::queue::lock(&DRIVERS);
    call()
}

fn instance(api: Api) -> wgpu::Instance {
    // Vulkan's loader loads and unloads every installed driver with each instance, which is slow.
    // An OpenGL instance is a context, which devices had better not share.
    static VULKAN: std::sync::OnceLock<wgpu::Instance> = std::sync::OnceLock::new();
    let create = || {
        let descriptor = wgpu::InstanceDescriptor {
            // The default flags would load the drivers' slow validation layers in debug builds.
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        };
        wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: api.into(),
            ..descriptor.with_env()
        })
    };
    if api == Api::Vulkan { VULKAN.get_or_init(create).clone() } else { create() }
}
