//! Which columns of a product a step reads, and kernels in the form that a matmul can run.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use smallvec::smallvec;

use crate::Class;
use crate::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use crate::layout::{Axis, Layout};
use crate::library::{Library, Location, Role};
use crate::plan::{Action, Epilogue, FusedMatmul, Matmul, Place};

/// `action` as an epilogue of `matmul`, if it is a kernel that takes some columns row by row. It
/// may also read the product `apart`, a gate's other half, but nothing else of their temporary.
pub(super) fn epilogue_of(
    action: &Action,
    matmul: &Matmul,
    apart: Option<&Matmul>,
) -> Option<Epilogue> {
    let Action::Kernel { kernel, places } = action else { return None };
    let output = matmul.output.place;
    let leader = places.iter().position(|place| place.region == output.region)?;
    let kernel = in_rows_of(kernel, leader, matmul.m)?;
    let is_apart = |operand: usize| {
        apart.is_some_and(|it| {
            places[operand] == it.output.place
                && kernel.operands[operand].access == access_of(it, it.n, 1, it.n)
        })
    };
    let is_product =
        |&operand: &usize| places[operand].region == output.region && !is_apart(operand);
    let mut products = Vec::from_iter((0..places.len()).filter(is_product));
    products.sort_by_key(|&operand| places[operand].offset);

    let (first, size) = (*products.first()?, matmul.output_dtype.size());
    let start = places[first].offset.checked_sub(output.offset)? / size;
    let run = kernel.operands[first].access.cols.last()?.size;
    let columns = start..start + kernel.cols * products.len();
    let access = access_of(matmul, kernel.cols, products.len(), run);
    let takes_its_runs = |(number, &operand): (usize, &usize)| {
        places[operand].offset == places[first].offset + number * run * size
            && kernel.operands[operand].access == access
            && kernel.find(&Instr::Load(operand)).is_some()
            && !kernel.gathers_from(operand)
    };
    if columns.end > matmul.n || !products.iter().enumerate().all(takes_its_runs) {
        return None;
    }
    Some(Epilogue { kernel: Arc::new(kernel), places: places.clone(), columns, products, run })
}

/// The epilogue that does nothing with these columns, until it is told to keep them.
pub(super) fn idle_epilogue(matmul: &Matmul, columns: Range<usize>) -> Epilogue {
    let (dtype, cols) = (matmul.output_dtype, columns.len());
    let offset = matmul.output.place.offset + columns.start * dtype.size();
    let place = Place { offset, ..matmul.output.place };
    let kernel = Kernel {
        rows: matmul.m,
        cols,
        rows_per_block: None,
        operands: vec![Operand::at(place, dtype, access_of(matmul, cols, 1, cols))],
        body: vec![(Class::F32, Instr::Load(0))],
        stores: Vec::new(),
    };
    let places = vec![place];
    Epilogue { kernel: Arc::new(kernel), places, columns, products: vec![0], run: cols }
}

/// Has an epilogue store its columns where they would have lain, for later steps to read.
pub(super) fn keep_columns(epilogue: &mut Epilogue) {
    let Epilogue { kernel, places, products, .. } = epilogue;
    let kernel = Arc::make_mut(kernel);
    for &product in &*products {
        let value = kernel.find(&Instr::Load(product)).expect("an epilogue loads its products");
        kernel.stores.push(Store { kind: StoreKind::Element, operand: places.len(), value });
        kernel.operands.push(kernel.operands[product].clone());
        places.push(places[product]);
    }
}

/// Whether a step that names the product's temporary may touch any of these columns. Only attention
/// is known to keep to some, as it does where it takes the values from a merged product.
pub(super) fn may_touch(action: &Action, matmul: &Matmul, columns: &Range<usize>) -> bool {
    let Action::Library(call) = action else { return true };
    let (Library::Attention(problem) | Library::AttentionGrad(problem)) = call.op else {
        return true;
    };
    let (output, size) = (matmul.output, matmul.output_dtype.size());
    let mut named =
        call.operands().iter().filter(|(_, it)| it.place().region == output.place.region);
    named.any(|(operand, location)| {
        let (Role::Values, Location::Heads(heads)) = (operand.role, location) else { return true };
        let Some(offset) = heads.place.offset.checked_sub(output.place.offset) else { return true };
        let start = offset / size;
        let end = start + (problem.kv_heads - 1) * heads.head_stride + problem.head_size;
        let goes_by_rows = heads.position_stride == output.pitch
            && (problem.batch == 1 || heads.batch_stride.is_multiple_of(output.pitch))
            && end <= output.pitch;
        !goes_by_rows || (start < columns.end && columns.start < end)
    })
}

/// That of an operand with `cols` columns, which takes every `turns`th run of a product's columns.
fn access_of(matmul: &Matmul, cols: usize, turns: usize, run: usize) -> Access {
    let runs = Axis { size: cols / run, stride: turns * run };
    let cols = Layout { offset: 0, axes: smallvec![runs, Axis { size: run, stride: 1 }] };
    let rows = smallvec![Axis { size: matmul.m, stride: matmul.output.pitch }];
    Access { rows, cols: cols.coalesced().axes }
}

/// `kernel` over a grid of this many rows, in the order in which the operand `leader` lies in memory,
/// unless it cannot have one or reduces rows.
fn in_rows_of(kernel: &Kernel, leader: usize, rows: usize) -> Option<Kernel> {
    let elements = kernel.rows * kernel.cols;
    if !elements.is_multiple_of(rows) || kernel.reduces_rows() {
        return None;
    }
    let cols = elements / rows;
    let mut shaped = Kernel { rows, cols, ..kernel.clone() };
    if kernel.rows_per_block.is_some() {
        shaped.rows_per_block = Some(FusedMatmul::BLOCK_ROWS);
        return (kernel.rows == rows).then_some(shaped);
    }
    let leading = Layout { offset: 0, axes: kernel.operands[leader].access.cols.clone() };
    let mut order = Vec::from_iter(0..leading.axes.len());
    order.sort_by_key(|&axis| Reverse(leading.axes[axis].stride));
    if leading.len() != elements {
        return None;
    }
    for access in shaped.accesses_mut().filter(|access| !access.cols.is_empty()) {
        let mut layout = Layout { offset: 0, axes: std::mem::take(&mut access.cols) };
        if !order.is_sorted() {
            layout = layout.reshaped(&leading.shape())?.permuted(&order).coalesced();
        }
        *access = Access::of(&layout, cols)?;
    }
    Some(shaped)
}
