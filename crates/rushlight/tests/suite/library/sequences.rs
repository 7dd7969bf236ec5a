//! Recurrent layers, attention as a layer, and first values.

use rushlight::DType::F32;
use rushlight::nn::{Gru, Lstm, MultiheadAttention, RnnOptions, init};
use rushlight::prelude::*;
use rushlight::testing::{devices, oracle};

use crate::support::*;

fn fill(module: &impl Module, value: f32) {
    for (_, parameter) in module.named_parameters().unwrap() {
        parameter.load(&Tensor::full(parameter.shape(), value, F32, &parameter.device())).unwrap();
    }
}

fn names(module: &impl Module) -> String {
    Vec::from_iter(module.named_parameters().unwrap().into_iter().map(|(name, _)| name)).join(" ")
}

#[test]
fn one_unit_follows_its_equations() {
    let (device, sigmoid) = (oracle(), |x: f32| 1.0 / (1.0 + (-x).exp()));
    let lstm = Lstm::new(1, 1, RnnOptions::new(), &device).unwrap();
    let gru = Gru::new(1, 1, RnnOptions::new(), &device).unwrap();
    fill(&lstm, 0.5);
    fill(&gru, 0.5);
    let [x, hidden, cell] = [2., -1., 3.].map(|value| floats(&[value], [1, 1, 1], &device));
    let (gate, state) = (sigmoid(1.5), [hidden, cell]);
    let (output, [_, cell]) = lstm.forward(&x, Some(&state), None);
    let expected = gate * (3.0 + 1.5f32.tanh());
    assert_close(&cell, &[expected]);
    assert_close(&output, &[gate * expected.tanh()]);
    assert_close(&gru.forward(&x, Some(&state[0]), None).1, &[(1.0 - gate) * 1.5f32.tanh() - gate]);
}

#[test]
fn padding_changes_nothing_in_either_direction() {
    let device = oracle();
    let options = RnnOptions::new().layers(2).bidirectional(true).dropout(0.5);
    let lstm = Lstm::new(3, 4, options, &device).unwrap();
    assert!(names(&lstm).ends_with(
        "bias_hh_l1 weight_ih_l1_reverse weight_hh_l1_reverse bias_ih_l1_reverse bias_hh_l1_reverse"
    ));
    lstm.eval();
    let x = Tensor::randn([2, 5, 3], &device);
    let (padded, [_, cell]) = lstm.forward(&x, None, Some(&integers(&[5, 2], [2], &device)));
    let (alone, [_, own_cell]) = lstm.forward(&x.i((1.., ..2)), None, None);
    assert_close(&padded.i((1, ..2)), &alone.to_vec().unwrap());
    assert_close(&cell.i((.., 1)), &own_cell.to_vec().unwrap());
    assert_all(&padded.i((1, 2..)), 0.0, 0.0);
}

#[test]
fn sequence_layers_and_their_gradients() {
    check(&devices(), "lstm, gru and attention", |inputs| {
        let (x, lengths) = (inputs.float(&[2, 3, 4], F32), integers(&[3, 2], [2], &inputs.device));
        let both_ways = RnnOptions::new().bidirectional(true);
        let lstm = inputs.layer(|device| Lstm::new(4, 2, both_ways, device));
        let gru = inputs.layer(|device| Gru::new(4, 6, RnnOptions::new(), device));
        let own = inputs.layer(|device| MultiheadAttention::new(4, 2, device));
        let cross = inputs.layer(|device| MultiheadAttention::cross(4, 6, 2, device));
        let memory = gru.forward(&lstm.forward(&x, None, Some(&lengths)).0, None, None).0;
        let x = own.forward(&x, &x, &x, &AttentionOptions::new().causal(true));
        cross.forward(&x, &memory, &memory, &AttentionOptions::new())
    });
}

#[test]
fn a_length_that_the_batch_cannot_hold_is_an_error() {
    for length in [-1, 4] {
        let device = oracle();
        let gru = Gru::new(1, 1, RnnOptions::new(), &device).unwrap();
        let lengths = integers(&[3, length], [2], &device);
        let (output, _) = gru.forward(&Tensor::rand([2, 3, 1], &device), None, Some(&lengths));
        assert!(output.to_bytes().unwrap_err().to_string().contains("must be in 0..4"));
    }
}

#[test]
fn attention_to_itself_is_attention_to_an_equal_sequence() {
    let device = oracle();
    let layer = MultiheadAttention::new(6, 3, &device).unwrap();
    assert_eq!(names(&layer), "in_proj_weight in_proj_bias out_proj.weight out_proj.bias");
    let x = Tensor::randn([2, 4, 6], &device);
    let packed = layer.forward(&x, &x, &x, &AttentionOptions::new().causal(true));
    let mask = Tensor::ones([4, 4], DType::Bool, &device).tril(0);
    let apart = layer.forward(&x, &x.detach(), &x.detach(), &AttentionOptions::new().mask(&mask));
    assert_close(&packed, &apart.to_vec().unwrap());
    assert_error(MultiheadAttention::new(6, 4, &device), &["does not make 4 equal heads"]);
}

#[test]
fn first_values_have_their_spread() {
    let (device, shape) = (Device::cpu().unwrap(), [30, 20, 10]);
    let truncated = init::trunc_normal(shape, 0.5, -1.0..1.0, &device);
    assert!(truncated.abs().max().item::<f32>().unwrap() < 1.0);
    for (values, std) in [
        (init::xavier_uniform(shape, 2.0, &device), 0.1265),
        (init::xavier_normal(shape, 2.0, &device), 0.1265),
        (init::kaiming_uniform(shape, init::RELU_GAIN, &device), 0.1),
        (init::kaiming_normal(shape, init::RELU_GAIN, &device), 0.1),
        (truncated, 0.4398),
    ] {
        assert_all(&values.std(), std, 0.03 * std);
        assert_all(&values.mean(), 0.0, 0.05 * std);
    }
    let tall = init::orthogonal([7, 3], 2.0, &device).unwrap();
    assert_all(&(tall.t().matmul(&tall) - Tensor::eye(3, F32, &device) * 4.0), 0.0, 1e-5);
}
