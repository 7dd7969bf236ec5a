//! Products of rows in groups.

use rushlight::DType::{BF16, F16, F32, I64};
use rushlight::nn::{GroupedLinear, Lora};
use rushlight::prelude::*;
use rushlight::testing::{devices, dry_run, last_plan};
use rushlight::{FourBit, Groups};

use crate::support::*;

/// Two choices among `count` groups. The group 1 gets every token, and the first and the last get none.
fn uneven(inputs: &mut Inputs, tokens: usize, count: usize) -> Groups {
    let any = inputs.integer(&[tokens, 1], I64, 2..count as i64 - 1);
    Groups::new(&Tensor::cat(&[any.clone(), any.ones_like()], 1), count)
}

#[test]
fn a_mixture_equals_every_expert_on_every_token_under_a_mask() {
    on_every_device(|device| {
        let (x, weight) = (Tensor::randn([9, 5], device), Tensor::randn([4, 3, 5], device));
        let (scores, choices) =
            (Tensor::randn([9, 4], device), Tensor::randn([9, 4], device).topk(2, 1, true).1);
        let groups = Groups::new(&choices, 4);
        let found = groups
            .combine(&(groups.spread(&x).grouped_linear(&weight, &groups) * groups.pick(&scores)));
        let shares = choices.one_hot(4).sum_dim(1, false).to(F32) * scores;
        let expected = (x.matmul(&weight.t()) * shares.t().unsqueeze(2)).sum_dim(0, false);
        assert_close(&found, &expected.to_vec().unwrap());
    });
}

#[test]
fn sizes_and_types() {
    let devices = devices();
    for (tokens, count, widths, dtype) in [
        (7, 5, [3, 5], F32),
        (70, 4, [67, 200], F32),
        (1, 40, [64, 72], BF16),
        (150, 6, [16, 136], BF16),
        (90, 9, [200, 8], F16),
        (140, 5, [264, 328], BF16),
    ] {
        check(
            &devices,
            &format!("{tokens} tokens in {count} groups of {dtype} {widths:?}"),
            |inputs| {
                let (groups, [width, outputs]) = (uneven(inputs, tokens, count), widths);
                let rows = groups.spread(&inputs.float(&[tokens, width], dtype));
                let rows =
                    rows.grouped_linear(&inputs.float(&[count, outputs, width], dtype), &groups);
                let rows = rows + groups.of_each_row(&inputs.float(&[count, outputs], dtype));
                inputs.tolerate(Tolerance::OfLargest(if dtype == F32 { 1e-5 } else { 1e-2 }));
                groups.combine(&(rows * groups.pick(&inputs.float(&[tokens, count], dtype))))
            },
        );
    }
}

fn with_adapter(inputs: &mut Inputs, [tokens, width, outputs]: [usize; 3], dtype: DType) -> Tensor {
    let groups = uneven(inputs, tokens, 5);
    let x = inputs.float(&[2 * tokens, width], dtype);
    let [weight, down, up] = [[outputs, width], [8, width], [outputs, 8]]
        .map(|[lines, length]| inputs.float_in(&[5, lines, length], dtype, -0.3..0.3));
    x.grouped_linear(&weight, &groups)
        + x.grouped_linear(&down, &groups).grouped_linear(&up, &groups)
}

#[test]
fn an_adapter_continues_the_sum_of_its_layer() {
    let devices = devices();
    for (sizes, dtype) in [([6, 9, 10], F32), ([40, 72, 24], BF16), ([130, 256, 264], F16)] {
        check(&devices, &format!("{dtype} {sizes:?}"), |inputs| with_adapter(inputs, sizes, dtype));
    }
    let device = dry_run();
    let weight = Parameter::packed_zeros(&[4, 64, 64], BF16, &device).unwrap();
    let layer = GroupedLinear::from_parameter(weight).unwrap();
    Lora::new(4).apply(&layer).unwrap();
    let groups = Groups::new(&Tensor::zeros([9, 1], I64, &device), 4);
    let x = Tensor::zeros([9, 64], BF16, &device).requiring_grad();
    device.step(|| no_grad(|| layer.forward(&x, &groups))).unwrap();
    assert_eq!(last_plan(&device).matmuls, 2);
    device.step(|| layer.forward(&x, &groups).sum().grad([&x])).unwrap();
    assert_eq!(last_plan(&device).matmuls, 2);
}

