//! What a plan is made of, in counts that tests can pin.

use rushlight_ir::library::Library;
use rushlight_ir::plan::Action;

use crate::Device;

/// What a plan is made of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PlanReport {
    /// The plan, printed.
    pub text: String,
    /// The number of nodes in the recorded graph.
    pub nodes: usize,
    /// The number of steps of all kinds.
    pub steps: usize,
    /// The number of launches of fused kernels.
    pub kernels: usize,
    /// The number of launches of matrix products.
    pub matmuls: usize,
    /// The number of collectives.
    pub collectives: usize,
    /// For each gather, the products before it.
    pub matmuls_before_gathers: Vec<usize>,
    /// The same for each sum over the ranks.
    pub matmuls_before_sums: Vec<usize>,
    /// The number of passes of convolutions.
    pub convolutions: usize,
    /// The number of fused attentions.
    pub attentions: usize,
    /// The number of fused attention gradients.
    pub attention_grads: usize,
    /// The number of matrices that are rounded to 8 bits.
    pub narrowings: usize,
    /// The number of index-adds.
    pub index_adds: usize,
    /// The number of times that rows are put into place.
    pub puts: usize,
    /// The number of sorts.
    pub sorts: usize,
    /// The number of the user's own kernels.
    pub customs: usize,
    /// The number of plain copies.
    pub copies: usize,
    /// The number of fills.
    pub fills: usize,
    /// The variables whose new value is computed elsewhere and then copied into place.
    pub state_copies: usize,
    /// The scratch memory that a run needs.
    pub arena_bytes: usize,
    /// The same on the host.
    pub host_bytes: usize,
    /// Why each library op that the device declined was expanded.
    pub fallbacks: Vec<String>,
    /// The warning about each huge product that could not go by chunks.
    pub kept_whole: Vec<String>,
}

/// The plan that `device` ran last. Reading a tensor that a step returned runs none.
///
/// # Panics
/// If it has run none.
pub fn last_plan(device: &Device) -> PlanReport {
    let engine = device.engine();
    let (_, graph, program) = engine.plans.selected_entry();
    let plan = program.plan();
    let mut report = PlanReport {
        text: plan.to_string(),
        nodes: graph.nodes.len(),
        state_copies: plan.state_copies,
        arena_bytes: plan.arenas.iter().sum(),
        host_bytes: plan.host_bytes,
        fallbacks: plan.fallbacks.clone(),
        kept_whole: plan.kept_whole.clone(),
        ..PlanReport::default()
    };
    for step in plan.steps.iter().filter(|step| !step.action.is_poison()) {
        report.steps += 1;
        *match &step.action {
            Action::Kernel { .. } | Action::Twins { .. } => &mut report.kernels,
            Action::Matmul(_)
            | Action::Abreast(_)
            | Action::FusedMatmul(_)
            | Action::FusedLoss(_) => &mut report.matmuls,
            Action::Narrow(_) => &mut report.narrowings,
            Action::Library(call) => match call.op {
                Library::Convolution(_) => &mut report.convolutions,
                Library::PackedProduct(_)
                | Library::GroupedProduct(_)
                | Library::GroupedOuter(_) => &mut report.matmuls,
                Library::PutRows(_) => &mut report.puts,
                Library::Attention(_)
                | Library::PagedAttention(_)
                | Library::DeltaRule(_)
                | Library::DeltaSteps(_) => &mut report.attentions,
                Library::AttentionGrad(_) | Library::DeltaRuleGrad(_) => {
                    &mut report.attention_grads
                }
                Library::IndexAdd(_) => &mut report.index_adds,
                Library::Collective(op) => {
                    if op.reduces() {
                        report.matmuls_before_sums.push(report.matmuls);
                    } else {
                        report.matmuls_before_gathers.push(report.matmuls);
                    }
                    &mut report.collectives
                }
                Library::Sort(_) => &mut report.sorts,
                Library::Custom(_) => &mut report.customs,
            },
            Action::Copy { .. } => &mut report.copies,
            Action::Fill { .. } => &mut report.fills,
        } += 1;
    }
    report
}
