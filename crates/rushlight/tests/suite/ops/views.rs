use rushlight::DType::{BF16, Bool, F32, I64, U8};
use rushlight::prelude::*;
use rushlight::testing::devices;

use crate::support::check;

type View = (&'static str, fn(Tensor) -> Tensor);

/// Each takes `[4, 6, 10]`.
const VIEWS: [View; 16] = [
    ("nothing", |x| x),
    ("reshape", |x| x.reshape([8, 30])),
    ("permute", |x| x.permute([2, 0, 1])),
    ("transpose", |x| x.transpose(0, 1)),
    ("flatten of a transpose", |x| x.t().flatten(1, 2)),
    ("a reshape that no strides express", |x| x.permute([2, 1, 0]).reshape([16, 15]).t()),
    ("squeeze", |x| x.unsqueeze(1).unsqueeze(-1).squeeze(1)),
    ("expand", |x| x.unsqueeze(2).expand([2, 4, 6, 3, 10])),
    ("reshape of a repeat", |x| x.unsqueeze(1).expand([4, 3, 6, 10]).reshape([9, 80])),
    ("an unaligned slice", |x| x.split(&[1, 8, 1], 2).remove(1)),
    ("an empty slice", |x| x.split(&[2, 0, 4], 1).remove(1)),
    ("slices of slices", |x| {
        x.chunk(2, 0)[1].t().split(&[3, 7], 1)[1].flatten(0, 1).chunk(7, 0).remove(3)
    }),
    ("overlapping slices", |x| &x.split(&[7, 3], 2)[0] * &x.split(&[3, 7], 2)[1]),
    ("swapped halves", |x| Tensor::cat(&[-&x.chunk(2, 2)[1], x.chunk(2, 2).remove(0)], 2)),
    ("a stack of one tensor", |x| Tensor::stack(&[&x, &x, &x], 3)),
    ("a slice across a seam", |x| {
        Tensor::cat(&[x.t(), x.t().square()], 1).split(&[7, 9, 4], 1).remove(1)
    }),
];

#[test]
fn views_of_floats() {
    let devices = devices();
    for (name, view) in VIEWS {
        check(&devices, name, |inputs| view(inputs.float(&[4, 6, 10], F32)));
        check(&devices, &format!("{name}, between two ops in bf16"), |inputs| {
            view(inputs.float(&[4, 6, 10], BF16) * 2.0).abs()
        });
    }
}

#[test]
fn views_of_other_types() {
    let devices = devices();
    for dtype in [I64, U8, Bool] {
        check(&devices, &format!("of {dtype}"), |inputs| {
            let x = inputs.integer(&[5, 9], dtype, 0..2);
            Tensor::cat(&[x.t().reshape([5, 9]), x.split(&[3, 6], 1).remove(1)], 1)
        });
    }
}

#[test]
fn joins() {
    let devices = devices();
    for dim in 0..3 {
        check(&devices, &format!("uneven parts along {dim}"), |inputs| {
            let parts = [1, 0, 8, 3].map(|size| {
                let mut shape = [2, 3, 5];
                shape[dim] = size;
                inputs.float(&shape, F32).tanh()
            });
            Tensor::cat(&parts, dim)
        });
    }
    check(&devices, "one part", |inputs| Tensor::cat(&[inputs.float(&[3], F32)], 0));
    check(&devices, "only empty parts", |inputs| {
        Tensor::cat(&[inputs.float(&[0, 2], F32), inputs.float(&[0, 3], F32)], 1)
    });
    check(&devices, "forty parts", |inputs| {
        Tensor::cat(&[(); 40].map(|()| inputs.float(&[64], BF16)), 0)
    });
    check(&devices, "joins of joins", |inputs| {
        let inner = Tensor::cat(&[inputs.float(&[2, 3], F32), inputs.float(&[4, 3], F32)], 0);
        Tensor::cat(&[inner.exp(), inner, Tensor::ones([6, 2], F32, &inputs.device)], 1)
    });
}

#[test]
fn large_transposes() {
    let devices = devices();
    for dtype in [F32, BF16] {
        check(&devices, &format!("of {dtype}"), |inputs| inputs.float(&[131, 264], dtype).t());
    }
}

#[test]
fn made_from_nothing() {
    let devices = devices();
    for dtype in [F32, BF16, I64, U8, Bool] {
        check(&devices, &format!("constants of {dtype}"), |inputs| {
            let device = &inputs.device;
            let counting = Tensor::arange(6, device).reshape([3, 2]).t().to(dtype);
            let filled =
                [Tensor::zeros([2, 3], dtype, device), Tensor::ones([2, 3], dtype, device)];
            Tensor::cat(
                &[&filled[0], &filled[1], &Tensor::full([2, 3], 7, dtype, device), &counting],
                0,
            )
        });
    }
    check(&devices, "no numbers", |inputs| Tensor::arange(0, &inputs.device));
    check(&devices, "one number", |inputs| Tensor::full([], 2.5, F32, &inputs.device));
}
