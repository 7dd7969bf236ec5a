//! Work that is over one of wgpu's limits, and a device that is lost.

use rushlight::DType::{BF16, F16, F32, I32, I64, U8};
use rushlight::prelude::*;
use rushlight::{ErrorKind, FourBit, testing};

use crate::support::{Tolerance, assert_all, assert_exact, check, floats, integers};

const DEFAULT_BUFFER_BYTES: u64 = 128 << 20;

fn with_and_without_subgroups() -> impl Iterator<Item = Device> {
    ["wgpu", "wgpu-default"].into_iter().filter_map(testing::wgpu)
}

fn stored(tensor: Tensor) -> Tensor {
    tensor.device().clone().step(|| tensor).unwrap()
}

#[test]
fn more_workgroups_than_one_dispatch_holds() {
    let Some(device) = testing::wgpu("wgpu-default") else { return };
    let ones = stored(Tensor::ones([65_535 * 256 + 1], F32, &device));
    assert_all(&(ones + 1.0), 2.0, 0.0);
    let count = 65_535 * 1024 + 4;
    let bytes = (stored(Tensor::ones([count], U8, &device)) + 1).to_bytes().unwrap();
    assert!(bytes == vec![2; count]);
}

#[test]
fn the_last_row_of_a_table_that_is_larger_than_a_buffer() {
    let Some(device) = testing::wgpu("wgpu-default") else { return };
    for (rows, width) in [(50_257, 768), (151_936, 896)] {
        let numbers = Tensor::arange(rows, &device).to(F32).unsqueeze(1);
        let table = stored(numbers.expand([rows, width]));
        let straddling = DEFAULT_BUFFER_BYTES as usize / (4 * width);
        let picked = [rows - 1, 0, straddling];
        let found = integers(&picked.map(|row| row as i64), [3], &device).embedding(&table);
        assert_exact(&found, &picked.map(|row| vec![row as f32; width]).concat());
    }
}

#[test]
fn a_table_that_needs_too_many_buffers_is_an_error_that_names_the_limit() {
    let Some(device) = testing::wgpu_with_buffers_of(4096) else { return };
    let table = stored(Tensor::ones([100, 100], F32, &device));
    let error = integers(&[99], [1], &device).embedding(&table).to_vec::<f32>().unwrap_err();
    let text = error.to_string();
    assert!(text.contains("40000 bytes") && text.contains("8 storage buffers of 4096"), "{text}");
    assert_exact(&table.sum_dim(1, false), &[100.; 100]);
}

#[test]
fn more_tensors_than_a_shader_has_buffers() {
    let Some(device) = testing::wgpu("wgpu-default") else { return };
    let tensors: Vec<Tensor> = (1..=40).map(|i| floats(&[i as f32; 2], [2], &device)).collect();
    assert_exact(&tensors.iter().cloned().reduce(|sum, term| sum + term).unwrap(), &[820.; 2]);
    let expected: Vec<f32> = (1..=40).flat_map(|i| [i as f32; 2]).collect();
    assert_exact(&Tensor::cat(&tensors, 0), &expected);
}

#[test]
fn rows_that_fill_part_of_a_workgroup() {
    for device in with_and_without_subgroups() {
        for (length, sum) in [(1, 1.), (65, 2145.), (257, 33_153.)] {
            let rows = stored((Tensor::arange(length, &device) + 1).to(F32).expand([3, length]));
            (0..5).for_each(|_| assert_exact(&rows.sum_dim(1, false), &[sum; 3]));
        }
    }
}

