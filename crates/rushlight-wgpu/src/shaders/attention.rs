//! Fused attention: one kernel forward, and backward one for each side, so that no sum crosses
//! workgroups. None binds more than the eight buffers that WebGPU promises.

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Heads, Role};
use rushlight_ir::plan::Place;

use super::job::{Arg, Args, Job, Operand, axis};
use super::template::Template;

/// The positions of a workgroup, and the dimensions of a head that it stages at once.
const TILE: usize = 32;
/// A thread's sums outgrow its registers even before this, but that is better than storing all scores.
const LARGEST_HEAD: usize = 512;
/// With fewer scores than this in a head, nearly all of a tile would be padding.
const FEWEST_SCORES: usize = 64;
/// The most rounds that finding the queries of a tile of keys takes.
const SEARCH_ROUNDS: usize = 32;

pub(crate) fn decline(problem: &AttentionProblem) -> Option<String> {
    if problem.head_size > LARGEST_HEAD {
        return Some(format!("fused attention needs a head size of at most {LARGEST_HEAD}"));
    }
    (problem.queries.saturating_mul(problem.keys) < FEWEST_SCORES)
        .then(|| format!("fused attention does not pay below {FEWEST_SCORES} scores in a head"))
}

/// The two terms of each query.
pub(super) fn workspace_bytes(problem: &AttentionProblem) -> usize {
    2 * problem.batch * problem.heads * problem.queries * size_of::<f32>()
}

pub(super) fn forward(problem: AttentionProblem, call: &Call) -> Job {
    let mut pass = Pass::over_scores(problem, call, Side::Queries);
    pass.heads("output", call.heads(Role::Output), Side::Queries, true);
    pass.per_query("log_sum_exp", call.place(Role::LogSumExp), 1, true);
    if let Some(sinks) = call.optional(Role::Sinks) {
        pass.add(Operand::new("sinks", sinks, DType::F32), Side::Queries, [1, 0], false);
    }
    pass.job("attention", include_str!("wgsl/attention_forward.wgsl"), 2)
}

