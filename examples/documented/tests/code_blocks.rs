//! Compiles each Rust block of `docs/`, among the values that its page takes as given.

#![allow(unused, non_local_definitions, reason = "the blocks are excerpts, and are not run")]

use std::ffi::c_void;
use std::fs::{self, File};

use rushlight::checkpoint::{Checkpoints, json};
use rushlight::comm::{Communicator, DataParallel, Launch, Options};
use rushlight::data::{DataLoader, Dataset, Rng, Sample};
use rushlight::nn::{Lora, StateDict};
use rushlight::prelude::*;
use rushlight::profile::{Profiler, Section, Timer};
use rushlight::{Kernel, Result, Stream, custom_gradient, wgpu};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Room, Row, Tokens};

type Outcome = Result<(), Box<dyn std::error::Error>>;

macro_rules! block {
    ($name:literal) => {
        include!(concat!(env!("OUT_DIR"), "/blocks/", $name))
    };
}

#[test]
fn every_block_is_compiled_here() {
    for block in fs::read_dir(concat!(env!("OUT_DIR"), "/blocks")).unwrap() {
        let call = format!("block!({:?})", block.unwrap().file_name());
        assert!(include_str!("code_blocks.rs").contains(&call), "{} lacks {call}", file!());
    }
}

#[derive(Module)]
struct Model {
    blocks: Vec<Linear>,
}

impl Model {
    fn loss(&self, batch: &Tensor) -> Tensor {
        let mut x = batch.clone();
        block!("library-extending-3");
        x.mean()
    }
}

struct Digits {
    images: Vec<Vec<f32>>,
    labels: Vec<i64>,
}

impl Digits {
    fn pixels(&self, index: usize, _is_mirrored: bool) -> Vec<f32> {
        self.images[index].clone()
    }
}

fn checkpoints(model: Model, optimizer: AdamW, mut loader: DataLoader<Digits>) -> Outcome {
    let (device, steps, data_hash) = (Device::cpu()?, 1000, "hash");
    let schedule = Schedule::cosine(3e-4, steps);
    block!("library-checkpoints-1");
    Ok(())
}

fn devices(
    gpu: wgpu::Device,
    queue: wgpu::Queue,
    window: impl wgpu::DisplayAndWindowHandle,
) -> Outcome {
    block!("library-devices-1");
    Ok(())
}

fn extending(x: Tensor, critic: Linear) {
    block!("library-extending-1");
    block!("library-extending-2");
    block!("library-extending-4");
}

fn images() -> Outcome {
    block!("library-images-1");
    Ok(())
}

fn loader(digits: Digits, device: Device) -> Outcome {
    block!("library-loader-1");
    Ok(())
}

fn ranks(
    model: Model,
    this_ranks_batches: Vec<Vec<f32>>,
    summed_loss: fn(&[f32]) -> Tensor,
) -> Outcome {
    block!("library-ranks-1");
    Ok(())
}

fn sharding(
    comm: Communicator,
    device: Device,
    this_ranks_rows: Tensor,
    rows_of_all_ranks: f64,
) -> Outcome {
    block!("library-ranks-2");
    Ok(())
}

fn models(device: Device) -> Outcome {
    block!("library-models-1");
    Ok(())
}

fn packed_rows(model: CausalLm, chats: Vec<Vec<(u32, bool)>>, device: Device) {
    block!("library-models-2");
}

fn modules(model: Model, batch: Tensor, device: Device, step: usize, steps: usize) -> Outcome {
    type Block = Linear;
    struct Config;
    block!("library-modules-1");
    block!("library-modules-2");
    block!("library-modules-3");
    Ok(())
}

fn profiling(model: Model, mut optimizer: AdamW, batch: Tensor, device: Device) -> Outcome {
    block!("library-profiling-1");
    block!("library-profiling-2");
    Ok(())
}

fn profiling_frames(
    mut timer: Timer,
    frame: u64,
    queue: wgpu::Queue,
    encoder: wgpu::CommandEncoder,
) -> Outcome {
    block!("library-profiling-3");
    Ok(())
}

fn streams(model: Model, judge: Linear, batch: Tensor, device: Device) -> Outcome {
    block!("library-streams-1");
    Ok(())
}

fn own_kernel(
    stream: Stream,
    x: Tensor,
    my_kernel: unsafe fn(u64, u64, usize, *mut c_void),
) -> Outcome {
    block!("library-streams-2");
    Ok(())
}
