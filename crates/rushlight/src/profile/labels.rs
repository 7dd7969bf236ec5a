//! What a profile says about each step of a plan.

use std::sync::Arc;

use rushlight_ir::Graph;
use rushlight_ir::graph::{Composite, NodeId, Op};
use rushlight_ir::kernel::Kernel;
use rushlight_ir::plan::{Action, Matmul, Step};

use super::modules::{Attribution, only_moves};
use super::phase::Phase;
use super::{Run, work};

/// How many ops the name of a fused kernel lists.
const NAMED_OPS: usize = 4;

pub(super) struct Label {
    pub name: String,
    pub phase: Phase,
    /// Empty outside every module.
    pub module: String,
    /// The line that recorded it.
    pub source: Option<String>,
    /// What its back end adds.
    pub detail: Option<String>,
    pub bytes: u64,
    pub flops: u64,
}

impl Label {
    pub fn of_copy(name: &str, bytes: usize) -> Label {
        let (name, bytes, module) = (name.to_owned(), bytes as u64, String::new());
        Label { name, phase: Phase::Copy, module, source: None, detail: None, bytes, flops: 0 }
    }
}

/// A label for each step but a debug build's fills. `paths` has the parameter behind each input.
pub(super) fn label_steps(run: &Run, paths: &[Option<&str>]) -> Vec<Arc<Label>> {
    let (graph, plan) = (run.graph, run.program.plan());
    let attribution = Attribution::new(graph, paths);
    let label = |((number, step), origins): ((usize, &Step), &Vec<NodeId>)| {
        let mut nodes = origins.clone();
        nodes.sort_unstable();
        nodes.dedup();
        if nodes.iter().any(|&id| !only_moves(&graph.nodes[id].op)) {
            nodes.retain(|&id| !only_moves(&graph.nodes[id].op));
        }
        let count = |phase| nodes.iter().filter(|&&id| attribution.phase(id) == phase).count();
        let phases = [Phase::Forward, Phase::Update, Phase::Backward];
        let phase = phases.into_iter().max_by_key(|&phase| count(phase)).unwrap_or(Phase::Forward);
        let of_phase = nodes.iter().filter(|&&id| attribution.phase(id) == phase);
        // A norm's gradient is fused with the next bias's, and has more nodes than that.
        let modules: Vec<_> = of_phase.map(|&id| attribution.module(id)).collect();
        let weight = |found: &&(bool, &str)| {
            (modules.iter().filter(|other| other == found).count(), found.0, found.1.len())
        };
        Arc::new(Label {
            name: name(&step.action, || fused_ops(graph, &attribution, &nodes)),
            phase,
            module: modules.iter().max_by_key(weight).map_or("", |found| found.1).to_owned(),
            source: Some(step.source.to_string()),
            detail: run.program.detail(number),
            bytes: work::bytes(&step.action),
            flops: work::flops(&step.action),
        })
    };
    let steps = plan.steps.iter().enumerate().filter(|(_, step)| !step.action.is_poison());
    steps.zip(&plan.origins).map(label).collect()
}

fn name(action: &Action, fused_ops: impl FnOnce() -> String) -> String {
    let grid = |kernel: &Kernel| match kernel.rows {
        1 => kernel.cols.to_string(),
        rows => format!("{rows}x{}", kernel.cols),
    };
    let factors = |&Matmul { m, n, k, input_dtype, .. }| format!("{input_dtype} {m}x{k} * {k}x{n}");
    match action {
        Action::Kernel { kernel, .. } => format!("{} [{}]", fused_ops(), grid(kernel)),
        Action::Twins { kernel, places } => {
            format!("{} [{} of {}]", fused_ops(), places.len(), grid(kernel))
        }
        Action::Matmul(matmul @ Matmul { batch, m, n, k, a, b, bias, addend, .. }) => {
            let [ta, tb] = [a, b].map(|matrix| if matrix.transposed { "ᵀ" } else { "" });
            let bias = if bias.is_some() { " + bias" } else { "" };
            let addend = if addend.is_some() { " + add" } else { "" };
            let batch = if *batch > 1 { format!("{batch} of ") } else { String::new() };
            format!(
                "matmul{bias}{addend} [{batch}{} {m}x{k}{ta} * {k}x{n}{tb}]",
                matmul.factor_type()
            )
        }
        Action::FusedMatmul(fused) => format!("{} [{}]", fused_ops(), factors(&fused.matmul)),
        Action::FusedLoss(fused) => format!("{} [{}]", fused_ops(), factors(&fused.matmul)),
        other => other.to_string(),
    }
}

