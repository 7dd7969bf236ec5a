//! The answers of the back ends that a build leaves out.

#[cfg(any(not(feature = "cuda"), target_family = "wasm"))]
pub mod cuda {
    use rushlight_ir::backend::DeviceInfo;
    use rushlight_ir::{Backend, Error, Result};

    fn absent() -> Error {
        Error::Unavailable(if cfg!(target_family = "wasm") {
            "CUDA is not available in a browser; use webgpu".into()
        } else {
            "this program was built without Rushlight's `cuda` feature".into()
        })
    }

    pub fn open(_: usize) -> Result<Box<dyn Backend>> {
        Err(absent())
    }

    pub fn list() -> Result<Vec<DeviceInfo>> {
        Err(absent())
    }

    pub fn hardware_present() -> bool {
        false
    }
}

#[cfg(not(feature = "wgpu"))]
pub mod wgpu {
    use rushlight_ir::{self as ir, backend::DeviceInfo};

    use crate::{Device, Error, ErrorKind, Result};

    const ABSENT: &str = "this program was built without Rushlight's `wgpu` feature";

    pub async fn open(prefix: &str, number: usize) -> Result<Device> {
        Err(Error::new(ErrorKind::Unavailable, format!("cannot open {prefix}:{number}: {ABSENT}")))
    }

    pub async fn open_best(_: &mut Vec<String>) -> Option<Device> {
        None
    }

    pub async fn list() -> ir::Result<Vec<DeviceInfo>> {
        Err(ir::Error::Unavailable(ABSENT.into()))
    }
}
