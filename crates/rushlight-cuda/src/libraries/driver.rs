//! Loading NVIDIA's driver.
//!
//! cudarc's loader prefers `libcuda.so`, which is often a toolkit's stub, so only the signatures of
//! its functions are used.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;
use rushlight_ir::{Error, Result};

use super::fit::Version;
use super::{library_path, search};

pub(crate) const ADVICE: &str =
    "Install NVIDIA's driver 525 or newer (in a container, pass the GPU in), or use the CPU.";

pub(crate) struct Driver {
    library: Library,
    /// The newest CUDA that it supports.
    pub version: Version,
}

impl Driver {
    pub fn get() -> Result<&'static Driver> {
        static LOADED: OnceLock<Result<Driver>> = OnceLock::new();
        let load = || Driver::first_of(&search::drivers(cfg!(windows), &library_path()));
        LOADED.get_or_init(load).as_ref().map_err(Error::clone)
    }

    pub(super) fn first_of(candidates: &[PathBuf]) -> Result<Driver> {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> u32;
        const STUB: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;
        let mut found = format!("tried {}", candidates[0].display());
        for path in candidates {
            // SAFETY: this is NVIDIA's library, whose initializers are sound.
            let Ok(library) = (unsafe { Library::new(path) }) else { continue };
            let mut number = 0;
            // SAFETY: the type is that of cuda.h.
            let status = unsafe {
                library.get::<GetVersion>("cuDriverGetVersion").map(|get| get(&mut number))
            };
            let version = (number as u32 / 1000, number as u32 % 1000 / 10);
            match status {
                Ok(0) => return Ok(Driver { library, version }),
                Ok(STUB) => found = format!("{} is a CUDA toolkit's stub", path.display()),
                _ => {}
            }
        }
        Err(Error::Unavailable(format!("no NVIDIA driver was found ({found}). {ADVICE}")))
    }
}

/// Where one of the driver's functions is kept once it has been looked up, without its type.
pub(crate) type Slot = OnceLock<Option<unsafe extern "C" fn()>>;

/// The driver's function `name`.
///
/// # Safety
/// `_declared` must be cudarc's declaration of it, and `slot` must serve no other function.
pub(crate) unsafe fn function<F: Declaration>(
    slot: &Slot,
    name: &str,
    _declared: F,
) -> Option<F::Function> {
    // SAFETY: the driver stays loaded, and the function gets its real type before it is called.
    let look_up = || unsafe { Driver::get().ok()?.library.get(name).ok().map(|symbol| *symbol) };
    // SAFETY: both are pointers to functions, and cudarc's declarations are made from cuda.h.
    slot.get_or_init(look_up).map(|untyped| unsafe { std::mem::transmute_copy(&untyped) })
}

/// A Rust function with the arguments of one of the driver's.
pub(crate) trait Declaration {
    type Function: Copy;
}

macro_rules! declarations {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> CUresult {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K L);

/// Calls a function of the driver, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use cudarc::driver::sys::{self as declared, CUresult as Status};
        static SLOT: $crate::libraries::driver::Slot = std::sync::OnceLock::new();
        let declared: unsafe fn($($crate::libraries::driver::status!(@type $argument)),*) -> Status =
            declared::$name;
        match $crate::libraries::driver::function(&SLOT, stringify!($name), declared) {
            Some(function) => function($($argument),*),
            None => Status::CUDA_ERROR_NOT_FOUND,
        }
    }};
    (@type $argument:expr) => { _ };
}
pub(crate) use status;
