use std::time::Duration;
use std::{fs, thread};

use rushlight_models::testing::edit_json;
use serde_json::json;

use crate::stored_runs::copy_folder;
use crate::{Sandbox, TRAIN};

/// Shuffled and with dropout. An epoch has five steps, of which the last is short.
fn train(flags: &str) -> String {
    format!("{TRAIN} --accumulate 2 --seq 8 --lr 0.01 --eval-every 4 --no-sample {flags}")
}

fn checkpoint(step: usize) -> String {
    format!("step-{step:08}.safetensors")
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one() {
    for dtype in ["f32", "bf16"] {
        let command = train(&format!("--steps 40 --dtype {dtype}"));
        let unbroken = Sandbox::new();
        unbroken.run(&command).succeeds();

        let (broken, command) = (Sandbox::new(), format!("{command} --save-every 2 --resume"));
        let mut seed = 1u64;
        for steps in [0, 1, 2, 6, 11, 16, 23, 30, 38, 40] {
            let running = broken.start_until(&command, steps);
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            thread::sleep(Duration::from_micros((seed >> 32) % 5000));
            drop(running);
        }
        broken.run(&command).succeeds();
        assert_eq!(broken.metrics(), unbroken.metrics(), "{dtype}");
        assert!(broken.result() == unbroken.result(), "{dtype}");
        assert_eq!(
            broken.list("run"),
            [
                ".model-files",
                ".rushlight.lock",
                "checkpoints",
                "metrics.jsonl",
                "model",
                "report.html",
                "run.json",
                "summary.json",
                "tensorboard"
            ]
        );
    }
}

#[test]
fn any_checkpoint_leads_to_the_same_end_and_a_damaged_one_is_passed_over() {
    let (sandbox, command) =
        (Sandbox::new(), train("--epochs 3 --save-every 1 --keep 11 --resume"));
    sandbox.run(&command).succeeds();
    assert_eq!(sandbox.list("run/checkpoints"), (5..=15).map(checkpoint).collect::<Vec<_>>());
    let expected = sandbox.result();

    // In the middle of an epoch, and at the end of one.
    for step in [7, 5] {
        for later in step + 2..=15 {
            fs::remove_file(sandbox.path("run/checkpoints").join(checkpoint(later))).unwrap();
        }
        let next = format!("run/checkpoints/{}", checkpoint(step + 1));
        sandbox.write(&next, &sandbox.read(&next)[..5000]);
        fs::remove_dir_all(sandbox.path("run/model")).unwrap();
        let ran = sandbox.run(&command).succeeds();
        assert!(
            ran.stderr.contains("damaged")
                && ran.stderr.contains(&format!("resuming after step {step}")),
            "{ran:?}"
        );
        assert!(sandbox.result() == expected, "from step {step}");
    }
}

#[test]
fn resuming_a_finished_run_only_completes_its_model() {
    let (sandbox, command) = (Sandbox::new(), train("--steps 3 --resume"));
    sandbox.run(&command).succeeds();
    let expected = sandbox.result();
    sandbox.write("run/model/README.md", "mine");
    sandbox.write("run/model/tokenizer_config.json", "{}");
    assert!(sandbox.run(&command).succeeds().stdout.contains("already taken its 3 steps"));
    assert_eq!(sandbox.read("run/model/tokenizer_config.json"), b"{}");
    assert!(sandbox.result() == expected && sandbox.path("run/model/README.md").exists());

    sandbox.write("run/model/model.safetensors", "torn");
    sandbox.run(&command).succeeds();
    assert!(sandbox.result() == expected && sandbox.path("run/model/README.md").exists());
}

#[test]
fn another_run_is_refused_by_its_difference_and_changes_nothing() {
    let (sandbox, command) = (Sandbox::new(), train("--steps 3 --resume"));
    sandbox.run(&command).succeeds();
    let expected = sandbox.result();
    copy_folder(&sandbox.path("run/model"), &sandbox.path("tuned"));
    for (changed, difference) in [
        (command.replace("0.01", "0.02"), "lr was 0.01 and is now 0.02"),
        (command.replace("--batch 2", "--batch 3"), "batch times accumulate was 4 and is now 6"),
        (command.replace("--steps 3", "--steps 2"), "raise --steps"),
        (command.replace("tiny", "tuned"), "weights_checksum"),
        (format!("{command} --seed 1"), "seed was 0 and is now 1"),
        (format!("{command} --no-shuffle"), "shuffle"),
        (format!("{command} --dropout 0"), "dropout"),
        (format!("{command} --schedule linear"), "schedule"),
        (format!("{command} --val-fraction 0.5"), "val_fraction"),
    ] {
        sandbox.run(&changed).fails(&[difference]);
    }
    let text = String::from_utf8(sandbox.read("data.txt")).unwrap();
    sandbox.write("data.txt", text.replacen("fox", "cat", 1));
    sandbox.run(&command).fails(&["data", "training.checksum"]);
    edit_json(&sandbox.path("tiny/config.json"), json!({"n_head": 4}));
    sandbox.run(&command).fails(&["n_head was 2 and is now 4"]);
    assert!(sandbox.result() == expected);
}

#[test]
fn a_run_goes_on_in_smaller_batches_of_the_same_rows() {
    let sandbox = Sandbox::new();
    sandbox.run(&train("--steps 2")).succeeds();
    let smaller =
        train("--steps 3 --resume").replace("batch 2", "batch 1").replace("ate 2", "ate 4");
    assert!(sandbox.run(&smaller).succeeds().stderr.contains("batch was 2 and is now 1"));
}

#[test]
fn the_length_and_the_dtype_may_change_with_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.run(&train("--steps 3")).succeeds();
    let (first, [_, weights]) = (sandbox.metrics(), sandbox.result());
    let ran = sandbox.run(&train("--steps 22 --dtype bf16 --save-every 7 --resume")).succeeds();
    for phrase in ["no longer bit-exact", "steps was 3 and is now 22", "dtype"] {
        assert!(ran.stderr.contains(phrase), "{ran:?}");
    }
    let metrics = sandbox.metrics();
    assert!(metrics.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=22));
    assert_eq!(metrics[..3], first);
    assert!(sandbox.result()[1] != weights);
    assert_eq!(sandbox.list("run/checkpoints"), [21, 22].map(checkpoint));

    // Shortened to a step that was not evaluated, the run still ends with an evaluation.
    fs::remove_file(sandbox.path("run/checkpoints").join(checkpoint(22))).unwrap();
    sandbox.run(&train("--steps 21 --resume")).succeeds();
    assert_eq!(sandbox.metrics().len(), 21);
    assert!(sandbox.metrics()[20]["val_loss"].is_number());
}

