//! Times causal attention on a GPU, over 16,384 tokens with a key head for every four query heads.
//! `benchmarks/speed/torch_attention.py` times the same work in PyTorch.
//!
//! ```text
//! cargo run --release -p rushlight --example attention -- [packed] [dropout] [f16]
//! ```
//!
//! `packed` lays the rows end to end and keeps them apart by ranges. The forward pass is credited
//! with two products over half of the scores, and the backward pass with five.

use std::error::Error;
use std::time::Duration;

use rushlight::prelude::*;
use rushlight::profile::Profiler;

const TOKENS: usize = 16_384;
/// The elements of all query heads of a token.
const WIDTH: usize = 4096;
const WARMUP_STEPS: usize = 3;
const TIMED_STEPS: usize = 20;

#[derive(Clone, Copy)]
struct Work {
    packed: bool,
    dropout: f64,
    dtype: DType,
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut work = Work { packed: false, dropout: 0.0, dtype: DType::BF16 };
    for word in std::env::args().skip(1) {
        match word.as_str() {
            "packed" => work.packed = true,
            "dropout" => work.dropout = 0.1,
            "f16" => work.dtype = DType::F16,
            _ => return Err(format!("{word:?} is none of packed, dropout and f16").into()),
        }
    }
    let device = Device::cuda(0)?;
    println!("TFLOP/s forward / backward in {} on {}", work.dtype, device.info().name());
    for size in [64, 128, 256] {
        for length in [256, 1024, 4096, 16_384] {
            let [forward, backward] = time(work, size, length, &device)?.map(|it| it.as_secs_f64());
            if backward == 0.0 {
                return Err(format!("this GPU has no fused attention in {}", work.dtype).into());
            }
            let product = (TOKENS * length * WIDTH) as f64 / 1e12;
            println!(
                "head {size}, rows of {length}: {:.0} / {:.0}, {:.3} ms together",
                2.0 * product / forward,
                5.0 * product / backward,
                (forward + backward) * 1e3,
            );
        }
    }
    Ok(())
}

/// The mean time of each pass.
fn time(
    work: Work,
    size: usize,
    length: usize,
    device: &Device,
) -> rushlight::Result<[Duration; 2]> {
    let (batch, positions) = if work.packed { (1, TOKENS) } else { (TOKENS / length, length) };
    let random = |heads| {
        Parameter::new(&Tensor::randn([batch, positions, heads, size], device).to(work.dtype))
    };
    let heads = WIDTH / size;
    let (q, k, v) = (random(heads)?, random(heads / 4)?, random(heads / 4)?);
    let mut options = AttentionOptions::new().causal(true).dropout(work.dropout);
    if work.packed {
        let starts = Vec::from_iter((0..TOKENS).map(|token| (token / length * length) as i32));
        let starts = Tensor::from_vec(starts, [TOKENS], device);
        options = options.ranges(&starts, &(&starts + length as i64));
    }
    let steps = |count| {
        (0..count).try_for_each(|_| {
            let step = || {
                let [queries, keys, values] = [&q, &k, &v].map(|it| it.tensor().transpose(1, 2));
                let output = queries.attention(&keys, &values, &options).transpose(1, 2);
                let gradients = output.square().sum().backward();
                [&q, &k, &v].map(|it| gradients.get(it).cloned())
            };
            device.step(step).map(drop)
        })
    };
    steps(WARMUP_STEPS)?;
    let profiler = Profiler::start(device)?;
    steps(TIMED_STEPS)?;
    let profile = profiler.finish()?;
    let backward = profile.time_of("attention gradient");
    Ok([profile.time_of("attention") - backward, backward].map(|time| time / TIMED_STEPS as u32))
}
