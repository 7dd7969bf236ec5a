//! Kernels that a GPU runs inside the matmul before them.

use rushlight::DType::{BF16, F32};
use rushlight::RandomState;
use rushlight::prelude::*;
use rushlight::testing::{dry_run, dry_run_with_nvrtc, last_plan};

use crate::support::{Tolerance, Values, cuda_devices};

#[test]
fn a_gpu_runs_an_activation_and_its_gradient_inside_the_matmuls() {
    check_fused_matmuls(
        2,
        [&[17_000, 72], &[504, 72], &[504], &[40, 504]],
        |[x, up, bias, down]| x.linear(up, Some(bias)).gelu_tanh().linear(down, None),
    );
}

#[test]
fn a_gpu_runs_a_gate_inside_the_second_half_of_a_merged_product() {
    check_fused_matmuls(
        2,
        [&[17_000, 72], &[504, 72], &[504, 72], &[40, 504]],
        |[x, gate, up, down]| {
            let x = x.to(BF16);
            (x.linear(gate, None).silu() * x.linear(up, None)).linear(down, None)
        },
    );
}

#[test]
fn more_column_sums_than_shared_memory_holds_stay_behind_their_matmul() {
    let device = dry_run();
    let fused_with = |sums: usize| {
        let weight = |shape: &[usize]| Parameter::new(&Tensor::rand(shape, &device)).unwrap();
        let (down, shifts) =
            (weight(&[40, 504]), Vec::from_iter((0..sums).map(|_| weight(&[504]))));
        let x = Tensor::rand([17_000, 504], &device).to(BF16);
        device.synchronize().unwrap();
        // Each shift's gradient is a column sum in the kernel behind the backward product.
        let step = || {
            let shifted = shifts.iter().map(|shift| (&x + shift.tensor().to(BF16)).relu());
            let hidden = shifted.reduce(|sum, term| sum + term).unwrap();
            let y = autocast(BF16, || hidden.linear(&down.tensor(), None));
            let gradients = y.to(F32).square().sum().backward();
            Vec::from_iter(shifts.iter().map(|shift| gradients.get(shift).unwrap().clone()))
        };
        let _gradients = device.step(step).unwrap();
        last_plan(&device).text.matches(", into kernel").count()
    };
    assert_eq!([fused_with(2), fused_with(3)], [1, 0]);
}

/// Rotated queries and keys and the values, from one product and with 100 positions in a row.
fn projected([x, q, k, v]: [&Tensor; 4], size: usize, bias: Option<f64>) -> [Tensor; 3] {
    let (x, device) = (x.to(BF16), x.device());
    let angles = Vec::from_iter((0..100 * size / 2).map(|at| (at * at % 63) as f32 / 10.0));
    let tables = [f32::cos, f32::sin].map(|of| Vec::from_iter(angles.iter().copied().map(of)));
    let [cos, sin] = tables.map(|table| Tensor::from_vec(table, [100, size / 2], device));
    let [q, k, v] = [q, k, v].map(|weight| {
        let bias = bias.map(|factor| weight.sum_dim(1, false) * factor);
        let heads = weight.shape()[0] / size;
        x.linear(weight, bias.as_ref())
            .reshape([x.shape()[0] / 100, 100, heads, size])
            .transpose(1, 2)
    });
    [q.rope(&cos, &sin), k.rope(&cos, &sin), v]
}

#[test]
fn a_gpu_rotates_queries_and_keys_inside_their_product() {
    // Some tiles hold parts of two or all three, and one key head is no list of runs.
    for ([heads, kv_heads, size], bias) in
        [([9, 3, 64], None), ([4, 1, 128], Some(0.25)), ([12, 2, 32], None)]
    {
        let [q, kv] = [heads, kv_heads].map(|count| [count * size, 72]);
        check_fused_matmuls(1, [&[17_100, 72], &q, &kv, &kv], |weights| {
            let [q, k, v] = projected(weights, size, bias);
            q.attention(&k, &v, &AttentionOptions::new().causal(true).scale(0.1))
        });
    }
}

#[test]
fn columns_that_later_steps_read_are_still_stored() {
    check_fused_matmuls(1, [&[17_100, 72], &[256, 72], &[128, 72], &[128, 72]], |weights| {
        let [q, k, v] = projected(weights, 64, None);
        q.narrow(1, 0, 2).matmul(&k.transpose(2, 3)).matmul(&v)
    });
}

/// Too large for the oracle, so the CPU is the reference. No size fills a whole tile.
fn check_fused_matmuls(
    count: usize,
    shapes: [&[usize]; 4],
    forward: impl Fn([&Tensor; 4]) -> Tensor,
) {
    let results = |device: &Device, recomputes: bool| {
        device.set_random_state(RandomState::new(1, 0, 0));
        let weights =
            shapes.map(|shape| Parameter::new(&(Tensor::rand(shape, device) - 0.5)).unwrap());
        let step = || {
            let whole = || forward(weights.each_ref().map(|it| it.tensor()).each_ref());
            let y = autocast(BF16, || if recomputes { recompute(whole) } else { whole() });
            let gradients = y.to(F32).square().sum().backward();
            (y, weights.each_ref().map(|weight| gradients.get(weight).unwrap().clone()))
        };
        let (y, gradients) = device.step(step).unwrap();
        let fused = last_plan(device).text.matches(", into kernel").count();
        (Vec::from_iter([y].iter().chain(&gradients).map(Values::read)), fused)
    };
    let (_, planned) = results(&dry_run_with_nvrtc().unwrap_or_else(dry_run), false);
    assert_eq!(planned, count, "{shapes:?}");
    for device in cuda_devices() {
        let (actual, fused) = results(&device, false);
        for (actual, expected) in actual.iter().zip(&results(&Device::cpu().unwrap(), false).0) {
            assert_eq!(actual.difference(expected, Tolerance::OfLargest(1.0 / 64.0)), None);
        }
        assert!(fused == count || !device.info().name().contains("H100"), "{fused} fused matmuls");
        for (again, actual) in results(&device, true).0.iter().zip(&actual) {
            assert_eq!(again.difference(actual, Tolerance::Absolute(0.0)), None, "recomputed");
        }
    }
}
