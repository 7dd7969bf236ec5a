//! The source of attention and its gradient on `mma.sync`, for Turing and every later GPU.
//! `sweep.cuh` has the method.

mod tiling;

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Role};
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use self::tiling::{Pass, Tiling};
use super::addressing::counter_type;
use super::{Gpu, MACHINE, SCALAR, Source, constants};

const TURING: (u32, u32) = (7, 5);
const AMPERE: (u32, u32) = (8, 0);
/// Beyond this, one warp's sums would not fit in its registers.
const LARGEST_HEAD: usize = 256;
/// Positions, and the blocks of a launch, are counted in 32 bits with room to step past the end.
const LARGEST_COUNT: usize = 1 << 30;
/// The threads in a block of the kernels that have no tiles.
const PLAIN_THREADS: usize = 256;

const BACKWARD: &str = concat!(include_str!("gradient.cuh"), include_str!("backward.cu"));
const PAIRED: &str = concat!(include_str!("gradient.cuh"), include_str!("paired.cu"));

/// Why these kernels cannot run `problem`. They take both passes or neither.
pub(crate) fn decline(problem: &AttentionProblem, gpu: &Gpu) -> Option<String> {
    let AttentionProblem { batch, heads, queries, keys, head_size, dtype, .. } = *problem;
    let positions = queries.max(keys);
    let blocks = (batch * heads).saturating_mul(positions.div_ceil(16));
    let reason = if gpu.compute_capability < TURING {
        "fused attention needs a GPU of compute capability 7.5 or more".into()
    } else if dtype == DType::F32 {
        "fused attention on CUDA needs bf16 or f16, not f32".into()
    } else if dtype == DType::BF16 && gpu.compute_capability < AMPERE {
        "fused attention on this GPU needs f16, since its tensor cores have no bf16".into()
    } else if !head_size.is_multiple_of(8) || head_size > LARGEST_HEAD {
        format!("the head size {head_size} is no multiple of 8 up to {LARGEST_HEAD}")
    } else if positions.max(blocks) > LARGEST_COUNT {
        "there are too many positions for one launch".into()
    } else {
        return None;
    };
    Some(reason)
}

/// What the gradient's kernels leave for each other, at offsets into the step's workspace.
pub(crate) struct Workspace {
    /// Into how many parts the query heads of a key head are cut.
    pub parts: usize,
    pub terms: usize,
    pub seers: usize,
    pub part_sums: usize,
    pub bytes: usize,
}

impl Workspace {
    pub fn of(problem: &AttentionProblem, gpu: &Gpu) -> Workspace {
        let AttentionProblem { batch, heads, queries, keys, ranged, .. } = *problem;
        let parts = parts(problem, gpu);
        let mut end = 0;
        let mut take = |pairs: usize| {
            let start = end;
            end += (pairs * 2 * size_of::<f32>()).next_multiple_of(BUFFER_ALIGNMENT);
            start
        };
        let terms = take(batch * heads * queries);
        let seers = take(if ranged { batch * keys } else { 0 });
        let part_sums = take(if parts > 1 { parts * key_elements(problem) } else { 0 });
        Workspace { parts, terms, seers, part_sums, bytes: end }
    }
}

fn key_elements(problem: &AttentionProblem) -> usize {
    problem.batch * problem.kv_heads * problem.keys * problem.head_size
}

/// The fewest parts with which the blocks by key nearly fill the GPU, since each part costs a round
/// trip of dk and dv in f32. A causal mask leaves the average block half the work of the longest.
fn parts(problem: &AttentionProblem, gpu: &Gpu) -> usize {
    let tiling = Tiling::choose(Pass::by_key(problem.head_size), problem.head_size, gpu);
    let blocks = problem.batch * problem.kv_heads * problem.keys.div_ceil(tiling.rows());
    let wanted = tiling.blocks_at_once(gpu) * if problem.causal { 2 } else { 1 };
    let group = problem.heads / problem.kv_heads;
    let mut divisors = (1..=group).filter(|&parts| group.is_multiple_of(parts));
    divisors.find(|parts| 4 * blocks * parts >= 3 * wanted).unwrap_or(group)
}

/// Like all of these kernels, it takes the `Arguments` of `arguments.cuh`.
pub(crate) fn forward(problem: &AttentionProblem, call: &Call, gpu: &Gpu) -> Source {
    sweep(Pass::Output, problem, problem.heads, call, gpu)
}

