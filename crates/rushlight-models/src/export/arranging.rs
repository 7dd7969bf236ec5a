//! The shapes and the values that llama.cpp wants parameters in.

use rushlight::{DType, Tensor};
use rushlight_gguf::TensorInfo;

use super::GgufLayout;
use crate::layers::DeltaNetSettings;

/// The shape of the tensor `name`, which is one of so many `parts` of a parameter of this `shape`.
pub(super) fn shape_of(name: &str, mut shape: Vec<usize>, parts: usize) -> Vec<usize> {
    match shape[..] {
        _ if parts > 1 => shape[1] /= parts,
        [channels, 1, taps] if name.contains("conv") => return vec![channels, taps],
        [1, width] if name.contains("ffn_gate_inp_shexp") => return vec![width],
        _ => {}
    }
    shape
}

/// The gates of experts, and what they gate.
pub(super) fn halves(value: &Tensor, layout: &GgufLayout) -> Vec<Tensor> {
    if layout.alternates_gates {
        value.unflatten(1, [value.size(1) / 2, 2]).chunk(2, 2)
    } else {
        value.chunk(2, 1)
    }
}

/// A parameter's `value` as llama.cpp computes with it.
pub(super) fn arranged(
    value: Tensor,
    TensorInfo { name, shape, .. }: &TensorInfo,
    layout: &GgufLayout,
) -> Tensor {
    let mut value = value.reshape(&shape[..]);
    if let Some(size) = layout.interleaved_heads
        && (name.contains(".attn_q.") || name.contains(".attn_k."))
    {
        let halves = value.reshape([shape[0] / size, 2, size / 2, value.numel() / shape[0]]);
        value = halves.transpose(1, 2).reshape(&shape[..]);
    }
    if let Some((settings, own)) = layout.delta_net.zip(name.split('.').nth(2)) {
        value = of_delta_net(value, own, settings);
    }
    if layout.norms_add_one && name.ends_with("norm.weight") && !name.contains("ssm_") {
        value = value.to(DType::F32) + 1.0;
    }
    if let Some(factor) = layout.query_factor
        && name.contains(".attn_q_norm.")
    {
        value = value.to(DType::F32) * f64::from(factor);
    }
    value
}

/// llama.cpp repeats the heads of the keys as a whole, so the heads that share one do not lie side by side.
fn of_delta_net(value: Tensor, name: &str, settings: DeltaNetSettings) -> Tensor {
    let DeltaNetSettings { key_heads, heads, .. } = settings;
    let reordered = |all: &Tensor, axis: usize| {
        let by_heads = all.unflatten(axis, [key_heads, heads / key_heads, all.size(axis) / heads]);
        by_heads.transpose(axis, axis + 1).reshape(all.shape())
    };
    match name {
        "attn_qkv" | "ssm_conv1d" => {
            let mut parts = value.split(&settings.widths(), 0);
            parts[2] = reordered(&parts[2], 0);
            Tensor::cat(&parts, 0)
        }
        "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt" => reordered(&value, 0),
        "ssm_a" => -reordered(&value, 0).to(DType::F32).exp(),
        "ssm_out" => reordered(&value, 1),
        _ => value,
    }
}
