//! The gated delta rule.

use rushlight::DType::{BF16, Bool, F16, F32};
use rushlight::DeltaRule;
use rushlight::prelude::*;
use rushlight::testing::devices;

use crate::support::*;

/// The tokens, the heads of keys and of values, and the sizes of both.
type Sizes = [usize; 5];

/// The keys have much in common and the state decays slowly, which is the hard case.
fn rule(
    inputs: &mut Inputs,
    [tokens, key_heads, heads, key_size, value_size]: Sizes,
    dtype: DType,
) -> DeltaRule {
    let bound = (key_size as f32).sqrt().recip();
    DeltaRule {
        queries: inputs.float_in(&[tokens, key_heads, key_size], dtype, -bound..bound),
        keys: inputs.float_in(&[tokens, key_heads, key_size], dtype, -0.3 * bound..1.2 * bound),
        values: inputs.float(&[tokens, heads, value_size], dtype),
        log_decays: inputs.float_in(&[tokens, heads], F32, -0.03..0.0),
        log_strengths: inputs.float_in(&[tokens, heads], F32, -1.5..0.0),
    }
}

fn starts_at(places: &[usize], tokens: usize, device: &Device) -> Tensor {
    Tensor::from_bytes(
        (0..tokens).map(|token| places.contains(&token).into()).collect(),
        [tokens],
        Bool,
        device,
    )
}

#[test]
fn sizes_types_and_rows() {
    let devices = devices();
    for (sizes, dtype, starts) in [
        ([1, 1, 1, 2, 3], F32, &[][..]),
        ([11, 2, 4, 3, 5], F32, &[0, 4, 5]),
        ([200, 1, 2, 16, 8], F32, &[70]),
        ([330, 2, 2, 128, 128], BF16, &[0, 130, 131, 150]),
        ([384, 1, 3, 32, 64], F16, &[64, 127, 320]),
        ([40, 1, 1, 64, 16], BF16, &[]),
    ] {
        check(&devices, &format!("{dtype} {sizes:?} from {starts:?}"), |inputs| {
            inputs.without_second_derivative();
            let share = [(BF16, 1.0 / 64.0), (F16, 1.0 / 512.0)].iter().find(|it| it.0 == dtype);
            inputs.tolerate(Tolerance::OfLargest(share.map_or(1e-5, |it| it.1)));
            rule(inputs, sizes, dtype).scan(&starts_at(starts, sizes[0], &inputs.device))
        });
    }
}

#[test]
fn a_state_that_is_forgotten_at_once_stays_finite() {
    check(&devices(), "steep decays", |inputs| {
        let own = rule(inputs, [100, 1, 2, 16, 16], BF16);
        let steep = DeltaRule {
            log_decays: &own.log_decays * 3000.0,
            log_strengths: &own.log_strengths * 30.0,
            ..own
        };
        inputs.tolerate(Tolerance::OfLargest(1.0 / 64.0));
        steep.scan(&starts_at(&[30], 100, &inputs.device))
    });
}

#[test]
fn changing_one_row_changes_no_bit_of_another() {
    for device in &devices() {
        let own = Tensor::arange(300, device).lt(100);
        let all = [&[300, 1, 16][..], &[300, 1, 16], &[300, 2, 16], &[300, 2], &[300, 2]]
            .map(|shape| [(); 2].map(|()| (Tensor::rand(shape, device) * -0.3).to(BF16).to(F32)));
        device.flush().unwrap();
        let of_second_row = |variant: usize| {
            let inputs = all.each_ref().map(|pair| {
                let is_first = own.reshape(&[300, 1, 1][..pair[0].rank()]);
                is_first.select(&pair[variant], &pair[0]).requiring_grad()
            });
            let [queries, keys, values, log_decays, log_strengths] = inputs.clone();
            let rule =
                DeltaRule { queries, keys, values: values.to(BF16), log_decays, log_strengths };
            let output = rule.scan(&starts_at(&[100], 300, device)).to(F32);
            let gradients = output.square().sum().grad(inputs.each_ref());
            let results =
                device.step(|| Vec::from_iter(gradients.into_iter().chain([output]))).unwrap();
            Vec::from_iter(results.iter().map(|it| it.narrow(0, 100, 200).to_vec::<f32>().unwrap()))
        };
        assert!(of_second_row(0) == of_second_row(1), "on {device}");
    }
}

#[test]
fn pieces_go_on_from_their_states() {
    let devices = devices();
    for (sizes, dtype) in [([9, 1, 2, 3, 5], F32), ([45, 2, 2, 128, 128], BF16)] {
        let (tokens, size) = (sizes[0] as i64, sizes[2] * sizes[3] * sizes[4]);
        for part in 0..2 {
            check(&devices, &format!("part {part} of {sizes:?}"), |inputs| {
                let (rule, states) = (rule(inputs, sizes, dtype), inputs.float(&[3, size], F32));
                let [ends, slots] = [[1, 1, 4, tokens - 2], [2, 1, -1, 0]]
                    .map(|list| integers(&list, [4], &inputs.device));
                no_grad(|| rule.continued(&states, &ends, &slots))[part].clone()
            });
        }
    }
    on_every_device(|device| {
        let all = [&[8, 1, 4][..], &[8, 1, 4], &[8, 2, 3], &[8, 2], &[8, 2]]
            .map(|shape| Tensor::rand(shape, device) * -0.5);
        let of_tokens = |first, count| {
            let [queries, keys, values, log_decays, log_strengths] =
                all.each_ref().map(|it| it.narrow(0, first, count));
            DeltaRule { queries, keys, values, log_decays, log_strengths }
        };
        let one = |number| integers(&[number], [1], device);
        let [start, state] =
            of_tokens(0, 5).continued(&Tensor::ones([1, 24], F32, device), &one(5), &one(-1));
        let [rest, _] = of_tokens(5, 3).continued(&state, &one(3), &one(0));
        let whole = of_tokens(0, 8).scan(&starts_at(&[], 8, device));
        assert_close(&Tensor::cat(&[start, rest], 0), &whole.to_vec().unwrap());
    });
}

#[test]
fn results_that_are_read_one_by_one_are_those_of_one_step() {
    on_every_device(|device| {
        let shapes = [&[8, 1, 4][..], &[8, 1, 4], &[8, 1, 3], &[8, 1], &[8, 1]];
        let all = device.step(|| shapes.map(|shape| Tensor::rand(shape, device) * -0.5)).unwrap();
        let results = || {
            let inputs = all.each_ref().map(Tensor::requiring_grad);
            let [queries, keys, values, log_decays, log_strengths] = inputs.clone();
            let rule = DeltaRule { queries, keys, values, log_decays, log_strengths };
            let [ends, slots] = [8, 0].map(|number| integers(&[number], [1], device));
            let states = Tensor::ones([1, 12], F32, device);
            let loss = rule.scan(&starts_at(&[], 8, device)).square().sum();
            no_grad(|| {
                let continued = rule.continued(&states, &ends, &slots);
                Vec::from_iter(continued.into_iter().chain(loss.grad(inputs.each_ref())))
            })
        };
        let together = device.step(results).unwrap();
        for (alone, expected) in results().iter().zip(&together) {
            assert_close(alone, &expected.to_vec().unwrap());
        }
    });
}
