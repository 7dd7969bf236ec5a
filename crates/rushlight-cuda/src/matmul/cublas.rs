//! One call to cuBLASLt.
//!
//! Its matrices are column-major, so it is asked for the transposed product `bᵀ aᵀ`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::from_ref;

use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtEpilogue_t, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cublasLtReductionScheme_t, cudaDataType_t,
};
use cudarc::driver::sys::CUstream;
use rushlight_ir::plan::{Fp8, Matmul, Matrix};
use rushlight_ir::{DType, Error, Result};

use crate::driver::{Address, Card, Raw, Stream};
use crate::libraries::{self, api};

type Opaque = *mut c_void;
type SetAttribute = unsafe extern "C" fn(Opaque, u32, *const c_void, usize) -> u32;

/// `cublasLtMatmulHeuristicResult_t`, with a status that may hold any value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Suggestion {
    algorithm: Algorithm,
    workspace_bytes: usize,
    status: u32,
    rest: [u32; 5],
}

impl Suggestion {
    const EMPTY: Suggestion = Suggestion {
        algorithm: Algorithm { data: [0; 8] },
        workspace_bytes: 0,
        status: 0,
        rest: [0; 5],
    };

    /// Bytes that name the algorithm in one version of the library.
    pub fn identity(&self) -> Vec<u8> {
        self.algorithm.data.iter().flat_map(|word| word.to_le_bytes()).collect()
    }
}

api! { Functions, CublasLt:
    fn cublasLtCreate(*mut Opaque) -> u32;
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(u32) -> *const c_char;
    fn cublasLtMatmulDescCreate(*mut Opaque, cublasComputeType_t, cudaDataType_t) -> u32;
    fn cublasLtMatmulDescSetAttribute(Opaque, u32, *const c_void, usize) -> u32;
    fn cublasLtMatmulDescDestroy(Opaque) -> u32;
    fn cublasLtMatrixLayoutCreate(*mut Opaque, cudaDataType_t, u64, u64, i64) -> u32;
    fn cublasLtMatrixLayoutSetAttribute(Opaque, u32, *const c_void, usize) -> u32;
    fn cublasLtMatrixLayoutDestroy(Opaque) -> u32;
    fn cublasLtMatmulPreferenceCreate(*mut Opaque) -> u32;
    fn cublasLtMatmulPreferenceSetAttribute(Opaque, u32, *const c_void, usize) -> u32;
    fn cublasLtMatmulPreferenceDestroy(Opaque) -> u32;
    fn cublasLtMatmulAlgoGetHeuristic(
        Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, c_int, *mut Suggestion, *mut c_int,
    ) -> u32;
    fn cublasLtMatmul(
        Opaque, Opaque, *const f32, Address, Opaque, Address, Opaque, *const f32, Address, Opaque,
        Address, Opaque, *const Algorithm, Address, usize, CUstream,
    ) -> u32;
}

/// No algorithm gains from more alignment than this, so no more is promised.
pub(super) const FULL_ALIGNMENT: usize = 16;

/// The loaded library.
#[derive(Clone, Copy)]
pub(crate) struct CublasLibrary(&'static Functions);

impl CublasLibrary {
    pub fn load(major: u32) -> Result<CublasLibrary> {
        Ok(CublasLibrary(Box::leak(Box::new(libraries::load(major)?))))
    }

    fn check(self, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.0.cublasLtGetStatusString)(status)) };
        Err(Error::Failed(format!("cuBLASLt reported \"{}\"", text.to_string_lossy())))
    }

    /// The descriptor that `create` makes, with the functions of its kind.
    fn describe(
        self,
        create: impl FnOnce(*mut Opaque) -> u32,
        set: SetAttribute,
        destroy: unsafe extern "C" fn(Opaque) -> u32,
    ) -> Result<Descriptor> {
        Ok(Descriptor {
            raw: Raw::new(|out| self.check(create(out)))?,
            library: self,
            set,
            destroy,
        })
    }
}

/// The library's handle for one GPU, which all threads may use at once.
#[derive(Clone, Copy)]
pub(crate) struct Cublas {
    library: CublasLibrary,
    handle: Raw<c_void>,
    has_bf16: bool,
}

impl Cublas {
    pub fn new(library: CublasLibrary, card: &Card) -> Result<Cublas> {
        // SAFETY: `out` is a valid place for the handle.
        let handle = Raw::new(|out| library.check(unsafe { (library.0.cublasLtCreate)(out) }))?;
        Ok(Cublas { library, handle, has_bf16: card.info.fast_bf16 })
    }
}

