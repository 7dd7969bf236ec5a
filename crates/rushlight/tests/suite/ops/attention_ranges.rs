//! Attention over a range of keys for each query, under soft caps, and with sinks.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rushlight::DType::{BF16, F16, F32};
use rushlight::ErrorKind;
use rushlight::prelude::*;
use rushlight::testing::{devices, dry_run, last_plan, oracle};

use super::attention::{Sizes, attend};
use crate::support::{
    Tolerance, Values, assert_close, check, floats, gradients_of, integers, on_every_device,
};

/// Rows of these lengths, packed end to end. Each is causal, or else sees all of itself.
pub(super) fn packed(lengths: &[i64], causal: bool, device: &Device) -> AttentionOptions {
    let (mut starts, mut ends) = (Vec::new(), Vec::new());
    for &length in lengths {
        let start = starts.len() as i64;
        starts.extend((0..length).map(|_| start));
        ends.extend((0..length).map(|_| start + length));
    }
    let [starts, ends] = [starts, ends].map(|bounds| integers(&bounds, [bounds.len()], device));
    AttentionOptions::new().ranges(&starts, &ends).causal(causal)
}

#[test]
fn packed_rows() {
    let devices = devices();
    let all: [(&[i64], [usize; 3], DType, bool); 4] = [
        (&[3, 1, 6], [4, 2, 4], F32, true),
        (&[40, 1, 270, 9], [2, 1, 8], F32, false),
        (&[130, 2, 64, 75], [2, 1, 32], BF16, true),
        (&[17, 140], [2, 2, 24], F16, false),
    ];
    for (lengths, [heads, kv_heads, size], dtype, causal) in all {
        let tokens = lengths.iter().sum::<i64>() as usize;
        check(&devices, &format!("{dtype} rows of {lengths:?}, causal: {causal}"), |inputs| {
            let options = packed(lengths, causal, &inputs.device);
            attend(inputs, [1, heads, kv_heads, tokens, tokens, size], dtype, &options)
        });
    }
}

/// They start before the keys and end past them, leave keys and queries out, and differ by entry.
#[test]
fn ranges_that_rise_at_random() {
    let devices = devices();
    let all: [(Sizes, DType); 3] =
        [([2, 2, 1, 9, 12, 4], F32), ([2, 2, 1, 100, 300, 8], F32), ([2, 2, 1, 150, 90, 16], BF16)];
    for (sizes @ [batch, _, _, queries, keys, _], dtype) in all {
        check(&devices, &format!("{dtype} {sizes:?}"), |inputs| {
            let margin = keys as i64 / 16 + 1;
            let [starts, ends] = [-margin, margin].map(|shift| {
                let bounds = inputs.integer(&[batch, queries], DType::I64, 0..keys as i64);
                bounds.gather(1, &bounds.argsort(1, false)) + shift
            });
            attend(inputs, sizes, dtype, &AttentionOptions::new().ranges(&starts, &ends))
        });
    }
}

#[test]
fn windows() {
    let devices = devices();
    let all: [(Sizes, DType, usize, bool); 3] = [
        ([2, 2, 1, 9, 9, 4], F32, 3, false),
        ([1, 1, 1, 330, 330, 4], F32, 270, true),
        ([1, 2, 1, 300, 300, 32], BF16, 70, true),
    ];
    for (sizes, dtype, window, causal) in all {
        check(&devices, &format!("{dtype} {sizes:?} in a window of {window}"), |inputs| {
            attend(inputs, sizes, dtype, &AttentionOptions::new().causal(causal).window(window))
        });
    }
}

#[test]
fn caps_and_sinks() {
    let devices = devices();
    let all: [(Sizes, DType, bool, bool); 5] = [
        ([2, 4, 2, 9, 9, 4], F32, true, false),
        ([2, 4, 2, 9, 9, 4], F32, false, true),
        ([1, 2, 1, 70, 70, 16], BF16, false, true),
        ([1, 2, 1, 70, 70, 8], F16, true, true),
        ([1, 2, 2, 3, 0, 4], F32, true, true),
    ];
    for (sizes, dtype, capped, has_sinks) in all {
        check(
            &devices,
            &format!("{dtype} {sizes:?}, cap: {capped}, sinks: {has_sinks}"),
            |inputs| {
                let mut options = AttentionOptions::new().causal(true);
                if capped {
                    options = options.soft_cap(1.5);
                }
                if has_sinks {
                    options = options.sinks(&inputs.float(&sizes[1..2], dtype));
                }
                attend(inputs, sizes, dtype, &options)
            },
        );
    }
}

#[test]
fn all_options_at_once() {
    let devices = devices();
    for (dtype, size, masked) in [(F32, 4, false), (F32, 4, true), (F16, 8, false)] {
        check(&devices, &format!("in {dtype}, with a mask: {masked}"), |inputs| {
            let (sinks, lengths) =
                (inputs.float(&[2], F32), integers(&[31, 2], [2], &inputs.device));
            let mut options = packed(&[5, 31], true, &inputs.device).window(20).lengths(&lengths);
            options = options.soft_cap(2.0).sinks(&sinks).dropout(0.25).scale(-0.2);
            if masked {
                options = options.mask(&inputs.mask(&[36, 36]));
            }
            attend(inputs, [2, 2, 1, 36, 36, size], dtype, &options)
        });
    }
}

