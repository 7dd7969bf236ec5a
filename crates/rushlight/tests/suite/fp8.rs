//! Matmuls with 8-bit factors.

use rushlight::autocast_fp8;
use rushlight::prelude::*;
use rushlight::testing::{devices, dry_run_with_nvrtc, last_plan};

use crate::support::relative_error;

/// Rows, inputs and outputs: large enough to gain, and no multiples of a tile.
const LARGE: [usize; 3] = [2064, 2000, 2096];

/// The input, weight and bias of a layer, and its result's gradient, each of another magnitude.
fn operands([m, k, n]: [usize; 3], draw: impl Fn(&[usize]) -> Tensor) -> [Tensor; 4] {
    let drawn = [draw(&[m, k]) * 4.0, draw(&[n, k]) / 64.0, draw(&[n]), draw(&[m, n]) / 65536.0];
    drawn[0].device().clone().step(|| drawn).unwrap()
}

/// The layer's result, and the gradients of its input and weight.
fn results(operands: &[Tensor; 4], run: impl Fn(&dyn Fn() -> Tensor) -> Tensor) -> [Tensor; 3] {
    let [x, weight, bias, upstream] = operands;
    let step = || {
        let (x, weight) = (x.requiring_grad(), weight.requiring_grad());
        let y = run(&|| x.matmul(&weight.t()) + bias.to(DType::BF16)).to(DType::F32);
        let [d_x, d_weight] = (&y * upstream).sum().grad([&x, &weight]);
        [y.detach(), d_x, d_weight]
    };
    x.device().step(step).unwrap()
}

fn in_bf16(operands: &[Tensor; 4]) -> [Tensor; 3] {
    results(operands, |layer| autocast(DType::BF16, layer))
}

fn in_fp8(operands: &[Tensor; 4]) -> [Tensor; 3] {
    results(operands, |layer| autocast_fp8(layer))
}

fn relative_errors(actual: &[Tensor; 3], expected: &[Tensor; 3]) -> [f32; 3] {
    [0, 1, 2].map(|i| relative_error(&actual[i], &expected[i]))
}

fn gpus_with_fp8() -> impl Iterator<Item = Device> {
    let mut gpus = devices();
    gpus.retain(|device| device.info().compute_capability() >= Some((8, 9)));
    if gpus.is_empty() {
        println!("skipped: this needs a GPU with FP8");
    }
    gpus.into_iter()
}

#[test]
fn small_products_stay_in_bf16() {
    for device in devices() {
        let operands = operands([32, 48, 16], |shape| Tensor::randn(shape, &device));
        assert_eq!(relative_errors(&in_fp8(&operands), &in_bf16(&operands)), [0.0; 3]);
    }
}

#[test]
fn each_matrix_is_narrowed_once_and_only_inside_the_scope() {
    let Some(device) = dry_run_with_nvrtc() else { return };
    let operands = operands(LARGE, |shape| Tensor::randn(shape, &device));
    in_fp8(&operands);
    let plan = last_plan(&device);
    assert_eq!((plan.narrowings, plan.text.matches("to E5M2").count()), (3, 1), "{}", plan.text);
    assert_eq!(plan.text.matches("u8/codes").count(), 3, "{}", plan.text);
    results(&operands, |layer| autocast_fp8(|| autocast(DType::BF16, layer)));
    assert_eq!(last_plan(&device).narrowings, 3);
    results(&operands, |layer| {
        autocast_fp8(|| autocast(DType::F32, || autocast(DType::BF16, layer)))
    });
    assert_eq!(last_plan(&device).narrowings, 0);
}

#[test]
fn values_that_fit_8_bits_lose_nothing() {
    for device in gpus_with_fp8() {
        // Either format holds the integers up to seven, times any power of two.
        let operands =
            operands(LARGE, |shape| (Tensor::randn(shape, &device) * 3.0).floor().clamp(-7.0, 7.0));
        let (expected, actual) = (in_bf16(&operands), in_fp8(&operands));
        assert_eq!(last_plan(&device).narrowings, 3);
        let errors = relative_errors(&actual, &expected);
        assert!(errors.iter().all(|&error| error < 3e-3), "{errors:?}");
    }
}

#[test]
fn other_values_are_off_by_their_rounding_and_the_same_on_every_run() {
    for device in gpus_with_fp8() {
        let operands = operands(LARGE, |shape| Tensor::randn(shape, &device));
        let first = in_fp8(&operands);
        // Three bits of mantissa are off by 2.7% and two by 5.3%, which add up as squares.
        let errors = relative_errors(&first, &in_bf16(&operands));
        let is_expected = |(error, expected): (&f32, f32)| (error / expected - 1.0).abs() < 0.25;
        assert!(errors.iter().zip([0.038, 0.059, 0.059]).all(is_expected), "{errors:?}");
        for _ in 0..2 {
            assert_eq!(relative_errors(&in_fp8(&operands), &first), [0.0; 3]);
        }
        let recomputed = results(&operands, |layer| autocast_fp8(|| recompute(layer)));
        assert_eq!(relative_errors(&recomputed, &first), [0.0; 3]);
    }
}

