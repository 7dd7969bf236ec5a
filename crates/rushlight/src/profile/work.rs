//! The least memory traffic and arithmetic that a step needs, from which its rates follow.

use rushlight_ir::kernel::Operand;
use rushlight_ir::plan::{Action, AttentionProblem, Matmul, Narrowing};

fn product(sizes: &[usize]) -> u64 {
    sizes.iter().map(|&size| size as u64).product()
}

/// Each operand counts once. Of a gathered one, only the strided part does.
pub(super) fn bytes(action: &Action) -> u64 {
    let attention = |problem: &AttentionProblem| {
        let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, .. } = *problem;
        product(&[2, batch, heads * queries + kv_heads * keys, head_size, problem.dtype.size()])
    };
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
            let Matmul { m, n, k, input_dtype, .. } = fused.matmul;
            let operands = fused.kernel.operands.iter().map(operand_bytes).sum::<u64>();
            product(&[m + n, k, input_dtype.size()]) + operands
                - operand_bytes(&fused.kernel.operands[fused.product])
        }
        Action::Narrow(Narrowing { lines, length, copies, .. }) => {
            // The search for the largest magnitude reads the matrix too.
            product(&[*lines, *length, 2 * size_of::<u16>() + copies.iter().flatten().count()])
        }
        Action::Attention(forward) => attention(&forward.problem),
        Action::AttentionGrad(grad) => 2 * attention(&grad.forward.problem),
        Action::Convolution(pass) => pass.problem.bytes().iter().map(|&bytes| bytes as u64).sum(),
        Action::IndexAdd(add) => product(&[3, add.count, add.width, size_of::<f32>()]),
        Action::Sort(sort) => {
            product(&[sort.rows, sort.cols * sort.dtype.size() + sort.kept * size_of::<i64>()])
        }
        Action::Custom { kernel, .. } => {
            kernel.arrays().map(|array| product(&[array.numel(), array.dtype.size()])).sum()
        }
        Action::Copy { bytes, .. } => product(&[2, *bytes]),
        Action::Fill { bytes, .. } => *bytes as u64,
    }
}

fn operand_bytes(operand: &Operand) -> u64 {
    let axes = operand.access.rows.iter().chain(&operand.access.cols);
    let elements: u64 = axes.filter(|axis| axis.stride > 0).map(|axis| axis.size as u64).product();
    elements * operand.dtype.size() as u64
}

/// Only matrix products count, and of a causal attention's only the visible half.
pub(super) fn flops(action: &Action) -> u64 {
    let attention = |problem: &AttentionProblem, matmuls: usize| {
        let keys = if problem.causal { problem.keys.div_ceil(2) } else { problem.keys };
        let AttentionProblem { batch, heads, queries, head_size, .. } = *problem;
        product(&[2, matmuls, batch, heads, queries, keys, head_size])
    };
    match action {
        &Action::Matmul(Matmul { batch, m, n, k, .. }) => product(&[2, batch, m, n, k]),
        Action::FusedMatmul(fused) => flops(&Action::Matmul(fused.matmul.clone())),
        Action::Attention(forward) => attention(&forward.problem, 2),
        Action::AttentionGrad(grad) => attention(&grad.forward.problem, 5),
        Action::Convolution(pass) => {
            product(&[2, pass.problem.all_stops(), pass.problem.filters, pass.problem.filter_len()])
        }
        _ => 0,
    }
}