/// CUDA cuts each of these sizes in its own way. wgpu only repeats a chunk, and compiles slowly.
#[test]
fn large_heads() {
    let mut devices = devices();
    devices.retain(|device| device.info().backend() != "wgpu");
    for (size, dtype) in [(64, BF16), (128, F16), (200, F16)] {
        check(&devices, &format!("of {size} in {dtype}"), |inputs| {
            let options = packed(&[20, 130], true, &inputs.device).soft_cap(5.0);
            let options = options.sinks(&inputs.float(&[2], F32)).dropout(0.25);
            attend(inputs, [1, 2, 1, 150, 150, size], dtype, &options)
        });
    }
}

/// Rows that give a GPU's blocks several pieces of work each, some of which see nothing.
const MANY_ROWS: [i64; 9] = [1, 300, 64, 5, 129, 700, 63, 2, 200];

/// Too large for the oracle, so the CPU is the reference. The sizes are those of the batch, the heads,
/// the key heads and a head.
fn check_on_cuda<const N: usize>(
    sizes: [[usize; 4]; N],
    options: fn([usize; 4], &Device) -> AttentionOptions,
) {
    let tokens = MANY_ROWS.iter().sum::<i64>() as usize;
    let results = |sizes @ [batch, heads, kv_heads, size]: [usize; 4], dtype, device: &Device| {
        device.set_random_state(rushlight::RandomState::new(1, 0, 0));
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| {
            let values = Tensor::rand([batch, tokens, heads, size], device) * 4 - 2;
            Parameter::new(&values.to(dtype)).unwrap()
        });
        let step = || {
            let [queries, keys, values] = [&q, &k, &v].map(|it| it.tensor().transpose(1, 2));
            let output = queries.attention(&keys, &values, &options(sizes, device)).to(F32);
            let gradients = output.square().sum().backward();
            let [dq, dk, dv] = [&q, &k, &v].map(|it| gradients.get(it).unwrap().to(F32));
            [output, dq, dk, dv]
        };
        device.step(step).unwrap().map(|result| result.to_bytes().unwrap())
    };
    for device in crate::support::cuda_devices() {
        let usual = if device.info().preferred_dtype() == BF16 { BF16 } else { F16 };
        for (sizes, dtype) in sizes.into_iter().zip([usual, F16].into_iter().cycle()) {
            let (actual, cpu) = (results(sizes, dtype, &device), Device::cpu().unwrap());
            assert!(actual == results(sizes, dtype, &device), "{sizes:?} varies from run to run");
            for (number, both) in actual.iter().zip(&results(sizes, dtype, &cpu)).enumerate() {
                let [actual, expected] = [both.0, both.1]
                    .map(|bytes| Tensor::from_bytes(bytes.clone(), [bytes.len() / 4], F32, &cpu));
                let error = (actual - &expected).abs().max() / expected.abs().max();
                let error = error.item::<f32>().unwrap();
                assert!(error < 1.0 / 64.0, "result {number} of {sizes:?} is off by {error}");
            }
        }
    }
}

#[test]
fn many_causal_rows_on_cuda() {
    check_on_cuda([[1, 24, 12, 64], [1, 12, 2, 128]], |_, device| packed(&MANY_ROWS, true, device));
}

#[test]
fn many_whole_rows_with_dropout_on_cuda() {
    check_on_cuda([[1, 4, 2, 128], [2, 8, 8, 64]], |_, device| {
        packed(&MANY_ROWS, false, device).dropout(0.25)
    });
}

#[test]
fn many_rows_in_windows_and_cut_short_on_cuda() {
    check_on_cuda([[2, 4, 1, 256], [3, 6, 3, 72], [1, 4, 1, 512]], |[batch, ..], device| {
        let lengths = Tensor::arange(batch, device) * 500 + 400;
        packed(&MANY_ROWS, true, device).window(150).lengths(&lengths).soft_cap(3.0)
    });
}

#[test]
fn long_rows_with_sinks_on_cuda() {
    check_on_cuda([[2, 12, 4, 128], [1, 4, 4, 184]], |[_, heads, ..], device| {
        AttentionOptions::new().causal(true).sinks(&Tensor::rand([heads], device))
    });
}

#[test]
fn the_gradient_has_a_gradient() {
    check(&[oracle()], "under ranges, a cap and sinks", |inputs| {
        inputs.tolerate(Tolerance::OfLargest(1e-5));
        let [q, k, v] = [2, 1, 1].map(|heads| inputs.float(&[1, heads, 5, 3], F32));
        let options = packed(&[2, 3], true, &inputs.device).soft_cap(1.5);
        q.attention(&k, &v, &options.sinks(&inputs.float(&[2], F32)))
    });
}

