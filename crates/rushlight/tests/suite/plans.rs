//! What the compiler makes of small steps for an H100. `UPDATE_EXPECT=1` rewrites the snapshots.

use expect_test::{Expect, expect};
use rushlight::DType::{BF16, F32, I64};
use rushlight::StepOutput;
use rushlight::prelude::*;
use rushlight::testing::{PlanReport, dry_run, last_plan};

use crate::support::gradients_of;

fn stored(shape: &[usize], dtype: DType, device: &Device) -> Tensor {
    device.step(|| Tensor::zeros(shape, dtype, device)).unwrap()
}

fn weight(shape: &[usize], dtype: DType, device: &Device) -> Parameter {
    Parameter::new(&Tensor::zeros(shape, dtype, device)).unwrap()
}

fn plan<T: StepOutput>(device: &Device, step: impl FnOnce() -> T) -> PlanReport {
    device.step(step).unwrap();
    last_plan(device)
}

/// Compares the steps, without their addresses and the kernels' bodies.
fn assert_outline(plan: &PlanReport, expected: Expect) {
    let steps = plan.text.lines().filter(|line| !line.starts_with(' '));
    let lines = steps.map(|line| line.split(" @ ").next().unwrap().to_owned() + "\n");
    expected.assert_eq(&lines.collect::<String>());
}

