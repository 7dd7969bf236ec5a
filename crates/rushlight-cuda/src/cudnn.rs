//! cuDNN's backend API: descriptors, handles and execution plans.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::{self as Name, *},
    cudnnBackendAttributeType_t::{self as Type, *},
    cudnnBackendDescriptorType_t::{self as Kind, *},
    cudnnBackendHeurMode_t as Heuristic, cudnnBackendNumericalNote_t as Note,
};
use cudarc::driver::sys::CUstream;
use rushlight_ir::{Error, Result};

use crate::driver::{Address, Raw, Stream};
use crate::libraries::{self, api};
use crate::threads::lock;

type Opaque = *mut c_void;

api! { Functions, Cudnn:
    fn cudnnGetVersion() -> usize;
    fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
    fn cudnnCreate(*mut Opaque) -> u32;
    fn cudnnSetStream(Opaque, CUstream) -> u32;
    fn cudnnBackendCreateDescriptor(Kind, *mut Opaque) -> u32;
    fn cudnnBackendDestroyDescriptor(Opaque) -> u32;
    fn cudnnBackendSetAttribute(Opaque, Name, Type, i64, *const c_void) -> u32;
    fn cudnnBackendGetAttribute(Opaque, Name, Type, i64, *mut i64, *mut c_void) -> u32;
    fn cudnnBackendFinalize(Opaque) -> u32;
    fn cudnnBackendExecute(Opaque, Opaque, Opaque) -> u32;
}

/// cuDNN on one GPU.
pub(crate) struct Cudnn {
    api: Functions,
    /// (major, minor).
    pub version: (usize, usize),
    /// A handle serves one thread at a time.
    idle_handles: Mutex<Vec<Raw<c_void>>>,
}

/// An attribute of a descriptor, borrowed from its values.
pub(crate) struct Attribute<'a> {
    name: Name,
    kind: Type,
    count: usize,
    values: *const c_void,
    borrow: std::marker::PhantomData<&'a ()>,
}

/// An attribute whose `values` have the C type that `kind` names.
pub(crate) fn attribute<T>(name: Name, kind: Type, values: &[T]) -> Attribute<'_> {
    let (count, values) = (values.len(), values.as_ptr().cast());
    Attribute { name, kind, count, values, borrow: std::marker::PhantomData }
}

/// An attribute that refers to another descriptor.
pub(crate) fn link(name: Name, descriptor: &Opaque) -> Attribute<'_> {
    attribute(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::slice::from_ref(descriptor))
}

impl Cudnn {
    /// Loads the library for this major version of CUDA, unless it is turned off.
    pub fn open(major: u32) -> Result<Cudnn> {
        if std::env::var("RUSHLIGHT_CUDNN").as_deref() == Ok("0") {
            return Err(Error::Unavailable("RUSHLIGHT_CUDNN is 0".into()));
        }
        let api: Functions = libraries::load(major).map_err(|error| {
            Error::Unavailable(format!("{error}. {}", libraries::advice(major)))
        })?;
        // SAFETY: the function has no precondition.
        let version = unsafe { (api.cudnnGetVersion)() };
        let version = (version / 10000, version / 100 % 100);
        Ok(Cudnn { api, version, idle_handles: Mutex::default() })
    }

    fn check(&self, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        Err(Error::Failed(format!("cuDNN reported status {status}: {}", self.last_error())))
    }

