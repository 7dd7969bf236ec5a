//! Fused attention: which problems cuDNN and our own gradient get, and cuDNN's plans.

mod builder;
mod graphs;
mod own_grad;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock};

use lru::LruCache;
use rushlight_ir::plan::{Action, AttentionProblem, Heads, Place};
use rushlight_ir::{DType, Error, Result};

use crate::cudnn::{Cudnn, ExecutionPlan};
use crate::driver::{Address, Context, Stream, call};
use crate::kernels::{Gpu, suits_attention_grad};
use crate::launch::Resolve;
use crate::threads::{join, lock};

use builder::{Binding, Builder, Dims};
#[cfg(test)]
pub(crate) use graphs::needs_lengths;
use graphs::{Scratch, TILE};
pub(crate) use own_grad::queue_own_grad;

/// What divides every address. cuDNN does not check, and would read from the multiple below.
const ALIGNMENT: u64 = 16;
const KEPT_PLANS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// Where the graphs have been checked against a reference. Their patterns differ elsewhere.
const CHECKED_COMPUTE_CAPABILITY: (u32, u32) = (9, 0);
const OLDEST_CHECKED_VERSION: (usize, usize) = (9, 14);

/// What a pass reads and writes. The vectors come first, those of the forward pass in front.
#[derive(Clone, Copy)]
enum Operand {
    Q,
    K,
    V,
    Output,
    DOutput,
    Dq,
    Dk,
    Dv,
    LogSumExp,
    Scale,
    DropoutKey,
    Lengths,
}

const FORWARD_VECTORS: usize = Operand::DOutput as usize;
const BACKWARD_VECTORS: usize = Operand::LogSumExp as usize;

impl From<Operand> for Binding {
    fn from(operand: Operand) -> Binding {
        Binding::Place(operand as usize)
    }
}

/// All that a plan depends on, so equal layers share one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Signature {
    problem: AttentionProblem,
    /// Of each of the pass's vectors, in the order of [`Operand`].
    strides: Vec<Dims>,
}

impl Signature {
    /// The signature of `action`, and its places in the order of [`Operand`].
    fn of(action: &Action) -> Result<(Signature, Vec<Option<Place>>)> {
        let (forward, gradients) = match action {
            Action::Attention(forward) => (&**forward, Vec::new()),
            Action::AttentionGrad(grad) => {
                (&grad.forward, vec![grad.d_output, grad.dq, grad.dk, grad.dv])
            }
            _ => return Err(Error::Failed("cuDNN was given a step that is not attention".into())),
        };
        let vectors = [vec![forward.q, forward.k, forward.v, forward.output], gradients].concat();
        let mut places: Vec<_> = vectors.iter().map(|heads| Some(heads.place)).collect();
        places.resize(BACKWARD_VECTORS, None);
        places.extend([Some(forward.log_sum_exp), Some(forward.scale), forward.dropout_key]);
        places.push(forward.lengths);
        let problem = forward.problem;
        let strides = vectors.iter().zip(vector_sizes(&problem)).map(strides).collect();
        Ok((Signature { problem, strides }, places))
    }

    /// A pass over this many vectors, each stored densely with positions before heads.
    fn dense(problem: AttentionProblem, vectors: usize) -> Signature {
        let strides =
            |[_, heads, positions, size]: Dims| [positions * heads * size, size, heads * size, 1];
        Signature { problem, strides: vector_sizes(&problem).map(strides)[..vectors].to_vec() }
    }

    fn is_backward(&self) -> bool {
        self.strides.len() == BACKWARD_VECTORS
    }
}

/// The sizes of each vector, in the order of [`Operand`].
fn vector_sizes(problem: &AttentionProblem) -> [Dims; BACKWARD_VECTORS] {
    let query = [problem.batch, problem.heads, problem.queries, problem.head_size];
    let key = [problem.batch, problem.kv_heads, problem.keys, problem.head_size];
    [query, key, key, query, query, query, key, key]
}