#[test]
fn zeros_stay_zeros_and_an_overflow_is_not_hidden() {
    for device in gpus_with_fp8() {
        let [x, weight, bias, upstream] = operands(LARGE, |shape| Tensor::randn(shape, &device));
        for (factor, is_finite) in [(0.0, true), (1e38, false), (f64::NAN, false)] {
            let x = device.step(|| &x * factor).unwrap();
            let [y, _, d_weight] = in_fp8(&[x, weight.clone(), bias.clone(), upstream.clone()]);
            assert_eq!(y.sum().item::<f32>().unwrap().is_finite(), is_finite, "{factor}");
            assert_eq!(d_weight.abs().sum().item::<f32>().unwrap() == 0.0, is_finite, "{factor}");
        }
    }
}

#[test]
fn no_result_depends_on_the_scales_of_the_run_before() {
    for device in gpus_with_fp8() {
        let [x, weight, bias, upstream] = operands(LARGE, |shape| Tensor::randn(shape, &device));
        let sized = |size: f64| {
            device.step(|| [&x * size, weight.clone(), &bias * size, &upstream * size]).unwrap()
        };
        // The first run of each size guesses too high a scale or too low a one, and the second rightly.
        for operands in [1.0, 1e4, 1e-4].map(sized) {
            let (first, second) = (in_fp8(&operands), in_fp8(&operands));
            assert_eq!(last_plan(&device).text.matches("u8/codes").count(), 3);
            assert_eq!(relative_errors(&first, &second), [0.0; 3]);
            let errors = relative_errors(&first, &in_bf16(&operands));
            assert!(errors.iter().all(|&error| error < 0.075), "{errors:?}");
        }
    }
}

/// A frozen layer's result and its input's gradient. With `stores`, each factor is stored by a step of its own.
fn through(layer: &Linear, x: &Tensor, upstream: &Tensor, stores: bool) -> [Tensor; 2] {
    let made = |value: Tensor| {
        let value = value.tanh().to(DType::BF16);
        if stores { x.device().step(|| value).unwrap() } else { value }
    };
    let (x, upstream) = (made(x.clone()).requiring_grad(), made(upstream.clone()));
    let step = || {
        let y = autocast_fp8(|| layer.forward(&x));
        let [d_x] = (&y * &upstream).sum().grad([&x]);
        [y.detach(), d_x]
    };
    x.device().step(step).unwrap()
}

fn frozen(weight: &Tensor, is_held: bool) -> Linear {
    let weight = Parameter::new(&weight.to(DType::BF16)).unwrap();
    weight.set_trainable(false);
    if is_held {
        weight.pack_fp8(&weight.tensor()).unwrap();
    }
    weight.device().step(|| weight.tensor().sum()).unwrap();
    Linear::from_parameters(weight, None).unwrap()
}

#[test]
fn a_weight_that_is_held_in_8_bits_is_never_widened_and_gives_the_same_bits() {
    for device in gpus_with_fp8().chain(dry_run_with_nvrtc()) {
        let [x, weight, _, upstream] = operands(LARGE, |shape| Tensor::randn(shape, &device));
        // A held weight's scale is exact, and this makes it a power of two like that of the other.
        let weight = device.step(|| weight.clamp(-448.0 / 16384.0, 448.0 / 16384.0)).unwrap();
        let expected = through(&frozen(&weight, false), &x, &upstream, true);
        let found = through(&frozen(&weight, true), &x, &upstream, false);
        let plan = last_plan(&device).text;
        let counts = [
            "narrow 2064",
            "narrow 2096",
            "turn 2096x2000",
            " f32/largest u8/codes",
            "kernel 1x4192000",
        ];
        assert_eq!(counts.map(|text| plan.matches(text).count()), [2, 0, 1, 2, 0], "{plan}");
        for (found, expected) in found.iter().zip(&expected) {
            assert!(found.to_bytes().unwrap() == expected.to_bytes().unwrap());
        }
    }
}

#[test]
fn every_device_decodes_a_weight_in_8_bits() {
    for device in devices() {
        let values = [448.0, -1.0, 17.0, 19.0, 0.003, 0.0].map(|value: f32| value / 64.0);
        let weight = Parameter::new(&Tensor::from_vec(values.to_vec(), [2, 3], &device)).unwrap();
        weight.pack_fp8(&weight.tensor()).unwrap();
        let expected = [448.0, -1.0, 16.0, 20.0, 2.0 / 512.0, 0.0].map(|value: f32| value / 64.0);
        assert_eq!(weight.tensor().to_vec::<f32>().unwrap(), expected);
        assert!(weight.is_fp8() && !weight.is_trainable());

        let drawn = Parameter::fp8_zeros([64, 128], &device).unwrap();
        drawn.draw(0.02);
        let spread = drawn.tensor().to(DType::F32).square().mean().sqrt().item::<f32>().unwrap();
        assert!((spread / 0.02 - 1.0).abs() < 0.05, "{spread}");
        let error = weight.pack_fp8(&(weight.tensor() * f64::INFINITY)).unwrap_err();
        assert!(error.to_string().contains("not finite"), "{error}");
    }
}
