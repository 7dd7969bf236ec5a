//! Fused attention: one kernel forward, and backward one for each side, so that no sum crosses
//! workgroups. None binds more than the eight buffers that WebGPU promises.

mod cooperative;
mod pass;
mod plain;

use rushlight_ir::library::{AttentionProblem, Call};
use rushlight_ir::plan::Place;

use self::cooperative::Sweep;
use self::pass::Side;
use super::job::Job;
use crate::capabilities::Capabilities;

/// A thread's sums outgrow its registers even before this, but that is better than storing all scores.
const LARGEST_HEAD: usize = 512;
/// With fewer scores than this in a head, nearly all of a tile would be padding.
const FEWEST_SCORES: usize = 64;

pub(crate) fn decline(problem: &AttentionProblem) -> Option<String> {
    if problem.head_size > LARGEST_HEAD {
        return Some(format!("fused attention needs a head size of at most {LARGEST_HEAD}"));
    }
    if problem.queries.saturating_mul(problem.keys) < FEWEST_SCORES {
        return Some(format!(
            "fused attention does not pay below {FEWEST_SCORES} scores in a head"
        ));
    }
    None
}

/// The two terms of each query.
pub(super) fn workspace_bytes(problem: &AttentionProblem) -> usize {
    2 * problem.batch * problem.heads * problem.queries * size_of::<f32>()
}

pub(super) fn forward(problem: AttentionProblem, call: &Call, device: &Capabilities) -> Job {
    match Sweep::choose(problem, call, device) {
        Some(sweep) => sweep.forward(call),
        None => plain::forward(problem, call),
    }
}

pub(super) fn backward(
    problem: AttentionProblem,
    call: &Call,
    terms: Place,
    device: &Capabilities,
) -> [Job; 3] {
    let sweep = Sweep::choose(problem, call, device);
    let [queries, keys] = [Side::Queries, Side::Keys].map(|side| match &sweep {
        Some(sweep) => sweep.gradient(call, side, terms),
        None => plain::gradient(problem, call, side, terms),
    });
    [plain::terms(problem, call, terms), queries, keys]
}
