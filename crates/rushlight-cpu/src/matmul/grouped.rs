//! Products of rows in groups. A task takes some columns of one group's result.

use std::iter::zip;
use std::ops::Range;

use half::{bf16, f16};
use rushlight_ir::library::{Call, FourBits, GroupedOuter, GroupedProduct, LibraryOp, Role};
use rushlight_ir::{DType, Result};

use super::packed::scales_of;
use super::streaming::FEW_ROWS;
use super::{PRODUCTS_PER_CYCLE, Product, View, scratch_floats};
use crate::launch::{Launch, Run};
use crate::workers::{Job, Workers, carve, carved};

/// The columns of a task, which are whole blocks of a weight in four bits.
const COLS: usize = 192;
/// The rows that it sums at a time.
const ROWS: usize = 512;

fn job(op: &impl LibraryOp, groups: usize, cols: usize) -> Job {
    let cycles = usize::try_from(op.flops() / 2).unwrap_or(usize::MAX) / PRODUCTS_PER_CYCLE;
    Job { tasks: groups * cols.div_ceil(COLS), cycles }
}

/// A task's group, that group's rows, and the task's columns.
fn share(call: &Call, run: &Run<'_>, task: usize, cols: usize) -> (usize, [Range<usize>; 2]) {
    // Tasks are numbered over `[groups, parts of the columns]`.
    let (group, left) = (task / cols.div_ceil(COLS), task % cols.div_ceil(COLS) * COLS);
    // SAFETY: by the plan's promise there is an end for each group, which is only read.
    let ends: &[i32] = unsafe { run.address(call.place(Role::Ends)).slice(group + 1) };
    let start = if group == 0 { 0 } else { ends[group - 1] };
    (group, [start as usize..ends[group] as usize, left..cols.min(left + COLS)])
}

pub fn prepare_grouped(op: GroupedProduct, call: Call, workers: &Workers) -> Result<Launch> {
    let (job, terms) = (job(&op, op.groups, op.outputs), op.inputs.max(op.further_inputs));
    let of_products = [FEW_ROWS, ROWS].map(|rows| scratch_floats(workers.isa, rows, COLS, terms));
    workers.reserve(job, carved(scratch_parts(&op)) + of_products[0].max(of_products[1]))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| multiply(&op, &call, run, task, scratch)))
}

/// The floats for the sums, and for a decoded weight and the scales of one of its lines.
fn scratch_parts(op: &GroupedProduct) -> [usize; 3] {
    let decoded = op.four_bits.map_or(0, |_| COLS * op.inputs);
    [ROWS * COLS, decoded, op.inputs.max(COLS)]
}

fn multiply(op: &GroupedProduct, call: &Call, run: &Run<'_>, task: usize, scratch: &mut [f32]) {
    let (group, [rows, cols]) = share(call, run, task, op.outputs);
    if rows.is_empty() {
        return;
    }
    let (isa, n) = (run.workers.isa, cols.len());
    let ([sums, decoded, scales], scratch) = carve(scratch, scratch_parts(op));
    let view = |role, pitch| View::rows(run.address(call.place(role)), op.dtype, pitch);
    let as_factor = |matrix: View| if op.is_turned { matrix } else { matrix.transpose() };
    let dense = |role, inputs| {
        let [_, lines, length] = op.weight_shape(inputs);
        as_factor(view(role, length).at(group * lines, 0)).at(0, cols.start)
    };
    let weight = match op.four_bits {
        None => dense(Role::Weight, op.inputs),
        Some(four_bits) => {
            let [_, lines, length] = op.weight_shape(op.inputs);
            // The task's columns are a part of every line of a turned weight, and else whole lines.
            let (own, part) =
                if op.is_turned { (0..lines, cols.clone()) } else { (cols.clone(), 0..length) };
            for (line, values) in zip(own, decoded.chunks_mut(part.len())) {
                let first = (group * lines + line) * length + part.start;
                decode(op, four_bits, (call, run), first, values, scales);
            }
            as_factor(View::of(decoded, part.len()))
        }
    };
    let further = (op.further_inputs > 0).then(|| {
        (Role::FurtherInput, op.further_inputs, dense(Role::FurtherWeight, op.further_inputs))
    });
    // The op picks the order of the sums, so that no row's result depends on the others in its group.
    let has_few = op.rows <= FEW_ROWS * op.groups;
    let height = if has_few { FEW_ROWS } else { ROWS };
    for top in rows.clone().step_by(height) {
        let (m, c) = (height.min(rows.end - top), View::of(sums, n));
        // SAFETY: the plan's promise, and no other task has these rows and columns of the output.
        unsafe {
            for (role, k, b) in [(Role::Input, op.inputs, weight)].into_iter().chain(further) {
                let (a, add) = (view(role, k).at(top, 0), role == Role::FurtherInput);
                let product = Product { m, n, k, a, b, c, add };
                if has_few { product.run(isa, scratch) } else { product.run_blocked(isa, scratch) }
            }
            view(Role::Output, op.outputs).at(top, cols.start).write(isa, &sums[..m * n], n);
        }
    }
}