struct Descriptor {
    raw: Raw<c_void>,
    library: CublasLibrary,
    set: SetAttribute,
    destroy: unsafe extern "C" fn(Opaque) -> u32,
}

impl Descriptor {
    fn set<T>(&self, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the library copies the value, and refuses one of the wrong size.
        let status =
            unsafe { (self.set)(self.raw.0, attribute, from_ref(&value).cast(), size_of::<T>()) };
        self.library.check(status)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and queued work does not refer to it.
        unsafe { (self.destroy)(self.raw.0) };
    }
}

/// A matmul with its chosen algorithm.
pub(super) struct Call {
    cublas: Cublas,
    pub matmul: Matmul,
    operation: Descriptor,
    /// Of b, a, the addend and the output.
    layouts: [Descriptor; 4],
    pub choice: Suggestion,
    pub workspace_bytes: usize,
}

impl Call {
    pub fn new(&cublas: &Cublas, matmul: Matmul, workspace_bytes: usize) -> Result<Call> {
        let Matmul { batch, m, n, k, input_dtype, output_dtype, a, b, output, .. } = matmul;
        if input_dtype == DType::BF16 && !cublas.has_bf16 {
            return Err(Error::Unsupported("this GPU has no bf16 units; use f32".into()));
        }
        let library = cublas.library;
        let addend = matmul.addend.unwrap_or(output);
        let [a_type, b_type] = match matmul.narrow_formats() {
            Some(formats) => formats.map(fp8_type),
            None => [data_type(input_dtype); 2],
        };
        let layouts = [
            layout(library, b, [batch, k, n], b_type)?,
            layout(library, a, [batch, m, k], a_type)?,
            layout(library, addend, [batch, m, n], data_type(output_dtype))?,
            layout(library, output, [batch, m, n], data_type(output_dtype))?,
        ];
        let operation = operation(library, &matmul)?;
        let choice = Suggestion::EMPTY;
        let call = Call { cublas, matmul, operation, layouts, choice, workspace_bytes };
        match call.suggestions(1)?[..] {
            [choice] => Ok(Call { choice, ..call }),
            _ => Err(Error::Unsupported("cuBLASLt has no algorithm for it".into())),
        }
    }

    /// Up to `most` algorithms, in the order of the library's guess at their speed.
    pub fn suggestions(&self, most: usize) -> Result<Vec<Suggestion>> {
        let library = self.cublas.library;
        let preference = preference(library, &self.matmul, self.workspace_bytes)?;
        let [b, a, c, d] = self.layouts.each_ref().map(|layout| layout.raw.0);
        let (mut suggestions, mut count) = (vec![Suggestion::EMPTY; most], 0);
        // SAFETY: the descriptors are live, and there is room for `most` suggestions.
        library.check(unsafe {
            (library.0.cublasLtMatmulAlgoGetHeuristic)(
                self.cublas.handle.0,
                self.operation.raw.0,
                b,
                a,
                c,
                d,
                preference.raw.0,
                most as c_int,
                suggestions.as_mut_ptr(),
                &mut count,
            )
        })?;
        suggestions.truncate(count as usize);
        suggestions.retain(|one| one.status == 0 && one.workspace_bytes <= self.workspace_bytes);
        Ok(suggestions)
    }

    pub fn library_version(&self) -> usize {
        // SAFETY: the function takes nothing.
        unsafe { (self.cublas.library.0.cublasLtGetVersion)() }
    }

    /// # Safety
    /// `choice` must be a suggestion for this call. The matrices and the workspace must be
    /// allocated until the call has run.
    pub unsafe fn queue_with(
        &self,
        choice: &Suggestion,
        [a, b, bias, addend, output, a_scale, b_scale]: [Address; 7],
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        if bias != 0 {
            self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, bias)?;
        }
        if a_scale != 0 {
            self.operation.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER as u32, b_scale)?;
            self.operation.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER as u32, a_scale)?;
        }
        let (beta, addend) = if addend == 0 { (0.0, output) } else { (1.0, addend) };
        let layouts = self.layouts.each_ref().map(|layout| layout.raw.0);
        let library = self.cublas.library;
        // SAFETY: the descriptors are live, and the caller vouches for the memory.
        library.check(unsafe {
            (library.0.cublasLtMatmul)(
                self.cublas.handle.0,
                self.operation.raw.0,
                &1.0,
                b,
                layouts[0],
                a,
                layouts[1],
                &beta,
                addend,
                layouts[2],
                output,
                layouts[3],
                &choice.algorithm,
                workspace,
                self.workspace_bytes,
                stream.raw(),
            )
        })
    }
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        _ => cudaDataType_t::CUDA_R_32F,
    }
}

