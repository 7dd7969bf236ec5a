use rushlight::DType::{BF16, F16, F32};
use rushlight::prelude::*;
use rushlight::testing::{devices, oracle};

use crate::support::{Inputs, Tolerance, Values, check, gradients_of};

/// Batch, heads, key heads, queries, keys and head size.
pub(super) type Sizes = [usize; 6];

pub(super) fn attend(
    inputs: &mut Inputs,
    sizes: Sizes,
    dtype: DType,
    options: &AttentionOptions,
) -> Tensor {
    let [batch, heads, kv_heads, queries, keys, size] = sizes;
    prepare(inputs, dtype);
    let q = inputs.float(&[batch, heads, queries, size], dtype);
    let [k, v] = [(); 2].map(|()| inputs.float(&[batch, kv_heads, keys, size], dtype));
    q.attention(&k, &v, options)
}

/// Fused kernels round the weights and the output before the gradient subtracts them, so an
/// element's error follows the size of the largest, not its own.
fn prepare(inputs: &mut Inputs, dtype: DType) {
    inputs.without_second_derivative();
    inputs.tolerate(Tolerance::OfLargest(match dtype {
        BF16 => 1.0 / 64.0,
        F16 => 1.0 / 512.0,
        _ => 1e-5,
    }));
}

fn causal(causal: bool) -> AttentionOptions {
    AttentionOptions::new().causal(causal)
}

#[test]
fn sizes_in_f32() {
    let devices = devices();
    let all: [(Sizes, bool); 10] = [
        ([2, 3, 3, 5, 5, 4], false),
        ([2, 3, 3, 5, 5, 4], true),
        ([1, 6, 2, 7, 7, 3], true),
        ([2, 4, 1, 1, 9, 8], false),
        ([1, 2, 2, 3, 8, 1], true),
        ([1, 2, 1, 8, 3, 5], true),
        ([1, 2, 2, 197, 197, 16], true),
        ([0, 2, 2, 3, 3, 4], false),
        ([1, 2, 2, 0, 3, 4], true),
        ([1, 2, 2, 3, 0, 4], false),
    ];
    for (sizes, is_causal) in all {
        check(&devices, &format!("{sizes:?}, causal: {is_causal}"), |inputs| {
            attend(inputs, sizes, F32, &causal(is_causal))
        });
    }
    check(&devices, "another scale", |inputs| {
        attend(inputs, all[0].0, F32, &causal(false).scale(-1.7))
    });
}

#[test]
fn sizes_in_narrow_types() {
    let devices = devices();
    let all: [(Sizes, DType, bool); 6] = [
        ([2, 2, 2, 128, 128, 64], BF16, true),
        ([1, 4, 2, 67, 67, 32], BF16, true),
        ([2, 2, 1, 5, 130, 64], BF16, false),
        ([1, 2, 2, 33, 33, 16], F16, false),
        ([1, 2, 2, 9, 9, 12], BF16, true),
        ([1, 1, 1, 16, 16, 192], BF16, true),
    ];
    for (sizes, dtype, is_causal) in all {
        check(&devices, &format!("{dtype} {sizes:?}, causal: {is_causal}"), |inputs| {
            attend(inputs, sizes, dtype, &causal(is_causal))
        });
    }
}

#[test]
fn masks() {
    let devices = devices();
    let masks: [(&[usize], DType, bool); 5] = [
        (&[2, 4, 6, 6], F32, false),
        (&[2, 1, 1, 6], F32, true),
        (&[6, 1], F32, false),
        (&[6, 6], BF16, true),
        (&[2, 1, 1, 6], F16, false),
    ];
    for (shape, dtype, is_causal) in masks {
        check(&devices, &format!("{dtype} under {shape:?}, causal: {is_causal}"), |inputs| {
            let options = causal(is_causal).mask(&inputs.mask(shape));
            attend(inputs, [2, 4, 2, 6, 6, 8], dtype, &options)
        });
    }
}

#[test]
fn lengths() {
    let devices = devices();
    let all: [(Sizes, DType, bool); 4] = [
        ([6, 2, 1, 9, 9, 4], F32, false),
        ([3, 1, 1, 3, 270, 4], F32, false),
        ([5, 2, 2, 24, 24, 32], BF16, false),
        ([3, 2, 1, 200, 200, 16], BF16, true),
    ];
    for (sizes, dtype, is_causal) in all {
        check(&devices, &format!("{dtype} {sizes:?}, causal: {is_causal}"), |inputs| {
            let lengths = inputs.integer(&sizes[..1], DType::I64, -1..sizes[4] as i64 + 2);
            attend(inputs, sizes, dtype, &causal(is_causal).lengths(&lengths))
        });
    }
}

