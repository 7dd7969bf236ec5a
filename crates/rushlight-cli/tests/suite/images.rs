use std::fs;

use rushlight_models::testing::{save_png, save_tiny_resnet, save_tiny_vit};
use serde_json::Value;

use crate::Sandbox;
use crate::tasks::assert_resumes_exactly;

const TRAIN: &str = "train --model resnet --data photos --out run --batch 4 --device cpu";

/// Four blue images and five red ones, so that an epoch ends with a lone one.
fn with_photos() -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_resnet(&sandbox.path("resnet"));
    for (class, channel, count) in [("blue", 2, 4), ("red", 0, 5)] {
        fs::create_dir_all(sandbox.path("photos").join(class)).unwrap();
        for number in 0..count {
            save_png(
                &sandbox.path(&format!("photos/{class}/{number}.png")),
                36 + number,
                40,
                |x, y| {
                    let mut pixel = [(x * y + number) as u8 % 64; 3];
                    pixel[channel] = 220;
                    pixel
                },
            );
        }
    }
    sandbox.write("photos/red/.DS_Store", "\0");
    sandbox.write("photos/notes.txt", "stray");
    sandbox
}

#[test]
fn an_image_classifier_learns_its_folders_and_predicts_in_sorted_order() {
    let sandbox = with_photos();
    let command = format!("{TRAIN} --steps 30 --lr 0.01 --save-every 28 --val-data photos");
    assert!(sandbox.run(&command).succeeds().stdout.contains("images/s"));
    let last = sandbox.metrics().pop().unwrap();
    assert_eq!(last["val_accuracy"], 1.0);
    assert_resumes_exactly(&sandbox, &command);

    let flags = "--model run/model --data photos --device cpu";
    let scored = sandbox.run(&format!("eval {flags} --json")).json();
    assert_eq!(scored["examples"], 9);
    assert!((scored["loss"].as_f64().unwrap() - last["val_loss"].as_f64().unwrap()).abs() < 1e-4);
    let predicted = sandbox.run(&format!("predict {flags}")).succeeds().stdout;
    let lines: Vec<Value> = predicted.lines().map(|line| line.parse().unwrap()).collect();
    let [labels, paths] = ["label", "path"]
        .map(|key| Vec::from_iter(lines.iter().map(|line| line[key].as_str().unwrap())));
    assert_eq!(labels, [&["blue"; 4][..], &["red"; 5]].concat());
    assert!(paths.is_sorted() && paths[8].ends_with("4.png"), "{paths:?}");
}

#[test]
fn a_resnet_has_its_own_rate_unless_its_run_began_with_another() {
    let rate = |flags: &[&str]| {
        let sandbox = with_photos();
        save_tiny_vit(&sandbox.path("vit"));
        for flags in flags {
            let common = "--data photos --out run --steps 1 --warmup 0 --device cpu";
            sandbox.run(&format!("train {common} {flags}")).succeeds();
        }
        sandbox.metrics().pop().unwrap()["lr"].as_f64().unwrap()
    };
    assert_eq!(rate(&["--model resnet"]), 5e-4);
    assert_eq!(rate(&["--model vit"]), 1e-4);
    assert_eq!(rate(&["--model resnet --lr 1e-4", "--model resnet --resume"]), 1e-4);
}

#[test]
fn broken_and_misplaced_images_are_named_before_the_first_step() {
    let sandbox = with_photos();
    let whole = sandbox.read("photos/red/4.png");
    sandbox.write("photos/red/4.png", &whole[..whole.len() / 2]);
    sandbox.write("photos/blue/empty.jpg", "");
    sandbox.run(TRAIN).fails(&["2 of 10 images", "empty.jpg", "4.png"]);
    sandbox.run("predict --model resnet --data photos --device cpu").fails(&["2 of 10 images"]);
    sandbox.write("photos/loose.png", whole);
    sandbox.run(TRAIN).fails(&["loose.png is in no class's folder"]);
    sandbox.run(&TRAIN.replace("photos", "data.txt")).fails(&["data.txt holds no images"]);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn sharding_changes_nothing_although_an_epoch_ends_with_a_rank_that_has_no_image() {
    let [whole, sharded] = ["", " --shard-weights"].map(|flag| {
        let sandbox = with_photos();
        sandbox.run(&format!("{TRAIN},cpu --steps 4 --val-data photos{flag}")).succeeds();
        [sandbox.curve("loss"), sandbox.curve("val_loss")[3..].to_vec()].concat()
    });
    crate::assert_close(&sharded, &whole, 1e-3);
}

#[test]
fn a_run_that_would_learn_the_wrong_thing_is_refused() {
    let sandbox = with_photos();
    sandbox.run(&format!("{TRAIN},cpu,cpu")).fails(&["batch norm", "--batch to 6"]);
    fs::create_dir(sandbox.path("photos/green")).unwrap();
    sandbox.write("photos/green/1.HEIC", "");
    sandbox.run(TRAIN).fails(&["green", "convert its images"]);
    fs::remove_dir_all(sandbox.path("photos/green")).unwrap();
    for (class, part) in [("photos/red", "photos/train"), ("photos/blue", "photos/val")] {
        fs::rename(sandbox.path(class), sandbox.path(part)).unwrap();
    }
    sandbox.run(TRAIN).fails(&["train/0.png is in no class's folder"]);
}

#[test]
fn the_benchmark_counts_images() {
    let command = "bench train --model resnet --batch 2 --warmup 1 --steps 1 --device cpu --json";
    let report = with_photos().run(command).json();
    let [rate, time] = ["items_per_s", "step_ms"].map(|key| report[key].as_f64().unwrap());
    assert!(report["seq"].is_null() && (rate - 2e3 / time).abs() < 0.1 + rate / 100.0, "{report}");
}

#[test]
fn accumulation_leaves_batch_norms_statistics_to_the_real_batches() {
    let [single, accumulated] = [1, 2].map(|count| {
        let sandbox = with_photos();
        let flags = "--epochs 1 --lr 0 --no-shuffle --val-fraction 0";
        sandbox.run(&format!("{TRAIN} {flags} --accumulate {count}")).succeeds();
        sandbox.read("run/model/model.safetensors")
    });
    assert!(single == accumulated);
}

#[test]
fn crops_and_flips_follow_the_seed_and_can_be_turned_off() {
    let sandbox = with_photos();
    // At this rate, and with all images in each step, only their changes move the loss.
    let losses = |flags| {
        let command = TRAIN.replace("--batch 4", "--batch 9 --lr 0 --no-shuffle --val-fraction 0");
        sandbox.run(&format!("{command} --steps 2 {flags}")).succeeds();
        let losses = Vec::from_iter(sandbox.metrics().iter().map(|line| line["loss"].clone()));
        fs::remove_dir_all(sandbox.path("run")).unwrap();
        losses
    };
    let [first, again, other, plain] =
        ["--seed 1", "--seed 1", "--seed 2", "--no-augment"].map(losses);
    assert!(first == again && first != other && first[0] != first[1], "{first:?} {other:?}");
    assert!(plain[0] == plain[1] && plain[0] != first[0], "{plain:?}");
}
