//! The arguments, operands and grid of one of attention's kernels.

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Heads, Role};
use rushlight_ir::plan::Place;

use crate::shaders::job::{Arg, Args, Job, Operand, axis};
use crate::shaders::template::Template;

/// The most rounds that finding the queries of a tile of keys takes.
const SEARCH_ROUNDS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Queries,
    Keys,
}

/// A kernel whose grid is the heads, the batch and the tiles of positions of one side.
pub(super) struct Pass {
    problem: AttentionProblem,
    side: Side,
    args: Args,
    operands: Vec<Operand>,
    heads: Vec<&'static str>,
}

impl Pass {
    pub fn new(problem: AttentionProblem, call: &Call, side: Side) -> Pass {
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

    /// Adds what tells a kernel which keys each query sees.
    pub fn ranges(&mut self, call: &Call) {
        if let Some(ranges) = call.optional(Role::Ranges) {
            let bounds = 2 * self.problem.queries;
            let operand = Operand::new("ranges", ranges, DType::I32).spanning(&[axis(bounds, 1)]);
            self.add(operand, Side::Keys, [0, bounds], false);
        }
    }

    /// Adds what only the forward kernel has beside its output.
    pub fn totals(&mut self, call: &Call) {
        self.per_query("log_sum_exp", call.place(Role::LogSumExp), 1, true);
        if let Some(sinks) = call.optional(Role::Sinks) {
            self.add(Operand::new("sinks", sinks, DType::F32), Side::Queries, [1, 0], false);
        }
    }

    /// The heads and the positions of a side.
    fn sizes(&self, side: Side) -> (usize, usize) {
        match side {
            Side::Queries => (self.problem.heads, self.problem.queries),
            Side::Keys => (self.problem.kv_heads, self.problem.keys),
        }
    }

    /// Adds the vectors of `role`, of which a thread moves `unit` elements at once if it can.
    pub fn heads(&mut self, name: &'static str, call: &Call, role: Role, unit: usize) {
        let Heads { place, batch_stride, head_stride, position_stride } = call.heads(role);
        let (side, is_written) = match role {
            Role::Keys | Role::Values => (Side::Keys, false),
            Role::KeysGrad | Role::ValuesGrad => (Side::Keys, true),
            Role::QueriesGrad => (Side::Queries, true),
            Role::Output => (Side::Queries, call.optional(Role::OutputGrad).is_none()),
            _ => (Side::Queries, false),
        };
        let (positions, size) = (self.sizes(side).1, self.problem.head_size);
        self.args.sizes_of(name, [("batch_stride", batch_stride), ("head_stride", head_stride)]);
        self.args.sizes_of(name, [("position_stride", position_stride), ("positions", positions)]);
        let operand = Operand::new(name, place, self.problem.dtype)
            .in_units_of(unit, &[batch_stride, head_stride, position_stride, size])
            .spanning(&[axis(positions, position_stride), axis(size, 1)]);
        self.add(operand, side, [head_stride, batch_stride], is_written);
        self.heads.push(name);
    }

    pub fn per_query(&mut self, name: &str, place: Place, floats: usize, is_written: bool) {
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

    /// How many spans of the other side's positions a workgroup goes over, at most.
    pub fn spans(&self, span: usize) -> usize {
        let AttentionProblem { heads, kv_heads, queries, keys, .. } = self.problem;
        match self.side {
            Side::Queries => keys.div_ceil(span),
            Side::Keys => queries.div_ceil(span) * (heads / kv_heads),
        }
    }

    /// The shared functions and then `sources`, with the settings that all kernels have.
    pub fn code(&self, template: Template, sources: [&'static str; 2]) -> String {
        let mut template = template
            .set("DROPOUT", self.problem.dropout_bits != 0)
            .set("RANGED", self.problem.ranged)
            .set("CAPPED", self.problem.capped)
            .set("SINKS", self.problem.has_sinks)
            .list("HEADS", &self.heads);
        let shared =
            [include_str!("../wgsl/softmax.wgsl"), include_str!("../wgsl/attention_ranges.wgsl")];
        shared.into_iter().chain(sources).map(|source| template.expand(source)).collect()
    }

    /// A workgroup owns `tile` positions.
    pub fn job(self, name: &str, code: String, tile: usize, work: u64, rounds: usize) -> Job {
        let (heads, positions) = self.sizes(self.side);
        Job {
            name: name.into(),
            code,
            args: self.args,
            operands: self.operands,
            checks_indices: false,
            groups: [heads, self.problem.batch, positions.div_ceil(tile)],
            work,
            rounds: rounds + SEARCH_ROUNDS,
        }
    }
}
