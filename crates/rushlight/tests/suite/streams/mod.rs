//! Streams, events, timers and the profiler.

mod events;
mod ordering;
mod profiler;
mod timer;
#[cfg(feature = "wgpu")]
mod wgpu;

use rushlight::prelude::*;

/// Ones that keep a GPU busy for tens of milliseconds, and any other device for a moment.
fn slow_ones(device: &Device) -> Tensor {
    let (size, rounds) = if is_cuda(device) { (4096, 16) } else { (16, 2) };
    let ones = Tensor::ones([size, size], DType::F32, device);
    (0..rounds).fold(ones.clone(), |x, _| x.matmul(&ones) / size as f64)
}

fn is_cuda(device: &Device) -> bool {
    device.info().backend() == "cuda"
}

fn plans_run(device: &Device) -> u64 {
    device.stats().plan_hits() + device.stats().plan_misses()
}
