//! WGSL for each step of a plan. Nothing here calls wgpu.

mod attention;
mod cooperative;
mod custom;
mod delta;
mod four_bits;
mod fused;
mod grouped;
mod index_add;
mod job;
mod library;
mod matmul;
mod moves;
mod paged;
mod put_rows;
mod sort;
mod split;
mod template;
mod values;
mod windows;

use rushlight_ir::library::{Library, Role};
use rushlight_ir::plan::{Action, Place, Region, Step};
use rushlight_ir::{DType, Result};

pub(crate) use self::attention::decline as decline_attention;
pub(crate) use self::job::Arg;
use self::job::{Args, Job, Operand};
pub(crate) use self::library::{USERS_CODE, link};
pub(crate) use self::windows::QUAD_BYTES;
use crate::capabilities::{Capabilities, THREADS};

/// One launch of a shader.
pub(crate) struct Dispatch {
    pub name: String,
    /// WGSL that lacks only [`link`].
    pub source: String,
    /// The words of the uniform buffer, which is binding 0.
    pub args: Vec<Arg>,
    /// The storage buffers that follow it.
    pub bindings: Vec<Binding>,
    /// Whether the device's record of index faults is bound after those.
    pub checks_indices: bool,
    pub groups: [u32; 3],
    /// Roughly how many floating-point operations take as long.
    pub work: u64,
}

/// A range of one page of a region.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub region: Region,
    pub page: usize,
    pub offset: usize,
    pub bytes: usize,
}

/// One small shader, to see whether a device compiles any.
pub(crate) fn sample(device: &Capabilities) -> Result<Dispatch> {
    let (to, mut dispatches) = (Place { region: Region::Arena(0), offset: 0 }, Vec::new());
    split::split(&moves::fill(to, QUAD_BYTES, 0, device), device, &mut dispatches)?;
    Ok(dispatches.remove(0))
}

/// A shader that sets the word at `verdict` if the device's own conversions of f16 are not exact.
pub(crate) fn conversion_trial(verdict: Place, device: &Capabilities) -> Result<Vec<Dispatch>> {
    let job = Job {
        name: "a trial of f16".into(),
        code: include_str!("wgsl/conversion_trial.wgsl").into(),
        args: Args::default(),
        operands: vec![Operand::new("verdict", verdict, DType::I32).written()],
        checks_indices: false,
        groups: [(1 << 16) / THREADS, 1, 1],
        work: 1,
        rounds: 8,
    };
    let mut dispatches = Vec::new();
    split::split(&job, device, &mut dispatches).map(|()| dispatches)
}

/// The scratch memory that `action` needs.
pub(crate) fn workspace_bytes(action: &Action, device: &Capabilities) -> usize {
    match action {
        Action::Matmul(product) => matmul::workspace_bytes(product, device),
        Action::Library(call) => match &call.op {
            Library::AttentionGrad(problem) => attention::workspace_bytes(problem),
            Library::IndexAdd(add) => index_add::workspace_bytes(add),
            Library::Sort(sort) => sort::workspace_bytes(sort.rows * sort.cols),
            Library::PagedAttention(op) => paged::workspace_bytes(op, device),
            Library::Attention(_) | Library::Convolution(_) | Library::Custom(_) => 0,
            Library::PackedProduct(_) | Library::PutRows(_) => 0,
            Library::GroupedProduct(_) | Library::GroupedOuter(_) => 0,
            Library::DeltaRule(_)
            | Library::DeltaRuleGrad(_)
            | Library::DeltaSteps(_)
            | Library::Collective(_) => 0,
        },
        _ => 0,
    }
}

/// The dispatches that carry out `step`, in order.
pub(crate) fn dispatches(step: &Step, device: &Capabilities) -> Result<Vec<Dispatch>> {
    let workspace = || -> Place { step.workspace.expect("the step has a workspace").place };
    let jobs = match &step.action {
        Action::Kernel { kernel, places } => vec![fused::job(kernel, places, device)],
        Action::Matmul(product) => matmul::jobs(product, workspace, device),
        Action::Twins { .. } => unreachable!("the device takes one list of operands at a time"),
        Action::Abreast(_) => unreachable!("the device takes one product at a time"),
        Action::Narrow(_) => unreachable!("the device takes no 8-bit factors"),
        Action::FusedMatmul(_) | Action::FusedLoss(_) => {
            unreachable!("the device fuses nothing into a matmul")
        }
        Action::Library(call) => match &call.op {
            Library::Attention(problem) => vec![attention::forward(*problem, call, device)],
            Library::AttentionGrad(problem) => {
                attention::backward(*problem, call, workspace(), device).into()
            }
            Library::Convolution(_) => unreachable!("the device declines every convolution"),
            Library::IndexAdd(add) => index_add::jobs(add, call, workspace(), device),
            Library::Sort(sort) => {
                let [keys, positions] = [Role::Keys, Role::Indices].map(|role| call.place(role));
                sort::jobs(sort, keys, Some(positions), workspace())
            }
            Library::PagedAttention(op) => paged::jobs(op, call, workspace(), device)?,
            Library::PackedProduct(op) => vec![matmul::of_packed(op, call, device)],
            Library::GroupedProduct(op) => vec![grouped::product(op, call)],
            Library::GroupedOuter(op) => vec![grouped::outer(op, call)],
            Library::DeltaSteps(op) => delta::jobs(op, call),
            // The program takes it through the host.
            Library::Collective(_) => Vec::new(),
            Library::DeltaRule(_) | Library::DeltaRuleGrad(_) => {
                unreachable!("its fallback is recorded for the device")
            }
            Library::PutRows(put) => vec![put_rows::job(put, call, device)],
            Library::Custom(kernel) => vec![custom::job(kernel, &Vec::from_iter(call.places()))],
        },
        &Action::Copy { from, to, bytes } => vec![moves::copy(from, to, bytes, device)],
        &Action::Fill { to, bytes, byte } => vec![moves::fill(to, bytes, byte, device)],
    };
    let mut dispatches = Vec::new();
    jobs.iter().try_for_each(|job| split::split(job, device, &mut dispatches))?;
    Ok(dispatches)
}
