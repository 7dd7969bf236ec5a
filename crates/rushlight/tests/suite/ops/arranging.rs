use rushlight::DType::{BF16, F32, I32, I64};
use rushlight::prelude::*;
use rushlight::testing::{devices, oracle};

use crate::support::*;

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn slices_are_pythons() {
    let device = oracle();
    let x = Tensor::arange(6, &device);
    assert_integers(&x.i(1..-1), &[1, 2, 3, 4]);
    assert_integers(&x.i(-2..), &[4, 5]);
    assert_integers(&x.i(-99..=-5), &[0, 1]);
    assert_integers(&x.i(4..99), &[4, 5]);
    assert_integers(&x.i(..=-1), &[0, 1, 2, 3, 4, 5]);
    assert_integers(&x.i(4..2), &[]);
    assert_integers(&x.slice_step(0, 1.., 2), &[1, 3, 5]);
    assert_integers(&x.slice_step(0, 1.., 4), &[1, 5]);
    assert_integers(&x.slice_step(0, 2..4, 9), &[2]);
    let picked = x.reshape([1, 2, 3]).i((0, .., -2));
    assert_eq!(picked.shape(), [2]);
    assert_integers(&picked, &[1, 4]);
}

#[test]
fn offsets_that_change_make_no_new_plan() {
    let device = Device::cpu().unwrap();
    let x = device.step(|| Tensor::arange(81, &device).reshape([9, 9])).unwrap();
    let plans = [1usize, 2, 3].map(|at| {
        let step = || {
            let square = x.roll(at as isize, 0).tril(at as isize);
            [square.i((at..at + 3, at)), square.slice_step(1, at..at + 5, 2)]
        };
        device.step(step).unwrap();
        device.stats().plan_misses()
    });
    assert_eq!(plans, [plans[0]; 3]);
}

#[test]
fn known_arrangements() {
    let device = oracle();
    let x = integers(&[1, 2, 3], [3], &device);
    assert_integers(&x.pad(&[[2, 1]], Padding::Constant(9.0)), &[9, 9, 1, 2, 3, 9]);
    assert_integers(&x.pad(&[[2, 1]], Padding::Reflect), &[3, 2, 1, 2, 3, 2]);
    assert_integers(&x.pad(&[[2, 1]], Padding::Replicate), &[1, 1, 1, 2, 3, 3]);
    assert_integers(&x.pad(&[[2, 1]], Padding::Circular), &[2, 3, 1, 2, 3, 1]);
    assert_integers(&x.flip(0), &[3, 2, 1]);
    assert_integers(&x.roll(-4, 0), &[2, 3, 1]);
    assert_integers(&x.repeat_interleave(2, 0), &[1, 1, 2, 2, 3, 3]);
    assert_integers(&x.repeat([2, 1]).tril(0), &[1, 0, 0, 1, 2, 0]);
    assert_integers(&x.repeat([2, 1]).triu(1), &[0, 2, 3, 0, 0, 3]);
    assert_integers(&x.repeat([4, 1]).diagonal(), &[1, 2, 3]);
    assert_integers(&x.i(..2).one_hot(3), &[0, 1, 0, 0, 0, 1]);
    assert_integers(&x.masked_select(&x.ne(2)).unwrap(), &[1, 3]);
    assert_integers(&x.repeat([2]).unflatten(0, [2, 3]).unbind(1)[2], &[3, 3]);
    assert_integers(&Tensor::cat(&[x.zeros_like(), x.ones_like()], 0), &[0, 0, 0, 1, 1, 1]);
    assert_integers(&Tensor::eye(2, I64, &device), &[1, 0, 0, 1]);
    assert_exact(&Tensor::linspace(0.1, 0.7, 2, &device), &[0.1, 0.7]);
    assert_error(x.one_hot(3).to_bytes(), &["3 is out of range"]);
}