    fn last_error(&self) -> String {
        let mut text = [0u8; 512];
        // SAFETY: the library writes no more than the given length.
        unsafe { (self.api.cudnnGetLastErrorString)(text.as_mut_ptr().cast(), text.len() - 1) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().trim().into()
    }

    fn with_handle<T>(&self, work: impl FnOnce(Opaque) -> Result<T>) -> Result<T> {
        let idle = lock(&self.idle_handles).pop();
        let handle = match idle {
            Some(handle) => handle,
            // SAFETY: `out` is a valid place for the handle.
            None => Raw::new(|out| self.check(unsafe { (self.api.cudnnCreate)(out) }))?,
        };
        let result = work(handle.0);
        lock(&self.idle_handles).push(handle);
        result
    }

    fn create(&'static self, kind: Kind) -> Result<Descriptor> {
        // SAFETY: `out` is a valid place for the descriptor.
        let create =
            |out| self.check(unsafe { (self.api.cudnnBackendCreateDescriptor)(kind, out) });
        Ok(Descriptor { raw: Raw::new(create)?, cudnn: self })
    }

    /// A finalized descriptor.
    pub fn describe(&'static self, kind: Kind, attributes: &[Attribute]) -> Result<Descriptor> {
        let (descriptor, api) = (self.create(kind)?, &self.api);
        let raw = descriptor.raw.0;
        // SAFETY: each attribute borrows `count` values of its type, which the library copies.
        unsafe {
            for &Attribute { name, kind, count, values, .. } in attributes {
                self.check((api.cudnnBackendSetAttribute)(raw, name, kind, count as i64, values))?;
            }
            self.check((api.cudnnBackendFinalize)(raw))?;
        }
        Ok(descriptor)
    }

    /// Compiles a graph of operations with the engine that cuDNN expects to be fastest.
    pub fn plan(&'static self, operations: &[Opaque]) -> Result<ExecutionPlan> {
        let graph = self.graph(operations)?;
        match self.engines(&graph, Heuristic::CUDNN_HEUR_MODE_A, 1)?.first() {
            Some(engine) => self.compile(engine),
            None => Err(Error::Unsupported(format!(
                "cuDNN has no engine for it: {}",
                self.last_error()
            ))),
        }
    }

    pub fn graph(&'static self, operations: &[Opaque]) -> Result<Descriptor> {
        self.with_handle(|handle| {
            self.describe(
                CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                &[
                    attribute(
                        CUDNN_ATTR_OPERATIONGRAPH_OPS,
                        CUDNN_TYPE_BACKEND_DESCRIPTOR,
                        operations,
                    ),
                    attribute(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[handle]),
                ],
            )
        })
    }

    /// At most `count` configured engines for `graph`, the one that `mode` expects to be fastest first.
    pub fn engines(
        &'static self,
        graph: &Descriptor,
        mode: Heuristic,
        count: usize,
    ) -> Result<Vec<Descriptor>> {
        let heuristic = self.describe(
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph.raw.0),
                attribute(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode]),
            ],
        )?;
        let engines = (0..count).map(|_| self.create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let mut engines = engines.collect::<Result<Vec<_>>>()?;
        let mut raws: Vec<Opaque> = engines.iter().map(|engine| engine.raw.0).collect();
        let results = CUDNN_ATTR_ENGINEHEUR_RESULTS;
        engines.truncate(heuristic.get(results, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raws)?);
        Ok(engines)
    }

    /// Whether cuDNN says one of these things about a configured engine's arithmetic.
    pub fn has_any_note(&'static self, configured: &Descriptor, notes: &[Note]) -> Result<bool> {
        let engine = self.create(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
        let raw = &mut [engine.raw.0];
        configured.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, raw)?;
        // Plain numbers, since a newer library may have further notes.
        let mut own = [0u32; 32];
        let count =
            engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut own)?;
        Ok(notes.iter().any(|&note| own[..count].contains(&(note as u32))))
    }

    pub fn compile(&'static self, engine: &Descriptor) -> Result<ExecutionPlan> {
        let plan = self.with_handle(|handle| {
            self.describe(
                CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                &[
                    attribute(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[handle]),
                    link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &engine.raw.0),
                ],
            )
        })?;
        let mut bytes = [0i64];
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)?;
        Ok(ExecutionPlan { plan: Mutex::new(plan), workspace_bytes: bytes[0] as usize })
    }
}

pub(crate) struct Descriptor {
    pub raw: Raw<c_void>,
    cudnn: &'static Cudnn,
}

impl Descriptor {
    /// Reads an attribute's first values, of the C type that `kind` names, and returns their number.
    fn get<T>(&self, name: Name, kind: Type, values: &mut [T]) -> Result<usize> {
        let (get, room) = (self.cudnn.api.cudnnBackendGetAttribute, values.len());
        let (mut count, values) = (0, values.as_mut_ptr().cast());
        // SAFETY: there is room for the values that are asked for.
        let status = unsafe { get(self.raw.0, name, kind, room as i64, &mut count, values) };
        self.cudnn.check(status)?;
        Ok(room.min(count as usize))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and the holders of a plan wait for its queued runs.
        unsafe { (self.cudnn.api.cudnnBackendDestroyDescriptor)(self.raw.0) };
    }
}

/// A compiled graph.
pub(crate) struct ExecutionPlan {
    /// cuDNN does not let two threads execute one plan at once.
    plan: Mutex<Descriptor>,
    pub workspace_bytes: usize,
}

impl ExecutionPlan {
    /// Queues the graph, given the id and the address of each tensor that is not virtual.
    ///
    /// # Safety
    /// Device tensors and the workspace must be allocated until it has run, and those passed by
    /// value during the call.
    pub unsafe fn execute(
        &self,
        ids: &[i64],
        addresses: &[Address],
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        let plan = lock(&self.plan);
        let (cudnn, api) = (plan.cudnn, &plan.cudnn.api);
        let pack = cudnn.describe(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids),
                attribute(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses),
                attribute(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &[workspace]),
            ],
        )?;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        cudnn.with_handle(|handle| unsafe {
            cudnn.check((api.cudnnSetStream)(handle, stream.raw()))?;
            let executed = cudnn.check((api.cudnnBackendExecute)(handle, plan.raw.0, pack.raw.0));
            // The handle outlives the stream.
            executed.and(cudnn.check((api.cudnnSetStream)(handle, null_mut())))
        })
    }
}
