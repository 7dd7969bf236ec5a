//! Kernels that are loaded on a GPU, and the cache that keeps them from being compiled twice.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::fmt;
use std::num::NonZeroUsize;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUfunction_attribute::*};
use lru::LruCache;
use rushlight_ir::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use crate::disk_cache::DiskCache;
use crate::driver::{Address, Context, Raw, Stream, call};
use crate::kernels::Source;
use crate::nvrtc::Nvrtc;
use crate::target::Target;
use crate::threads::{Turnstile, lock, parallel_map};

/// How many kernels stay loaded, besides those that a live program holds.
const KEPT_KERNELS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// A loaded kernel. Its holders keep it until their launches have ended.
struct Module {
    raw: Raw<sys::CUmod_st>,
    function: Raw<sys::CUfunc_st>,
    name: String,
    context: Context,
}

impl Module {
    fn attribute(&self, attribute: sys::CUfunction_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the function is live, and `value` is a valid place for the result.
        unsafe { call!(cuFuncGetAttribute(&mut value, attribute, self.function.0)) }.map(|()| value)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and none of its launches is still queued.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.raw.0)) });
    }
}

/// A loaded kernel with the geometry of a launch.
pub(crate) struct Function {
    module: Arc<Module>,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    is_chained: bool,
}

impl Function {
    /// Queues the kernel.
    ///
    /// # Safety
    /// `arguments` must be its parameters, and the memory that it touches allocated until it has run.
    pub unsafe fn launch(&self, arguments: &[Address], stream: &Stream) -> Result<()> {
        let pointers = arguments.iter().map(|argument| std::ptr::from_ref(argument).cast());
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_with(pointers, stream) }
    }

    /// [`Function::launch`] with a pointer to each argument, whatever its type.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn launch_with(
        &self,
        arguments: impl Iterator<Item = *const c_void>,
        stream: &Stream,
    ) -> Result<()> {
        let mut pointers: Vec<_> = arguments.map(<*const c_void>::cast_mut).collect();
        let (grid, block) = (self.grid, self.block);
        // SAFETY: zeros are a valid attribute.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: block[2],
            sharedMemBytes: self.shared_bytes,
            hStream: stream.raw(),
            attrs: &mut early,
            numAttrs: self.is_chained.into(),
        };
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe {
            call!(cuLaunchKernelEx(
                &config,
                self.module.function.0,
                pointers.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    /// [`Function::launch`] for a kernel whose one parameter is a struct of these `fields`.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn launch_on_struct(&self, fields: &[Address], stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the fields.
        unsafe { self.launch_with(std::iter::once(fields.as_ptr().cast()), stream) }
    }
}

/// The kernel's name, and what limits how many of its threads run at once.
impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Function { module, grid, block, .. } = self;
        write!(f, "{} [{}x{} threads", module.name, grid[0], block[0])?;
        for (attribute, what) in [
            (CU_FUNC_ATTRIBUTE_NUM_REGS, "registers"),
            (CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, "bytes spilled"),
        ] {
            if let Ok(count @ 1..) = module.attribute(attribute) {
                write!(f, ", {count} {what}")?;
            }
        }
        f.write_str("]")
    }
}

/// The kernels of one GPU.
pub(crate) struct Modules {
    context: Context,
    nvrtc: &'static Nvrtc,
    loaded: Mutex<LruCache<u128, Arc<Module>>>,
    /// Plans that are prepared side by side share kernels, and the cores.
    builders: Turnstile,
    disk: Option<DiskCache>,
}

impl Modules {
    pub fn new(context: Context, nvrtc: &'static Nvrtc) -> Modules {
        let loaded = Mutex::new(LruCache::new(KEPT_KERNELS));
        Modules {
            context,
            nvrtc,
            loaded,
            builders: Turnstile::default(),
            disk: DiskCache::of_user(),
        }
    }