#[test]
fn views_become_strides_and_numbers_become_slots() {
    let device = dry_run();
    let (x, bias) = (stored(&[6, 8], BF16, &device), stored(&[3], F32, &device));
    let plan = plan(&device, || (x.chunk(2, 0)[1].t() * 0.5 + &bias).relu());
    expect![[r#"
        kernel 1x24, 9 instructions -> f32 @ in0+48 slot0 in1 out0
          v0 = load #0 bf16 [; 8:1 3:8]
          v1 = load #1 f32 [; ]
          v2 = mul v0 v1
          v3 = to bf16 v2
          v4 = load #2 f32 [; 8:0 3:1]
          v5 = add v3 v4
          v6 = 0.0
          v7 = le v5 v6
          v8 = select v7 v6 v5
          store #3 f32 [; 24:1] = v8
        arena: 0 bytes
    "#]]
    .assert_eq(&plan.text);
}

#[test]
fn softmax_is_one_kernel() {
    let device = dry_run();
    let x = stored(&[64, 1000], BF16, &device);
    expect![[r#"
        kernel 64x1000, 6 instructions -> bf16 @ in0 out0
          v0 = load #0 bf16 [64:1000; 1000:1]
          v1 = row max v0
          v2 = sub v0 v1
          v3 = exp v2
          v4 = row sum v3
          v5 = div v3 v4
          store #1 bf16 [64:1000; 1000:1] = v5
        arena: 0 bytes
    "#]]
    .assert_eq(&plan(&device, || x.softmax(-1)).text);
}

#[test]
fn an_update_with_momentum_is_one_kernel_that_writes_in_place() {
    let device = dry_run();
    let [value, momentum] = [(); 2].map(|()| weight(&[1000], F32, &device));
    let gradient = stored(&[1000], F32, &device);
    let plan = plan(&device, || {
        momentum.assign(&(momentum.tensor() * 0.9 + &gradient));
        value.assign(&(value.tensor() - momentum.tensor() * 0.01));
    });
    assert_eq!((plan.steps, plan.state_copies, plan.arena_bytes), (1, 0, 0));
    expect![[r#"
        kernel 1x1000, 9 instructions -> f32 f32 @ in0 slot0 in1 slot1 in2 in0 in2
          v0 = load #0 f32 [; 1000:1]
          v1 = load #1 f32 [; ]
          v2 = mul v0 v1
          v3 = load #2 f32 [; 1000:1]
          v4 = add v2 v3
          v5 = load #3 f32 [; ]
          v6 = mul v4 v5
          v7 = load #4 f32 [; 1000:1]
          v8 = sub v7 v6
          store #5 f32 [; 1000:1] = v4
          store #6 f32 [; 1000:1] = v8
        arena: 0 bytes
    "#]]
    .assert_eq(&plan.text);
}

#[test]
fn a_variable_that_takes_its_own_transpose_is_copied() {
    let device = dry_run();
    let matrix = weight(&[8, 8], F32, &device);
    let plan = plan(&device, || matrix.assign(&matrix.tensor().t()));
    assert_eq!(plan.state_copies, 1);
    assert_outline(
        &plan,
        expect![[r#"
        kernel 1x64, 1 instructions -> f32
        copy 256 bytes
        arena: 256 bytes
    "#]],
    );
}

#[test]
fn a_normed_layer_folds_its_bias_and_accumulates_in_the_matmul() {
    let device = dry_run();
    let x = stored(&[4096, 256], F32, &device);
    let [gain, bias] = [256, 512].map(|size| weight(&[size], F32, &device));
    let [matrix, total] = [(); 2].map(|()| weight(&[512, 256], F32, &device));
    let plan = plan(&device, || {
        let normed = x.layer_norm(Some(&gain.tensor()), None, 1e-5);
        let y = autocast(BF16, || normed.linear(&matrix.tensor(), Some(&bias.tensor()))).gelu();
        let [d_gain, d_bias, d_matrix] = gradients_of(&y, [&gain, &bias, &matrix]);
        total.assign(&(total.tensor() + d_matrix));
        (d_gain, d_bias)
    });
    assert_eq!(plan.state_copies, 0);
    assert_outline(
        &plan,
        expect![[r#"
        kernel 4096x256, 16 instructions -> bf16
        matmul 1 of bf16 4096x256 * 256x512ᵀ + bias -> bf16, pitches 256 256 512
        kernel 4096x512, 18 instructions -> bf16 f32/column
        kernel 256x512, 1 instructions -> f32/column
        kernel 1x512, 2 instructions -> f32
        matmul 1 of bf16 4096x512 * 512x256 -> bf16, pitches 512 256 256
        kernel 4096x256, 16 instructions -> f32/column
        kernel 256x256, 1 instructions -> f32/column
        matmul 1 of bf16 512x4096ᵀ * 4096x256 + addend -> f32, pitches 512 256 256
        arena: 8650752 bytes
    "#]],
    );
}

#[test]
fn an_awkward_vocabulary_is_padded_and_its_logits_are_held_once() {
    let device = dry_run();
    let (table, ids) = (weight(&[50_257, 64], F32, &device), stored(&[2048], I64, &device));
    let plan = plan(&device, || {
        let hidden = ids.embedding(&table.tensor());
        let loss = autocast(BF16, || hidden.linear(&table.tensor(), None)).cross_entropy(&ids);
        (gradients_of(&loss, [&table]), loss)
    });
    assert!(plan.arena_bytes < 2048 * 50_257 * BF16.size() * 11 / 10);
    assert_outline(
        &plan,
        expect![[r#"
            kernel 1x2048, 2 instructions -> i64
            kernel 1x131072, 2 instructions -> bf16
            kernel 1x2048, 8 instructions -> f32/row f32/row
            kernel 1x2048, 7 instructions -> i32
            matmul 1 of bf16 2048x64 * 64x50257ᵀ -> bf16, pitches 64 64 50304, into loss and gradient
            kernel 1x2048, 9 instructions -> bool f32 f32
            kernel 1x2048, 7 instructions -> f32/row
            matmul 1 of bf16 2048x50257 * 50257x64 -> f32, pitches 50304 64 64
            kernel 1x131072, 3 instructions -> bf16
            kernel 1x131072, 1 instructions -> f32
            kernel 1x131072, 3 instructions -> bf16
            matmul 1 of bf16 50257x2048ᵀ * 2048x64 -> bf16, pitches 50304 64 64
            kernel 1x3216448, 1 instructions -> f32
            index-add 2048 rows to 50257x64
            arena: 213281024 bytes
        "#]],
    );
}

fn packed_attention(dtype: DType) -> PlanReport {
    let device = dry_run();
    let (packed, slopes) =
        (weight(&[2, 128, 12, 64], dtype, &device), stored(&[2, 128, 4, 64], dtype, &device));
    plan(&device, || {
        let qkv =
            Vec::from_iter(packed.tensor().chunk(3, 2).iter().map(|part| part.transpose(1, 2)));
        let output = qkv[0].attention(&qkv[1], &qkv[2], &AttentionOptions::new().causal(true));
        gradients_of(&(output.transpose(1, 2) * &slopes), [&packed])
    })
}

#[test]
fn attention_reads_and_writes_packed_heads_in_place() {
    assert_outline(
        &packed_attention(BF16),
        expect![[r#"
            attention 2 of bf16 4/4 heads of 64, 128x128, causal
            kernel 1x65536, 3 instructions -> bf16
            attention gradient 2 of bf16 4/4 heads of 64, 128x128, causal
            arena: 278528 bytes
        "#]],
    );
}

#[test]
fn attention_that_the_device_declines_is_expanded_and_says_why() {
    let plan = packed_attention(F32);
    assert_eq!((plan.attentions, plan.attention_grads), (0, 0));
    expect![[r#"
        [
            "attention computes the whole matrix of scores: fused attention on CUDA needs bf16 or f16, not f32",
        ]
    "#]]
    .assert_debug_eq(&plan.fallbacks);
}
