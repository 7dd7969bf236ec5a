//! What is tracked, and that no gradient is lost on the way.

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing::oracle;

use crate::support::*;

#[test]
fn detaching_freezing_and_no_grad_stop_tracking() {
    let device = oracle();
    let [a, b, unused] = [2., 3., 4.].map(|value| parameter(&[value], [], &device));
    assert!(a.tensor().exp().requires_grad());
    assert!(!a.tensor().detach().requires_grad());
    assert!(!no_grad(|| a.tensor().exp()).requires_grad());
    assert!(!a.tensor().gt(0.0).requires_grad());

    b.set_trainable(false);
    let gradients = (a.tensor() * a.tensor().detach() * b.tensor()).backward();
    assert_exact(gradients.get(&a).unwrap(), &[6.]);
    assert!(gradients.get(&b).is_none() && gradients.get(&unused).is_none());
    assert!(!gradients.get(&a).unwrap().requires_grad());
    assert_exact(gradients.loss().unwrap(), &[12.]);
}

#[test]
fn reads_and_steps_between_the_passes_cut_nothing() {
    on_every_device(|device| {
        let x = parameter(&[0.1, 0.7, 0.3], [3], device);
        let hidden = device.step(|| x.tensor() * 3.0).unwrap();
        let loss = (hidden.square() * 0.3 + 0.1).max();
        assert_close(&loss, &[1.423]);
        assert_close(&gradients_of(&loss, [&x])[0], &[0., 3.78, 0.]);
    });
}

#[test]
fn a_backward_pass_sees_the_values_that_the_forward_pass_saw() {
    on_every_device(|device| {
        let x = parameter(&[3.], [], device);
        let loss = x.tensor().square();
        assert_exact(&loss, &[9.]);
        device.step(|| x.assign(&(x.tensor() + 100.0))).unwrap();
        assert_exact(&gradients_of(&loss, [&x])[0], &[6.]);
    });
}

#[test]
fn a_dropout_mask_outlasts_a_read() {
    on_every_device(|device| {
        let x = parameter(&[1.; 200], [200], device);
        let dropped = x.tensor().dropout(0.5);
        let forward = dropped.to_vec::<f32>().unwrap();
        Tensor::rand([3], device).to_bytes().unwrap();
        assert_exact(&gradients_of(&dropped, [&x])[0], &forward);
    });
}

#[test]
fn attention_is_differentiated_after_its_output_was_read() {
    on_every_device(|device| {
        let x = Parameter::new(&Tensor::randn([1, 2, 5, 4], device)).unwrap();
        let attend =
            || x.tensor().attention(&x.tensor(), &x.tensor(), &AttentionOptions::new()).square();
        let [at_once] = device.step(|| gradients_of(&attend(), [&x])).unwrap();
        let output = device.step(attend).unwrap();
        assert_close(&gradients_of(&output, [&x])[0], &at_once.to_vec().unwrap());
    });
}

#[test]
fn a_kept_graph_gives_higher_derivatives() {
    on_every_device(|device| {
        let x = parameter(&[2.], [], device);
        let mut derivative = x.tensor().square().square();
        for expected in [32., 48., 48., 24.] {
            derivative = derivative.backward_with_graph().get(&x).unwrap().clone();
            assert_exact(&derivative, &[expected]);
        }
    });
}

#[test]
fn backward_works_inside_no_grad_and_ignores_autocast() {
    let device = oracle();
    let weight = parameter(&[1.], [1, 1], &device);
    let loss = floats(&[1.001], [1, 1], &device).matmul(&weight.tensor());
    let gradients = no_grad(|| autocast(BF16, || loss.backward()));
    assert_exact(gradients.get(&weight).unwrap(), &[1.001]);
}

#[test]
fn autocast_follows_every_change_of_a_parameter() {
    on_every_device(|device| {
        let weight = parameter(&[1.], [1, 1], device);
        let through = |dtype| {
            autocast(dtype, || floats(&[1.], [1, 1], device).linear(&weight.tensor(), None))
        };
        let first = through(BF16);
        for expected in [2., 3.] {
            let step = || {
                let [gradient] = gradients_of(&through(BF16), [&weight]);
                assert_eq!(gradient.dtype(), F32);
                weight.assign(&(weight.tensor() + gradient));
                through(BF16)
            };
            assert_exact(&device.step(step).unwrap(), &[expected]);
        }
        assert_exact(&through(DType::F16), &[3.]);
        weight.load(&floats(&[7.], [1, 1], device)).unwrap();
        assert_exact(&through(BF16), &[7.]);
        weight.replace(&floats(&[1.001], [1, 1], device)).unwrap();
        assert_exact(&through(BF16), &[1.]);
        assert_exact(&through(F32), &[1.001]);
        assert_exact(&first, &[1.]);

        let outdated = weight.tensor();
        weight.assign(&floats(&[9.], [1, 1], device));
        assert_exact(&autocast(BF16, || outdated.matmul(&outdated)), &[1.]);
    });
}
