//! Rows so long that Hopper sums dq in fixed point. They are too long for the oracle, so the same GPU in
//! f32 is the reference, where attention is expanded into matmuls.

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing::{devices, dry_run, dry_run_with_nvrtc, last_plan};

use super::attention::Sizes;
use super::attention_ranges::packed;
use crate::support::relative_error;

/// The GPU, and a device that only compiles its kernels.
fn long_enough() -> Vec<Device> {
    let mut all = devices();
    all.retain(|device| device.info().compute_capability() == Some((9, 0)));
    if all.is_empty() {
        println!("skipped: the results need a Hopper GPU");
    }
    all.into_iter().chain(dry_run_with_nvrtc()).collect()
}

/// Queries, keys, values, and the output's gradient.
fn operands([batch, heads, kv_heads, queries, keys, size]: Sizes, device: &Device) -> [Tensor; 4] {
    let shapes = [(heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)];
    let draw = |(heads, positions)| Tensor::randn([batch, heads, positions, size], device).to(BF16);
    device.step(|| shapes.map(draw)).unwrap()
}

fn gradients(operands: &[Tensor; 4], dtype: DType, options: &AttentionOptions) -> [Tensor; 3] {
    let trained = [0, 1, 2].map(|it| Parameter::new(&operands[it].to(dtype)).unwrap());
    let step = || {
        let [q, k, v] = trained.each_ref().map(Parameter::tensor);
        let gradients = (q.attention(&k, &v, options) * &operands[3]).sum().backward();
        trained.each_ref().map(|it| gradients.get(it).unwrap().clone())
    };
    operands[0].device().step(step).unwrap()
}

/// Each vector must be right by itself, since a small one may hide behind the errors of large ones.
fn assert_right(label: &str, operands: &[Tensor; 4], options: &AttentionOptions) {
    let device = operands[0].device();
    let state = device.random_state();
    let [found, again, exact] = [BF16, BF16, F32].map(|dtype| {
        device.set_random_state(state);
        gradients(operands, dtype, options)
    });
    if device.info().backend() != "cuda" {
        return;
    }
    for (name, which) in [("dq", 0), ("dk", 1), ("dv", 2)] {
        assert!(found[which].to_bytes().unwrap() == again[which].to_bytes().unwrap(), "{label}");
        let length = |x: &Tensor| x.square().mean_dim(-1, false).sqrt();
        let (error, size) =
            (length(&(found[which].to(F32) - &exact[which])), length(&exact[which]));
        // The gradient of a query that sees few keys cancels, but its rounding errors do not.
        let floor = if which == 0 { length(&operands[3].to(F32)) / 8.0 } else { size.mean() };
        let worst = (error / (size + floor + 1e-30)).max().item::<f32>().unwrap();
        assert!(worst < 1.0 / 16.0, "{label}: a vector of {name} is off by {worst}");
        let error = relative_error(&found[which], &exact[which]);
        assert!(error < 1.0 / 128.0, "{label}: {name} is off by {error}");
    }
}

#[test]
fn long_rows_of_any_length_and_in_any_number() {
    for device in long_enough() {
        // The first is cut into parts, and the second has more pieces than multiprocessors.
        for (sizes, causal) in [
            ([2, 2, 1, 8192, 8192, 128], true),
            ([1, 5, 5, 8230, 8230, 128], true),
            ([1, 2, 2, 8200, 8330, 88], false),
        ] {
            let options = AttentionOptions::new().causal(causal);
            assert_right(&format!("{sizes:?}"), &operands(sizes, &device), &options);
        }
    }
}

#[test]
fn packed_rows_that_are_long_or_short() {
    for device in long_enough() {
        let operands = operands([1, 4, 2, 8600, 8600, 128], &device);
        for lengths in [&[100, 8470, 30][..], &[860; 10]] {
            assert_right(&format!("{lengths:?}"), &operands, &packed(lengths, true, &device));
        }
        let sinks = device.step(|| Tensor::randn([4], &device)).unwrap();
        let options = packed(&[8590, 10], true, &device).window(5000).soft_cap(4.0);
        assert_right("all options", &operands, &options.sinks(&sinks).dropout(0.25));
    }
}