pub(super) fn backward(problem: AttentionProblem, call: &Call, workspace: Place) -> [Job; 3] {
    let mut terms = Pass::new(problem, call, Side::Queries);
    terms.heads("output", call.heads(Role::Output), Side::Queries, false);
    terms.heads("d_output", call.heads(Role::OutputGrad), Side::Queries, false);
    terms.per_query("log_sum_exp", call.place(Role::LogSumExp), 1, false);
    terms.per_query("terms", workspace, 2, true);
    let [mut queries, mut keys] = [Side::Queries, Side::Keys].map(|side| {
        let mut pass = Pass::over_scores(problem, call, side);
        pass.heads("d_output", call.heads(Role::OutputGrad), Side::Queries, false);
        pass.per_query("terms", workspace, 2, false);
        pass
    });
    queries.heads("dq", call.heads(Role::QueriesGrad), Side::Queries, true);
    keys.heads("dk", call.heads(Role::KeysGrad), Side::Keys, true);
    keys.heads("dv", call.heads(Role::ValuesGrad), Side::Keys, true);
    [
        terms.job("attention's terms", include_str!("wgsl/attention_terms.wgsl"), 0),
        queries.job("attention's query gradient", include_str!("wgsl/attention_queries.wgsl"), 3),
        keys.job("attention's key gradient", include_str!("wgsl/attention_keys.wgsl"), 4),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Queries,
    Keys,
}

/// A kernel whose grid is the heads, the batch and the tiles of positions of one side.
struct Pass {
    problem: AttentionProblem,
    side: Side,
    args: Args,
    operands: Vec<Operand>,
    heads: Vec<&'static str>,
}

impl Pass {
    fn new(problem: AttentionProblem, call: &Call, side: Side) -> Pass {
        let mut args = Args::default();
        args.sizes([
            ("heads", problem.heads),
            ("heads_per_key", problem.heads / problem.kv_heads),
            ("queries", problem.queries),
            ("keys", problem.keys),
            ("head_size", problem.head_size),
            ("causal", problem.causal.into()),
        ]);
        args.add("scale", Arg::Scalar(call.place(Role::Scale).offset));
        if let Some(key) = call.optional(Role::DropoutKey) {
            let kept_scale = 1.0 / (1.0 - problem.dropout());
            args.add("dropout_key_low", Arg::Scalar(key.offset));
            args.add("dropout_key_high", Arg::Scalar(key.offset + 4));
            args.add("rate", Arg::Bits(problem.dropout_bits));
            args.add("kept_scale", Arg::Bits(kept_scale.to_bits()));
        }
        if let Some(cap) = call.optional(Role::Cap) {
            args.add("cap", Arg::Scalar(cap.offset));
        }
        Pass { problem, side, args, operands: Vec::new(), heads: Vec::new() }
    }

    /// A kernel that reads the queries, keys and values.
    fn over_scores(problem: AttentionProblem, call: &Call, side: Side) -> Pass {
        let mut pass = Pass::new(problem, call, side);
        pass.heads("q", call.heads(Role::Queries), Side::Queries, false);
        pass.heads("k", call.heads(Role::Keys), Side::Keys, false);
        pass.heads("v", call.heads(Role::Values), Side::Keys, false);
        if let Some(ranges) = call.optional(Role::Ranges) {
            let bounds = 2 * problem.queries;
            let operand = Operand::new("ranges", ranges, DType::I32).spanning(&[axis(bounds, 1)]);
            pass.add(operand, Side::Keys, [0, bounds], false);
        }
        pass
    }

    /// The heads and the positions of a side.
    fn sizes(&self, side: Side) -> (usize, usize) {
        match side {
            Side::Queries => (self.problem.heads, self.problem.queries),
            Side::Keys => (self.problem.kv_heads, self.problem.keys),
        }
    }

    fn heads(&mut self, name: &'static str, heads: Heads, side: Side, is_written: bool) {
        let Heads { place, batch_stride, head_stride, position_stride } = heads;
        let (positions, size) = (self.sizes(side).1, self.problem.head_size);
        self.args.sizes_of(name, [("batch_stride", batch_stride), ("head_stride", head_stride)]);
        self.args.sizes_of(name, [("position_stride", position_stride), ("positions", positions)]);
        let operand = Operand::new(name, place, self.problem.dtype)
            .in_quads(&[batch_stride, head_stride, position_stride, size])
            .spanning(&[axis(positions, position_stride), axis(size, 1)]);
        self.add(operand, side, [head_stride, batch_stride], is_written);
        self.heads.push(name);
    }

    fn per_query(&mut self, name: &str, place: Place, floats: usize, is_written: bool) {
        let of_head = floats * self.problem.queries;
        let operand = Operand::new(name, place, DType::F32).spanning(&[axis(of_head, 1)]);
        self.add(operand, Side::Queries, [of_head, self.problem.heads * of_head], is_written);
    }

    fn add(&mut self, operand: Operand, side: Side, strides: [usize; 2], is_written: bool) {
        let (heads, grid_heads) = (self.sizes(side).0, self.sizes(self.side).0);
        let axes = [axis(heads, strides[0]), axis(grid_heads.div_ceil(heads), 0)];
        let mut operand = (operand.walking(0, heads.div_ceil(grid_heads), &axes)).walking(
            1,
            1,
            &[axis(self.problem.batch, strides[1])],
        );
        operand.is_written = is_written;
        self.operands.push(operand);
    }

    /// `products` is the number of matrix products that the kernel makes of each pair of tiles.
    fn job(self, name: &str, main: &'static str, products: usize) -> Job {
        let problem = self.problem;
        let chunks = problem.head_size.div_ceil(TILE);
        let (heads, positions) = self.sizes(self.side);
        let other_tiles = match self.side {
            Side::Queries => problem.keys.div_ceil(TILE),
            Side::Keys => problem.queries.div_ceil(TILE) * (problem.heads / problem.kv_heads),
        };
        let mut template = Template::default()
            .set("CHUNKS", chunks)
            .set("DROPOUT", problem.dropout_bits != 0)
            .set("RANGED", problem.ranged)
            .set("CAPPED", problem.capped)
            .set("SINKS", problem.has_sinks)
            .list("HEADS", &self.heads);
        let sources =
            [include_str!("wgsl/softmax.wgsl"), include_str!("wgsl/attention.wgsl"), main];
        Job {
            name: name.into(),
            code: sources.map(|source| template.expand(source)).concat(),
            args: self.args,
            operands: self.operands,
            checks_indices: false,
            groups: [heads, problem.batch, positions.div_ceil(TILE)],
            // Staging takes about as long as multiplying.
            work: ((other_tiles * products + 1) * chunks) as u64 * 4 * TILE.pow(3) as u64,
            rounds: (other_tiles + 1) * (chunks * products + 1) * (TILE / 4 + 2) + SEARCH_ROUNDS,
        }
    }
}