fn fp8_type(format: Fp8) -> cudaDataType_t {
    match format {
        Fp8::E4M3 => cudaDataType_t::CUDA_R_8F_E4M3,
        Fp8::E5M2 => cudaDataType_t::CUDA_R_8F_E5M2,
    }
}

fn layout(
    library: CublasLibrary,
    matrix: Matrix,
    [batch, rows, columns]: [usize; 3],
    data_type: cudaDataType_t,
) -> Result<Descriptor> {
    if [rows, columns, matrix.pitch].iter().any(|&size| size > i32::MAX as usize) {
        return Err(Error::Unsupported("cuBLASLt takes sizes below 2^31".into()));
    }
    let (inner, outer) = if matrix.transposed { (rows, columns) } else { (columns, rows) };
    let (api, inner, outer, pitch) = (library.0, inner as u64, outer as u64, matrix.pitch as i64);
    let layout = library.describe(
        // SAFETY: `out` is a valid place for the descriptor.
        |out| unsafe { (api.cublasLtMatrixLayoutCreate)(out, data_type, inner, outer, pitch) },
        api.cublasLtMatrixLayoutSetAttribute,
        api.cublasLtMatrixLayoutDestroy,
    )?;
    if batch > 1 {
        layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, batch as i32)?;
        layout
            .set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32, matrix.batch_stride as i64)?;
    }
    Ok(layout)
}

fn operation(library: CublasLibrary, matmul: &Matmul) -> Result<Descriptor> {
    // This compute type never rounds f32 inputs to TF32.
    let (compute, scale) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType_t::CUDA_R_32F);
    let operation = library.describe(
        // SAFETY: `out` is a valid place for the descriptor.
        |out| unsafe { (library.0.cublasLtMatmulDescCreate)(out, compute, scale) },
        library.0.cublasLtMatmulDescSetAttribute,
        library.0.cublasLtMatmulDescDestroy,
    )?;
    operation.set(CUBLASLT_MATMUL_DESC_TRANSA as u32, i32::from(matmul.b.transposed))?;
    operation.set(CUBLASLT_MATMUL_DESC_TRANSB as u32, i32::from(matmul.a.transposed))?;
    // A gradient's sums run over all tokens, which is too long to leave in the tensor cores' few bits.
    if matmul.narrow_formats() == Some([Fp8::E4M3; 2]) {
        operation.set(CUBLASLT_MATMUL_DESC_FAST_ACCUM as u32, 1i8)?;
    }
    if let Some(bias) = matmul.bias {
        let epilogue = cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
        operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue)?;
        // Until the first run, an address that shows the heuristic the bias's alignment.
        operation
            .set(CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, alignment(bias.offset) as Address)?;
    }
    Ok(operation)
}

fn preference(library: CublasLibrary, matmul: &Matmul, workspace: usize) -> Result<Descriptor> {
    let preference = library.describe(
        // SAFETY: `out` is a valid place for the descriptor.
        |out| unsafe { (library.0.cublasLtMatmulPreferenceCreate)(out) },
        library.0.cublasLtMatmulPreferenceSetAttribute,
        library.0.cublasLtMatmulPreferenceDestroy,
    )?;
    preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, workspace as u64)?;
    // The other ways to join a split sum round its parts to the output's type.
    let in_f32 = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32, in_f32)?;

    let Matmul { input_dtype, output_dtype, output, .. } = *matmul;
    // Kernels read the bias with accesses as wide as their writes.
    let bias = matmul.bias.map_or(0, |bias| bias.offset);
    let addend = matmul.addend.unwrap_or(output);
    for (attribute, matrix, dtype, also) in [
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, matmul.b, input_dtype, 0),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, matmul.a, input_dtype, 0),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend, output_dtype, bias),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output, output_dtype, bias),
    ] {
        let batch_stride = if matmul.batch > 1 { matrix.batch_stride } else { 0 };
        let distances = matrix.place.offset | also | ((matrix.pitch | batch_stride) * dtype.size());
        preference.set(attribute as u32, alignment(distances) as u32)?;
    }
    Ok(preference)
}

/// The largest useful power of two that divides `bytes`.
fn alignment(bytes: usize) -> usize {
    1 << (bytes | FULL_ALIGNMENT).trailing_zeros()
}
