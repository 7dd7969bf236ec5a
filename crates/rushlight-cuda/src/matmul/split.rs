//! Cutting a matmul into parts that cuBLASLt takes, and runs at full speed.

use std::ops::Range;

use rushlight_ir::plan::{Matmul, Matrix};

use super::cublas::FULL_ALIGNMENT;

/// The most matrices in one call. A grid has at most 65535 in its last dimension, and a power of
/// two keeps the later calls aligned.
const BATCH_PER_CALL: usize = 1 << 15;
/// The multiply-adds from which faster kernels gain more than a second launch costs.
const WORTH_SPLITTING: usize = 1 << 30;

#[derive(Clone, Copy)]
enum Dimension {
    Batch,
    M,
    N,
    K,
}

/// Products that, run in order, have the effect of `matmul`.
pub(super) fn parts(matmul: &Matmul) -> Vec<Matmul> {
    let batches = (0..matmul.batch).step_by(BATCH_PER_CALL).map(|first| {
        slice(matmul, Dimension::Batch, first..matmul.batch.min(first + BATCH_PER_CALL))
    });
    let mut parts: Vec<Matmul> = batches.collect();
    for dimension in [Dimension::N, Dimension::M, Dimension::K] {
        parts = parts.iter().flat_map(|part| without_ragged_edge(part, dimension)).collect();
    }
    parts
}

/// cuBLASLt's fast kernels need the length of each run of consecutive elements aligned, not only
/// its pitch. The few elements past the last aligned length become a product of their own.
fn without_ragged_edge(matmul: &Matmul, dimension: Dimension) -> Vec<Matmul> {
    let Matmul { batch, m, n, k, input_dtype, a, b, .. } = *matmul;
    let (size, is_consecutive) = match dimension {
        Dimension::Batch => (batch, false),
        Dimension::M => (m, a.transposed),
        Dimension::N => (n, true),
        Dimension::K => (k, !a.transposed || b.transposed),
    };
    let unit = FULL_ALIGNMENT / input_dtype.size();
    let edge = size / unit * unit;
    let pays = (batch * m * n).saturating_mul(k) >= WORTH_SPLITTING
        && [a, b].iter().all(|input| input.pitch.is_multiple_of(unit));
    if !is_consecutive || !pays || edge == 0 || edge == size {
        return vec![matmul.clone()];
    }
    // The edge goes first: where k is cut, only its short sum is rounded twice.
    let (ragged, mut rest) =
        (slice(matmul, dimension, edge..size), slice(matmul, dimension, 0..edge));
    if let Dimension::K = dimension {
        (rest.bias, rest.addend) = (None, Some(rest.output));
    }
    vec![ragged, rest]
}

fn slice(matmul: &Matmul, dimension: Dimension, range: Range<usize>) -> Matmul {
    let mut part = matmul.clone();
    // The batch entry, row and column at which a, b and the results start.
    let first = range.start;
    let (size, [a, b, result]) = match dimension {
        Dimension::Batch => (&mut part.batch, [[first, 0, 0]; 3]),
        Dimension::M => (&mut part.m, [[0, first, 0], [0; 3], [0, first, 0]]),
        Dimension::N => (&mut part.n, [[0; 3], [0, 0, first], [0, 0, first]]),
        Dimension::K => (&mut part.k, [[0, 0, first], [0, first, 0], [0; 3]]),
    };
    *size = range.len();
    let (input_size, output_size) = (matmul.input_dtype.size(), matmul.output_dtype.size());
    part.a.place.offset += position(&matmul.a, a) * input_size;
    part.b.place.offset += position(&matmul.b, b) * input_size;
    for matrix in part.addend.iter_mut().chain([&mut part.output]) {
        matrix.place.offset += position(matrix, result) * output_size;
    }
    if let Some(bias) = &mut part.bias {
        bias.offset += result[2] * output_size;
    }
    part
}

/// How many elements into `matrix` a batch entry, row and column lie.
pub(crate) fn position(matrix: &Matrix, [entry, row, column]: [usize; 3]) -> usize {
    let (outer, inner) = if matrix.transposed { (column, row) } else { (row, column) };
    entry * matrix.batch_stride + outer * matrix.pitch + inner
}
