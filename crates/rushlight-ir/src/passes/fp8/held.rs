//! Matrices that are held in 8 bits, and that a step widens to bf16.

use rustc_hash::FxHashSet;

use super::lines::Lines;
use crate::graph::{Composite, Op};
use crate::kernel::{Access, Store};
use crate::passes::emit::Entry;
use crate::passes::footprint::Footprint;
use crate::plan::{Action, Fp8, Place, Region, Step};
use crate::{DType, Graph};

/// A matrix whose codes and scale are still in memory after a step has widened it.
pub(super) struct Held {
    pub codes: Place,
    pub scale: Place,
    /// All that the step has read and written.
    pub memory: Footprint,
    shape: [usize; 2],
    widened: (Place, Access),
}

impl Held {
    /// What `step` widens, if it does nothing else.
    pub fn of(step: &Step, origins: &[usize], recorded: &Graph) -> Option<Held> {
        let Action::Kernel { kernel, places } = &step.action else { return None };
        let node = recorded.nodes.get(*origins.first()?)?;
        if node.op != Op::Composite(Composite::FromFp8)
            || origins.iter().any(|&it| it != origins[0])
        {
            return None;
        }
        let (&[lines, length], &[Store { operand: stored, .. }]) =
            (&node.shape[..], &kernel.stores[..])
        else {
            return None;
        };
        let of_type = |dtype| kernel.operands.iter().position(|operand| operand.dtype == dtype);
        let (codes, table) = (of_type(DType::U8)?, places[of_type(DType::F32)?]);
        let dense = Lines { place: places[codes], lines, length, pitch: length };
        let suits = dense.is_all_of(dense.place, &kernel.operands[codes].access)
            && (dense.place.offset | table.offset).is_multiple_of(Fp8::UNIT);
        suits.then(|| Held {
            codes: dense.place,
            // The table holds each code's value times the scale, so its entry for 1 is the scale.
            scale: Place { offset: table.offset + Fp8::ONE * DType::F32.size(), ..table },
            memory: Footprint::of(&step.action).into_reads(),
            shape: [lines, length],
            widened: (places[stored], kernel.operands[stored].access.clone()),
        })
    }

    pub fn gives(&self, matrix: &Lines) -> bool {
        matrix.place == self.widened.0
            && [matrix.lines, matrix.length] == self.shape
            && matrix.is_all_of(self.widened.0, &self.widened.1)
    }
}

/// Drops each widening whose readers have all taken the codes instead.
pub(super) fn drop_unread(entries: &mut Vec<Entry>, recorded: &Graph) {
    let mut read = FxHashSet::default();
    for (step, _) in entries.iter() {
        read.extend(Footprint::of(&step.action).regions().filter(|it| !it.1).map(|it| it.0));
    }
    entries.retain(|(step, origins)| {
        let Some(held) = Held::of(step, origins, recorded) else { return true };
        let region = held.widened.0.region;
        !matches!(region, Region::Arena(_)) || read.contains(&region)
    });
}
