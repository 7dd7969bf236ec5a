use rushlight_ir::DType::{self, BF16, F16, F32};
use rushlight_ir::plan::{Action, Matmul, Matrix};

use super::{Arena, Expected};

/// What is added to the product.
#[derive(Clone, Copy, PartialEq)]
enum Extra {
    Nothing,
    Bias,
    Output,
    BiasAndAddend,
}

fn index(matrix: Matrix, entry: usize, row: usize, col: usize) -> usize {
    let (line, within) = if matrix.transposed { (col, row) } else { (row, col) };
    entry * matrix.batch_stride + line * matrix.pitch + within
}

fn check([batch, m, n, k]: [usize; 4], transposed: [bool; 2], dtypes: [DType; 2], extra: Extra) {
    let [input_dtype, output_dtype] = dtypes;
    let mut arena = Arena::default();
    let mut matrix = |dtype, rows: usize, cols: usize, transposed| {
        let (lines, pitch) = if transposed { (cols, rows + 2) } else { (rows, cols + 3) };
        let place = arena.random(dtype, batch * (lines * pitch + 1));
        Matrix { place, transposed, pitch, batch_stride: lines * pitch + 1 }
    };
    let a = matrix(input_dtype, m, k, transposed[0]);
    let mut b = matrix(input_dtype, k, n, transposed[1]);
    if extra == Extra::Bias {
        b.batch_stride = 0;
    }
    let [output, other] = [(); 2].map(|()| matrix(output_dtype, m, n, false));
    let bias = arena.random(output_dtype, n);
    let (bias, addend) = match extra {
        Extra::Nothing => (None, None),
        Extra::Bias => (Some(bias), None),
        Extra::Output => (None, Some(output)),
        Extra::BiasAndAddend => (Some(bias), Some(other)),
    };

    let mut expected = Expected::default();
    for entry in 0..batch {
        let input = |matrix: Matrix, row, col| {
            arena.get(matrix.place, input_dtype, index(matrix, entry, row, col))
        };
        let columns: Vec<f64> = (0..n * k).map(|i| input(b, i % k, i / k)).collect();
        for row in 0..m {
            let factors: Vec<f64> = (0..k).map(|i| input(a, row, i)).collect();
            for (col, column) in columns.chunks(k).enumerate() {
                let at = index(output, entry, row, col);
                let sum = factors.iter().zip(column).map(|(a, b)| a * b).sum::<f64>()
                    + bias.map_or(0.0, |bias| arena.get(bias, output_dtype, col))
                    + addend.map_or(0.0, |addend| arena.get(addend.place, output_dtype, at));
                expected.set(output.place, output_dtype, at, sum);
            }
        }
    }
    let action = Matmul {
        batch,
        m,
        n,
        k,
        input_dtype,
        output_dtype,
        a,
        b,
        bias,
        addend,
        output,
        fp8: None,
        scales: None,
    };
    expected.check(&arena, &[Action::Matmul(action)], 1e-6 * (k as f64).sqrt());
}

#[test]
fn products_match_naive_code_in_each_shape_layout_and_type() {
    let shapes = [
        [1, 1, 1, 1],
        [3, 2, 3, 5],
        [2, 13, 67, 35],
        [2, 25, 67, 35],
        [1, 50, 290, 530],
        [1, 300, 1, 300],
        [1, 1100, 19, 3],
        [1, 9, 3100, 2],
        [1, 19, 3100, 2],
        [2, 1, 203, 77],
        [1, 1, 37, 4200],
        [2, 3, 131, 300],
        [1, 4, 21, 4100],
        [1, 5, 200, 800],
        [1, 16, 45, 131],
        [1, 17, 200, 800],
    ];
    let dtypes = [[F32, F32], [BF16, BF16], [BF16, F32], [F16, F16]];
    let extras = [Extra::Nothing, Extra::Bias, Extra::Output, Extra::BiasAndAddend];
    let layouts = [[false, false], [false, true], [true, false], [true, true]];
    for (i, shape) in shapes.into_iter().enumerate() {
        for (j, layout) in layouts.into_iter().enumerate() {
            check(shape, layout, dtypes[0], extras[(i + j) % 4]);
            check(shape, layout, dtypes[1 + (i + j) % 3], extras[(i + j + 1) % 4]);
        }
    }
}
