use rushlight::DType::{BF16, Bool, F32, I64};
use rushlight::prelude::*;
use rushlight::testing::devices;

use super::{FLOATS, INTEGERS, WIDE};
use crate::support::check;

type Along = (&'static str, fn(&Tensor, usize) -> Tensor);

const ALONG: [Along; 7] = [
    ("sum", |x, dim| x.sum_dim(dim, false)),
    ("mean", |x, dim| x.mean_dim(dim, true)),
    ("max", |x, dim| x.max_dim(dim, false)),
    ("min", |x, dim| x.min_dim(dim, true)),
    ("argmax", |x, dim| x.argmax(dim, false)),
    ("argmin", |x, dim| x.argmin(dim, true)),
    ("max_with_index", |x, dim| x.max_with_index(dim, false).0),
];

#[test]
fn each_reduction_along_each_dimension() {
    let devices = devices();
    for (name, reduce) in ALONG {
        for (dtype, dim) in [(F32, 0), (F32, 1), (F32, 2), (BF16, 0), (DType::F16, 2)] {
            check(&devices, &format!("{name} of {dtype} along {dim}"), |inputs| {
                reduce(&inputs.float(&[5, 3, 37], dtype), dim)
            });
        }
    }
}

#[test]
fn awkward_lengths() {
    let devices = devices();
    let shapes = [[1, 1], [3, 65], [130, 257], [2, 4096], [2, WIDE], [5003, 3], [1031, 64]];
    for (name, reduce) in [ALONG[0], ALONG[2]] {
        for shape in shapes {
            for dim in 0..2 {
                check(&devices, &format!("{name} of {shape:?} along {dim}"), |inputs| {
                    reduce(&inputs.float_in(&shape, F32, -1.0..2.0), dim)
                });
            }
        }
    }
}

#[test]
fn all_elements() {
    let devices = devices();
    let reductions = |x: Tensor| Tensor::stack(&[x.sum(), x.mean(), x.max(), x.min()], 0);
    for dtype in FLOATS {
        check(&devices, &format!("of {dtype}"), |inputs| reductions(inputs.float(&[7, 9], dtype)));
    }
    check(&devices, "of no dimensions", |inputs| reductions(inputs.float(&[], F32)));
    check(&devices, "a long sum", |inputs| inputs.float_in(&[7, WIDE], F32, 0.0..1.0).sum());
    check(&devices, "a long maximum", |inputs| inputs.float(&[7, WIDE], F32).max());
}

#[test]
fn empty_tensors() {
    let devices = devices();
    for dim in 0..3 {
        check(&devices, &format!("sum along {dim}"), |inputs| {
            inputs.float(&[3, 0, 2], F32).sum_dim(dim, false)
        });
    }
    check(&devices, "max of no rows", |inputs| inputs.float(&[0, 4], F32).max_dim(1, false));
    check(&devices, "argmax of no rows", |inputs| inputs.float(&[0, 4], F32).argmax(1, false));
}

#[test]
fn through_views() {
    let devices = devices();
    check(&devices, "of a transpose", |inputs| {
        inputs.float(&[6, 5, 4], F32).permute([2, 0, 1]).sum_dim(1, false)
    });
    check(&devices, "of a slice", |inputs| {
        inputs.float(&[6, 19], F32).split(&[3, 11, 5], 1)[1].max_dim(1, true)
    });
    check(&devices, "of a repeat", |inputs| {
        inputs.float(&[4, 1], F32).expand([3, 4, 50]).sum_dim(2, false)
    });
    check(&devices, "of repeated rows", |inputs| {
        inputs.float(&[9], F32).expand([40, 9]).sum_dim(0, false)
    });
    check(&devices, "both ways at once", |inputs| {
        let x = inputs.float(&[70, 24], F32).tanh();
        (&x - x.mean_dim(0, true)) * x.sum_dim(1, true) + x.max()
    });
}

#[test]
fn integers_and_booleans() {
    let devices = devices();
    for dtype in INTEGERS {
        for dim in 0..2 {
            check(&devices, &format!("{dtype} along {dim}"), |inputs| {
                let x = inputs.integer(&[67, 301], dtype, -90..90);
                let results = [
                    x.sum_dim(dim, true),
                    x.max_dim(dim, true),
                    x.min_dim(dim, true),
                    x.argmax(dim, true),
                ];
                Tensor::cat(&results.map(|result| result.to(I64)), dim)
            });
        }
    }
    check(&devices, "a count", |inputs| inputs.integer(&[3, WIDE], Bool, 0..2).sum());
    check(&devices, "beyond a float's digits", |inputs| {
        (inputs.integer(&[999], I64, 0..9) + (1i64 << 52)).sum()
    });
}