/// Fills `values` with whole blocks of the weight, from its value `first`.
fn decode(
    op: &GroupedProduct,
    four_bits: FourBits,
    (call, run): (&Call, &Run<'_>),
    first: usize,
    values: &mut [f32],
    buffer: &mut [f32],
) {
    let (block, address) = (four_bits.block, |role| run.address(call.place(role)));
    let blocks = first / block..(first + values.len()) / block;
    // SAFETY: these blocks lie in the weight, whose operands the plan promises and only reads.
    let (codes, meanings, scales): (&[u8], &[f32], _) = unsafe {
        (
            address(Role::Weight).plus(first / 2).slice(values.len() / 2),
            address(Role::Meanings).slice(16),
            scales_of(four_bits.group, address, blocks, buffer),
        )
    };
    let rounded = |value: f32, dtype: DType| match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    };
    for ((values, codes), scale) in
        zip(zip(values.chunks_mut(block), codes.chunks(block / 2)), scales)
    {
        let table: [f32; 16] = std::array::from_fn(|code| {
            rounded(rounded(meanings[code] * scale, four_bits.dtype), op.dtype)
        });
        // The high four bits of the bytes are the block's first half, and the low ones its second.
        let (high, low) = values.split_at_mut(block / 2);
        for ((high, low), &byte) in zip(zip(high, low), codes) {
            (*high, *low) = (table[usize::from(byte >> 4)], table[usize::from(byte & 15)]);
        }
    }
}

pub fn prepare_outer(op: GroupedOuter, call: Call, workers: &Workers) -> Result<Launch> {
    let job = job(&op, op.groups, op.width);
    workers.reserve(job, ROWS * COLS + scratch_floats(workers.isa, ROWS, COLS, op.rows))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| {
        let (group, [rows, cols]) = share(&call, run, task, op.width);
        let (isa, ([sums], scratch)) = (run.workers.isa, carve(scratch, [ROWS * COLS]));
        let view = |role, pitch| View::rows(run.address(call.place(role)), op.dtype, pitch);
        for top in (0..op.height).step_by(ROWS) {
            let (m, n) = (ROWS.min(op.height - top), cols.len());
            sums[..m * n].fill(0.0);
            let a = view(Role::Input, op.height).at(rows.start, top).transpose();
            let b = view(Role::FurtherInput, op.width).at(rows.start, cols.start);
            let product = Product { m, n, k: rows.len(), a, b, c: View::of(sums, n), add: true };
            let output = view(Role::Output, op.width).at(group * op.height + top, cols.start);
            // SAFETY: the plan's promise, and no other task has this part of the output.
            unsafe {
                if !rows.is_empty() {
                    product.run_blocked(isa, scratch);
                }
                output.write(isa, &sums[..m * n], n);
            }
        }
    }))
}