/// The gradient's kernels, in the order in which they run.
pub(crate) fn gradient(problem: &AttentionProblem, call: &Call, gpu: &Gpu) -> Vec<Source> {
    let parts = parts(problem, gpu);
    let mut sources = vec![sweep(Pass::Dq, problem, problem.heads, call, gpu)];
    if problem.ranged {
        let keys = problem.batch * problem.keys;
        sources.push(plain("attention_seers", include_str!("seers.cu"), keys, problem));
    }
    let by_key = Pass::by_key(problem.head_size);
    sources.push(sweep(by_key, problem, problem.kv_heads * parts, call, gpu));
    if parts > 1 {
        let quads = key_elements(problem) / 4;
        sources.push(plain("attention_parts", include_str!("parts.cu"), quads, problem));
    }
    sources
}

/// A whole source, which ends in `body`.
fn code(name: &str, threads: usize, problem: &AttentionProblem, body: &[&str]) -> String {
    let common = constants(&[
        ("u32 THREADS", threads),
        ("u32 HEAD_SIZE", problem.head_size),
        ("u32 IS_BF16", (problem.dtype == DType::BF16).into()),
    ]);
    let head = [MACHINE, SCALAR, &common, include_str!("mma.cuh"), include_str!("arguments.cuh")];
    [&head, body].concat().join("\n").replace("$name", name)
}

fn plain(name: &str, entry: &str, threads: usize, problem: &AttentionProblem) -> Source {
    Source {
        name: name.into(),
        code: code(name, PLAIN_THREADS, problem, &[entry]),
        grid: [threads.div_ceil(PLAIN_THREADS) as u32, 1, 1],
        block: [PLAIN_THREADS as u32, 1, 1],
        shared_bytes: 0,
    }
}

fn sweep(
    pass: Pass,
    problem: &AttentionProblem,
    own_heads: usize,
    call: &Call,
    gpu: &Gpu,
) -> Source {
    let tiling = Tiling::choose(pass, problem.head_size, gpu);
    let (rows, swept) = if pass.is_by_key() {
        (problem.keys, [Role::Queries, Role::OutputGrad])
    } else {
        (problem.queries, [Role::Keys, Role::Values])
    };
    let [first_stride, second_stride] = swept.map(|role| call.heads(role).position_stride);
    let shape = constants(&[
        ("u32 BY_KEY", pass.is_by_key().into()),
        ("u32 TEAMS", pass.teams()),
        ("u32 OWN_TILES", pass.own_tiles()),
        ("u32 HELD_TILES", tiling.held_tiles),
        ("u32 BLOCKS", tiling.warp_rows / 16),
        ("u32 COLS", tiling.cols),
        ("u32 SPAN", tiling.span),
        ("u32 STAGES", tiling::stages(gpu)),
        ("u32 SECTION_BLOCKS", 4 * tiling.blocks_at_once(gpu)),
        ("u64 FIRST_STRIDE", first_stride),
        ("u64 SECOND_STRIDE", second_stride),
    ]);
    let (name, entry) = match pass {
        Pass::Output => ("attention_output", include_str!("forward.cu")),
        Pass::Dq => ("attention_dq", BACKWARD),
        Pass::DkAndDv => ("attention_dk_dv", BACKWARD),
        Pass::DkAndDvInPairs => ("attention_dk_dv_in_pairs", PAIRED),
    };
    let body = [&shape, &settings(problem), include_str!("sweep.cuh"), entry];
    Source {
        name: name.into(),
        code: code(name, tiling.threads(), problem, &body),
        grid: [(problem.batch * own_heads * rows.div_ceil(tiling.rows())) as u32, 1, 1],
        block: [tiling.threads() as u32, 1, 1],
        shared_bytes: tiling.shared_bytes(problem.head_size, gpu) as u32,
    }
}

fn settings(problem: &AttentionProblem) -> String {
    let AttentionProblem { batch, heads, queries, keys, .. } = *problem;
    let rate = problem.dropout();
    let flags = constants(&[
        ("u32 CAUSAL", problem.causal.into()),
        ("u32 RANGED", problem.ranged.into()),
        ("u32 CAPPED", problem.capped.into()),
        ("u32 SINKS", problem.has_sinks.into()),
        ("u32 DROPS", (rate > 0.0).into()),
        // A uniform number is its 24 bits over 2²⁴, so comparing those saves converting them.
        ("u32 LEAST_KEPT_BITS", (rate * (1 << 24) as f32).ceil() as usize),
    ]);
    let drawn = if rate > 0.0 { (batch * heads * queries).saturating_mul(keys) } else { 0 };
    let boost = 1.0 / (1.0 - rate);
    format!(
        "{flags}constexpr float BOOST = {boost:?}f;\ntypedef {} ScoreCount;",
        counter_type(drawn)
    )
}
