//! Where a kernel's elements lie, and how wide the accesses to them can be.

use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, StoreKind};
use rushlight_ir::layout::{Axis, reach};

/// The bytes of the widest load or store.
pub(super) const WIDEST_ACCESS: usize = 16;

/// The narrowest C type that counts to `largest`, with room for threads past the edge of a grid.
pub(super) fn counter_type(largest: usize) -> &'static str {
    if largest < 1 << 31 { "u32" } else { "u64" }
}

/// The size of that [`counter_type`].
pub(super) fn counter_bytes(largest: usize) -> usize {
    if counter_type(largest) == "u32" { 4 } else { 8 }
}

/// [`rushlight_ir::layout::position`] of the C expression `index`, in 32 bits if it fits.
pub(super) fn position(axes: &[Axis], index: &str) -> String {
    let suffix = if u32::try_from(reach(axes)).is_ok() { "u" } else { "ull" };
    let mut terms = Vec::new();
    let mut unit = 1;
    for (depth, axis) in axes.iter().enumerate().rev() {
        if axis.stride != 0 {
            let quotient = if unit > 1 { format!(" / {unit}u") } else { String::new() };
            let remainder = if depth > 0 { format!(" % {}u", axis.size) } else { String::new() };
            terms.push(format!("{index}{quotient}{remainder} * {}{suffix}", axis.stride));
        }
        unit *= axis.size;
    }
    if terms.is_empty() { "0u".into() } else { format!("({})", terms.join(" + ")) }
}

/// The distance between the lanes of a vector, unless vectors straddle an axis.
pub(super) fn lane_stride(access: &Access, lanes: usize) -> Option<usize> {
    match access.cols[..] {
        [] => Some(0),
        [only] => Some(only.stride),
        [.., inner] => inner.size.is_multiple_of(lanes).then_some(inner.stride),
    }
}

/// How many bytes of a vector one instruction can move, if its lanes are consecutive and that is
/// at least a word. A gather adds multiples of `gather_stride` to the position.
pub(super) fn access_bytes(operand: &Operand, lanes: usize, gather_stride: usize) -> Option<usize> {
    let Operand { dtype, access, alignment } = operand;
    if lane_stride(access, lanes) != Some(1) {
        return None;
    }
    let outer = access.cols.iter().rev().skip(1).chain(&access.rows);
    // The lowest bit that any of the steps has is the largest power of two that divides them all.
    let steps = outer.fold(lanes | gather_stride, |steps, axis| steps | axis.stride);
    let bytes = (dtype.size() << steps.trailing_zeros()).min(*alignment).min(WIDEST_ACCESS);
    (bytes >= dtype.size().max(4)).then_some(bytes)
}

/// Whether each row and column has an element of its own, so that no cache helps.
pub(super) fn is_streamed(kernel: &Kernel, operand: usize) -> bool {
    let Access { rows, cols } = &kernel.operands[operand].access;
    let moving = rows.iter().chain(cols).filter(|axis| axis.stride != 0);
    moving.map(|axis| axis.size).product::<usize>() == kernel.rows * kernel.cols
}

/// The value and the operand of each load of a streamed operand.
pub(super) fn streamed_loads(kernel: &Kernel) -> impl Iterator<Item = (usize, usize)> {
    kernel.body.iter().enumerate().filter_map(|(value, (_, instr))| match *instr {
        Instr::Load(operand) if is_streamed(kernel, operand) => Some((value, operand)),
        _ => None,
    })
}

/// Whether the kernel writes `operand`.
pub(super) fn is_stored(kernel: &Kernel, operand: usize) -> bool {
    kernel.stores.iter().any(|store| store.operand == operand)
}

/// Whether the plan may have put `operand` on either side of an update in place.
pub(super) fn may_alias(kernel: &Kernel, operand: usize) -> bool {
    let element_stores = kernel.stores.iter().filter(|store| store.kind == StoreKind::Element);
    element_stores.map(|store| store.operand).any(|stored| {
        let mut loaded = (0..kernel.operands.len()).filter(|&other| !is_stored(kernel, other));
        loaded.any(|loaded| {
            [stored, loaded].contains(&operand) && may_replace(kernel, stored, loaded)
        })
    })
}

/// Whether the two operands may lie in the same memory.
pub(super) fn may_replace(kernel: &Kernel, stored: usize, loaded: usize) -> bool {
    let (a, b) = (&kernel.operands[stored], &kernel.operands[loaded]);
    a.access == b.access && a.dtype.size() == b.dtype.size()
}
