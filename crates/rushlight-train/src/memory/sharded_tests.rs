use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::thread;

use rushlight::comm::{self, Communicator, Options};
use rushlight::testing::{dry_run, unclaimed_plans};
use rushlight::{Device, Result};
use rushlight_models::ModelFiles;
use rushlight_models::testing::{edit_json, save_tiny_llama};
use serde_json::{Value, json};

use crate::{Bits, Event, MemoryPlan, TrainSettings, preview_among, train_among};

/// Steps of one row for each of the `ranks`, in windows of `seq` tokens.
fn windows(folder: &Path, ranks: usize, seq: usize) -> TrainSettings {
    fs::write(folder.join("data.txt"), "abcdefg ".repeat(ranks * seq / 2)).unwrap();
    let mut settings = TrainSettings::new(folder.join("data.txt"), folder.join("run"));
    (settings.conditions.batch, settings.shaping.seq) = (Some(ranks), Some(seq));
    (settings.conditions.steps, settings.val_fraction) = (Some(2), Some(0.0));
    settings
}

/// The plan for a Llama 3 of these `sizes`.
fn planned(
    sizes: Value,
    ranks: usize,
    seq: usize,
    set: impl Fn(&mut TrainSettings),
) -> Result<MemoryPlan> {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    save_tiny_llama(&model, json!({}));
    let common = json!({
        "vocab_size": 128_256, "num_key_value_heads": 8, "head_dim": 128,
        "tie_word_embeddings": false, "max_position_embeddings": 8192,
    });
    [common, sizes].into_iter().for_each(|it| edit_json(&model.join("config.json"), it));
    let (files, mut settings) =
        (ModelFiles::folder(model).unwrap(), windows(folder.path(), ranks, seq));
    set(&mut settings);
    let ranks = NonZeroUsize::new(ranks).unwrap();
    let plan = preview_among(ranks, &dry_run(), &files, &settings, 0, |_| {}).unwrap().1;
    plan.inspect(|plan| println!("{plan}"))
}

#[test]
fn all_weights_of_an_8b_model_fit_eight_cards_of_80_gb_only_if_sharded() {
    let sizes = json!({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32});
    let [whole, plan] = [false, true].map(|is_sharded| {
        planned(sizes.clone(), 8, 4096, |it| {
            (it.computing.memory, it.habits.shard_weights) = (Some(80.0), is_sharded)
        })
    });
    let (whole, plan) = (whole.unwrap_err().to_string(), plan.unwrap());
    assert!(whole.contains("--shard-weights, which would fit"), "{whole}");
    assert!(plan.device_bytes < 50_000_000_000 && plan.recomputed_blocks == 0, "{plan}");
    // Seven eighths of each weight come twice in bf16, and go once in f32.
    assert!((55e9..58e9).contains(&(plan.traffic_bytes as f64)), "{plan}");
}

#[test]
fn adapters_on_a_70b_model_in_four_bits_fit_two_cards_of_24_gb() {
    let sizes = json!({"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64});
    let plan = planned(sizes, 2, 1024, |it| {
        (it.fitting.lora, it.fitting.bits) = (Some(8), Some(Bits::Four));
        (it.computing.memory, it.habits.shard_weights) = (Some(24.0), true);
    })
    .unwrap();
    assert!(plan.device_bytes <= 24_000_000_000 && !plan.to_string().contains("% of"), "{plan}");
}

/// Each rank's plan and its peak, in a whole run.
fn peaks(files: &ModelFiles, settings: &TrainSettings, size: usize) -> Vec<(MemoryPlan, u64)> {
    let rank = |transport| -> Result<_> {
        let (device, mut found) = (Device::cpu()?, None);
        let comm = Communicator::new(transport, &device, Options::new())?;
        let note = |event: Event<'_>| {
            if let Event::Planned { plan } = event {
                found = Some(plan.clone());
            }
        };
        train_among(&comm, files, settings, note)?;
        assert_eq!(unclaimed_plans(&device), 0);
        Ok((found.unwrap(), device.stats().peak_bytes()))
    };
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(comm::threads(size).into_iter().map(|it| scope.spawn(|| rank(it))));
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
    })
}

#[test]
fn a_ranks_peak_in_a_whole_run_is_its_share_two_blocks_and_its_activations() {
    let (width, inner, blocks, seq) = (72, 250, 10, 8);
    let folder = tempfile::tempdir().unwrap();
    let sizes = json!({
        "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks,
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width / 2,
    });
    save_tiny_llama(&folder.path().join("model"), sizes);
    let files = ModelFiles::folder(folder.path().join("model")).unwrap();
    let weights = fs::metadata(folder.path().join("model/model.safetensors")).unwrap().len();
    let block = 4 * (4 * width * width + 3 * width * inner);
    let activations = 4 * blocks * seq * (8 * width + 3 * inner);
    for size in 2..=4 {
        let mut settings = windows(folder.path(), size, seq as usize);
        (settings.habits.shard_weights, settings.shaping.from_scratch) = (true, size == 3);
        settings.out = Some(folder.path().join(format!("run{size}")));
        // The weights, their gradients and two moments.
        let bound = 4 * weights / size as u64 + 2 * block + activations;
        for (plan, peak) in peaks(&files, &settings, size) {
            println!("{size} ranks: {peak} of {bound}");
            assert!(
                peak <= plan.device_bytes && peak < bound + bound * 15 / 100,
                "{peak} for {bound}"
            );
        }
    }
}
