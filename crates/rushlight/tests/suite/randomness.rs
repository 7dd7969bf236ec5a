//! The same seed gives the same bits.

use rushlight::DType::{BF16, F32, I64};
use rushlight::RandomState;
use rushlight::prelude::*;
use rushlight::testing::{devices, oracle};

use crate::support::*;

fn draw(device: &Device) -> Vec<f32> {
    Tensor::rand([3, 1001], device).to_vec().unwrap()
}

#[test]
fn every_device_draws_the_same_numbers() {
    let draws = |device: &Device| {
        device.seed(11);
        [draw(device), draw(device)]
    };
    let expected = draws(&oracle());
    assert_ne!(expected[0], expected[1]);
    for device in devices() {
        assert_eq!(draws(&device), expected, "on {device}");
    }
    check(&devices(), "normal numbers", |inputs| Tensor::randn([999], &inputs.device));
}

#[test]
fn a_draw_depends_on_when_it_was_recorded_not_on_when_it_is_read() {
    let device = oracle();
    let [first, second] = [(); 2].map(|()| Tensor::rand([3, 1001], &device));
    device.seed(0);
    let expected = [draw(&device), draw(&device)];
    assert_exact(&second, &expected[1]);
    assert_exact(&first, &expected[0]);
}

#[test]
fn a_saved_state_repeats_and_another_seed_or_stream_does_not() {
    let device = oracle();
    let after = |state| {
        device.set_random_state(state);
        draw(&device)
    };
    let state = RandomState::new(5, 0, 9);
    assert_eq!(after(state), after(state));
    assert_eq!(device.random_state(), RandomState::new(5, 0, 10));
    assert_ne!(after(state), after(RandomState::new(6, 0, 9)));
    assert_ne!(after(state), after(RandomState::new(5, 1, 9)));
}

#[test]
fn draws_have_the_right_moments() {
    let device = oracle();
    let (uniform, normal) = (Tensor::rand([100_000], &device), Tensor::randn([100_000], &device));
    assert_all(&uniform.mean(), 0.5, 0.004);
    assert_all(&uniform.square().mean(), 1. / 3., 0.004);
    assert_all(&normal.mean(), 0., 0.013);
    assert_all(&normal.square().mean(), 1., 0.02);
    assert_all(&normal.square().square().mean(), 3., 0.13);
    assert_all(&Tensor::ones([100_000], F32, &device).dropout(0.2).mean(), 1., 0.007);
}

/// The bytes of the weights after a few steps that use every kind of sum.
fn train(device: &Device) -> [Vec<u8>; 3] {
    device.seed(1);
    let shapes: [&[usize]; 3] = [&[101, 64], &[192, 64], &[64]];
    let weights =
        shapes.map(|shape| Parameter::new(&(Tensor::randn(shape, device) * 0.3)).unwrap());
    let step = || {
        let [table, mixer, gain] = weights.each_ref().map(Parameter::tensor);
        let ids = (Tensor::rand([4, 256], device) * 101.0).to(I64);
        let loss = autocast(BF16, || {
            let x = ids.embedding(&table).dropout(0.1).layer_norm(Some(&gain), None, 1e-5);
            let heads = x.linear(&mixer, None).reshape([4, 256, 3, 64]).transpose(1, 2).chunk(3, 1);
            let mixed =
                heads[0].attention(&heads[1], &heads[2], &AttentionOptions::new().causal(true));
            mixed.squeeze(1).linear(&table, None).cross_entropy(&ids)
        });
        for (weight, gradient) in loss.backward().iter() {
            weight.assign(&(weight.tensor() - gradient));
        }
    };
    (0..4).for_each(|_| device.step(step).unwrap());
    weights.map(|weight| weight.tensor().to_bytes().unwrap())
}

#[test]
fn training_repeats_bit_for_bit() {
    for (device, reopened) in devices().iter().zip(&devices()) {
        let first = train(device);
        assert!(train(device) == first, "a second run on {device} differs");
        assert!(train(reopened) == first, "a run on {device}, opened anew, differs");
    }
}
