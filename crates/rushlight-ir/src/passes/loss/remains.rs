//! What remains of a kernel once some of its results come from elsewhere.

use std::sync::Arc;

use smallvec::smallvec;

use crate::DType;
use crate::kernel::{Access, Instr, Kernel, Operand, StoreKind};
use crate::layout::{Axes, Axis};
use crate::plan::{Action, Place};

/// A kernel with its places, while it is being changed.
#[derive(Clone, PartialEq)]
pub(super) struct Remains {
    pub kernel: Kernel,
    pub places: Vec<Place>,
}

impl Remains {
    /// Adds an operand with one element for each row.
    pub fn add_column(&mut self, dtype: DType, place: Place) -> usize {
        let rows = smallvec![Axis { size: self.kernel.rows, stride: 1 }];
        self.kernel.operands.push(Operand::at(place, dtype, Access { rows, cols: Axes::new() }));
        self.places.push(place);
        self.places.len() - 1
    }

    /// Without the instructions and operands that no store needs. If those had all the columns, the
    /// rows take their place.
    pub fn pruned(self) -> Remains {
        let Remains { mut kernel, places: old_places } = self;
        kernel.remove_unused();
        let (old_operands, mut places) = (std::mem::take(&mut kernel.operands), Vec::new());
        let mut keep = |operand: &mut usize| {
            kernel.operands.push(old_operands[*operand].clone());
            places.push(old_places[*operand]);
            *operand = places.len() - 1;
        };
        for (_, instr) in &mut kernel.body {
            if let Instr::Load(operand) | Instr::Gather { operand, .. } = instr {
                keep(operand);
            }
        }
        kernel.stores.iter_mut().for_each(|store| keep(&mut store.operand));

        let has_columns = kernel.accesses_mut().any(|access| !access.cols.is_empty());
        if !has_columns && !kernel.reduces_rows() {
            (kernel.rows, kernel.cols) = (1, kernel.rows);
            kernel.accesses_mut().for_each(|it| it.cols = std::mem::take(&mut it.rows));
            kernel.stores.iter_mut().for_each(|store| store.kind = StoreKind::Element);
        }
        Remains { kernel, places }
    }

    pub fn into_action(self) -> Action {
        Action::Kernel { kernel: Arc::new(self.kernel), places: self.places }
    }
}
