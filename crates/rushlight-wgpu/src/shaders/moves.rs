//! Copies and fills. They are kernels, because wgpu's own need whole words and distinct buffers.

use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use rushlight_ir::layout::Axes;
use rushlight_ir::plan::Place;
use rushlight_ir::{Class, DType, Literal};

use super::fused;
use super::job::{Job, axis};
use crate::capabilities::Capabilities;

pub(super) fn copy(from: Place, to: Place, bytes: usize, device: &Capabilities) -> Job {
    let kernel = kernel(Instr::Load(1), &[to, from], bytes);
    Job { name: "copy".into(), ..fused::job(&kernel, &[to, from], device) }
}

pub(super) fn fill(to: Place, bytes: usize, byte: u8, device: &Capabilities) -> Job {
    let word = Literal::Int(i32::from_le_bytes([byte; 4]).into());
    Job {
        name: "fill".into(),
        ..fused::job(&kernel(Instr::Const(word), &[to], bytes), &[to], device)
    }
}

/// The type in which runs of `bytes` move between `places`.
pub(super) fn cell_type(places: &[Place], bytes: usize) -> DType {
    let has_words = places.iter().fold(bytes, |all, place| all | place.offset).is_multiple_of(4);
    if has_words { DType::I32 } else { DType::U8 }
}

/// A kernel that stores `value` to the first of `places`.
fn kernel(value: Instr, places: &[Place], bytes: usize) -> Kernel {
    let dtype = cell_type(places, bytes);
    let cols = bytes / dtype.size();
    let access = Access { rows: Axes::new(), cols: Axes::from_slice(&[axis(cols, 1)]) };
    Kernel {
        rows: 1,
        cols,
        rows_per_block: None,
        operands: vec![Operand { dtype, access, alignment: dtype.size() }; places.len()],
        body: vec![(Class::I32, value)],
        stores: vec![Store { kind: StoreKind::Element, operand: 0, value: 0 }],
    }
}
