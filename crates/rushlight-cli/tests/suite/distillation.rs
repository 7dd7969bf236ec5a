//! `--teacher`.

use std::fs;

use rushlight_models::testing::save_tiny_llama;
use serde_json::json;

use crate::answers::{with_llama, write};
use crate::{Sandbox, assert_close};

const TRAIN: &str = "train --model llama --data rows.jsonl --out run --batch 4 --lr 0.02 \
    --schedule constant --warmup 0 --max-tokens 2";

fn with_teacher() -> Sandbox {
    let sandbox = with_llama();
    // Its table has more rows than the student's, for tokens that neither has.
    save_tiny_llama(&sandbox.path("teacher"), json!({"hidden_size": 16, "vocab_size": 320}));
    write(
        &sandbox,
        (0..30)
            .map(|row| json!({"prompt": format!("q{row}"), "response": "abc".repeat(1 + row % 3)})),
    );
    sandbox
}

#[test]
fn a_student_comes_closer_to_its_teacher_and_is_saved_alone() {
    for flags in
        ["--device cpu", "--lora 4 --bits 4 --teacher-bits 4 --task completion --device cpu,cpu"]
    {
        let sandbox = with_teacher();
        let ran = sandbox
            .run(&format!("{TRAIN} --teacher teacher --val-data rows.jsonl --steps 8 {flags}"))
            .succeeds();
        assert!(
            ran.stderr.contains("(task: distill)") && ran.stdout.contains("Sample:"),
            "{ran:?}"
        );
        let summary = sandbox.summary();
        let [before, after] =
            ["before", "selected"].map(|it| summary[it]["divergence"].as_f64().unwrap());
        assert!(after < before && summary["selected"]["perplexity"].is_null(), "{summary}");
        let task = if flags.contains("completion") {
            "completion --teacher teacher --teacher-bits 4"
        } else {
            "distill"
        };
        let figures = sandbox
            .run(&format!("eval --model run --data rows.jsonl --json --device cpu --task {task}"))
            .json();
        assert_close(&[figures["divergence"].as_f64().unwrap()], &[after], 1e-4);
    }
}

#[test]
fn a_model_has_nothing_to_learn_from_itself_in_chats_or_in_text() {
    for data in ["rows.jsonl", "data.txt --seq 16"] {
        let sandbox = with_teacher();
        let train = TRAIN.replace("rows.jsonl", data);
        sandbox
            .run(&format!("{train} --teacher llama --steps 1 --no-sample --device cpu"))
            .succeeds();
        assert_close(
            &[sandbox.curve("loss"), sandbox.curve("grad_norm")].concat(),
            &[0.0; 2],
            1e-5,
        );
    }
}

#[test]
fn a_run_resumes_exactly_with_its_own_teacher_wherever_that_is() {
    let [whole, parts] = [with_teacher(), with_teacher()];
    let train =
        format!("{TRAIN} --teacher teacher --eval-every 2 --no-sample --device cpu --steps");
    whole.run(&format!("{train} 4")).succeeds();
    parts.run(&format!("{train} 2")).succeeds();
    fs::rename(parts.path("teacher"), parts.path("moved")).unwrap();
    let resume = "train --out run --resume --steps 4 --no-sample --device cpu";
    parts.run(resume).fails(&["--teacher", "gone"]);
    parts.run(&format!("{resume} --teacher llama")).fails(&["teacher.weights_checksum was"]);
    parts.run(&format!("{resume} --teacher moved")).succeeds();
    assert!(whole.result() == parts.result());
}

#[test]
fn a_teacher_that_does_not_suit_is_refused_by_name_before_any_weights_are_read() {
    let sandbox = with_teacher();
    save_tiny_llama(&sandbox.path("short"), json!({"max_position_embeddings": 8}));
    let tokens = String::from_utf8(sandbox.read("teacher/tokenizer.json")).unwrap();
    sandbox.write("teacher/tokenizer.json", tokens.replace(r#""~":"#, r#""~~":"#));
    fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    for (flags, phrases) in [
        (
            "--teacher teacher",
            ["the teacher teacher has other tokens", r#""~~" to it, and "~" to"#],
        ),
        ("--teacher short", ["rows.jsonl", "the teacher short reads at most 8"]),
        ("--teacher ./absent", ["--teacher", "absent"]),
        ("--task distill", ["distill", "needs a --teacher"]),
        ("--teacher-bits 4", ["--teacher-bits", "needs a --teacher"]),
        ("--teacher short --task grpo", ["--teacher", "grpo"]),
    ] {
        sandbox.run(&format!("{TRAIN} {flags} --device cpu")).fails(&phrases);
    }
}