#[test]
fn a_folder_is_locked_for_as_long_as_its_owner_lives() {
    let (sandbox, command) = (Sandbox::new(), train("--steps 1000000 --resume"));
    let owner = sandbox.start_until(&command, 1);
    sandbox.run(&command).fails(&["run is in use by another run"]);
    drop(owner);
    sandbox.run(&train("--steps 1 --resume")).succeeds();
    assert_eq!(sandbox.metrics().len(), 1);
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_an_error_that_costs_nothing() {
    let (sandbox, command) = (Sandbox::new(), train("--steps 6 --save-every 2 --keep 1 --resume"));
    sandbox.run(&train("--steps 2")).succeeds();
    let obstacle = sandbox.path("run/checkpoints").join(checkpoint(4) + ".partial");
    fs::create_dir(&obstacle).unwrap();
    sandbox.run(&command).fails(&[&checkpoint(4)]);
    fs::remove_dir(obstacle).unwrap();
    assert!(sandbox.run(&command).succeeds().stderr.contains("resuming after step 2"));
    assert_eq!(sandbox.metrics().len(), 6);
}

#[test]
fn a_save_that_fails_in_the_background_stops_the_run_before_the_next_one() {
    let sandbox = Sandbox::new();
    sandbox.run(&train("--steps 1")).succeeds();
    fs::create_dir(sandbox.path("run/checkpoints").join(checkpoint(200) + ".partial")).unwrap();
    sandbox.run(&train("--steps 1000 --save-every 200 --resume")).fails(&[&checkpoint(200)]);
    assert!((200..400).contains(&sandbox.metrics().len()));
}

#[test]
fn a_run_whose_checkpoints_were_deleted_is_taken_for_no_other() {
    let (sandbox, command) = (Sandbox::new(), train("--steps 3 --resume"));
    sandbox.run(&command).succeeds();
    let expected = sandbox.result();
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.write("other.txt", "pack my box with five dozen liquor jugs\n".repeat(4));
    let other_data = command.replace("data.txt", "other.txt");
    sandbox.run(&other_data).fails(&["run.json is of another run", "training.checksum"]);
    sandbox.run(&command.replace("0.01", "0.02")).fails(&["lr was 0.01 and is now 0.02"]);
    for same in [&command, "train --out run --resume --device cpu"] {
        let ran = sandbox.run(same).succeeds();
        assert!(ran.stdout.contains("already taken") && !ran.stderr.contains("warning"), "{ran:?}");
    }

    // Without a model there are still the metrics to lose.
    fs::rename(sandbox.path("run/model"), sandbox.path("moved")).unwrap();
    sandbox.run(&other_data).fails(&["training.checksum"]);
    fs::rename(sandbox.path("moved"), sandbox.path("run/model")).unwrap();

    edit_json(&sandbox.path("run/run.json"), json!({"version": 3}));
    sandbox.run(&command).fails(&["run.json", "version 3", "upgrade Rushlight"]);
    // As a folder of version 1 is, of which nothing can be compared.
    fs::remove_file(sandbox.path("run/run.json")).unwrap();
    sandbox.run(&other_data).fails(&["already holds a model, and no checkpoint"]);
    assert!(sandbox.result() == expected);
}
