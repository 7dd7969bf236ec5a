use rushlight::DType::{BF16, F16, F32};
use rushlight::prelude::*;
use rushlight::testing::devices;

use super::{FLOATS, WIDE};
use crate::support::{Inputs, check};

#[test]
fn shapes() {
    let devices = devices();
    let shapes: [(&[usize], &[usize]); 15] = [
        (&[1, 1], &[1, 1]),
        (&[5, 7], &[7, 3]),
        (&[5, 1], &[1, 9]),
        (&[7], &[7]),
        (&[7], &[2, 7, 3]),
        (&[2, 5, 7], &[7]),
        (&[2, 3, 5, 7], &[7, 4]),
        (&[5, 7], &[3, 7, 4]),
        (&[2, 1, 5, 7], &[3, 7, 4]),
        (&[0, 4], &[4, 3]),
        (&[2, 0], &[0, 3]),
        (&[0, 2, 4], &[0, 4, 3]),
        (&[64, 128], &[128, 96]),
        (&[67, 259], &[259, 33]),
        (&[3, 8], &[8, WIDE]),
    ];
    for (a, b) in shapes {
        for dtype in [F32, BF16] {
            check(&devices, &format!("{dtype} {a:?} by {b:?}"), |inputs| {
                inputs.float(a, dtype).matmul(&inputs.float(b, dtype))
            });
        }
    }
    check(&devices, "f16", |inputs| {
        inputs.float(&[2, 9, 16], F16).matmul(&inputs.float(&[2, 16, 5], F16))
    });
}

#[test]
fn strided_operands() {
    type Operand = (&'static str, fn(&mut Inputs, DType) -> Tensor);
    let operands: [Operand; 7] = [
        ("transposed", |inputs, dtype| inputs.float(&[2, 8, 8], dtype).t()),
        ("an unaligned slice", |inputs, dtype| {
            inputs.float(&[2, 8, 11], dtype).split(&[3, 8], 2).remove(1)
        }),
        ("batched in the middle", |inputs, dtype| inputs.float(&[8, 2, 8], dtype).transpose(0, 1)),
        ("batched last", |inputs, dtype| inputs.float(&[8, 8, 2], dtype).permute([2, 0, 1])),
        ("a repeated row", |inputs, dtype| inputs.float(&[2, 1, 8], dtype).expand([2, 8, 8])),
        ("a repeated matrix", |inputs, dtype| inputs.float(&[8, 8], dtype).expand([2, 8, 8])),
        ("a join", |inputs, dtype| {
            Tensor::cat(&[inputs.float(&[2, 8, 3], dtype), inputs.float(&[2, 8, 5], dtype)], 2)
        }),
    ];
    let devices = devices();
    for (name, operand) in operands {
        for dtype in [F32, BF16] {
            check(&devices, &format!("{name} in {dtype}"), |inputs| {
                operand(inputs, dtype).matmul(&operand(inputs, dtype))
            });
        }
    }
}

#[test]
fn what_follows_a_product() {
    type Sequel = (&'static str, fn(&mut Inputs, Tensor) -> Tensor);
    let sequels: [Sequel; 9] = [
        ("a bias", |inputs, y| inputs.float(&[6], y.dtype()) + y),
        ("a bias for each row", |inputs, y| inputs.float(&[6, 1], y.dtype()) + y),
        ("a bias and a residual", |inputs, y| {
            &y + inputs.float(&[6], y.dtype()) + inputs.float(&[6, 6], y.dtype())
        }),
        ("a wider residual", |inputs, y| y + inputs.float(&[6, 6], F32)),
        ("a transposed residual", |inputs, y| inputs.float(&[6, 6], y.dtype()).t() + y),
        ("its own transpose", |_, y| y.t() + y),
        ("a second use", |inputs, y| (&y + inputs.float(&[6], y.dtype())) * y),
        ("another product", |inputs, y| {
            inputs.float(&[6, 3], y.dtype()).matmul(&inputs.float(&[3, 6], y.dtype())) + y
        }),
        ("a join", |_, y| Tensor::cat(&[y.t(), y.abs(), y], 1)),
    ];
    let devices = devices();
    for (name, sequel) in sequels {
        for dtype in [F32, BF16] {
            check(&devices, &format!("{name} in {dtype}"), |inputs| {
                let product = inputs.float(&[6, 9], dtype).matmul(&inputs.float(&[9, 6], dtype));
                sequel(inputs, product)
            });
        }
    }
}

#[test]
fn linear_layers_under_autocast() {
    let devices = devices();
    for dtype in FLOATS {
        for (rows, outputs) in [(5, 24), (3, 1001)] {
            check(&devices, &format!("{outputs} outputs in {dtype}"), |inputs| {
                inputs.rounds_to(dtype);
                let x = inputs.float(&[2, rows, 16], F32);
                let (weight, bias) =
                    (inputs.float(&[outputs, 16], F32), inputs.float(&[outputs], F32));
                let y = autocast(dtype, || x.tanh().linear(&weight, Some(&bias)));
                assert_eq!(y.dtype(), dtype);
                y
            });
        }
    }
    check(&devices, "views of a weight", |inputs| {
        inputs.rounds_to(BF16);
        let (x, weight) = (inputs.float(&[4, 8], F32), inputs.float(&[3, 8, 8], F32));
        autocast(BF16, || x.matmul(&weight.chunk(3, 0)[1].squeeze(0).t()))
    });
}
