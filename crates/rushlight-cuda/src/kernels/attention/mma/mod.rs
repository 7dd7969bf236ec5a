//! The source of attention and its gradient on `mma.sync`, for Turing and every later GPU.
//! `sweep.cuh` has the method.

mod tiling;

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use self::tiling::{LARGEST_SLICE, Pass, Tiling};
use super::{SOFTMAX, Workspace, code, plain, settings, sum_of_parts};
use crate::kernels::{Gpu, Source, constants};

const TURING: (u32, u32) = (7, 5);
const AMPERE: (u32, u32) = (8, 0);
/// The heads that two warps share. Each half is whole lines of a tile.
const SLICED_HEADS: [usize; 2] = [384, 512];
/// Positions, and the blocks of a launch, are counted in 32 bits with room to step past the end.
const LARGEST_COUNT: usize = 1 << 30;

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
    } else if !head_size.is_multiple_of(8)
        || (head_size > LARGEST_SLICE && !SLICED_HEADS.contains(&head_size))
    {
        format!(
            "the head size {head_size} is neither a multiple of 8 up to {LARGEST_SLICE} nor one of {SLICED_HEADS:?}"
        )
    } else if positions.max(blocks) > LARGEST_COUNT {
        "there are too many positions for one launch".into()
    } else {
        return None;
    };
    Some(reason)
}

pub(crate) fn workspace(problem: &AttentionProblem, is_gradient: bool, gpu: &Gpu) -> Workspace {
    if !is_gradient {
        return Workspace::new(problem, 1, 0, 0);
    }
    let AttentionProblem { batch, heads, queries, keys, ranged, .. } = *problem;
    let pairs = [batch * heads * queries, if ranged { batch * keys } else { 0 }];
    let [terms, seers] = pairs.map(|count| 2 * count * size_of::<f32>());
    Workspace::new(problem, parts(problem, gpu), terms, seers)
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

/// The kernels of either pass, in the order in which they run. Each takes the `Arguments` of
/// `arguments.cuh`.
pub(crate) fn sources(
    problem: &AttentionProblem,
    is_gradient: bool,
    call: &Call,
    gpu: &Gpu,
) -> Vec<Source> {
    if !is_gradient {
        return vec![sweep(Pass::Output, problem, problem.heads, call, gpu)];
    }
    let parts = parts(problem, gpu);
    let mut sources = vec![sweep(Pass::Dq, problem, problem.heads, call, gpu)];
    if problem.ranged {
        let keys = problem.batch * problem.keys;
        sources.push(plain("attention_seers", include_str!("seers.cu"), keys, problem));
    }
    let by_key = Pass::by_key(problem.head_size);
    sources.push(sweep(by_key, problem, problem.kv_heads * parts, call, gpu));
    if parts > 1 {
        sources.push(sum_of_parts(problem));
    }
    sources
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
        ("u32 SLICES", tiling.slices),
        ("u32 OWN_TILES", pass.own_tiles()),
        ("u32 HELD_TILES", tiling.held_tiles),
        ("u32 OVERLAID_TILES", tiling.overlaid_tiles),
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
    let body = [
        &shape,
        &settings(problem),
        SOFTMAX,
        crate::kernels::WARP_PRODUCT,
        include_str!("mma.cuh"),
        include_str!("sweep.cuh"),
        entry,
    ];
    Source {
        name: name.into(),
        code: code(name, tiling.threads(), problem, &body),
        grid: [(problem.batch * own_heads * rows.div_ceil(tiling.rows())) as u32, 1, 1],
        block: [tiling.threads() as u32, 1, 1],
        shared_bytes: tiling.shared_bytes(problem.head_size, gpu) as u32,
    }
}