/// A plan may give a dimension of size 1 any stride, but cuDNN reads the layout from all of them.
fn strides((of, [batch, heads, positions, size]): (&Heads, Dims)) -> Dims {
    let head_stride = if heads == 1 { size } else { of.head_stride };
    let whole = (heads * head_stride).max(positions * of.position_stride);
    [if batch == 1 { whole } else { of.batch_stride }, head_stride, of.position_stride, 1]
}

fn has_dropout(problem: &AttentionProblem) -> bool {
    f32::from_bits(problem.dropout_bits) > 0.0
}

pub(crate) fn goes_to_cudnn(action: &Action, gpu: &Gpu) -> bool {
    match action {
        Action::Attention(_) => true,
        Action::AttentionGrad(grad) => !suits_attention_grad(&grad.forward.problem, gpu),
        _ => false,
    }
}

/// Why cuDNN is not even asked about `problem`, on a GPU with this much memory.
pub(crate) fn outside_rules(
    problem: &AttentionProblem,
    gpu: &Gpu,
    memory_bytes: usize,
) -> Option<String> {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, .. } = *problem;
    let product = |sizes: [usize; 4]| sizes.into_iter().fold(1, usize::saturating_mul);
    let tiled = |length: usize| length.next_multiple_of(TILE);
    let workspace = product([2 * batch, heads, tiled(queries), tiled(keys)]);
    let elements = product([batch, heads + 2 * kv_heads, queries.max(keys), head_size]);
    let reason = if !matches!(problem.dtype, DType::BF16 | DType::F16) {
        format!("cuDNN has no attention gradient in {}", problem.dtype)
    } else if !head_size.is_multiple_of(8) || (head_size > 128 && head_size != 256) {
        format!("the head size {head_size} is neither a multiple of 8 up to 128 nor 256")
    } else if batch.max(heads) > 65535 {
        "cuDNN takes at most 65535 batch entries and heads".into()
    } else if queries == 1 || keys == 1 {
        "cuDNN has no attention gradient for a single position".into()
    } else if problem.causal && queries != keys {
        "causal attention goes to cuDNN only with as many keys as queries".into()
    } else if elements > i32::MAX as usize {
        "attention goes to cuDNN only with fewer than 2^31 elements in q, k and v".into()
    } else if workspace > memory_bytes && !suits_attention_grad(problem, gpu) {
        format!("cuDNN's repeatable gradient would need {workspace} bytes of scratch memory")
    } else {
        return None;
    };
    Some(reason)
}

/// Attention on one GPU.
pub(crate) struct Attentions {
    context: Context,
    cuda_major: u32,
    /// Loaded when first needed.
    cudnn: OnceLock<Result<&'static Cudnn>>,
    /// Never forgotten, so that no answer changes. An entry is far smaller than a plan.
    answers: Mutex<HashMap<AttentionProblem, Option<String>>>,
    plans: Mutex<LruCache<Signature, Arc<AttentionPlan>>>,
}

impl Attentions {
    pub fn new(context: Context, cuda_major: u32) -> Attentions {
        let plans = Mutex::new(LruCache::new(KEPT_PLANS));
        Attentions { context, cuda_major, cudnn: OnceLock::new(), answers: Mutex::default(), plans }
    }

