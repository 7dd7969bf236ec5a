//! Attention through cuDNN: which problems it can take, and its plans.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock};

use lru::LruCache;
use rushlight_ir::library::{AttentionProblem, Call};
use rushlight_ir::{Error, Result};

use super::builder::{ALIGNMENT, Binding, Builder};
use super::graphs::{self, Scratch, TILE};
use super::layout::Signature;
use crate::cudnn::{Cudnn, ExecutionPlan};
use crate::driver::{Address, Context, call};
use crate::kernels::Gpu;
use crate::run::Run;
use crate::threads::{join, lock};

const KEPT_PLANS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// Where the graphs have been checked against a reference. Their patterns differ elsewhere.
const CHECKED_COMPUTE_CAPABILITY: (u32, u32) = (9, 0);
const OLDEST_CHECKED_VERSION: (usize, usize) = (9, 14);

fn is_insisted_on() -> bool {
    std::env::var("RUSHLIGHT_CUDNN").as_deref() == Ok("1")
}

fn product(sizes: [usize; 4]) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// cuDNN's repeatable gradient keeps two bytes for each score while it runs.
pub(crate) fn cudnn_scratch_bytes(problem: &AttentionProblem) -> usize {
    let [queries, keys] = [problem.queries, problem.keys].map(|it| it.next_multiple_of(TILE));
    product([2 * problem.batch, problem.heads, queries, keys])
}

/// Whether cuDNN is to be asked about `problem`, which is one that our own kernels take.
pub(crate) fn suits_cudnn(problem: &AttentionProblem, gpu: &Gpu) -> bool {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, .. } = *problem;
    let elements = product([batch, heads + 2 * kv_heads, queries.max(keys), head_size]);
    (gpu.compute_capability == CHECKED_COMPUTE_CAPABILITY || is_insisted_on())
        && !(problem.ranged || problem.capped || problem.has_sinks)
        && (head_size <= 128 || head_size == 256)
        && (!problem.causal || queries == keys)
        && queries.min(keys) > 1
        && batch.max(heads) <= 65535
        && elements <= i32::MAX as usize
}

/// Attention on one GPU.
pub(crate) struct Attentions {
    context: Context,
    cuda_major: u32,
    /// Loaded when first needed.
    cudnn: OnceLock<Result<&'static Cudnn>>,
    /// Never forgotten, so that no answer changes. An entry is far smaller than a plan.
    answers: Mutex<HashMap<(AttentionProblem, bool), Option<String>>>,
    plans: Mutex<LruCache<Signature, Arc<AttentionPlan>>>,
}

impl Attentions {
    pub fn new(context: Context, cuda_major: u32) -> Attentions {
        let plans = Mutex::new(LruCache::new(KEPT_PLANS));
        Attentions { context, cuda_major, cudnn: OnceLock::new(), answers: Mutex::default(), plans }
    }

    fn cudnn(&self) -> Result<&'static Cudnn> {
        let load = || {
            let cudnn = Cudnn::open(self.cuda_major)?;
            let (major, minor) = cudnn.version;
            if cudnn.version < OLDEST_CHECKED_VERSION && !is_insisted_on() {
                return Err(Error::Unavailable(format!(
                    "Rushlight's use of cuDNN {major}.{minor} is untested; RUSHLIGHT_CUDNN=1 tries it anyway"
                )));
            }
            Ok(&*Box::leak(Box::new(cudnn)))
        };
        self.cudnn.get_or_init(load).clone()
    }

    /// Why cuDNN has no engine for `problem`. To find out, the passes are built side by side,
    /// which leaves their kernels in CUDA's cache for the layout that the plan settles on.
    pub fn decline(&self, problem: &AttentionProblem, with_gradient: bool) -> Option<String> {
        let question = (*problem, with_gradient);
        if let Some(answer) = lock(&self.answers).get(&question) {
            return answer.clone();
        }
        let build = |is_backward| self.build(Signature::dense(*problem, is_backward));
        let built = if with_gradient {
            let (forward, backward) = join(|| build(false), || build(true));
            forward.and(backward)
        } else {
            build(false)
        };
        let answer = built.err().map(|error| error.to_string());
        if let Some(reason) = &answer {
            log::info!("attention of {problem} goes without cuDNN: {reason}");
        }
        lock(&self.answers).entry(question).or_insert(answer).clone()
    }

    /// The plan of an attention or its gradient.
    pub fn plan(&self, problem: AttentionProblem, call: &Call) -> Result<Arc<AttentionPlan>> {
        self.build(Signature::of(problem, call)).map_err(|error| {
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
    /// This must be the plan of `call`, whose memory must be allocated until it has run.
    pub unsafe fn queue(&self, call: &Call, run: &Run<'_>) -> Result<()> {
        let Run { resolve, workspace, stream, .. } = *run;
        let address = |binding: &Binding| match binding {
            Binding::Operand(role) => call
                .optional(*role)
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
