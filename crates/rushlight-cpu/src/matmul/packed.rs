//! The product of a few rows and a weight in four bits. A task decodes one row of it at a time.

use half::{bf16, f16};
use rushlight_ir::library::{Call, PackedProduct, Role};
use rushlight_ir::{DType, Result};

use super::View;
use crate::program::{Launch, Run};
use crate::reduce::dots;
use crate::workers::{Job, Workers, carve, carved};

const BLOCK: usize = PackedProduct::BLOCK;
/// The outputs of one task.
const COLUMNS: usize = 64;

pub fn prepare_packed(op: PackedProduct, call: Call, workers: &Workers) -> Result<Launch> {
    let job = Job { tasks: op.outputs.div_ceil(COLUMNS), cycles: op.outputs * op.inputs };
    workers.reserve(job, carved(scratch_parts(&op)))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| multiply(&op, &call, run, task, scratch)))
}

/// The floats for the input, for a row of the weight, and for the sums.
fn scratch_parts(op: &PackedProduct) -> [usize; 3] {
    [op.rows * op.inputs, op.inputs, op.rows * COLUMNS]
}

fn multiply(op: &PackedProduct, call: &Call, run: &Run<'_>, task: usize, scratch: &mut [f32]) {
    let (isa, address) = (run.workers.isa, |role| run.address(call.place(role)));
    let view =
        |role, pitch| View { address: address(role), dtype: op.dtype, transposed: false, pitch };
    let ([input, weights, sums], _) = carve(scratch, scratch_parts(op));
    // SAFETY: the plan's promise.
    let (input, codes, meanings, scales, nested) = unsafe {
        let nested = op.group.map(|group| {
            let codes: &[u8] = address(Role::ScaleCodes).slice(op.blocks());
            (group, codes, address(Role::ScaleMeanings).slice::<f32>(257))
        });
        (
            view(Role::Input, op.inputs).read(isa, 0, input),
            address(Role::Weight).slice::<u8>(op.blocks() * BLOCK / 2),
            address(Role::Meanings).slice::<f32>(16),
            address(Role::Scale).slice::<f32>(op.blocks().div_ceil(op.group.unwrap_or(1))),
            nested,
        )
    };
    let scale = |block: usize| match nested {
        Some((group, codes, book)) => {
            book[usize::from(codes[block])] * scales[block / group] + book[256]
        }
        None => scales[block],
    };
    let (first, columns) = (task * COLUMNS, COLUMNS.min(op.outputs - task * COLUMNS));
    for column in 0..columns {
        for (values, block) in
            weights.chunks_exact_mut(BLOCK).zip((first + column) * op.inputs / BLOCK..)
        {
            let scale = scale(block);
            let table: [f32; 16] = std::array::from_fn(|code| {
                rounded(rounded(meanings[code] * scale, op.weight_dtype), op.dtype)
            });
            for (at, byte) in codes[block * BLOCK / 2..][..BLOCK / 2].iter().enumerate() {
                values[at] = table[usize::from(byte >> 4)];
                values[at + BLOCK / 2] = table[usize::from(byte & 15)];
            }
        }
        for (row, input) in input.chunks_exact(op.inputs).enumerate() {
            [sums[row * columns + column]] = isa.run(
                #[inline(always)]
                |math| dots(math, input, [weights]),
            );
        }
    }
    // SAFETY: the plan's promise, and no other task has these columns.
    unsafe {
        view(Role::Output, op.outputs).at(0, first).write(isa, &sums[..op.rows * columns], columns)
    };
}

fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).into(),
        DType::F16 => f16::from_f32(value).into(),
        _ => value,
    }
}
