//! The product of a few rows and a weight in four bits, which is decoded a block at a time.

use std::iter::zip;
use std::ops::Range;

use rushlight_ir::library::{Call, PackedProduct, Role};
use rushlight_ir::{DType, Result};

use super::streaming::{Block, ByColumns, COLUMNS};
use super::{PRODUCTS_PER_CYCLE, View};
use crate::launch::{Launch, Run};
use crate::memory::Address;
use crate::simd::{self, Codes, Loop, Simd, Table, VECTORS_IN_BLOCK, WIDTH};
use crate::workers::{Job, Workers, carve, carved};

const BLOCK: usize = PackedProduct::BLOCK;
/// The outputs of one task.
const OUTPUTS: usize = 96;
/// How many multiply-adds take as long as decoding one value.
const DECODING_COST: usize = 6;
/// How many bytes ahead the codes are asked for.
const AHEAD: usize = 2048;

pub fn prepare_packed(op: PackedProduct, call: Call, workers: &Workers) -> Result<Launch> {
    let cycles =
        (op.blocks() * (BLOCK / PRODUCTS_PER_CYCLE)).saturating_mul(op.rows + DECODING_COST);
    let job = Job { tasks: op.outputs.div_ceil(OUTPUTS), cycles };
    workers.reserve(job, carved(scratch_parts(&op)))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| multiply(&op, &call, run, task, scratch)))
}

/// The floats for the input, the scales, the tables and values of a few outputs, and the sums.
fn scratch_parts(op: &PackedProduct) -> [usize; 5] {
    let blocks = op.inputs / BLOCK;
    [
        op.rows * op.inputs,
        OUTPUTS * blocks,
        COLUMNS * blocks * 16,
        COLUMNS * op.inputs,
        op.rows * OUTPUTS,
    ]
}

fn multiply(op: &PackedProduct, call: &Call, run: &Run<'_>, task: usize, scratch: &mut [f32]) {
    let (isa, address) = (run.workers.isa, |role| run.address(call.place(role)));
    let view = |role, pitch| View::rows(address(role), op.dtype, pitch);
    let ([input, scales, tables, decoded, sums], _) = carve(scratch, scratch_parts(op));
    let (first, outputs) = (task * OUTPUTS, OUTPUTS.min(op.outputs - task * OUTPUTS));
    // Each output has `inputs / BLOCK` consecutive blocks.
    let blocks = first * (op.inputs / BLOCK)..(first + outputs) * (op.inputs / BLOCK);
    let sums = &mut sums[..op.rows * outputs];
    // SAFETY: by the plan's promise these operands have such lengths, and are only read.
    let (input, weight) = unsafe {
        let weight = Weight {
            codes: &address(Role::Weight).slice(op.blocks())[blocks.clone()],
            scales: scales_of(op.group, address, blocks, scales),
            meanings: &address(Role::Meanings).slice(1)[0],
            roundings: [op.weight_dtype, op.dtype],
        };
        (view(Role::Input, op.inputs).read(isa, 0, input), weight)
    };
    let tables = tables.as_chunks_mut().0;
    simd::run(isa, Task { weight, input, inputs: op.inputs, tables, decoded, sums });
    // SAFETY: the plan's promise, and no other task has these columns.
    unsafe { view(Role::Output, op.outputs).at(0, first).write(isa, sums, outputs) };
}

/// The scales of `blocks`, which are worked out in `buffer` if they are nested.
///
/// # Safety
/// `address` gives the operands of a weight with these `blocks`, which nothing writes while the result lives.
pub(super) unsafe fn scales_of(
    group: Option<usize>,
    address: impl Fn(Role) -> Address,
    blocks: Range<usize>,
    buffer: &mut [f32],
) -> &[f32] {
    let count = blocks.end.div_ceil(group.unwrap_or(1));
    // SAFETY: the caller's promise.
    let scales: &[f32] = unsafe { address(Role::Scale).slice(count) };
    let Some(group) = group else { return &scales[blocks] };
    // SAFETY: the caller's promise, and nested scales have a code for each block and 257 meanings.
    let (codes, meanings): (&[u8], &[f32]) = unsafe {
        (address(Role::ScaleCodes).slice(blocks.end), address(Role::ScaleMeanings).slice(257))
    };
    let (groups, offset) = (blocks.start / group..blocks.end.div_ceil(group), meanings[256]);
    for (number, &factor) in zip(groups.clone(), &scales[groups]) {
        // The first and the last group may reach past `blocks`.
        let own = blocks.start.max(number * group)..blocks.end.min((number + 1) * group);
        for (scale, &code) in buffer[own.start - blocks.start..].iter_mut().zip(&codes[own]) {
            *scale = meanings[usize::from(code)] * factor + offset;
        }
    }
    &buffer[..blocks.len()]
}

/// The blocks of some outputs.
struct Weight<'a> {
    codes: &'a [Codes],
    scales: &'a [f32],
    meanings: &'a [[f32; WIDTH]; 2],
    roundings: [DType; 2],
}

