//! Measures what the host spends on a training step whose plan is cached.
//!
//! The device runs nothing, so the time is that of recording, differentiating and looking up.
//!
//! ```text
//! cargo run --release -p rushlight --example recording_cost
//! ```

use std::time::{Duration, Instant};

use rushlight::prelude::*;
use rushlight::{Result, testing};

const LAYERS: usize = 12;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const VOCABULARY: usize = 50_257;
const TOKENS: [usize; 2] = [8, 1024];
const STEPS: usize = 1000;

#[derive(Module)]
struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    mix: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(device: &Device) -> Result<Block> {
        Ok(Block {
            norms: [LayerNorm::new(WIDTH, device)?, LayerNorm::new(WIDTH, device)?],
            qkv: Linear::new(WIDTH, 3 * WIDTH, device)?,
            mix: Linear::new(WIDTH, WIDTH, device)?,
            up: Linear::new(WIDTH, 4 * WIDTH, device)?,
            down: Linear::new(4 * WIDTH, WIDTH, device)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let packed = self.qkv.forward(&self.norms[0].forward(x));
        let heads = packed.reshape([x.size(0), x.size(1), 3 * HEADS, WIDTH / HEADS]);
        let qkv: Vec<Tensor> = heads.chunk(3, 2).iter().map(|part| part.transpose(1, 2)).collect();
        let attended = qkv[0].attention(&qkv[1], &qkv[2], &AttentionOptions::new().causal(true));
        let x = x + self.mix.forward(&attended.transpose(1, 2).flatten(2, 3));
        &x + self.down.forward(&self.up.forward(&self.norms[1].forward(&x)).gelu_tanh())
    }
}

#[derive(Module)]
struct Transformer {
    table: Embedding,
    blocks: Vec<Block>,
}

impl Transformer {
    fn loss(&self, ids: &Tensor) -> Tensor {
        let hidden = self.blocks.iter().fold(self.table.forward(ids), |x, block| block.forward(&x));
        hidden.linear(&self.table.weight().tensor(), None).cross_entropy(ids)
    }
}

fn main() -> Result<()> {
    let device = testing::dry_run();
    let model = Transformer {
        table: Embedding::new(VOCABULARY, WIDTH, &device)?,
        blocks: (0..LAYERS).map(|_| Block::new(&device)).collect::<Result<_>>()?,
    };
    let mut optimizer = AdamW::new(&model)?.clip(1.0);
    let mut times = Vec::new();
    for _ in 0..STEPS {
        let ids = Tensor::from_vec(vec![0i64; TOKENS.iter().product()], TOKENS, &device);
        let start = Instant::now();
        device.step(|| {
            let loss = autocast(DType::BF16, || model.loss(&ids));
            optimizer.step(loss.backward());
            loss
        })?;
        times.push(start.elapsed());
    }
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    let first = milliseconds(times[0]);
    times.sort();
    let nodes = testing::last_plan(&device).nodes;
    println!("{nodes} nodes, {} plans compiled", device.stats().plan_misses());
    println!("first step: {first:.0} ms");
    // On a busy machine, the median includes the time of other programs.
    for (name, rank) in [("median", STEPS / 2), ("tenth percentile", STEPS / 10)] {
        let time = milliseconds(times[rank]);
        println!("{name}: {time:.2} ms, or {:.2} ms per 3,000 nodes", time * 3e3 / nodes as f64);
    }
    Ok(())
}