#[test]
fn known_weights_under_a_cap_and_beside_a_sink() {
    on_every_device(|device| {
        let [q, k, v] =
            [10.0, 10.0, 6.0].map(|value| Tensor::full([1, 2, 9, 1], value, F32, device));
        // Scores of 100 are capped to 1. The first head's sink is worth three keys; the other is off.
        let sinks = floats(&[1.0 + 3f32.ln(), f32::NEG_INFINITY], [2], device);
        let options = AttentionOptions::new().causal(true).window(3).soft_cap(1.0).sinks(&sinks);
        let expected = [&[1.5, 2.4][..], &[3.0; 7], &[6.0; 9]].concat();
        assert_close(&q.attention(&k, &v, &options), &expected);
    });
}

#[test]
fn a_packed_row_is_the_row_alone_whatever_lies_beside_it() {
    for device in devices() {
        // On Hopper, only larger heads get its own instructions.
        let size = if device.info().backend() == "cuda" { 64 } else { 16 };
        for (dtype, tolerance) in [(F32, 1e-5), (BF16, 1.0 / 64.0)] {
            let row = Parameter::new(&Tensor::randn([1, 2, 50, size], &device).to(dtype)).unwrap();
            let run = |before: usize, after: usize, spread: f64| {
                let options = packed(&[before as i64, 50, after as i64], true, &device);
                let other =
                    |length| (Tensor::randn([1, 2, length, size], &device) * spread).to(dtype);
                let step = || {
                    let x = Tensor::cat(&[other(before), row.tensor(), other(after)], 2);
                    let all = x.attention(&x, &x, &options);
                    let [gradient] = gradients_of(&all, [&row]);
                    [all.narrow(2, before, 50), gradient]
                };
                device.step(step).unwrap().map(|result| Values::read(&result))
            };
            let among_others = run(21, 30, 1.0);
            assert_eq!(among_others, run(21, 30, 9.0), "{dtype} on {device}");
            for (packed, alone) in among_others.iter().zip(&run(0, 0, 1.0)) {
                let difference = packed.difference(alone, Tolerance::OfLargest(tolerance));
                assert!(difference.is_none(), "{dtype} on {device}: {difference:?}");
            }
        }
    }
}

#[test]
fn a_bound_that_decreases_fails_the_next_read() {
    on_every_device(|device| {
        let x = Tensor::ones([1, 1, 9, 8], BF16, device);
        let rising = integers(&[1, 2, 3, 4, 5, 6, 7, 8, 9], [9], device);
        let falling = integers(&[0, 0, 0, 3, 3, 1, 5, 5, 5], [9], device);
        for [starts, ends] in [[&falling, &rising], [&rising, &falling]] {
            let output = x.attention(&x, &x, &AttentionOptions::new().ranges(starts, ends));
            assert_eq!(output.to_vec::<f32>().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        }
    });
}

#[test]
fn new_ranges_and_caps_need_no_new_plan_and_store_no_scores() {
    let device = Device::cpu().unwrap();
    let x = Parameter::new(&Tensor::randn([1, 1, 512, 4], &device)).unwrap();
    let step = |lengths: &[i64], window, cap| {
        let options = packed(lengths, true, &device).window(window).soft_cap(cap);
        let x_gradient =
            || gradients_of(&x.tensor().attention(&x.tensor(), &x.tensor(), &options), [&x]);
        device.step(x_gradient).unwrap();
        device.stats().plan_misses()
    };
    assert_eq!(step(&[500, 12], 100, 30.0), step(&[1, 255, 256], 7, 50.0));
    let plan = last_plan(&device);
    assert_eq!((plan.attentions, plan.attention_grads), (1, 1));
    assert!(plan.arena_bytes < 512 * 512, "{} bytes", plan.arena_bytes);
}

#[test]
fn a_window_on_a_gpu_takes_about_the_memory_of_a_causal_mask() {
    let device = dry_run();
    let x = Parameter::new(&Tensor::zeros([1, 16, 8192, 128], BF16, &device)).unwrap();
    let causal = AttentionOptions::new().causal(true);
    let [whole, windowed] = [causal.clone(), causal.window(1024)].map(|options| {
        let attend = || x.tensor().attention(&x.tensor(), &x.tensor(), &options);
        device.step(|| gradients_of(&attend(), [&x])).unwrap();
        last_plan(&device).arena_bytes
    });
    assert!(windowed < whole + whole / 10, "{windowed} bytes against {whole}");
}

#[test]
fn options_that_do_not_fit_are_refused_where_they_are_recorded() {
    let device = oracle();
    let x = Tensor::zeros([1, 2, 3, 4], F32, &device);
    let (three, four) = (Tensor::arange(3, &device), Tensor::arange(4, &device));
    let plain = AttentionOptions::new;
    for (options, part) in [
        (plain().ranges(&three, &four), "integers that fit [1, 3]"),
        (plain().ranges(&three.to(F32), &three), "integers that fit [1, 3]"),
        (plain().soft_cap(0.0), "not positive and finite"),
        (plain().soft_cap(f64::INFINITY), "not positive and finite"),
        (plain().sinks(&three.to(F32)), "2 floats"),
    ] {
        let panic = catch_unwind(AssertUnwindSafe(|| x.attention(&x, &x, &options))).unwrap_err();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.contains(part), "{message}");
    }
}
