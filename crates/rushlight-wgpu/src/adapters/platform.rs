//! The graphics APIs of each platform.

use rushlight_ir::{Error, Result};
use wgpu::Backend as Api;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Windows,
    Apple,
    /// Android and the BSDs too.
    Linux,
    Browser,
}

impl Platform {
    pub const CURRENT: Platform = if cfg!(target_family = "wasm") {
        Platform::Browser
    } else if cfg!(windows) {
        Platform::Windows
    } else if cfg!(target_vendor = "apple") {
        Platform::Apple
    } else {
        Platform::Linux
    };

    /// All its APIs, the preferred one first.
    pub fn apis(self) -> &'static [Api] {
        match self {
            // Unless DXC was installed beside the program, DX12 compiles shaders with the slow FXC.
            Platform::Windows => &[Api::Vulkan, Api::Dx12, Api::Gl],
            Platform::Apple => &[Api::Metal],
            Platform::Linux => &[Api::Vulkan, Api::Gl],
            Platform::Browser => &[Api::BrowserWebGpu],
        }
    }

    /// The APIs that are tried unasked. OpenGL is a last resort: it is slower and has lower limits.
    pub fn default_apis(self) -> &'static [Api] {
        self.apis().strip_suffix(&[Api::Gl]).unwrap_or(self.apis())
    }

    /// Fails if no machine of this platform has `api`.
    pub fn check(self, api: Api) -> Result<()> {
        if self.apis().contains(&api) {
            return Ok(());
        }
        let place = match self {
            Platform::Windows => "on Windows",
            Platform::Apple => "on Apple's systems",
            Platform::Linux => "on Linux",
            Platform::Browser => "in a browser",
        };
        let names: Vec<_> = self.apis().iter().map(|api| api.to_str()).collect();
        let (title, names) = (title(api), names.join(" or "));
        Err(Error::Unavailable(format!("{title} is not available {place}; use {names}")))
    }

    /// The error for a machine on which none of `apis` has an adapter.
    pub fn no_adapter(self, apis: &[Api]) -> Error {
        let advice = match self {
            Platform::Windows => "Install the GPU's current driver.",
            Platform::Apple => "A virtual machine may have none.",
            Platform::Linux => {
                "Install the GPU's driver (for AMD and Intel, Mesa's); in a container, pass the \
                 GPU in."
            }
            Platform::Browser => {
                "This browser lacks WebGPU or has it turned off, or the page does not come from \
                 HTTPS or localhost."
            }
        };
        let titles: Vec<_> = apis.iter().map(|&api| title(api)).collect();
        Error::Unavailable(format!("no {} adapter was found. {advice}", titles.join(" or ")))
    }
}

fn title(api: Api) -> &'static str {
    match api {
        Api::Vulkan => "Vulkan",
        Api::Metal => "Metal",
        Api::Dx12 => "DX12",
        Api::Gl => "OpenGL",
        Api::BrowserWebGpu => "WebGPU",
        Api::Noop => "no-op",
    }
}