#[test]
fn slicing_and_rearranging() {
    let devices = devices();
    check(&devices, "slices", |inputs| {
        let x = inputs.float(&[5, 8], F32);
        x.i((1..4, ..4)) * x.slice_step(1, 1.., 2).i(-3..) * x.slice_step(1, 1.., 3).i((2.., 1..2))
    });
    for padding in [Padding::Constant(0.5), Padding::Reflect, Padding::Replicate, Padding::Circular]
    {
        check(&devices, &format!("{padding:?}"), |inputs| {
            inputs.float(&[2, 3, 4], F32).pad(&[[3, 0], [1, 2]], padding).square()
        });
    }
    check(&devices, "flip, roll and repeat", |inputs| {
        inputs
            .float(&[3, 5], F32)
            .flip(0)
            .roll(2, 1)
            .repeat([2, 1, 2])
            .repeat_interleave(2, 1)
            .sin()
    });
    check(&devices, "triangles", |inputs| {
        let x = inputs.float(&[2, 4, 5], BF16);
        (x.tril(-1) + x.triu(2)).masked_fill(&inputs.mask(&[5]), -3.0) * x.diagonal().unsqueeze(2)
    });
}

#[test]
fn of_equal_indices_the_last_is_scattered_and_all_are_added() {
    on_every_device(|device| {
        let (base, at) = (Tensor::full([4], 7, I64, device), integers(&[2, 0, 2], [3], device));
        let source = integers(&[1, 2, (1 << 40) + 1], [3], device);
        assert_integers(&base.scatter(0, &at, &source), &[2, 7, (1 << 40) + 1, 7]);
        assert_integers(&base.index_add(0, &at, &source), &[9, 7, (1 << 40) + 9, 7]);
    });
    let device = oracle();
    let outside = integers(&[2], [1], &device);
    let scattered = Tensor::zeros([2], F32, &device).scatter(0, &outside, 1);
    assert_error(scattered.to_bytes(), &["2 is out of range"]);
}

#[test]
fn scattering() {
    let devices = devices();
    check(&devices, "scatter", |inputs| {
        let indices = inputs.integer(&[6, 3], I32, 0..5);
        inputs.float(&[5, 3], F32).scatter(0, &indices, inputs.float(&[6, 3], F32))
    });
    check(&devices, "scatter_add and index_add", |inputs| {
        let (indices, rows) = (inputs.integer(&[3, 7], I64, 0..4), inputs.integer(&[2], I64, 0..3));
        let sums = inputs.float(&[3, 4], F32).scatter_add(1, &indices, inputs.float(&[7], F32));
        sums.index_add(0, &rows, &inputs.float(&[2, 4], F32)).square()
    });
}

#[test]
fn einsum_agrees_with_the_ops_that_it_stands_for() {
    let device = oracle();
    let [a, b, square] =
        [[2, 3, 4], [1, 4, 5], [2, 3, 3]].map(|shape| Tensor::randn(shape, &device));
    for (equation, operands, expected) in [
        ("...ij, ...jk", vec![&a, &b], a.matmul(&b)),
        ("bij,cjk->kb", vec![&a, &b], a.matmul(&b).sum_dim(1, false).t()),
        ("bii", vec![&square], square.diagonal().sum_dim(1, false)),
        ("kji", vec![&a], a.permute([2, 1, 0])),
        ("bij,bii->bij", vec![&a, &square], &a * square.diagonal().unsqueeze(2)),
        ("bhi,bij,bjk->", vec![&square, &a, &b], square.matmul(&a).matmul(&b).sum()),
    ] {
        let result = Tensor::einsum(equation, &operands);
        assert_eq!(result.shape(), expected.shape(), "{equation}");
        assert_close(&result, &expected.to_vec().unwrap());
    }
    check(&devices(), "einsum", |inputs| {
        let operands = [&[2, 3, 2, 4][..], &[2, 5, 2, 4], &[5, 5]].map(|s| inputs.float(s, F32));
        Tensor::einsum("bqhd,bkhd,kk->bhq", &operands)
    });
}