    fn cudnn(&self) -> Result<&'static Cudnn> {
        let load = || {
            let cudnn = self.load().inspect_err(|reason| {
                log::warn!("attention will be slower and take more memory without cuDNN: {reason}");
            })?;
            Ok(&*Box::leak(Box::new(cudnn)))
        };
        self.cudnn.get_or_init(load).clone()
    }

    fn load(&self) -> Result<Cudnn> {
        let insist = std::env::var("RUSHLIGHT_CUDNN").as_deref() == Ok("1");
        let unchecked = |what: &str| {
            Err(Error::Unavailable(format!(
                "Rushlight's use of cuDNN is untested with {what}; RUSHLIGHT_CUDNN=1 tries it anyway"
            )))
        };
        let card = self.context.card;
        if card.gpu.compute_capability != CHECKED_COMPUTE_CAPABILITY && !insist {
            return unchecked(&card.info.name);
        }
        let cudnn = Cudnn::open(self.cuda_major)?;
        if cudnn.version < OLDEST_CHECKED_VERSION && !insist {
            return unchecked(&format!("cuDNN {}.{}", cudnn.version.0, cudnn.version.1));
        }
        Ok(cudnn)
    }

    /// Why `problem` gets no fused kernel. To find out, cuDNN's passes are built side by side,
    /// which leaves their kernels in CUDA's cache for the layout that the plan settles on.
    pub fn decline(&self, problem: &AttentionProblem) -> Option<String> {
        let card = self.context.card;
        if let Some(reason) = outside_rules(problem, &card.gpu, card.memory_bytes) {
            return Some(reason);
        }
        if let Some(answer) = lock(&self.answers).get(problem) {
            return answer.clone();
        }
        let build = |vectors| self.build(Signature::dense(*problem, vectors));
        let built = if suits_attention_grad(problem, &card.gpu) {
            build(FORWARD_VECTORS)
        } else {
            let (forward, backward) = join(|| build(FORWARD_VECTORS), || build(BACKWARD_VECTORS));
            forward.and(backward)
        };
        let answer = built.err().map(|error| error.to_string());
        lock(&self.answers).entry(*problem).or_insert(answer).clone()
    }

    /// The plan of an attention step or its gradient.
    pub fn plan(&self, action: &Action) -> Result<Arc<AttentionPlan>> {
        self.build(Signature::of(action)?.0).map_err(|error| {
            Error::Unsupported(format!("{error}. Set RUSHLIGHT_CUDNN=0 to do without cuDNN."))
        })
    }

    fn build(&self, signature: Signature) -> Result<Arc<AttentionPlan>> {
        self.context.bind()?;
        if let Some(plan) = lock(&self.plans).get(&signature) {
            return Ok(plan.clone());
        }
        let cudnn = self.cudnn()?;
        let mut graph = Builder::new(cudnn);
        let scratch = graphs::write(&mut graph, &signature, cudnn.version)?;
        let (execution, tensors) = graph.finish()?;
        let (ids, bindings) = tensors.into_iter().unzip();
        let plan = Arc::new(AttentionPlan { execution, ids, bindings, scratch });
        lock(&self.plans).put(signature, plan.clone());
        Ok(plan)
    }
}

/// One pass of attention, compiled.
pub(crate) struct AttentionPlan {
    execution: ExecutionPlan,
    ids: Vec<i64>,
    bindings: Vec<Binding>,
    scratch: Scratch,
}

impl AttentionPlan {
    pub fn workspace_bytes(&self) -> usize {
        self.scratch.bytes + self.execution.workspace_bytes
    }

    /// # Safety
    /// This must be the plan of `action`, whose memory must be allocated until it has run.
    pub unsafe fn queue(
        &self,
        action: &Action,
        resolve: Resolve,
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        let (_, places) = Signature::of(action)?;
        let address = |binding: &Binding| match binding {
            Binding::Place(operand) => places[*operand]
                .map(resolve)
                .filter(|address| address.is_multiple_of(ALIGNMENT))
                .ok_or_else(|| Error::Failed("an operand of attention is misplaced".into())),
            Binding::Scratch(offset) => Ok(workspace + *offset as u64),
            Binding::Constant(value) => {
                Ok(std::ptr::from_ref(value).expose_provenance() as Address)
            }
        };
        let addresses = self.bindings.iter().map(address).collect::<Result<Vec<_>>>()?;
        // SAFETY: the workspace has the size that we asked for, the constants live in `self`, and
        // the caller vouches for the rest.
        unsafe {
            for &(offset, words, value) in &self.scratch.fills {
                call!(cuMemsetD32Async(workspace + offset as u64, value, words, stream.raw()))?;
            }
            let library_part = workspace + self.scratch.bytes as u64;
            self.execution.execute(&self.ids, &addresses, library_part, stream)
        }
    }
}
