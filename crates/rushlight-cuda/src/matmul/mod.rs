//! Matrix products: by cuBLASLt, or by a plain kernel where that has no algorithm.

mod cublas;
mod fused;
mod split;
mod tune;

use std::fmt::Write;

use rushlight_ir::plan::{Matmul, Matrix};
use rushlight_ir::{Error, Result, graph};

use crate::driver::{Address, Stream};
use crate::kernels::Source;
use crate::run::Resolve;

use cublas::Call;
pub(crate) use cublas::{Cublas, CublasLibrary};
pub(crate) use fused::{queue_fused, queue_loss};
#[cfg(test)]
pub(crate) use tune::sources as tuning_kernels;
pub(crate) use tune::{Bench, Tuner};

/// The compute capability from which tensor cores take 8-bit floats.
pub(crate) const FIRST_WITH_FP8: (u32, u32) = (8, 9);
const FALLBACK_TILE: usize = 16;
/// The multiply-adds from which the plain kernel is slow enough to tell the user.
const NOTICEABLE_WORK: usize = 1 << 28;

/// Room for partial sums where a long sum is split, up to what NVIDIA recommends for any GPU.
pub(crate) fn workspace_bytes(matmul: &Matmul) -> usize {
    let partial_sums = (matmul.batch * matmul.m * matmul.n).saturating_mul(32 * size_of::<f32>());
    partial_sums.clamp(1 << 20, 32 << 20).next_power_of_two()
}

/// The addresses of a, b, the bias, the addend, the output and the scales. What is absent is 0.
pub(crate) fn addresses(matmul: &Matmul, resolve: Resolve) -> [Address; 7] {
    let Matmul { a, b, bias, addend, output, scales, .. } = *matmul;
    let [a_scale, b_scale] = scales.map_or([None; 2], |scales| scales.map(Some));
    let addend = addend.map(|addend| addend.place);
    [Some(a.place), Some(b.place), bias, addend, Some(output.place), a_scale, b_scale]
        .map(|place| place.map_or(0, resolve))
}

/// A matmul as calls to cuBLASLt.
pub(crate) struct LibraryMatmul(Vec<Call>);

impl LibraryMatmul {
    /// Fails where cuBLASLt has no algorithm.
    pub fn new(matmul: &Matmul, cublas: &Cublas) -> Result<LibraryMatmul> {
        let workspace = workspace_bytes(matmul);
        let calls = split::parts(matmul).into_iter().map(|part| Call::new(cublas, part, workspace));
        calls.collect::<Result<_>>().map(LibraryMatmul)
    }

    pub fn tune(&mut self, tuner: &Tuner, bench: &Bench<'_>) -> Result<()> {
        self.0.iter_mut().try_for_each(|call| tuner.tune(call, bench))
    }

    /// # Safety
    /// The matrices and the workspace must be allocated until the calls have run.
    pub unsafe fn queue(
        &self,
        resolve: Resolve,
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.0.iter().try_for_each(|call| unsafe {
            call.queue_with(&call.choice, addresses(&call.matmul, resolve), workspace, stream)
        })
    }
}

/// The plain kernel for a matmul that cuBLASLt declined. Its parameters are [`addresses`].
pub(crate) fn fallback(matmul: &Matmul, reason: &Error, source: graph::Source) -> Source {
    let Matmul { batch, m, n, k, input_dtype, output_dtype, .. } = *matmul;
    let noticeable = (batch * m * n).saturating_mul(k) >= NOTICEABLE_WORK;
    let level = if noticeable { log::Level::Warn } else { log::Level::Debug };
    log::log!(level, "the {m}x{k} by {k}x{n} matmul of {source} uses a slow kernel: {reason}");

    let mut code = format!(
        "#define Input {input_dtype}\n#define Output {output_dtype}\n\
         constexpr long long BATCH = {batch}, M = {m}, N = {n}, K = {k}, TILE = {FALLBACK_TILE};\n"
    );
    let addend = matmul.addend.unwrap_or(matmul.output);
    let matrices =
        [("A", matmul.a), ("B", matmul.b), ("ADDEND", addend), ("OUTPUT", matmul.output)];
    for (name, Matrix { transposed, pitch, batch_stride, .. }) in matrices {
        let (down, across) = if transposed { (1, pitch) } else { (pitch, 1) };
        let position = format!("(i) * {batch_stride}LL + (r) * {down}LL + (c) * {across}LL");
        let _ = writeln!(code, "#define AT_{name}(i, r, c) ({position})");
    }
    code += include_str!("fallback.cu");
    let tiles = batch * m.div_ceil(FALLBACK_TILE) * n.div_ceil(FALLBACK_TILE);
    Source {
        name: "matmul".into(),
        code,
        grid: [tiles.min(1 << 20) as u32, 1, 1],
        block: [FALLBACK_TILE as u32, FALLBACK_TILE as u32, 1],
        shared_bytes: 0,
    }
}
