use rushlight::CrossEntropyOptions;
use rushlight::DType::{BF16, F32, I64};
use rushlight::prelude::*;
use rushlight::testing::{devices, oracle};

use crate::support::*;

#[test]
fn known_statistics() {
    let device = oracle();
    let x = floats(&[1., 2., 3., 6.], [2, 2], &device);
    assert_close(&x.var(), &[14. / 3.]);
    assert_close(&x.std_dim(1, 0, false), &[0.5, 1.5]);
    assert_close(&x.mean_dim([0, -1], false), &[3.]);
    assert_close(&floats(&[3., 4.], [2], &device).normalize(0, 1e-12), &[0.6, 0.8]);
    let extremes = floats(&[200., 200., f32::NEG_INFINITY, f32::NEG_INFINITY], [2, 2], &device);
    assert_close(&extremes.logsumexp(1, false), &[200.693_15, f32::NEG_INFINITY]);
    assert_eq!(x.gt(2.5).any_dim(1, false).to_vec::<bool>().unwrap(), [false, true]);
    assert_eq!(x.gt(1.5).all_dim(0, false).to_vec::<bool>().unwrap(), [false, true]);
    let flat = parameter(&[0., 0.], [2], &device);
    assert_exact(
        &gradients_of(&(flat.tensor().norm() + flat.tensor().std()), [&flat])[0],
        &[0., 0.],
    );
}

#[test]
fn statistics_and_their_gradients() {
    for dtype in [F32, BF16] {
        check(&devices(), &format!("of {dtype}"), |inputs| {
            let x = inputs.float(&[3, 4, 5], dtype);
            let dims = [0, 2];
            Tensor::stack(
                &[x.std_dim(dims, 1, false), x.logsumexp(dims, false), x.norm_dim(dims, false)],
                0,
            )
        });
    }
}

#[test]
fn known_losses() {
    let device = oracle();
    let [x, target] = [[0.5, 0.25], [1., 0.]].map(|values| floats(&values, [1, 2], &device));
    assert_close(&x.mse_loss(&target, Reduction::Mean), &[0.156_25]);
    assert_close(&x.l1_loss(&target, Reduction::Sum), &[0.75]);
    assert_close(&x.huber_loss(&target, 0.3, Reduction::None), &[0.105, 0.031_25]);
    assert_close(&x.binary_cross_entropy(&target, Reduction::Sum), &[-0.375f32.ln()]);
    assert_close(
        &(&x * 400.0).binary_cross_entropy_with_logits(&target, Reduction::None),
        &[0., 100.],
    );
    assert_close(&x.log().kl_div(&target, Reduction::BatchMean), &[2f32.ln()]);

    let logits = floats(&[0., 3f32.ln(), 9., 9.], [2, 2], &device);
    let labels = integers(&[1, rushlight::IGNORED_LABEL], [2], &device);
    let smoothed = CrossEntropyOptions::new().label_smoothing(0.2);
    let expected = -0.9 * 0.75f32.ln() - 0.1 * 0.25f32.ln();
    assert_close(&logits.cross_entropy_with(&labels, &smoothed), &[expected]);
    assert_close(&logits.i(..1).cross_entropy_with(&target.flip(1), &smoothed), &[expected]);
    let each = smoothed.reduction(Reduction::None);
    assert_close(&logits.cross_entropy_with(&labels, &each), &[expected, 0.]);
    assert_close(&logits.log_softmax(1).nll_loss(&labels, Reduction::Mean), &[-0.75f32.ln()]);

    let certain = parameter(&[1., 0.], [1, 2], &device);
    let loss = certain.tensor().binary_cross_entropy(&target, Reduction::Sum);
    assert_exact(&gradients_of(&loss, [&certain])[0], &[0., 0.]);
}

#[test]
fn losses_and_their_gradients() {
    let devices = devices();
    check(&devices, "of elements", |inputs| {
        let [x, target] = [(); 2].map(|()| inputs.float_in(&[3, 7], F32, 0.05..0.95));
        let losses = [
            Tensor::mse_loss,
            Tensor::l1_loss,
            Tensor::kl_div,
            Tensor::binary_cross_entropy,
            Tensor::binary_cross_entropy_with_logits,
        ];
        let huber = x.huber_loss(&target, 0.3, Reduction::Mean);
        losses.iter().fold(huber, |sum, loss| sum + loss(&x, &target, Reduction::Mean))
    });
    check(&devices, "of classes", |inputs| {
        let (logits, labels) = (inputs.float(&[6, 5], F32), inputs.integer(&[6], I64, 0..5));
        let labels = labels.masked_fill(&inputs.mask(&[6]), rushlight::IGNORED_LABEL);
        let weight = inputs.float_in(&[5], F32, 0.5..2.0);
        let options = CrossEntropyOptions::new().label_smoothing(0.1).weight(&weight);
        logits.cross_entropy_with(&labels, &options) + logits.nll_loss(&labels, Reduction::Mean)
    });
}

#[test]
fn draws_are_the_same_on_every_device_and_have_their_distributions() {
    let draws = |device: &Device| {
        let weights = floats(&[1., 0., 3.], [3], device);
        [
            Tensor::randint(-1..2, [3000], device),
            weights.multinomial(3000, true),
            Tensor::randperm(8, device),
        ]
    };
    check(&devices(), "draws", |inputs| Tensor::cat(&draws(&inputs.device), 0));
    check(&devices(), "noise", |inputs| {
        let chances = inputs.float_in(&[4, 9], F32, 0.0..1.0);
        let hot = inputs.integer(&[4], I64, 0..9).one_hot(9).to(F32);
        (chances.detach().bernoulli() + chances.detach().randn_like() + hot) * chances
    });

    let device = oracle();
    let [uniform, weighted, order] = draws(&device);
    let weights = floats(&[1., 0., 3.], [3], &device).expand([3000, 3]);
    let pairs = weights.multinomial(2, false);
    let chances = Tensor::full([3000], 0.25, F32, &device).bernoulli().to(I64);
    for (drawn, expected) in [
        (uniform + 1, [1. / 3.; 3]),
        (weighted, [0.25, 0., 0.75]),
        (pairs.i((.., 0)), [0.25, 0., 0.75]),
        (pairs.i((.., 1)), [0.75, 0., 0.25]),
        (chances, [0.75, 0.25, 0.]),
    ] {
        let shares = drawn.one_hot(3).to(F32).mean_dim(0, false);
        assert_all(&(shares - floats(&expected, [3], &device)), 0.0, 0.03);
    }
    assert_integers(&order.sort(0, false).0, &[0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn weights_that_give_no_distribution_fail_the_read() {
    on_every_device(|device| {
        for weights in [[0., 0.], [1., -1.], [1., f32::NAN], [1., f32::INFINITY]] {
            let drawn = floats(&weights, [2], device).multinomial(1, true);
            assert_error(drawn.to_bytes(), &["-1 is out of range"]);
        }
    });
}

#[test]
fn a_mask_selects_values_and_their_gradients() {
    on_every_device(|device| {
        let x = parameter(&[1., -2., 3., 4.], [2, 2], device);
        let chosen = x.tensor().masked_select(&x.tensor().gt(0.0)).unwrap();
        assert_exact(&chosen, &[1., 3., 4.]);
        assert_exact(&gradients_of(&chosen.square(), [&x])[0], &[2., 0., 6., 8.]);
    });
}