    /// The function of each source. Those that no cache has are compiled in parallel.
    pub fn load(&self, sources: &[Source]) -> Result<Vec<Function>> {
        let architecture = self.context.card.gpu.compute_capability;
        // The machine code of another GPU would not load on this one.
        let ptx = Target::chosen()?.is_some();
        let keys: Vec<u128> =
            sources.iter().map(|source| cache_key(source, architecture, ptx, self.nvrtc)).collect();
        let (mut modules, mut missing) = (HashMap::new(), HashMap::new());
        for (&key, source) in keys.iter().zip(sources) {
            if let Some(module) = lock(&self.loaded).get(&key) {
                modules.insert(key, module.clone());
            } else {
                missing.insert(key, source);
            }
        }
        let wrote = AtomicBool::new(false);
        let built = parallel_map(&Vec::from_iter(missing), |&(key, source)| {
            let _turn = self.builders.enter(key);
            if let Some(module) = lock(&self.loaded).get(&key) {
                return Ok((key, module.clone()));
            }
            let cubin = match self.disk.as_ref().and_then(|disk| disk.read(key)) {
                Some(cubin) => cubin,
                None => {
                    let cubin = self.nvrtc.compile_as(&source.code, architecture, ptx)?;
                    if let Some(disk) = &self.disk {
                        disk.write(key, &cubin);
                    }
                    wrote.store(true, Ordering::Relaxed);
                    cubin
                }
            };
            let module = Arc::new(self.load_cubin(&cubin, &source.name)?);
            lock(&self.loaded).put(key, module.clone());
            Ok((key, module))
        });
        if wrote.into_inner()
            && let Some(disk) = &self.disk
        {
            disk.prune();
        }
        modules.extend(built.into_iter().collect::<Result<Vec<_>>>()?);
        let function = |(key, source): (&u128, &Source)| Function {
            module: modules[key].clone(),
            grid: source.grid,
            block: source.block,
            shared_bytes: source.shared_bytes,
            is_chained: source.is_chained(),
        };
        Ok(keys.iter().zip(sources).map(function).collect())
    }

    fn load_cubin(&self, cubin: &[u8], name: &str) -> Result<Module> {
        let (context, card) = (self.context, self.context.card);
        context.bind()?;
        // SAFETY: the image is NVRTC's output, checked against its checksum if it was on disk.
        let raw = Raw::new(|out| unsafe { call!(cuModuleLoadData(out, cubin.as_ptr().cast())) })
            .map_err(|error| load_failure(&error, self.nvrtc.version, card.driver_version))?;
        let mut module = Module { raw, function: Raw(null_mut()), name: name.into(), context };
        let name = CString::new(name).map_err(|error| Error::Failed(error.to_string()))?;
        // SAFETY: the module is live, and the pointer is a valid place for the result.
        unsafe {
            call!(cuModuleGetFunction(&mut module.function.0, raw.0, name.as_ptr()))?;
            let static_bytes = module.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            // Launches of one kernel may differ in their shared memory, so allow all there is.
            call!(cuFuncSetAttribute(
                module.function.0,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                card.gpu.max_shared_bytes as i32 - static_bytes
            ))?;
        }
        Ok(module)
    }
}

/// What identifies a kernel's machine code.
pub(crate) fn cache_key(
    source: &Source,
    architecture: (u32, u32),
    ptx: bool,
    nvrtc: &Nvrtc,
) -> u128 {
    let mut hash = Xxh3::new();
    hash.update(format!("{architecture:?} {ptx} {:?} {}\n", nvrtc.version, source.name).as_bytes());
    hash.update(source.code.as_bytes());
    hash.digest128()
}

fn load_failure(error: &Error, nvrtc: (u32, u32), driver: (u32, u32)) -> Error {
    let advice = if nvrtc > driver { ". Update the driver, or install an older NVRTC" } else { "" };
    Error::Failed(format!(
        "a kernel compiled by NVRTC {}.{} did not load in a driver for CUDA {}.{}: {error}{advice}",
        nvrtc.0, nvrtc.1, driver.0, driver.1
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_does_not_load_names_both_versions() {
        let message = load_failure(&Error::Failed("bad".into()), (12, 9), (12, 2)).to_string();
        for part in ["NVRTC 12.9", "CUDA 12.2", "Update the driver"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
