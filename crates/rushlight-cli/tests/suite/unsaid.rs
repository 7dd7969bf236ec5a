//! What a resume leaves unsaid, or says in other words.

use std::fs;

use rushlight::Device;
use rushlight::checkpoint::Checkpoints;
use rushlight_models::ModelFiles;
use rushlight_train::{Ended, TrainSettings, train};
use serde_json::json;

use crate::bad_input::assert_wrong_usage;
use crate::{Ran, Sandbox, TRAIN};

const BARE: &str = "train --out run --resume --device cpu --no-sample";
const UNUSUAL: &str = "--accumulate 2 --seq 8 --lr 0.02 --schedule linear --warmup 0.5 --seed 7 \
                       --weight-decay 0.3 --clip 0.1 --dropout 0.2 --dtype bf16 --eval-every 3";

/// A run of four steps that is saved after each, with its result.
fn finished(command: &str) -> (Sandbox, [Vec<u8>; 2]) {
    let sandbox = Sandbox::new();
    sandbox.write("held.txt", "pack my box with five dozen liquor jugs");
    sandbox.write("two.csv", format!("a,b\n{}", "one two three four,five six seven\n".repeat(9)));
    sandbox.run(&format!("{command} --save-every 1 --keep 9 --no-sample")).succeeds();
    let result = sandbox.result();
    (sandbox, result)
}

fn rewind_to_step_2(sandbox: &Sandbox) {
    for name in &sandbox.list("run/checkpoints")[2..] {
        fs::remove_file(sandbox.path("run/checkpoints").join(name)).unwrap();
    }
    fs::remove_dir_all(sandbox.path("run/model")).unwrap();
}

#[track_caller]
fn assert_goes_on(sandbox: &Sandbox, command: &str, expected: &[Vec<u8>; 2]) {
    rewind_to_step_2(sandbox);
    let ran = sandbox.run(command).succeeds();
    assert!(ran.stderr.contains("after step 2") && !ran.stderr.contains("bit-exact"), "{ran:?}");
    assert!(sandbox.result() == *expected, "{command}");
}

#[test]
fn the_folder_alone_is_enough_to_resume() {
    let table = TRAIN.replace("data.txt", "two.csv");
    for command in [
        format!("{TRAIN} --steps 4 {UNUSUAL} --val-data held.txt"),
        format!("{TRAIN} --epochs 2 --val-fraction 0.4 --no-shuffle --from-scratch --warmup 1"),
        format!("{table} --steps 4 --seq 8 --text-column b --ignore a --val-fraction 0"),
        format!("{TRAIN} --steps 4 --lora 2 --lora-alpha 7 --lora-dropout 0.1 --lora-targets c_fc"),
    ] {
        let (sandbox, expected) = finished(&command);
        let kept = sandbox.list("run/checkpoints");
        assert_goes_on(&sandbox, BARE, &expected);
        assert_eq!(sandbox.list("run/checkpoints"), kept);
    }
}

#[test]
fn all_ranks_learn_the_settings() {
    let ranks = |command: &str| command.replace("cpu", "cpu,cpu");
    let (sandbox, expected) = finished(&ranks(&format!("{TRAIN} --steps 4 {UNUSUAL}")));
    assert_goes_on(&sandbox, &ranks(BARE), &expected);
}

#[test]
fn the_library_takes_what_its_settings_leave_at_their_defaults() {
    let (sandbox, expected) = finished(&format!("{TRAIN} --steps 4 {UNUSUAL}"));
    rewind_to_step_2(&sandbox);
    let mut settings = TrainSettings::default();
    (settings.out, settings.resume) = (Some(sandbox.path("run")), true);
    let model = ModelFiles::folder(sandbox.path("tiny")).unwrap();
    let ended = train(&model, &settings, &Device::cpu().unwrap(), |_| {}).unwrap();
    assert!(matches!(ended, Ended::Finished(_)) && sandbox.result() == expected);
}

#[test]
fn the_stored_paths_hold_in_another_directory_and_a_lost_one_is_asked_for() {
    let (sandbox, _) = finished(&format!("{TRAIN} --steps 4"));
    let mut elsewhere = sandbox.command(&BARE.replace("run", "../run"));
    Ran::from(elsewhere.current_dir(sandbox.path("tiny"))).succeeds();
    fs::rename(sandbox.path("data.txt"), sandbox.path("moved.txt")).unwrap();
    sandbox.run(BARE).fails(&["data.txt, which is gone", "--data"]);
    sandbox.run(&format!("{BARE} --data moved.txt")).succeeds();
    sandbox.run(&BARE.replace("run", "none")).fails(&["holds no run", "--model and --data"]);
}