/// The ops of `nodes`, whole formulas first. A gradient's nodes count as the op that they are for.
fn fused_ops(graph: &Graph, attribution: &Attribution, nodes: &[NodeId]) -> String {
    let mut ops: Vec<(bool, String)> = Vec::new();
    for &id in nodes {
        let (op, suffix) = match attribution.differentiated(id) {
            Some(forward) if !only_moves(&forward.op) => (&forward.op, " grad"),
            _ => (&graph.nodes[id].op, ""),
        };
        let named = (!matches!(op, Op::Composite(_)), op_name(op) + suffix);
        if !ops.contains(&named) {
            ops.push(named);
        }
    }
    ops.sort_by_key(|&(is_plain, _)| is_plain);
    let mut names: Vec<String> = ops.into_iter().map(|(_, name)| name).collect();
    if names.len() > NAMED_OPS + 1 {
        let more = names.split_off(NAMED_OPS).len();
        names.push(format!("{more} more"));
    }
    names.join(" + ")
}

fn op_name(op: &Op) -> String {
    let name = match op {
        Op::Unary(op) => return format!("{op:?}").to_lowercase(),
        Op::Binary(op) => return format!("{op:?}").to_lowercase(),
        Op::Reduce(op) => return format!("{op:?}").to_lowercase(),
        Op::Const(_) | Op::Scalar(_) => "fill",
        Op::Input(_) | Op::Part(_) | Op::Reshape | Op::Permute(_) => "copy",
        Op::Broadcast | Op::Slice { .. } => "copy",
        Op::Iota => "arange",
        Op::Select => "select",
        Op::Cast => "cast",
        Op::Random => "rand",
        Op::CheckIndex(_) => "check_index",
        Op::Concat(_) => "cat",
        Op::Gather(_) => "gather",
        Op::IndexAdd => "index_add",
        Op::PutRows => "put_rows",
        Op::ArgSort { .. } => "sort",
        Op::Custom(kernel) => &kernel.name,
        Op::Matmul | Op::PackedProduct(_) | Op::GroupedProduct(_) | Op::GroupedOuter(_) => "matmul",
        Op::DeltaRule(_) | Op::DeltaRuleGrad(_) | Op::DeltaSteps(_) => "delta_rule",
        Op::Convolution(..) => "convolution",
        Op::Pool(..) => "pool",
        // The only kernel of a collective brings its input into the type that is sent.
        Op::Collective(_) => "cast",
        Op::Composite(Composite::BatchNorm) => "batch_norm",
        Op::Attention(_) | Op::AttentionGrad(_) | Op::PagedAttention(_) => "attention",
        Op::Composite(Composite::Norm { centered: true }) => "layer_norm",
        Op::Composite(Composite::Norm { centered: false }) => "rms_norm",
        Op::Composite(Composite::Softmax(_)) => "softmax",
        Op::Composite(Composite::LogSoftmax(_)) => "log_softmax",
        Op::Composite(Composite::CrossEntropy) => "cross_entropy",
        Op::Composite(Composite::Sigmoid) => "sigmoid",
        Op::Composite(Composite::Gelu { .. }) => "gelu",
        Op::Composite(Composite::FromFp8) => "from_fp8",
        Op::Composite(Composite::Lerp) => "lerp",
        Op::Composite(Composite::AdamUpdate) => "adam",
    };
    name.to_owned()
}