#[test]
fn four_bits_give_what_their_values_do() {
    let (cpu, shape) = (Device::cpu().unwrap(), [5, 200, 320]);
    let nf4 = FourBit::round(&Tensor::randn(shape, &cpu).to(BF16)).unwrap();
    let exponents = (0..nf4.codes.len() / 16).map(|block| 123 + (block % 5) as u8).collect();
    let mxfp4 = FourBit::from_mxfp4(&shape, nf4.codes.clone(), exponents).unwrap();
    for (values, tokens, dtype) in
        [(&nf4, 3, F32), (&nf4, 70, BF16), (&mxfp4, 2, BF16), (&mxfp4, 150, F16)]
    {
        on_every_device(|device| {
            let dense = values.tensor(device).unwrap().to(dtype);
            let layer = GroupedLinear::from_parameter(Parameter::new(&dense).unwrap()).unwrap();
            layer.weight().pack(values).unwrap();
            let groups = Groups::new(&(Tensor::rand([tokens, 2], device) * 4.0).to(I64), 5);
            let x = Tensor::randn([2 * tokens, 320], device).to(dtype).requiring_grad();
            let results = |y: Tensor| [y.square().to(F32).sum().grad([&x])[0].clone(), y];
            let [found, expected] =
                [layer.forward(&x, &groups), x.grouped_linear(&dense, &groups)].map(results);
            for (found, expected) in found.iter().zip(&expected) {
                let difference =
                    Values::read(found).difference(&Values::read(expected), Tolerance::of(dtype));
                assert_eq!(difference, None, "{tokens} tokens in {dtype}");
            }
        });
    }
}

/// As one product this has ten operands, and some devices bind only eight.
#[test]
fn an_adapter_adds_to_a_layer_in_four_bits() {
    let cpu = Device::cpu().unwrap();
    let values = FourBit::round(&Tensor::randn([5, 64, 320], &cpu).to(BF16)).unwrap();
    on_every_device(|device| {
        let dense = values.tensor(device).unwrap().to(F32);
        let layer = GroupedLinear::from_parameter(Parameter::new(&dense).unwrap()).unwrap();
        layer.weight().pack(&values).unwrap();
        let shapes = [&[140, 320][..], &[140, 8], &[5, 64, 8], &[70, 2]];
        let [x, low, up, choices] =
            device.step(|| shapes.map(|shape| Tensor::rand(shape, device))).unwrap();
        let groups = Groups::new(&(choices * 4.0).to(I64), 5);
        let adapter = || low.grouped_linear(&up, &groups);
        let found = device.step(|| no_grad(|| layer.forward(&x, &groups) + adapter())).unwrap();
        let expected = x.grouped_linear(&dense, &groups) + adapter();
        let tolerance = Tolerance::OfLargest(1e-5);
        assert_eq!(Values::read(&found).difference(&Values::read(&expected), tolerance), None);
    });
}

#[test]
fn mxfp4_has_its_first_value_in_the_low_bits() {
    let values =
        FourBit::from_mxfp4(&[32], [[0x71, 0x9e], [0; 2]].concat().repeat(4), vec![128]).unwrap();
    let decoded = values.tensor(&Device::cpu().unwrap()).unwrap().to(F32);
    assert_exact(&decoded.narrow(0, 0, 5), &[1.0, 12.0, -8.0, -1.0, 0.0]);
    assert_error(FourBit::from_mxfp4(&[32], vec![0; 16], vec![255]), &["not a number"]);
}

#[test]
fn a_choice_out_of_range_fails_the_read() {
    on_every_device(|device| {
        let groups = Groups::new(&integers(&[1, 3], [2, 1], device), 3);
        let rows = Tensor::ones([2, 4], F32, device)
            .grouped_linear(&Tensor::ones([3, 2, 4], F32, device), &groups);
        assert_error(rows.to_vec::<f32>(), &["3 is out of range"]);
    });
}