#[test]
fn a_device_that_is_lost_between_steps_fails_the_next() {
    let Some(device) = testing::wgpu_with_buffers_of(DEFAULT_BUFFER_BYTES) else { return };
    let layer = Linear::new(3, 2, &device).unwrap();
    let mut optimizer = AdamW::new(&layer).unwrap();
    let mut step = || {
        let loss = layer.forward(&floats(&[1., 2., 3.], [1, 3], &device)).square().sum();
        optimizer.step(loss.backward());
        loss
    };
    assert!(device.step(&mut step).unwrap().item::<f32>().unwrap() > 0.0);
    let unread = device.step(&mut step).unwrap();
    let on_its_way = unread.read().unwrap();

    device.wgpu_handles().unwrap().device().destroy();
    let next = device.step(&mut step).and_then(|loss| loss.item::<f32>());
    let mut results = vec![next, unread.item(), on_its_way.item()];
    if device.info().api() == "gl" {
        // There a read ends when it is queued, which was before the loss.
        assert!(results.pop().unwrap().unwrap() > 0.0);
    }
    for result in results {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("lost"), "{error}");
    }
}

/// With buffers of 16 KiB, the tensors here take a few each, and rows cross from one to the next.
#[test]
fn every_kind_of_step_on_tensors_that_take_several_buffers() {
    let Some(device) = testing::wgpu_with_buffers_of(16 << 10) else { return };
    let devices = [device];
    check(&devices, "many large operands", |inputs| {
        let terms = (0..6).map(|_| inputs.float_in(&[9, 1100], F32, 0.5..1.5));
        terms.reduce(|product, term| product * term).unwrap().softmax(1)
    });
    check(&devices, "a transpose and column sums", |inputs| {
        inputs.float(&[101, 99], F32).t() * inputs.float(&[101], F32)
    });
    check(&devices, "narrow elements", |inputs| {
        inputs.float(&[131, 127], BF16) * inputs.float(&[131, 1], BF16)
    });
    check(&devices, "wide elements", |inputs| inputs.integer(&[5000], I64, -9..9) * 3);
    check(&devices, "an embedding", |inputs| {
        inputs.integer(&[50], I32, 0..400).embedding(&inputs.float(&[400, 36], F32))
    });
    check(&devices, "a product", |inputs| {
        inputs.float(&[20, 36], F32).linear(&inputs.float(&[301, 36], F32), None)
    });
    check(&devices, "attention", |inputs| {
        inputs.tolerate(Tolerance::OfLargest(1e-5));
        let [q, k, v] = [(); 3].map(|()| inputs.float(&[8, 2, 32, 16], F32));
        q.attention(&k, &v, &AttentionOptions::new().causal(true))
    });
}

#[test]
fn decoding_with_a_cache_and_weights_that_take_many_buffers() {
    let Some(device) = testing::wgpu_with_buffers_of(16 << 10) else { return };
    let devices = [device];
    for (dtype, size) in [(F32, 12), (BF16, 25)] {
        check(
            &devices,
            &format!("a cache of {dtype} in more buffers than a shader has"),
            |inputs| {
                let pages = inputs.integer(&[2, 20], I32, 0..100);
                let slots = integers(&[799, -1, 0, 85], [4], &inputs.device);
                let lengths = integers(&[160, 3], [2], &inputs.device);
                let [cache, new] = [800, 4].map(|tokens| inputs.float(&[tokens, 4 * size], dtype));
                let (cache, queries) =
                    (cache.put_rows(&slots, &new), inputs.float(&[2, 6, size], dtype));
                let (in_pages, options) =
                    (cache.reshape([100, 8, 2, 2, size]), AttentionOptions::new());
                let seen =
                    no_grad(|| queries.paged_attention(&in_pages, &pages, &lengths, &options));
                no_grad(|| Tensor::cat(&[seen.reshape([3, 4 * size]), cache], 0))
            },
        );
    }
    check(&devices, "a product of few rows", |inputs| {
        let weight = inputs.float(&[301, 132], F32);
        let x = inputs.float(&[3, 132], F32);
        no_grad(|| x.linear(&weight, None))
    });
    let shape = [1501, 192];
    let values = FourBit::round(&Tensor::randn(shape, &Device::cpu().unwrap())).unwrap();
    check(&devices, "a product in four bits", |inputs| {
        let weight = Parameter::packed_zeros(&shape, F32, &inputs.device).unwrap();
        weight.pack(&values).unwrap();
        let x = inputs.float(&[2, 192], F32);
        no_grad(|| Linear::from_parameters(weight, None).unwrap().forward(&x))
    });
}