#[test]
fn a_default_that_is_spelled_out_is_the_same_run_and_the_other_way_round() {
    let plain = format!("{TRAIN} --steps 20 --lora 2");
    let spelled = |rest| {
        format!(
            "{plain} --val-fraction 0.05 --dropout 0.1 --lora-alpha 4 --lora-dropout 0 --task text \
             --lr 2e-4 --seq 32 --accumulate 1 --seed 0 --clip 1 --weight-decay 0.01 {rest}"
        )
    };
    let spellings = [
        plain.clone(),
        spelled("--warmup 1 --dtype f32 --lora-targets c_proj,mlp.c_fc,c_attn,c_attn"),
        spelled("--warmup 0.05 --dtype auto --lora-targets all-linear"),
    ];
    for first in &spellings[..2] {
        let sandbox = Sandbox::new();
        sandbox.run(&format!("{first} --no-sample")).succeeds();
        for again in &spellings {
            let ran = sandbox.run(&format!("{again} --resume --no-sample")).succeeds();
            assert!(!ran.stderr.contains("bit-exact"), "{ran:?}");
        }
    }
}

#[test]
fn a_default_that_is_said_and_was_not_the_runs_is_refused() {
    let lora = "--lora 2 --lora-alpha 7 --lora-dropout 0.1 --lora-targets c_fc";
    let (sandbox, expected) = finished(&format!("{TRAIN} --steps 4 {UNUSUAL} {lora}"));
    for (flags, difference) in [
        ("--seed 0", "seed was 7 and is now 0"),
        ("--accumulate 1", "batch times accumulate was 4 and is now 2"),
        ("--schedule cosine", "schedule was"),
        ("--warmup 0.05", "warmup"),
        ("--clip 1", "clip was 0.1"),
        ("--weight-decay 0.01", "weight_decay was 0.3"),
        ("--dropout 0.1", "dropout was 0.2"),
        ("--lora-alpha 4", "alpha was 7"),
        ("--lora 2 --lora-dropout 0", "lora.dropout was 0.1"),
        ("--lora 2 --lora-targets all-linear", "targets was"),
    ] {
        sandbox.run(&format!("{BARE} {flags}")).fails(&[difference]);
    }
    for same in ["--lora 2", "--lora-alpha 7"] {
        assert_goes_on(&sandbox, &format!("{BARE} {same}"), &expected);
    }
    let ran = sandbox.run(&format!("{BARE} --batch 4 --dtype auto --steps 5")).succeeds();
    assert!(ran.stderr.contains("batch was 2") && ran.stderr.contains("dtype was"), "{ran:?}");
}

#[test]
fn a_run_that_saved_nothing_lends_its_settings_only_to_a_command_without_data() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} --steps 5 --lr 1e30 --warmup 0")).fails(&["step 2"]);
    sandbox.run(BARE).fails(&["step 2 is not finite"]);
    sandbox.run(&format!("{TRAIN} --steps 2 --resume --no-sample")).succeeds();
    assert_eq!(sandbox.metrics()[0]["lr"], 1e-4);
}

#[test]
fn a_checkpoint_of_a_newer_trainer_or_of_another_program_is_refused() {
    for (settings, phrase) in
        [(json!({"version": 3}), "version 3"), (json!([1]), "not saved by this trainer")]
    {
        let sandbox = Sandbox::new();
        let folder = Checkpoints::new(sandbox.path("run/checkpoints"), &Device::cpu().unwrap());
        let mut checkpoints = folder.unwrap().settings(settings);
        checkpoints.save(1, &[], json!({})).and_then(|()| checkpoints.wait()).unwrap();
        sandbox.run(&format!("{TRAIN} --resume")).fails(&["step-00000001", phrase]);
    }
}

#[test]
fn a_warm_up_is_steps_or_a_share() {
    let [steps, share] =
        ["2", "0.5"].map(|it| finished(&format!("{TRAIN} --steps 4 --warmup {it}")));
    assert!(steps.1 == share.1);
    assert_eq!(share.0.metrics()[1]["lr"], 5e-5);
    for wrong in ["1.0", "1.5", "-1"] {
        assert_wrong_usage(
            &share.0.run(&format!("{TRAIN} --warmup {wrong}")),
            "a share of the run",
        );
    }
}

#[test]
fn loras_flags_are_never_dropped_for_want_of_a_rank() {
    let sandbox = Sandbox::new();
    assert_wrong_usage(&sandbox.run(&format!("{TRAIN} --lora-alpha 4")), "--lora <RANK>");
    sandbox.run(&format!("{TRAIN} --lora-alpha 4 --resume")).fails(&["need --lora"]);
}
