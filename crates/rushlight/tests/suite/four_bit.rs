//! Parameters in four bits.

use rushlight::DType::{BF16, F16, F32};
use rushlight::nn::Lora;
use rushlight::prelude::*;
use rushlight::testing::{dry_run, dry_run_with_nvrtc, last_plan};
use rushlight::{BlockScales, FourBit};

use crate::support::*;

/// Blocks of many sizes, each of values on both sides of zero.
fn weights(shape: [usize; 2], dtype: DType, device: &Device) -> Tensor {
    let value = |i: usize| (i as f32 * 1.7).sin() * (1.5 + (i as f32 / 300.0).cos());
    floats(&Vec::from_iter((0..shape[0] * shape[1]).map(value)), shape, device).to(dtype)
}

fn read(tensor: &Tensor) -> Vec<f32> {
    tensor.to(F32).to_vec().unwrap()
}

/// The format's formula, one value at a time.
fn decoded(FourBit { shape, codes, book, block, scales, .. }: &FourBit) -> Vec<f32> {
    let value = |i: usize| {
        let code = if i.is_multiple_of(2) { codes[i / 2] >> 4 } else { codes[i / 2] & 15 };
        let block = i / block;
        let scale = match scales {
            BlockScales::Plain(scales) => scales[block],
            BlockScales::Nested { codes, book, group, scales, offset } => {
                book[usize::from(codes[block])] * scales[block / group] + offset
            }
        };
        book[usize::from(code)] * scale
    };
    (0..shape.iter().product()).map(value).collect()
}

#[test]
fn every_device_decodes_the_formula_to_the_bit() {
    let cpu = Device::cpu().unwrap();
    // An odd count, a short last block, and a short last group.
    for (shape, dtype) in [([3, 7], F32), ([5, 40], F16), ([130, 128], BF16)] {
        let nested = FourBit::round(&weights(shape, dtype, &cpu)).unwrap();
        let scales = (0..(shape[0] * shape[1]).div_ceil(16)).map(|block| 0.3 + block as f32);
        let scales = BlockScales::Plain(scales.collect());
        for values in [FourBit { block: 16, scales, ..nested.clone() }, nested] {
            let expected = read(&floats(&decoded(&values), shape, &cpu).to(dtype));
            on_every_device(|device| {
                assert_eq!(read(&values.tensor(device).unwrap()), expected, "{shape:?}");
            });
        }
    }
}

#[test]
fn rounding_takes_the_nearest_entry_in_just_over_four_bits() {
    // Enough blocks for several threads.
    let original = weights([1100, 256], F32, &Device::cpu().unwrap());
    let rounded = FourBit::round(&original).unwrap();
    let (original, values) = (read(&original), decoded(&rounded));
    let BlockScales::Nested { codes, scales, .. } = &rounded.scales else { panic!("not nested") };
    for (block, (original, values)) in original.chunks(64).zip(values.chunks(64)).enumerate() {
        // Half of the widest step in the book of scales.
        let of_scale = scales[block / 256] * 0.9 / 64.0 / 2.0 + 1e-6;
        let scale = original.iter().fold(0.0, |scale: f32, value| scale.max(value.abs()));
        for (original, value) in original.iter().zip(values) {
            let errors = rounded.book.map(|entry| (entry * scale - original).abs());
            let least = errors.into_iter().fold(f32::INFINITY, f32::min);
            assert!((value - original).abs() <= least + of_scale, "{original} became {value}");
        }
    }
    let bits = 8 * (rounded.codes.len() + codes.len() + 4 * scales.len());
    assert!(bits as f64 <= 4.13 * original.len() as f64);
}

#[test]
fn zeros_stay_zeros_and_bad_values_and_parts_are_refused() {
    let cpu = Device::cpu().unwrap();
    let zeros = FourBit::round(&Tensor::zeros([2, 64], F32, &cpu)).unwrap();
    assert_exact(&zeros.tensor(&cpu).unwrap(), &[0.0; 128]);
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        assert_error(FourBit::round(&floats(&[1.0, bad], [2], &cpu)), &["not finite"]);
    }
    assert_error(FourBit { block: 0, ..zeros.clone() }.tensor(&cpu), &["multiple of 4"]);
    assert_error(FourBit { block: 32, ..zeros.clone() }.tensor(&cpu), &["4 scales, not 2"]);
    assert_error(FourBit { shape: vec![9], ..zeros.clone() }.tensor(&cpu), &["5 bytes"]);
    assert_error(parameter(&[1.0], [1], &cpu).pack(&zeros), &["[1]", "[2, 64]"]);
}

#[test]
fn a_packed_layer_trains_its_adapter_as_the_decoded_layer_does() {
    on_every_device(|device| {
        let values = FourBit::round(&weights([24, 32], BF16, device)).unwrap();
        let results = |is_packed: bool, is_recomputed: bool| {
            device.seed(1);
            let layer = Linear::new(32, 24, device).unwrap();
            layer.weight().load(&values.tensor(device).unwrap().to(F32)).unwrap();
            if is_packed {
                layer.weight().pack(&values).unwrap();
            }
            Lora::new(2).apply(&layer).unwrap();
            let x = Parameter::new(&(weights([5, 32], F32, device) / 8.0)).unwrap();
            let forward = || layer.forward(&x.tensor()).sin();
            let y = if is_recomputed { recompute(forward) } else { forward() };
            let up = layer.named_parameters().unwrap().pop().unwrap().1;
            let [by_x, by_up] = gradients_of(&y, [&x, &up]);
            [y, by_x, by_up]
        };
        let expected = results(false, false).map(|tensor| read(&tensor));
        for is_recomputed in [false, true] {
            for (found, expected) in results(true, is_recomputed).iter().zip(&expected) {
                assert_close(found, expected);
            }
        }
    });
}

#[test]
fn a_packed_parameter_is_frozen_and_saves_its_values_and_is_dense_once_loaded() {
    let cpu = Device::cpu().unwrap();
    let layer = Linear::without_bias(64, 4, &cpu).unwrap();
    let values = FourBit::round(&weights([4, 64], F32, &cpu)).unwrap();
    layer.weight().pack(&values).unwrap();
    assert_eq!(layer.num_parameters().unwrap(), 256);
    assert_error(layer.unfreeze("weight"), &["four bits"]);
    layer.load_state_dict(&layer.state_dict().unwrap()).unwrap();
    assert!(!layer.weight().is_packed());
    assert_exact(&layer.weight().tensor(), &decoded(&values));
}

#[test]
fn a_step_holds_only_a_few_weights_decoded() {
    let (device, width) = (dry_run_with_nvrtc().unwrap_or_else(dry_run), 4096);
    let layer = |_| {
        let weight = Parameter::packed_zeros(&[width, width], BF16, &device).unwrap();
        Linear::from_parameters(weight, None).unwrap()
    };
    let layers: [Linear; 24] = std::array::from_fn(layer);
    assert!(device.stats().live_bytes() as f64 <= 4.14 / 8.0 * (24 * width * width) as f64);
    Lora::new(8).apply(&layers).unwrap();
    let x = Tensor::zeros([16, width], BF16, &device);
    let loss = || layers.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh()).sum();
    let mut optimizer = AdamW::new(&layers).unwrap();
    device.step(|| optimizer.step(autocast(BF16, loss).backward())).unwrap();
    let (arena, decoded) = (last_plan(&device).arena_bytes, width * width * BF16.size());
    assert!(arena < 2 * decoded, "an arena of {arena} bytes");
}