#[test]
fn paged_attention_to_a_head_that_is_too_large_is_an_error_that_names_the_limit() {
    let Some(device) = testing::wgpu("wgpu-default") else { return };
    let ones = |shape: &[usize]| Tensor::ones(shape, F32, &device);
    let (pages, lengths) = (integers(&[0], [1, 1], &device), integers(&[2], [1], &device));
    let attend = |size| {
        let (queries, cache) = (ones(&[1, 1, size]), ones(&[1, 2, 2, 1, size]));
        queries.paged_attention(&cache, &pages, &lengths, &AttentionOptions::new())
    };
    assert_all(&attend(896), 1.0, 1e-6);
    let error = attend(897).to_vec::<f32>().unwrap_err().to_string();
    assert!(error.contains("heads of up to 896"), "{error}");
}

#[test]
fn the_tiles_and_slices_of_a_discrete_gpu() {
    let Some(device) = testing::wgpu_with_buffers_of(DEFAULT_BUFFER_BYTES) else { return };
    let devices = [device];
    for (dtype, [m, k, n]) in [(F32, [132, 300, 136]), (F16, [130, 67, 129])] {
        check(&devices, &format!("{dtype} {m} x {k} x {n}"), |inputs| {
            let (weight, bias) = (inputs.float(&[n, k], dtype), inputs.float(&[n], dtype));
            inputs.float(&[m, k], dtype).linear(&weight, Some(&bias))
        });
    }
}

#[test]
fn fused_attention_of_grouped_heads_of_an_odd_size_with_dropout() {
    let Some(device) = testing::wgpu("wgpu") else { return };
    let devices = [device];
    for (queries, keys, is_causal) in [(35, 70, true), (70, 35, true), (1, 65, false)] {
        check(&devices, &format!("{queries} by {keys}, causal: {is_causal}"), |inputs| {
            inputs.tolerate(Tolerance::OfLargest(1e-5));
            let q = inputs.float(&[2, 4, queries, 7], F32);
            let [k, v] = [(); 2].map(|()| inputs.float(&[2, 2, keys, 7], F32));
            q.attention(&k, &v, &AttentionOptions::new().causal(is_causal).dropout(0.25))
        });
        let plan = testing::last_plan(&devices[0]);
        assert_eq!((plan.attentions, plan.attention_grads), (1, 1));
    }
}

#[test]
fn attention_with_lengths_under_a_limit_of_eight_buffers() {
    let Some(device) = testing::wgpu("wgpu-default") else { return };
    check(std::slice::from_ref(&device), "attention", |inputs| {
        inputs.tolerate(Tolerance::OfLargest(1e-5));
        let [q, k, v] = [(); 3].map(|()| inputs.float(&[2, 2, 9, 4], F32));
        q.attention(&k, &v, &AttentionOptions::new().lengths(&inputs.integer(&[2], I64, 1..9)))
    });
    assert_eq!(testing::last_plan(&device).attention_grads, 1);
}

#[test]
fn buffers_that_fit_only_one_at_a_time_run_out_of_memory() {
    let Some(device) = rushlight::testing::wgpu_with_memory_of(1 << 20) else { return };
    let make = || Variable::new(&Tensor::ones([150_000], rushlight::DType::F32, &device));
    let first = make().unwrap();
    assert_eq!(make().unwrap_err().kind(), rushlight::ErrorKind::OutOfMemory);
    assert_eq!(first.tensor().sum().item::<f32>().unwrap(), 150_000.0);
    drop(first);
    make().unwrap();
}