#[test]
fn lengths_and_windows_act_as_the_masks_that_they_stand_for() {
    for device in devices() {
        let x = Tensor::randn([3, 1, 9, 4], &device);
        let positions = Tensor::arange(9, &device);
        let lengths = Tensor::from_vec(vec![0i64, 4, 9], [3], &device);
        let real = positions.lt(lengths.reshape([3, 1, 1, 1]));
        let near = (&positions + 3).gt(positions.unsqueeze(1));
        for (options, mask) in [
            (causal(true).lengths(&lengths), real.clone()),
            (causal(true).window(3), near.clone()),
            (causal(true).window(3).lengths(&lengths), real & near),
        ] {
            let gap =
                x.attention(&x, &x, &options) - x.attention(&x, &x, &causal(true).mask(&mask));
            assert!(gap.abs().max().item::<f32>().unwrap() < 1e-5, "{options:?} on {device}");
        }
    }
}

#[test]
fn rotary_positions() {
    let devices = devices();
    for dtype in [F32, BF16] {
        check(&devices, &format!("in {dtype}"), |inputs| {
            let [cos, sin] = [(); 2].map(|()| inputs.float(&[5, 1, 8], F32));
            inputs.float(&[2, 5, 3, 16], dtype).rope(&cos, &sin)
        });
    }
    let tensor = |values: &[f32]| Tensor::from_vec(values.to_vec(), [values.len()], &devices[0]);
    let turned = tensor(&[1.0, 2.0, 3.0, 4.0]).rope(&tensor(&[0.0, 1.0]), &tensor(&[1.0, 0.0]));
    assert_eq!(turned.to_vec::<f32>().unwrap(), [-3.0, 2.0, 1.0, 4.0]);
}

#[test]
fn heads_cut_from_one_packed_tensor() {
    let devices = devices();
    for dtype in [F32, BF16] {
        check(&devices, &format!("in {dtype}"), |inputs| {
            prepare(inputs, dtype);
            let packed = inputs.float(&[2, 9, 3 * 32], dtype) * 0.5;
            let heads = |part: &Tensor| part.reshape([2, 9, 2, 16]).transpose(1, 2);
            let parts: Vec<Tensor> = packed.chunk(3, 2).iter().map(heads).collect();
            parts[0].attention(&parts[1], &parts[2], &causal(true)).transpose(1, 2).flatten(2, 3)
        });
        check(&devices, &format!("one strided tensor as all three, in {dtype}"), |inputs| {
            prepare(inputs, dtype);
            let x = inputs.float_in(&[1, 2, 16, 9], dtype, -1.0..1.0).t();
            x.attention(&x, &x, &causal(false))
        });
    }
}

/// In f32 no vendor's kernel runs, so the mask is the oracle's.
#[test]
fn dropout_in_f32() {
    let devices = devices();
    check(&devices, "alone", |inputs| {
        attend(inputs, [2, 4, 2, 5, 7, 4], F32, &causal(false).dropout(0.4))
    });
    check(&devices, "long and causal", |inputs| {
        attend(inputs, [1, 2, 2, 150, 150, 8], F32, &causal(true).dropout(0.1))
    });
    check(&devices, "under a mask", |inputs| {
        let options = causal(true).dropout(0.25).mask(&inputs.mask(&[5, 7]));
        attend(inputs, [2, 4, 2, 5, 7, 4], F32, &options)
    });
}

/// A vendor's kernel draws its own mask. With the identity as values, the output shows that mask,
/// and the gradient of the values shows the one that the backward pass drew.
#[test]
fn dropout_in_bf16_draws_one_mask_for_both_passes() {
    for device in devices().into_iter().chain([oracle()]) {
        let positions = Tensor::arange(64, &device);
        let identity = positions.unsqueeze(1).eq(&positions).to(BF16).expand([1, 2, 64, 64]);
        let values = Parameter::new(&identity).unwrap();
        let step = || {
            let zeros = Tensor::zeros([1, 2, 64, 64], BF16, &device);
            let output = zeros.attention(&zeros, &values.tensor(), &causal(false).dropout(0.5));
            let [gradient] = gradients_of(&(&output * values.tensor().detach()), [&values]);
            [output, gradient.t()]
        };
        let [output, gradient] = device.step(step).unwrap();
        assert_eq!(Values::read(&output), Values::read(&gradient), "on {device}");
        let weights = output.to_vec::<f32>().unwrap();
        assert!(weights.iter().all(|&weight| weight == 0.0 || weight == 1.0 / 32.0), "on {device}");
        let kept = weights.iter().filter(|&&weight| weight > 0.0).count();
        assert!((3850..4350).contains(&kept), "{device} kept {kept} of 8192");
        let [again, _] = device.step(step).unwrap();
        assert_ne!(
            Values::read(&output),
            Values::read(&again),
            "{device} drew the same mask twice"
        );
    }
}