impl Weight<'_> {
    /// Works out the values that each block from `first` can have. In one loop with the lookups,
    /// these would have to wait for it.
    #[inline(always)]
    fn fill_tables<S: Simd, const IS_BF16: bool>(
        &self,
        simd: S,
        first: usize,
        tables: &mut [Table],
    ) {
        let [low, high] = [simd.load(&self.meanings[0]), simd.load(&self.meanings[1])];
        let [stored, computed] = self.roundings;
        let mut ahead = Address(self.codes[first..].as_ptr().cast_mut().cast()).plus(AHEAD);
        for (table, &scale) in tables.iter_mut().zip(&self.scales[first..]) {
            ahead.prefetch(1);
            ahead = ahead.plus(size_of::<Codes>());
            let scale = simd.splat(scale);
            let mut entries = rounded(simd, [simd.mul(low, scale), simd.mul(high, scale)], stored);
            if computed != stored {
                entries = rounded(simd, entries, computed);
            }
            *table = simd.table::<IS_BF16>(entries);
        }
    }
}

#[inline(always)]
fn rounded<S: Simd>(simd: S, [low, high]: [S::Vector; 2], dtype: DType) -> [S::Vector; 2] {
    match dtype {
        DType::BF16 => [simd.round_to_bf16(low), simd.round_to_bf16(high)],
        DType::F16 => [simd.round_to_f16(low), simd.round_to_f16(high)],
        _ => [low, high],
    }
}

/// `sums = input * weightᵀ`.
struct Task<'a> {
    weight: Weight<'a>,
    input: &'a [f32],
    inputs: usize,
    tables: &'a mut [Table],
    decoded: &'a mut [f32],
    sums: &'a mut [f32],
}

impl Loop for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // Rounding a bf16 to f16 only takes bits away.
        if self.weight.roundings.contains(&DType::BF16) {
            self.multiply::<S, true>(simd)
        } else {
            self.multiply::<S, false>(simd)
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn multiply<S: Simd, const IS_BF16: bool>(self, simd: S) {
        let Task { weight, input, inputs, tables, decoded, sums } = self;
        let (blocks, rows) = (inputs / BLOCK, input.len() / inputs);
        let outputs = sums.len() / rows;
        let mut totals = [[0.0; WIDTH]; PackedProduct::MOST_ROWS];
        for first in (0..outputs).step_by(COLUMNS) {
            let n = COLUMNS.min(outputs - first);
            let (tables, codes) = (&mut tables[..n * blocks], &weight.codes[first * blocks..]);
            weight.fill_tables::<S, IS_BF16>(simd, first * blocks, tables);
            if rows == 1 {
                let mut lanes = [simd.splat(0.0); COLUMNS];
                for (lanes, at) in lanes.iter_mut().zip((0..n).map(|output| output * blocks)) {
                    *lanes = dot::<S, IS_BF16>(simd, input, &tables[at..], &codes[at..]);
                }
                totals[0][..COLUMNS].copy_from_slice(&simd.totals(lanes));
            } else {
                decode::<S, IS_BF16>(simd, tables, codes, decoded);
                let (b, totals) =
                    (View::of(decoded, inputs).transpose(), totals.as_flattened_mut());
                // SAFETY: `decoded` has these `n` lines of floats, and is next written after this.
                ByColumns(unsafe { Block::<f32>::new(input, b, [inputs, n], totals) }).run(simd);
            }
            for (row, totals) in totals[..rows].iter().enumerate() {
                sums[row * outputs + first..][..n].copy_from_slice(&totals[..n]);
            }
        }
    }
}

/// A single row meets the values in the registers that they are decoded in.
#[inline(always)]
fn dot<S: Simd, const IS_BF16: bool>(
    simd: S,
    row: &[f32],
    tables: &[Table],
    codes: &[Codes],
) -> S::Vector {
    let blocks = row.as_chunks::<WIDTH>().0.as_chunks::<VECTORS_IN_BLOCK>().0;
    let mut parts = [simd.splat(0.0); 4];
    for (factors, (table, codes)) in zip(blocks, zip(tables, codes)) {
        let values = simd.look_up::<IS_BF16>(table, codes);
        for i in 0..VECTORS_IN_BLOCK {
            parts[i % 4] = simd.mul_add(simd.load(&factors[i]), values[i], parts[i % 4]);
        }
    }
    simd.add(simd.add(parts[0], parts[1]), simd.add(parts[2], parts[3]))
}

#[inline(always)]
fn decode<S: Simd, const IS_BF16: bool>(
    simd: S,
    tables: &[Table],
    codes: &[Codes],
    to: &mut [f32],
) {
    let blocks = to.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<VECTORS_IN_BLOCK>().0;
    for (to, (table, codes)) in zip(blocks, zip(tables, codes)) {
        for (to, vector) in zip(to, simd.look_up::<IS_BF16>(table, codes)) {
            *to = simd.to_array(vector);
        }
    }
}
