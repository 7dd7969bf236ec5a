//! GRPO.

use std::fs;

use rushlight_models::testing::edit_json;
use serde_json::{Value, json};

use crate::answers::{with_llama, write};
use crate::{Ran, Sandbox, assert_close};

const TRAIN: &str = "train --model llama --data rows.jsonl --out run --task grpo --batch 3 \
    --generations 4 --max-tokens 5 --lr 0.03 --no-sample";
/// It rewards an answer for its small letters.
const LETTERS: &str = r#"text=${line#*'"completion":"'}; text=${text%'","row":'*}; count=0
    while case $text in *[a-z]*) true;; *) false;; esac; do text=${text#*[a-z]}; count=$((count+1)); done
    echo $count"#;

fn with_prompts() -> Sandbox {
    let sandbox = with_llama();
    write(
        &sandbox,
        (0..20).map(|row| json!({"prompt": format!("<i>{}", "q".repeat(row)), "id": row})),
    );
    sandbox
}

/// Gives the runs a grader that notes each line in `got`, and then does `each`, which has its number as `n`.
fn graded(sandbox: &Sandbox, flags: &str, each: &str) -> String {
    let script = format!(
        "#!/bin/sh\nexport LC_ALL=C; n=0; while read -r line; do printf '%s\\n' \"$line\" >> got; n=$((n+1)); {each}; done"
    );
    sandbox.write("grader", script);
    sandbox.write("run.toml", "grader_command = '. ./grader'");
    format!("{TRAIN} --config run.toml {flags}")
}

fn train(sandbox: &Sandbox, flags: &str, each: &str) -> Ran {
    sandbox.run(&graded(sandbox, flags, each))
}

fn got(sandbox: &Sandbox) -> Vec<Value> {
    String::from_utf8(sandbox.read("got")).unwrap().lines().map(|it| it.parse().unwrap()).collect()
}

#[test]
fn rewards_raise_the_grade_that_eval_gives_and_the_report_shows_it() {
    let sandbox = with_prompts();
    let ran = train(&sandbox, "--steps 30 --eval-every 3 --val-fraction 0.2 --device cpu", LETTERS)
        .succeeds();
    assert!(
        ran.stdout.contains("to write its answers") && ran.stderr.contains(" reward "),
        "{ran:?}"
    );
    let (summary, rewards) = (sandbox.summary(), sandbox.curve("reward"));
    assert!(
        rewards[25..].iter().sum::<f64>() > rewards[..5].iter().sum::<f64>() + 5.0,
        "{rewards:?}"
    );
    let [before, after] = ["before", "selected"].map(|it| summary[it]["grade"].as_f64().unwrap());
    assert!(after > before && summary["warning"].is_null(), "{summary}");

    let held_out = Vec::from_iter(got(&sandbox)[..4].iter().map(|line| line["row"].clone()));
    assert!(got(&sandbox)[4..40].iter().all(|line| !held_out.contains(&line["row"])));
    write(&sandbox, held_out);
    let mut eval =
        sandbox.command("eval --model run --data rows.jsonl --max-tokens 5 --json --device cpu");
    assert_eq!(Ran::from(eval.args(["--grader-command", ". ./grader"])).json()["grade"], after);

    let mut steps =
        Vec::from_iter(summary["graded_answers"].as_array().unwrap().iter().map(|it| &it["step"]));
    steps.dedup();
    assert!(steps.len() == 8 && steps[0] == 0 && steps[7] == 30, "{steps:?}");
    sandbox.run("report run").succeeds();
    let page = String::from_utf8(sandbox.read("run/report.html")).unwrap();
    assert!(
        page.contains(" at step 30</td>") && page.contains("reward_std") && !page.contains("<i>")
    );
}

#[test]
fn a_step_logs_its_answers_and_divides_by_the_tokens_of_all() {
    let sandbox = with_prompts();
    // No answer ends early, and the model's own cut-off would make all of them the same.
    edit_json(&sandbox.path("llama/config.json"), json!({"eos_token_id": null}));
    sandbox.write("llama/generation_config.json", json!({"top_k": 1}).to_string());
    train(&sandbox, "--steps 1 --val-fraction 0 --device cpu", "echo $((n == 1 ? 3 : 0))")
        .succeeds();
    let lines = got(&sandbox);
    assert!(
        lines.len() == 12
            && lines.chunks(4).all(|group| group.iter().all(|it| it["row"] == group[0]["row"]))
    );
    assert_ne!(lines[0]["completion"], lines[1]["completion"]);
    let names = ["reward", "reward_std", "equal_groups", "answer_tokens", "cut_off", "loss"];
    let found = names.map(|name| sandbox.curve(name)[0]);
    assert_close(&found, &[0.25, 0.75f64.sqrt(), 2.0 / 3.0, 5.0, 1.0, 0.0], 1e-6);
    assert_eq!(sandbox.summary()["graded_answers"][0]["grade"], 3.0);

    // The two groups without a pass count as much as if they had one.
    let alone = with_prompts();
    for file in ["llama/config.json", "llama/generation_config.json"] {
        alone.write(file, sandbox.read(file));
    }
    let one = graded(&alone, "--steps 1 --val-fraction 0 --device cpu", "echo $((n == 1 ? 3 : 0))");
    alone.run(&one.replace("--batch 3", "--batch 1")).succeeds();
    assert_close(&[3.0 * sandbox.curve("grad_norm")[0]], &alone.curve("grad_norm"), 1e-5);
}

#[test]
fn a_run_in_which_no_reward_differs_fails_and_saves_no_model() {
    for devices in ["cpu", "cpu,cpu"] {
        let sandbox = with_prompts();
        let flags = format!("--steps 10 --val-fraction 0 --resume --device {devices}");
        let ran = train(&sandbox, &flags, "echo $(((n - 1) / 4))");
        ran.fails(&["no two answers to a prompt have had different rewards"]);
        assert!(ran.stderr.contains("warning: in 10 steps") && !sandbox.path("run/model").exists());
        assert!(
            sandbox.curve("grad_norm") == [0.0; 10] && sandbox.summary()["status"] == "unrewarded"
        );
        train(&sandbox, &flags, "echo $n").fails(&["different rewards"]);
        train(&sandbox, &flags.replace("10", "12"), "echo $((n == 1))").succeeds();
    }
}

#[test]
fn ten_kills_leave_the_bytes_of_an_unbroken_run() {
    let flags = "--steps 24 --save-every 2 --eval-every 5 --lora 2 --lora-dropout 0.1 --beta 0.1 --resume --device cpu";
    let [unbroken, killed] = [with_prompts(), with_prompts()];
    train(&unbroken, flags, LETTERS).succeeds();
    for steps in [0, 1, 3, 4, 7, 10, 11, 14, 17, 20] {
        drop(killed.start_until(&graded(&killed, flags, LETTERS), steps));
    }
    train(&killed, flags, LETTERS).succeeds();
    assert!(killed.result() == unbroken.result());
    assert_eq!(killed.summary()["graded_answers"], unbroken.summary()["graded_answers"]);
    let divergences = unbroken.curve("kl");
    assert!(divergences[0] < 1e-9 && divergences[23] > 1e-4, "{divergences:?}");
}

#[test]
fn a_run_that_ends_while_it_is_rewarded_is_saved_and_goes_on_as_if_unbroken() {
    for devices in ["cpu", "cpu,cpu"] {
        let flags = format!("--steps 5 --val-fraction 0 --resume --device {devices}");
        let [unbroken, sandbox] = [with_prompts(), with_prompts()];
        train(&unbroken, &flags, LETTERS).succeeds();
        let ending = |at: usize, fault: &str| {
            train(&sandbox, &flags, &format!("if [ $n = {at} ]; then {fault}; fi; {LETTERS}"))
        };
        ending(2, "exit").fails(&["rows.jsonl, line", "without a grade"]);
        ending(26, "echo oops").fails(&["\"oops\"", "Step 2 is saved"]);
        let ran = ending(14, "kill -s TERM $PPID; sleep 600");
        assert!(ran.status == Some(143) && ran.stderr.contains("saved step 3 "), "{ran:?}");
        sandbox
            .run("train --out run --resume --generations 5 --device cpu")
            .fails(&["generations"]);
        ending(0, "exit").succeeds();
        assert!(sandbox.result() == unbroken.result());
    }
}

#[test]
fn ranks_write_the_answers_and_take_the_steps_of_one() {
    // Some steps leave a rank without a pass.
    let sparse = format!("if [ $((n % 24)) -lt 3 ]; then {LETTERS}; else echo 1; fi");
    let [one, five] = ["cpu", "cpu,cpu,cpu,cpu,cpu"].map(|devices| {
        let sandbox = with_prompts();
        train(&sandbox, &format!("--steps 4 --val-fraction 0 --device {devices}"), &sparse)
            .succeeds();
        (got(&sandbox), [sandbox.curve("loss"), sandbox.curve("grad_norm")].concat())
    });
    assert_eq!(one.0, five.0);
    assert_close(&five.1, &one.1, 1e-4);
}

#[test]
fn what_cannot_be_rewarded_is_refused_before_the_weights_are_read() {
    let sandbox = with_prompts();
    fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    let train = "train --model llama --data rows.jsonl --task grpo --device cpu";
    for (flags, phrases) in [
        ("--lora 2", ["rewards", "--grader"]),
        ("--grader exact", ["rows.jsonl, line 1", "no answer to grade against"]),
        ("--grader-command cat --generations 1", ["compares", "--generations 2"]),
        ("--grader-command cat --temperature 0", ["likeliest", "--temperature"]),
        ("--grader-command cat --max-tokens 0", ["answers", "--max-tokens 1"]),
        ("--grader-command cat --seq 25", ["rows.jsonl, line 6", "at most 25"]),
    ] {
        for mode in ["--out run", "--dry-run"] {
            sandbox.run(&format!("{train} {flags} {mode}")).fails(&phrases);
        }
    }
    let ran = sandbox.run(&format!("{train} --grader-command cat --dry-run")).succeeds();
    assert!(
        ran.stdout.contains("19 prompts to train on") && ran.stdout.contains("memory on cpu"),
        "{ran:?}"
    );
}
