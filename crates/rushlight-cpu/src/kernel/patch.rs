//! Finds the kernels that change only some runs of a tensor, as `slice_scatter` does in place.
//!
//! To the compiler, that is `x = select(condition, new, x)` over all of `x`. Here the condition is
//! computed first, once for each run, and the runs where it is false are never touched.

use rushlight_ir::DType;
use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use rushlight_ir::layout::{Axes, Axis};
use rushlight_ir::plan::Place;

/// With shorter runs, the flags would save little.
const SHORTEST_RUN: usize = 8;

pub struct Patch {
    /// Stores the condition of each row in one more operand, a byte for each.
    pub flags: Kernel,
    /// The original kernel, with a row for each run.
    pub update: Kernel,
}

impl Patch {
    pub fn of(kernel: &Kernel, places: &[Place]) -> Option<Patch> {
        let [Store { kind: StoreKind::Element, operand: stored, value }] = kernel.stores[..] else {
            return None;
        };
        let Instr::Select(condition, _, old) = kernel.body[value].1 else { return None };
        let Instr::Load(loaded) = kernel.body[old].1 else { return None };
        let in_place =
            places[loaded] == places[stored] && kernel.operands[loaded] == kernel.operands[stored];
        let checks = kernel.body.iter().any(|(_, instr)| matches!(instr, Instr::CheckIndex { .. }));
        if !in_place || checks || kernel.rows > 1 || kernel.reduces_rows() {
            return None;
        }
        let update = in_runs(kernel.clone())?;
        if update.varies_by_column()[condition] {
            return None;
        }

        let mut flags = Kernel { cols: 1, ..update.clone() };
        flags.body.truncate(condition + 1);
        let rows = Axes::from_slice(&[Axis { size: flags.rows, stride: 1 }]);
        let access = Access { rows, cols: Axes::new() };
        flags.stores[0] =
            Store { kind: StoreKind::Row, operand: flags.operands.len(), value: condition };
        flags.operands.push(Operand { dtype: DType::Bool, access, alignment: 1 });
        Some(Patch { flags, update })
    }
}

/// Cuts a kernel's only row into the shortest runs along which some access stands still.
fn in_runs(mut kernel: Kernel) -> Option<Kernel> {
    let all_cols = kernel.cols;
    let accesses: Vec<&mut Access> = kernel.accesses_mut().collect();
    let innermost = accesses.iter().filter_map(|access| access.cols.last());
    let run = innermost.filter(|axis| axis.stride == 0).map(|axis| axis.size).min()?;
    if run < SHORTEST_RUN || run == all_cols {
        return None;
    }
    for Access { rows, cols } in accesses {
        let Some(Axis { size, stride }) = cols.pop() else { continue };
        if !size.is_multiple_of(run) {
            return None;
        }
        // The innermost axis splits into `[size / run, run]`, and only the last part stays a
        // column.
        *rows = std::mem::take(cols);
        if size > run {
            rows.push(Axis { size: size / run, stride: stride * run });
        }
        if stride != 0 {
            cols.push(Axis { size: run, stride });
        }
    }
    Some(Kernel { rows: all_cols / run, cols: run, ..kernel })
}