#[test]
fn queries_and_elements_of_very_different_sizes_keep_their_digits() {
    for device in long_enough() {
        let [q, k, v, upstream] = operands([1, 2, 1, 8192, 8192, 128], &device);
        let spread = |shape: &[usize], by: f64| (Tensor::randn(shape, &device) * by).exp();
        let scaled = || {
            let (by_element, by_query) = (spread(&[128], 3.0), spread(&[8192, 1], 6.0) * 1e-6);
            [&q / &by_element, &k * &by_element, v.clone(), &upstream * by_query]
                .map(|it| it.to(BF16))
        };
        let (operands, options) = (device.step(scaled).unwrap(), AttentionOptions::new());
        let [found, exact] = [BF16, F32].map(|it| gradients(&operands, it, &options)[0].to(F32));
        // Each number is measured against those of its query and its element.
        let unit = |x: &Tensor, dim| x.square().mean_dim(dim, true).sqrt();
        let by_query = unit(&operands[3].to(F32), 3);
        let error = (found - &exact) / &by_query / unit(&(exact / &by_query), 2);
        let worst = error.abs().max().item::<f32>().unwrap();
        assert!(worst < 0.25, "{worst}");
    }
}

#[test]
fn a_huge_value_costs_other_rows_no_digits_and_a_nan_is_not_hidden() {
    for device in long_enough().into_iter().filter(|it| it.info().backend() == "cuda") {
        let plain = operands([1, 2, 1, 8600, 8600, 128], &device);
        let options = packed(&[8500, 100], true, &device);
        let long_row_of_dq = |which: usize, position: usize, factor: f32| {
            let mut factors = vec![1.0; 8600];
            factors[position] = factor;
            let (factors, mut all) = (Tensor::from_vec(factors, [8600, 1], &device), plain.clone());
            all[which] = device.step(|| (&plain[which] * factors).to(BF16)).unwrap();
            gradients(&all, BF16, &options)[0].narrow(2, 0, 8500).to(F32)
        };
        let expected = long_row_of_dq(2, 0, 1.0);
        for which in [1, 2] {
            let error = relative_error(&long_row_of_dq(which, 8550, 1e6), &expected);
            assert!(error < 1.0 / 512.0, "{error}");
            // That takes the two sweeps, which round a few numbers the other way.
            assert!(error > 0.0);
        }
        for which in 0..4 {
            assert!(long_row_of_dq(which, 5000, f32::NAN).sum().item::<f32>().unwrap().is_nan());
        }
    }
}

#[test]
fn gradients_far_below_their_bound_keep_their_digits() {
    for device in long_enough().into_iter().filter(|it| it.info().backend() == "cuda") {
        let plain = operands([1, 2, 1, 8600, 8600, 128], &device);
        let rows = packed(&[8400, 200], true, &device);
        let mut small_values = plain.clone();
        let factors =
            Tensor::from_vec([vec![1f32; 8400], vec![1e-6; 200]].concat(), [8600, 1], &device);
        small_values[2] = device.step(|| (&plain[2] * factors).to(BF16)).unwrap();
        // A sink takes nearly all the weight of the second head.
        let sinks = rows.clone().sinks(&Tensor::from_vec(vec![0f32, 25.0], [2], &device));
        for (operands, options) in [(&small_values, &rows), (&plain, &sinks)] {
            let short_row = |dq: &Tensor| dq.narrow(1, 1, 1).narrow(2, 8400, 200).to(F32);
            let [found, exact] =
                [BF16, F32].map(|it| short_row(&gradients(operands, it, options)[0]));
            let error = relative_error(&found, &exact);
            assert!(error < 1.0 / 128.0, "{error}");
        }
    }
}

#[test]
fn only_long_rows_take_memory_for_totals_and_never_more_than_a_gibibyte() {
    let device = dry_run();
    for (length, has_totals) in [(3000, false), (16_384, true), (65_536, false)] {
        let operands = operands([2, 32, 8, length, length, 128], &device);
        gradients(&operands, BF16, &AttentionOptions::new().causal(true));
        // All else takes 7 bytes for each element of the queries, and the totals take 4.
        assert_eq!(
            last_plan(&device).arena_bytes / (2 * 32 * 128 * length) >= 9,
            has_totals,
            "{length}"
        );
    }
}
