//! The least memory traffic and arithmetic that a step needs, from which its rates follow.

use rushlight_ir::kernel::Operand;
use rushlight_ir::plan::{Action, Matmul, Narrowing};

fn product(sizes: &[usize]) -> u64 {
    sizes.iter().map(|&size| size as u64).product()
}

/// Each operand counts once. Of a gathered one, only the strided part does.
pub(super) fn bytes(action: &Action) -> u64 {
    match action {
        Action::Kernel { kernel, .. } => kernel.operands.iter().map(operand_bytes).sum(),
        Action::Twins { kernel, places } => {
            places.len() as u64 * kernel.operands.iter().map(operand_bytes).sum::<u64>()
        }
        &Action::Matmul(Matmul { batch, m, n, k, input_dtype, output_dtype, addend, .. }) => {
            let outputs = 1 + usize::from(addend.is_some());
            product(&[batch, m + n, k, input_dtype.size()])
                + product(&[batch, m, n, outputs, output_dtype.size()])
        }
        Action::FusedMatmul(fused) => {
            let Matmul { m, n, k, input_dtype, output_dtype, .. } = fused.matmul;
            let operands = fused.epilogues.iter().flat_map(|it| &it.kernel.operands);
            // The product is among those, but never in memory.
            product(&[m + n, k, input_dtype.size()]) + operands.map(operand_bytes).sum::<u64>()
                - product(&[m, n, output_dtype.size()])
        }
        Action::FusedLoss(fused) => {
            let Matmul { m, n, k, input_dtype, output_dtype, .. } = fused.matmul;
            product(&[m + n, k, input_dtype.size()])
                + product(&[m, n, output_dtype.size(), fused.keeps_gradient().into()])
        }
        Action::Narrow(narrowing @ Narrowing { lines, length, scaling, copies, .. }) => {
            if scaling.is_some_and(|it| it.guess.is_some()) {
                // After a right guess, the codes are at most turned.
                return product(&[*lines, *length, 2 * usize::from(copies[1].is_some())]);
            }
            // A search for the largest magnitude reads the matrix too.
            let reads = 1 + usize::from(scaling.is_some_and(|it| it.largest.is_none()));
            let moved = reads * narrowing.element_bytes() + copies.iter().flatten().count();
            product(&[*lines, *length, moved])
        }
        Action::Abreast(actions) => actions.iter().map(bytes).sum(),
        Action::Library(call) => call.op.describe(|op| op.bytes()),
        Action::Copy { bytes, .. } => product(&[2, *bytes]),
        Action::Fill { bytes, .. } => *bytes as u64,
    }
}

fn operand_bytes(operand: &Operand) -> u64 {
    let axes = operand.access.rows.iter().chain(&operand.access.cols);
    let elements: u64 = axes.filter(|axis| axis.stride > 0).map(|axis| axis.size as u64).product();
    elements * operand.dtype.size() as u64
}

/// Only matrix products count.
pub(super) fn flops(action: &Action) -> u64 {
    match action {
        &Action::Matmul(Matmul { batch, m, n, k, .. }) => product(&[2, batch, m, n, k]),
        Action::FusedMatmul(fused) => flops(&Action::Matmul(fused.matmul.clone())),
        Action::FusedLoss(fused) => flops(&Action::Matmul(fused.matmul.clone())),
        Action::Abreast(actions) => actions.iter().map(flops).sum(),
        Action::Library(call) => call.op.describe(|op| op.flops()),
        _ => 0,
    }
}
