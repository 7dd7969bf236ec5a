//! Matmuls and attention in f16 on wgpu's cooperative matrices.

use rushlight::DType::{F16, F32};
use rushlight::prelude::*;
use rushlight::profile::Profiler;
use rushlight::testing::{wgpu, wgpu_with_tensor_cores};

use super::attention::attend;
use super::attention_ranges::packed;
use crate::support::{Inputs, assert_exact, check, floats, integers};

/// Mesa takes seconds to compile a matmul on them, and minutes for attention with a large head.
fn is_emulated() -> bool {
    wgpu("wgpu").is_some_and(|device| device.info().kind() == "software")
}

/// Also checks that each of `kernels` ran on the tensor cores, and not in its plain form.
fn check_kernels(kernels: &[&str], label: &str, case: impl Fn(&mut Inputs) -> Tensor) {
    let Some(device) = wgpu_with_tensor_cores() else { return };
    let profiler = Profiler::start(&device).unwrap();
    check(&[device], label, case);
    let mut trace = Vec::new();
    profiler.finish().unwrap().write_trace(&mut trace).unwrap();
    let trace = String::from_utf8(trace).unwrap();
    for kernel in kernels {
        assert!(trace.contains(&format!("{kernel} on tensor cores")), "{label}: {kernel}");
    }
}

#[test]
fn layers_in_both_passes() {
    // The second has slices of the depth.
    for [m, k, n] in [[136, 40, 72], [24, 1032, 40]] {
        check_kernels(&["a matmul"], &format!("{m} x {k} x {n}"), |inputs| {
            let (weight, bias) = (inputs.float(&[n, k], F16), inputs.float(&[n], F16));
            inputs.float(&[m, k], F16).linear(&weight, Some(&bias))
        });
    }
    if is_emulated() {
        return;
    }
    check_kernels(&["a matmul"], "a batch with an addend", |inputs| {
        let [a, b] = [[3, 40, 48], [3, 48, 24]].map(|shape| inputs.float(&shape, F16));
        a.matmul(&b) + a.matmul(&inputs.float(&[48, 24], F16))
    });
    check_kernels(&["a matmul"], "odd outputs and weights in f32", |inputs| {
        inputs.rounds_to(F16);
        let [x, weight] = [[67, 32], [1029, 32]].map(|shape| inputs.float(&shape, F32));
        autocast(F16, || x.linear(&weight, None).tanh())
    });
}

#[test]
fn what_lies_past_a_factor_stays_out_of_its_sums() {
    let Some(device) = wgpu_with_tensor_cores() else { return };
    let row = Vec::from_iter((0..48).map(|at| if at < 43 { 1.0 } else { f32::NAN }));
    let wide = device.step(|| floats(&row.repeat(40), [40, 48], &device).to(F16)).unwrap();
    let ones = wide.narrow(1, 0, 43);
    assert_exact(&ones.matmul(&ones.t()).to(F32), &[43.0; 1600]);
}

/// Only a GPU takes its largest tile, and only for a product that is too large for the oracle.
#[test]
fn a_large_product_of_small_integers_is_exact() {
    let Some(device) = wgpu_with_tensor_cores() else { return };
    if is_emulated() {
        return;
    }
    let side = 2056;
    let values = Vec::from_iter((0..side * 200).map(|at| (at * at / 7 % 5) as f32 - 2.0));
    let flat = device.step(|| floats(&values, [side * 200], &device).to(F16)).unwrap();
    let forms = [flat.reshape([side, 200]), flat.reshape([200, side]).t()];
    for a in &forms {
        for b in &forms {
            let exact = a.to(F32).matmul(&b.to(F32).t()).to_vec::<f32>().unwrap();
            assert_exact(&a.matmul(&b.t()).to(F32), &exact);
        }
    }
}

const ATTENTION: [&str; 3] = ["attention", "query gradient", "key gradient"];

#[test]
fn attention_of_several_sizes() {
    if is_emulated() {
        return;
    }
    for (sizes, is_causal) in [
        ([2, 4, 2, 131, 131, 64], true),
        ([1, 2, 2, 33, 100, 24], false),
        ([1, 2, 1, 70, 70, 128], true),
    ] {
        check_kernels(&ATTENTION, &format!("{sizes:?}"), |inputs| {
            attend(inputs, sizes, F16, &AttentionOptions::new().causal(is_causal))
        });
    }
}

#[test]
fn attention_under_all_options() {
    check_kernels(&ATTENTION, "all options", |inputs| {
        let (sinks, lengths) = (inputs.float(&[2], F32), integers(&[140, 2], [2], &inputs.device));
        let options = packed(&[5, 75, 70], true, &inputs.device).window(40).lengths(&lengths);
        let options = options.soft_cap(2.0).sinks(&sinks).dropout(0.25).scale(-0.2);
        attend(inputs, [2, 2, 1, 150, 150, 32], F16, &options)
    });
}
