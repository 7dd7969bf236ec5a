//! Compiling CUDA C++ to a GPU's machine code.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::nvrtcProgram;
use rushlight_ir::{Error, Result};

use crate::libraries::{self, api};

api! { Functions, Nvrtc:
    fn nvrtcVersion(*mut c_int, *mut c_int) -> u32;
    fn nvrtcGetErrorString(u32) -> *const c_char;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char,
    ) -> u32;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> u32;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> u32;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> u32;
    fn nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetPTX(nvrtcProgram, *mut c_char) -> u32;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> u32;
}

/// NVIDIA's run-time compiler. It needs no GPU, and may be used by many threads at once.
pub(crate) struct Nvrtc {
    api: Functions,
    /// (major, minor).
    pub version: (u32, u32),
}

impl Nvrtc {
    /// The compiler of CUDA `major`, which is 12 or 13.
    pub fn load(major: u32) -> Result<&'static Nvrtc> {
        static LOADED: [OnceLock<Result<Nvrtc>>; 2] = [const { OnceLock::new() }; 2];
        let loaded = LOADED[usize::from(major == 13)].get_or_init(|| {
            let api: Functions = libraries::load(major)?;
            let (mut major, mut minor) = (0, 0);
            // SAFETY: both pointers are valid places for a result.
            unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
            Ok(Nvrtc { api, version: (major as u32, minor as u32) })
        });
        loaded.as_ref().map_err(Error::clone)
    }

    /// The newest compiler on this machine, for work that runs on no GPU.
    pub fn newest() -> Result<&'static Nvrtc> {
        Nvrtc::load(13)
            .or_else(|error| Nvrtc::load(12).map_err(|_| error))
            .map_err(|error| Error::Unavailable(format!("{error}. {}", libraries::advice(13))))
    }

    /// The cubin of `code`. Unlike PTX, it also loads in a driver of an older minor version.
    pub fn compile(&self, code: &str, architecture: (u32, u32)) -> Result<Vec<u8>> {
        self.compile_as(code, architecture, false)
    }

    /// The cubin of `code`, or its PTX, which the driver can finish for any later GPU.
    pub fn compile_as(&self, code: &str, (major, minor): (u32, u32), ptx: bool) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).map_err(|e| Error::Failed(e.to_string()));
        // Hopper's tensor core instructions are not promised to later GPUs, and must be asked for.
        let suffix = if (major, minor) == (9, 0) { "a" } else { "" };
        let kind = if ptx { "compute" } else { "sm" };
        let option = c_string(&format!("-arch={kind}_{major}{minor}{suffix}"))?;
        let code = c_string(code)?;
        let failed = |status, log: &[u8]| {
            // SAFETY: the library returns a static C string for any status.
            let cause = unsafe { CStr::from_ptr((self.api.nvrtcGetErrorString)(status)) };
            Error::Failed(format!(
                "NVRTC {}.{} could not compile a kernel for sm_{major}{minor} ({}): {}",
                self.version.0,
                self.version.1,
                cause.to_string_lossy(),
                String::from_utf8_lossy(log).trim_end_matches(['\0', '\n']),
            ))
        };
        let (api, mut program) = (&self.api, null_mut());
        // SAFETY: the strings outlive the calls, the program is destroyed once after its last use,
        // and each buffer has the size that the library gave for it.
        unsafe {
            let name = c"kernel.cu".as_ptr();
            match (api.nvrtcCreateProgram)(&mut program, code.as_ptr(), name, 0, null(), null()) {
                0 => {}
                status => return Err(failed(status, &[])),
            }
            // Without the second option, a generic lambda counts as the host's.
            let options = [option.as_ptr(), c"-default-device".as_ptr()];
            let status = (api.nvrtcCompileProgram)(program, 2, options.as_ptr());
            let (get_size, get) = match status {
                0 if ptx => (api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                0 => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            let mut size = 0;
            get_size(program, &mut size);
            let mut bytes = vec![0u8; size];
            let read = if size == 0 { u32::MAX } else { get(program, bytes.as_mut_ptr().cast()) };
            (api.nvrtcDestroyProgram)(&mut program);
            match (status, read) {
                (0, 0) => Ok(bytes),
                (0, _) => Err(failed(read, &[])),
                _ => Err(failed(status, &bytes)),
            }
        }
    }
}
