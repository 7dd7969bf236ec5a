//! Checks of what the passes promise each other and the back ends. Only debug builds run them.

use super::flow::{Flow, Work};
use crate::Plan;
use crate::kernel::{Instr, Kernel, StoreKind};
use crate::layout::reach;
use crate::plan::{Action, Place, Region, SCALAR_SLOT_BYTES};

pub(super) fn flow(flow: &Flow) {
    if !cfg!(debug_assertions) {
        return;
    }
    for (id, value) in flow.values.iter().enumerate() {
        assert!(value.len > 0 || value.parts() > 0, "{value:?} is empty");
        // A part reads an op that has no elements of its own.
        if matches!(value.work, Work::Part) {
            continue;
        }
        for read in &value.reads {
            assert!(read.value < id, "{value:?} reads a later value");
            assert!(read.layout == read.layout.coalesced(), "{value:?} has a layout to coalesce");
            let last = read.layout.offset + reach(&read.layout.axes);
            assert!(last < flow.values[read.value].len, "{value:?} reads past an end");
            let fits = !value.runs_in_kernel() || read.layout.len() == value.span();
            assert!(fits, "{value:?} reads another number of elements than it computes");
        }
    }
}

pub(super) fn plan(plan: &Plan) {
    if !cfg!(debug_assertions) {
        return;
    }
    for step in &plan.steps {
        match &step.action {
            Action::Kernel { kernel, places } => self::kernel(plan, kernel, places),
            Action::Twins { kernel, places } => {
                places.iter().for_each(|places| self::kernel(plan, kernel, places));
            }
            _ => {}
        }
    }
}

fn kernel(plan: &Plan, kernel: &Kernel, places: &[Place]) {
    for (operand, place) in kernel.operands.iter().zip(places) {
        let size = match place.region {
            Region::Input(input) => plan.inputs[input].bytes,
            Region::Output(output) => plan.outputs[output],
            Region::Arena(arena) => plan.arenas[arena],
            Region::Host | Region::Guesses => 0,
            Region::Scalars => plan.scalars * SCALAR_SLOT_BYTES,
        };
        let elements = reach(&operand.access.rows) + reach(&operand.access.cols) + 1;
        assert!(
            place.offset + elements * operand.dtype.size() <= size,
            "{kernel}\nleaves its memory"
        );
        assert!(place.offset.is_multiple_of(operand.alignment), "{kernel}\nis misaligned");
    }
    let varies = kernel.varies_by_column();
    for store in &kernel.stores {
        let stored = &kernel.operands[store.operand];
        assert!(
            kernel.body[store.value].0 == stored.dtype.class()
                || matches!(store.kind, StoreKind::Codes(_)),
            "{kernel}\nstores another class"
        );
        assert!(
            store.kind != StoreKind::Row || !varies[store.value],
            "{kernel}\nstores one of a row"
        );
        if let Region::Input(input) = places[store.operand].region {
            assert!(plan.inputs[input].is_variable, "{kernel}\nwrites to a tensor");
        }
    }
    for (_, instr) in &kernel.body {
        if let Instr::Binary(_, a, b) | Instr::Select(_, a, b) = *instr {
            assert!(kernel.body[a].0 == kernel.body[b].0, "{kernel}\nmixes classes");
        }
    }
}
