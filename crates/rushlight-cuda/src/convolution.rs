//! Convolution through cuDNN, with channels last and only by engines that repeat their bits.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::*,
    cudnnBackendNumericalNote_t::{self as Note, *},
    cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
    cudnnDataType_t::*,
};
use lru::LruCache;
use rushlight_ir::convolution::{ConvolutionProblem, Role};
use rushlight_ir::library::LibraryOp;
use rushlight_ir::{DType, Error, Result};

use crate::cudnn::{Cudnn, Descriptor, ExecutionPlan, attribute, link};
use crate::driver::{Address, Context, Stream};
use crate::threads::lock;

const KEPT_PLANS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
/// The tensors' ids, in the order of their roles.
const IDS: [i64; 3] = [1, 2, 3];
/// How many of the engines that a heuristic lists are looked at.
const LISTED_ENGINES: usize = 48;
/// An engine may have this much scratch memory, or as much as its tensors take.
const WORKSPACE_BYTES: usize = 128 << 20;

/// Convolution on one GPU.
pub(crate) struct Convolutions {
    context: Context,
    cuda_major: u32,
    /// Loaded when first needed.
    cudnn: OnceLock<Result<&'static Cudnn>>,
    plans: Mutex<LruCache<ConvolutionProblem, Arc<ConvolutionPlan>>>,
}

/// One pass of a convolution, compiled.
pub(crate) struct ConvolutionPlan(ExecutionPlan);

impl Convolutions {
    pub fn new(context: Context, cuda_major: u32) -> Convolutions {
        let plans = Mutex::new(LruCache::new(KEPT_PLANS));
        Convolutions { context, cuda_major, cudnn: OnceLock::new(), plans }
    }

    fn cudnn(&self) -> Result<&'static Cudnn> {
        let load = || {
            let cudnn = Cudnn::open(self.cuda_major).inspect_err(|reason| {
                log::warn!(
                    "convolution will be slower and take more memory without cuDNN: {reason}"
                );
            })?;
            Ok(&*Box::leak(Box::new(cudnn)))
        };
        self.cudnn.get_or_init(load).clone()
    }

    /// The plan of the first engine that suits, in the order in which cuDNN expects them to be fast.
    pub fn plan(&self, problem: &ConvolutionProblem) -> Result<Arc<ConvolutionPlan>> {
        self.context.bind()?;
        if let Some(plan) = lock(&self.plans).get(problem) {
            return Ok(plan.clone());
        }
        let cudnn = self.cudnn()?;
        let (operation, _parts) = describe(cudnn, problem)?;
        let graph = cudnn.graph(&[operation.raw.0])?;
        let (banned, room) = (banned_notes(problem.dtype), problem.bytes() as usize);
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            for engine in cudnn.engines(&graph, mode, LISTED_ENGINES).unwrap_or_default() {
                if cudnn.has_any_note(&engine, &banned).unwrap_or(true) {
                    continue;
                }
                let Ok(plan) = cudnn.compile(&engine) else { continue };
                if plan.workspace_bytes <= WORKSPACE_BYTES.max(room) {
                    let plan = Arc::new(ConvolutionPlan(plan));
                    lock(&self.plans).put(*problem, plan.clone());
                    return Ok(plan);
                }
            }
        }
        Err(Error::Unsupported(format!("cuDNN has no repeatable engine for the {problem}")))
    }
}

/// Tensor cores take 32 channels at a time. An H100 needs four times as long for a 7 x 7 window of 3
/// as for a 7 x 1 window of 32.
pub(crate) fn full_speed_channels(dtype: DType) -> Option<usize> {
    (dtype != DType::F32).then_some(32)
}

/// What would change the bits from run to run, or lose more digits than a sum in f32 does.
fn banned_notes(dtype: DType) -> Vec<Note> {
    let mut banned = vec![
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_FFT,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
    ];
    // Tensor cores take f32 as TF32.
    if dtype == DType::F32 {
        banned.push(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    }
    banned
}

/// The operation, and the descriptors that it refers to.
fn describe(
    cudnn: &'static Cudnn,
    problem: &ConvolutionProblem,
) -> Result<(Descriptor, Vec<Descriptor>)> {
    let mut parts = vec![settings(cudnn, problem)?];
    for (id, shape) in IDS.into_iter().zip(problem.shapes()) {
        parts.push(tensor(cudnn, id, shape, problem.dtype)?);
    }
    let (kind, links, [alpha, beta]) = match problem.result {
        Role::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            ],
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Role::Weight => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            ],
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
        Role::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            ],
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
    };
    let raws: Vec<*mut c_void> = parts.iter().map(|part| part.raw.0).collect();
    let mut attributes: Vec<_> =
        links.into_iter().zip(&raws).map(|(name, raw)| link(name, raw)).collect();
    attributes.push(attribute(alpha, CUDNN_TYPE_FLOAT, &[1.0f32]));
    attributes.push(attribute(beta, CUDNN_TYPE_FLOAT, &[0.0f32]));
    Ok((cudnn.describe(kind, &attributes)?, parts))
}

/// cuDNN works the groups out from the channels of the input and the weight.
fn settings(cudnn: &'static Cudnn, problem: &ConvolutionProblem) -> Result<Descriptor> {
    let stride = problem.window.map(|slide| slide.stride as i64);
    let padding = problem.window.map(|slide| slide.padding as i64);
    let dilation = problem.window.map(|slide| slide.dilation as i64);
    let mode = [CUDNN_CROSS_CORRELATION];
    cudnn.describe(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            attribute(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT]),
            attribute(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &mode),
            attribute(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, &[2i64]),
            attribute(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, &padding),
            attribute(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, &padding),
            attribute(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, &dilation),
            attribute(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, &stride),
        ],
    )
}

/// cuDNN lists the channels second, wherever they lie.
fn tensor(cudnn: &'static Cudnn, id: i64, shape: [usize; 4], dtype: DType) -> Result<Descriptor> {
    let [count, height, width, channels] = shape.map(|size| size as i64);
    let strides = [height * width * channels, 1, width * channels, channels];
    let dtype = match dtype {
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        DType::F16 => CUDNN_DATA_HALF,
        _ => CUDNN_DATA_FLOAT,
    };
    cudnn.describe(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            attribute(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[dtype]),
            attribute(
                CUDNN_ATTR_TENSOR_DIMENSIONS,
                CUDNN_TYPE_INT64,
                &[count, channels, height, width],
            ),
            attribute(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &strides),
            attribute(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[id]),
            attribute(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &[16i64]),
        ],
    )
}

impl ConvolutionPlan {
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes
    }

    /// # Safety
    /// The tensors and the workspace must be allocated until it has run.
    pub unsafe fn queue(
        &self,
        tensors: [Address; 3],
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the ids are in the order of the tensors, and the caller vouches for the memory.
        unsafe { self.0.execute(&IDS, &tensors, workspace, stream) }
    }
}
