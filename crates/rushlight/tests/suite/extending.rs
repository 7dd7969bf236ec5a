//! Recomputation, gradient rules of the user's own, and gradients by inputs.

use rushlight::DType::{BF16, F32};
use rushlight::custom_gradient;
use rushlight::prelude::*;
use rushlight::testing::{devices, dry_run, last_plan, live_nodes, oracle};

use crate::support::*;

#[derive(Module)]
struct Block {
    norms: [LayerNorm; 2],
    layers: [Linear; 4],
}

impl Block {
    fn new(width: usize, device: &Device) -> Block {
        let sizes = [(1, 3), (1, 1), (1, 4), (4, 1)];
        Block {
            norms: [(); 2].map(|()| LayerNorm::new(width, device).unwrap()),
            layers: sizes.map(|(from, to)| Linear::new(from * width, to * width, device).unwrap()),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let [qkv, mix, up, down] = &self.layers;
        let heads = qkv.forward(&self.norms[0].forward(x));
        let heads = heads.reshape([x.size(0), x.size(1), 6, x.size(2) / 2]).transpose(1, 2);
        let heads = heads.chunk(3, 1);
        let mixed = heads[0].attention(&heads[1], &heads[2], &AttentionOptions::new().causal(true));
        let x = x + mix.forward(&mixed.transpose(1, 2).reshape(x.shape())).dropout(0.1);
        &x + down.forward(&up.forward(&self.norms[1].forward(&x)).gelu()).dropout(0.1)
    }
}

fn gradients_through(blocks: &[Block], x: &Tensor, recomputes: bool) -> Vec<Tensor> {
    let next = |x: Tensor, block: &Block| {
        if recomputes { recompute(|| block.forward(&x)) } else { block.forward(&x) }
    };
    let gradients = blocks.iter().fold(x.clone(), next).square().mean().backward();
    gradients.iter().map(|(_, gradient)| gradient.clone()).collect()
}

#[test]
fn recomputing_keeps_only_the_input_of_each_block() {
    let device = dry_run();
    let x = device.step(|| Tensor::zeros([16, 512, 128], F32, &device)).unwrap();
    let arena = |count, recomputes| {
        let blocks = Vec::from_iter((0..count).map(|_| Block::new(128, &device)));
        device.step(|| autocast(BF16, || gradients_through(&blocks, &x, recomputes))).unwrap();
        last_plan(&device).arena_bytes
    };
    let per_block = |recomputes| (arena(8, recomputes) - arena(4, recomputes)) / 4;
    let (kept, recomputed, input) = (per_block(false), per_block(true), x.numel() * F32.size());
    assert!(kept > 7 * input && recomputed < input * 11 / 10, "{kept}, {recomputed}, {input}");
}

#[test]
fn recomputing_changes_no_gradient_and_draws_no_new_numbers() {
    for device in [oracle(), Device::cpu().unwrap()] {
        let blocks = [(); 2].map(|()| Block::new(16, &device));
        let x = Tensor::randn([2, 5, 16], &device);
        let [kept, recomputed] = [false, true].map(|recomputes| {
            device.seed(3);
            let gradients = device.step(|| gradients_through(&blocks, &x, recomputes)).unwrap();
            (gradients, device.random_state())
        });
        assert_eq!((kept.0.len(), kept.1), (recomputed.0.len(), recomputed.1));
        for (kept, recomputed) in kept.0.iter().zip(&recomputed.0) {
            assert_close(recomputed, &kept.to_vec().unwrap());
        }
    }
}

#[test]
fn a_recomputed_region_may_nest_detach_and_hand_out_intermediates() {
    check(&devices(), "recompute", |inputs| {
        let (x, weight) = (inputs.float(&[3, 4], F32), inputs.float(&[4, 4], F32));
        let mut escaped = None;
        let y = recompute(|| {
            let hidden = escaped.insert(x.matmul(&weight).tanh());
            recompute(|| hidden.dropout(0.3).sin()) * x.detach().floor()
        });
        y * escaped.unwrap()
    });
}

#[test]
fn a_custom_rule_replaces_that_of_the_ops() {
    on_every_device(|device| {
        let [a, b] = [[1.5, 2.5], [3., 4.]].map(|values| parameter(&values, [2], device));
        let product = custom_gradient(
            [&a.tensor(), &b.tensor()],
            |[a, b]| a.floor() * b,
            |[_, b], result, gradient| [Some(gradient * (b + result)), None],
        );
        assert_exact(&product, &[3., 8.]);
        let gradients = (product * 2.0).sum().backward();
        assert_exact(gradients.get(&a).unwrap(), &[12., 24.]);
        assert!(gradients.get(&b).is_none());
    });
    check(&devices(), "a custom rule has a second derivative", |inputs| {
        let x = inputs.float(&[5], F32);
        recompute(|| custom_gradient([&x], |[x]| x.exp(), |_, y, g| [Some(g * y)]))
    });
}

#[test]
#[should_panic(expected = "input 0 is [2], but its gradient is []")]
fn a_custom_gradient_of_another_shape_is_refused() {
    let x = parameter(&[1., 2.], [2], &oracle());
    custom_gradient([&x.tensor()], |[x]| x.sum(), |_, _, g| [Some(g.clone())]).backward();
}

#[test]
fn a_penalty_on_the_gradient_by_an_input_trains_the_weights() {
    on_every_device(|device| {
        let weight = parameter(&[1., 2.], [2], device);
        let mut alive = Vec::new();
        for _ in 0..3 {
            let step = || {
                let x = floats(&[3., 4.], [2], device).requiring_grad();
                let [slope] = (x.square() * weight.tensor()).sum().grad([&x]);
                (gradients_of(&slope.square(), [&weight]), slope)
            };
            let ([gradient], slope) = device.step(step).unwrap();
            assert_exact(&slope, &[6., 16.]);
            assert_exact(&gradient, &[72., 256.]);
            alive.push(live_nodes(device));
        }
        assert_eq!(alive[1], alive[2]);
    });
}

#[test]
fn the_gradient_of_attention_that_can_be_differentiated_is_the_fused_one() {
    let (device, causal) = (oracle(), AttentionOptions::new().causal(true));
    let shapes = [[2, 4, 3, 4], [2, 2, 5, 4], [2, 2, 5, 4]];
    let [q, k, v] = shapes.map(|shape| Tensor::randn(shape, &device).requiring_grad());
    let (mask, lengths) =
        (Tensor::rand([2, 1, 3, 5], &device).lt(0.5), integers(&[2, 0], [2], &device));
    for options in [causal.clone().mask(&mask), causal.lengths(&lengths)] {
        let loss = q.attention(&k, &v, &options).sin().sum();
        let (plain, fused) = (loss.grad([&q, &k, &v]), no_grad(|| loss.grad([&q, &k, &v])));
        for (plain, fused) in plain.iter().zip(&fused) {
            assert_close(plain, &fused.to_vec().unwrap());
        }
    }
}

#[test]
fn watching_a_hidden_tensor_cuts_nothing() {
    let x = parameter(&[3.], [], &oracle());
    let hidden = (x.tensor() * 2.0).requiring_grad();
    let loss = hidden.square();
    let [slope] = no_grad(|| loss.grad([&hidden]));
    assert!(!slope.requires_grad());
    assert_exact(&slope, &[12.]);
    assert_exact(&gradients_of(&loss, [&x])[0], &[24.]);
}

#[test]
#[should_panic(expected = "does not depend on input 1")]
fn a_gradient_by_an_unused_input_is_refused() {
    let device = oracle();
    let [a, b] = [1., 2.].map(|value| floats(&[value], [], &device).requiring_grad());
    a.exp().grad([&a, &b]);
}
