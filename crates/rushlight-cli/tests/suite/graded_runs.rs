//! Runs that grade their answers, and the answers that a report shows.

use std::fs;

use rushlight_models::testing::{edit_json, save_tiny_bert};
use serde_json::{Value, json};

use crate::answers::{with_llama, write};
use crate::{Ran, Sandbox};

const TRAIN: &str = "train --model llama --data rows.jsonl --out run --lr 0.02 --no-sample";
/// Five evaluations, each of five answers.
const SHORT: &str = "--val-data rows.jsonl --steps 8 --eval-every 2 --batch 2 --max-tokens 4";

fn with_questions() -> Sandbox {
    let sandbox = with_llama();
    let rows = [("a", "1"), ("b", "22"), ("c", "3"), ("<b>d", "</td>4"), ("e", "5")];
    write(&sandbox, rows.map(|(q, a)| json!({"question": q, "answer": a, "id": q})));
    sandbox
}

fn text(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8(sandbox.read(name)).unwrap()
}

fn shown(sandbox: &Sandbox, key: &str) -> Vec<Value> {
    sandbox.summary()["answers"].as_array().unwrap().iter().map(|it| it[key].clone()).collect()
}

/// The answers of `model` to as many prompts as a report shows.
fn predicted(sandbox: &Sandbox, model: &str, flags: &str) -> Vec<Value> {
    let ran =
        sandbox.run(&format!("predict --model {model} --data rows.jsonl --device cpu {flags}"));
    ran.lines().iter().take(4).map(|line| line["text"].clone()).collect()
}

#[test]
fn a_run_reports_the_grade_that_eval_gives_its_model() {
    let sandbox = with_questions();
    // The template ends a turn with a token at which the starting model does not stop.
    for file in ["llama/config.json", "llama/generation_config.json"] {
        if sandbox.path(file).exists() {
            edit_json(&sandbox.path(file), json!({"eos_token_id": 1}));
        }
    }
    let grader = "--grader exact --max-tokens 4 --device cpu";
    let flags = "--val-data rows.jsonl --steps 120 --eval-every 60";
    let ran = sandbox.run(&format!("{TRAIN} {flags} {grader}")).succeeds();
    assert!(ran.stdout.contains("grade 0.8000 (from 0.0000)"), "{ran:?}");
    assert_eq!(ran.stderr.matches(", cut_off ").count(), 3, "{ran:?}");

    let (last, selected) = (&sandbox.metrics()[119], &sandbox.summary()["selected"]);
    assert_eq!([&last["val_grade"], &last["val_cut_off"], &last["val_examples"]], [0.8, 0.2, 5.0]);
    let figures =
        sandbox.run(&format!("eval --model run --data rows.jsonl --json {grader}")).json();
    assert!(["grade", "cut_off"].iter().all(|key| figures[key] == selected[key]), "{figures}");
    assert_eq!(shown(&sandbox, "selected"), ["1", "22", "3", "</td"]);
    let events = sandbox.read(&format!("run/tensorboard/{}", sandbox.list("run/tensorboard")[0]));
    assert!(String::from_utf8_lossy(&events).contains("validation/grade"));
}

#[test]
fn grading_changes_no_step() {
    for flags in ["--dropout 0.2", "--lora 2 --lora-dropout 0.2 --bits 4 --memory 1"] {
        let [graded, silent] = ["4 --grader contains --temperature 1", "0"].map(|answers| {
            let (sandbox, short) = (with_questions(), SHORT.trim_end_matches('4'));
            sandbox
                .run(&format!("{TRAIN} {short}{answers} {flags} --select last --device cpu"))
                .succeeds();
            (sandbox.read("run/model/model.safetensors"), shown(&sandbox, "before").len())
        });
        assert!(graded.0 == silent.0, "{flags}");
        assert_eq!([graded.1, silent.1], [4, 0]);
    }
}

#[test]
fn both_pages_show_answers_before_and_after_a_resumed_run_as_text() {
    for (task, devices) in [("chat", "cpu"), ("completion", "cpu,cpu")] {
        let (sandbox, writing) = (with_questions(), format!("--max-tokens 4 --task {task}"));
        for steps in [4, 8] {
            let short = SHORT.replace("steps 8", &format!("steps {steps}"));
            sandbox
                .run(&format!("{TRAIN} {short} --task {task} --device {devices} --resume"))
                .succeeds();
        }
        assert_eq!(shown(&sandbox, "prompt"), ["a", "b", "c", "<b>d"]);
        assert_eq!(shown(&sandbox, "before"), predicted(&sandbox, "llama", &writing));
        assert_eq!(shown(&sandbox, "selected"), predicted(&sandbox, "run", &writing));
        sandbox.run("report run").succeeds();
        for page in ["run/report.html", "comparison.html"].map(|name| text(&sandbox, name)) {
            assert!(page.contains("<th>&lt;b&gt;d</th><td>&lt;/td&gt;4</td>"), "{page}");
        }
    }
}

#[test]
fn a_model_that_cannot_answer_fails_only_a_graded_run() {
    let sandbox = with_questions();
    sandbox.write("llama/generation_config.json", json!({"no_repeat_ngram_size": 2}).to_string());
    let train = format!("{TRAIN} {SHORT} --device cpu");
    sandbox
        .run(&format!("{train} --grader exact"))
        .fails(&["cannot answer", "no_repeat_ngram_size"]);
    assert!(!sandbox.path("run").exists());
    let ran = sandbox.run(&train).succeeds();
    assert!(
        ran.stderr.contains("no answers for the report") && shown(&sandbox, "prompt").is_empty()
    );
}

#[test]
fn what_cannot_be_graded_is_refused_before_the_weights_are_read() {
    let sandbox = with_questions();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    sandbox.write("labels.csv", "text,label\na,x\nb,y\n");
    for (flags, phrases) in [
        ("llama --data rows.jsonl --val-data rows.jsonl", ["rows.jsonl, line 4", "not JSON"]),
        ("llama --data rows.jsonl --val-fraction 0", ["the run has none", "--val-data"]),
        ("llama --data data.txt", ["needs prompts", "data.txt"]),
        ("bert --data labels.csv", ["writes text", "classify"]),
    ] {
        for mode in ["--out run", "--dry-run"] {
            sandbox
                .run(&format!("train --model {flags} --grader json {mode} --device cpu"))
                .fails(&phrases);
        }
    }
    assert!(!sandbox.path("run").exists());
}

#[test]
fn the_right_answer_may_stand_beside_a_solution_or_in_a_rendered_chat() {
    let sandbox = with_llama();
    let train = format!("{TRAIN} {SHORT} --device cpu");
    write(&sandbox, [json!({"question": "a", "solution": "one and one", "answer": 2})]);
    sandbox.run(&train).fails(&["--ignore answer"]);
    sandbox.run(&format!("{train} --grader number")).succeeds();
    assert_eq!(shown(&sandbox, "expected"), ["2"]);

    fs::remove_dir_all(sandbox.path("run")).unwrap();
    let prompt = "<user>a<|endoftext|><assistant>";
    write(&sandbox, [json!({"text": format!("{prompt}7<|endoftext|>")})]);
    sandbox.run(&format!("{train} --grader number")).succeeds();
    assert_eq!([shown(&sandbox, "prompt"), shown(&sandbox, "expected")], [[prompt], ["7"]]);
    let eval =
        "eval --model run --data rows.jsonl --grader number --max-tokens 4 --json --device cpu";
    assert_eq!(sandbox.run(eval).json()["grade"], sandbox.summary()["selected"]["grade"]);
}

#[test]
fn a_resume_keeps_the_grading_of_the_config_file_and_refuses_another() {
    let sandbox = with_questions();
    sandbox.write("run.toml", "grader = 'contains'\nstop = ['x,y', 'z']\ntop_k = 3\n");
    sandbox.run(&format!("{TRAIN} {SHORT} --config run.toml --device cpu")).succeeds();
    let resume = "train --out run --resume --no-sample --device cpu";
    for (flags, phrase) in [
        ("--grader exact", r#"grader was "contains" and is now "exact""#),
        ("--grader-command cat", r#"is now "a command""#),
        ("--top-k 5", "top_k was 3 and is now 5"),
        ("--stop z", r#"stop was ["x,y","z"]"#),
    ] {
        sandbox.run(&format!("{resume} {flags}")).fails(&[phrase]);
    }
    let ran =
        sandbox.run(&format!("{resume} --steps 10 --temperature 0 --max-tokens 2")).succeeds();
    assert!(ran.stderr.contains("--max-tokens"), "{ran:?}");
    assert!(sandbox.metrics()[9]["val_grade"].is_f64());
}

/// Trains with a command that notes each line in `got`, and then does `each`, which has its number as `n`.
#[cfg(unix)]
fn graded_by(sandbox: &Sandbox, flags: &str, each: &str) -> Ran {
    let script = format!(
        r#"n=0; while read -r line; do printf '%s\n' "$line" >> got; n=$((n+1)); {each}; done"#
    );
    Ran::from(sandbox.command(&format!("{TRAIN} {flags}")).args(["--grader-command", &script]))
}

#[cfg(unix)]
#[test]
fn one_command_grades_the_whole_run_and_its_grade_selects_and_spends_patience() {
    let (sandbox, flags) = (with_questions(), format!("{SHORT} --device cpu"));
    let second_is_best = "if [ $n -gt 5 ] && [ $n -le 10 ]; then echo 1; else echo 0.5; fi";
    graded_by(&sandbox, &format!("{flags} --patience 2"), second_is_best).succeeds();
    let (summary, metrics) = (sandbox.summary(), sandbox.metrics());
    assert_eq!([&summary["selected_step"], &summary["last_step"]], [2, 6]);
    assert!(metrics[5]["val_loss"].as_f64() < metrics[1]["val_loss"].as_f64());
    assert_eq!(shown(&sandbox, "selected"), predicted(&sandbox, "run", "--max-tokens 4"));
}

#[cfg(unix)]
#[test]
fn the_graded_rows_are_the_held_out_ones_although_some_rows_are_left_out() {
    let sandbox = with_llama();
    // The longer an answer is, the more tokens it adds to the validation.
    let rows = (0..24).map(|row| {
        let mut turns = vec![json!({"from": "human", "value": format!("q{row}")})];
        if row % 3 > 0 {
            turns.push(json!({"from": "gpt", "value": "x".repeat(row % 7 + 1)}));
        }
        json!({"conversations": turns, "id": row})
    });
    write(&sandbox, rows);
    graded_by(&sandbox, "--steps 1 --val-fraction 0.3 --max-tokens 1 --device cpu", "echo 1")
        .succeeds();
    let got = Vec::from_iter(text(&sandbox, "got").lines().map(|it| it.parse::<Value>().unwrap()));
    let mut tokens = 0;
    for line in &got[..got.len() / 2] {
        let row = line["row"]["id"].as_u64().unwrap();
        assert!(
            row % 3 > 0
                && line["prompt"] == json!([{"role": "user", "content": format!("q{row}")}]),
            "{line}"
        );
        tokens += row % 7 + 2;
    }
    assert_eq!(sandbox.summary()["before"]["tokens"], tokens);
}

#[cfg(unix)]
#[test]
fn ranks_share_the_prompts_and_give_the_grader_what_one_rank_would() {
    for writing in ["--temperature 0", "--temperature 1"] {
        let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
            let sandbox = with_questions();
            graded_by(&sandbox, &format!("{SHORT} {writing} --device {devices}"), "echo $n")
                .succeeds();
            (text(&sandbox, "got"), sandbox.metrics()[7]["val_grade"].clone())
        });
        assert_eq!(one, three);
        assert_eq!(one.1, 23.0);
    }
}

#[cfg(unix)]
#[test]
fn a_run_that_ends_while_it_grades_is_saved_and_goes_on_as_if_unbroken() {
    let grade = "echo ${#line}";
    for devices in ["cpu", "cpu,cpu"] {
        let (unbroken, flags) = (with_questions(), format!("{SHORT} --device {devices} --resume"));
        graded_by(&unbroken, &flags, grade).succeeds();

        // Each start first makes up for the evaluation at which the one before ended.
        let sandbox = with_questions();
        let ending = |flags: &str, at: usize, fault: &str| {
            graded_by(&sandbox, flags, &format!("if [ $n = {at} ]; then {fault}; fi; {grade}"))
        };
        let interrupt = "kill -s TERM $PPID; sleep 600";
        let ran = ending(&flags, 1, interrupt);
        assert!(ran.status == Some(143) && ran.stderr.contains("nothing to save"), "{ran:?}");
        ending(&flags, 7, "exit").fails(&[
            "rows.jsonl, line 2",
            "without a grade",
            "Step 2 is saved",
        ]);
        ending(&flags, 8, "echo oops").fails(&["line 3", "\"oops\"", "Step 4 is saved"]);
        let ran = ending(&flags, 6, interrupt);
        assert!(ran.status == Some(143) && ran.stderr.contains("saved step 6 "), "{ran:?}");
        let stalled = ending(&format!("{flags} --grader-timeout 2"), 9, "sleep 600");
        stalled.fails(&["line 4", "no grade within 2 s", "Step 8 is saved"]);
        assert!(
            !sandbox.path("run/model").exists() && sandbox.summary()["status"] == "interrupted"
        );

        let ran = graded_by(&sandbox, &format!("{flags} --grader-timeout 60"), grade).succeeds();
        assert!(ran.stderr.contains("--grader-command was"), "{ran:?}");
        assert!(sandbox.result() == unbroken.result());
        assert_eq!(sandbox.summary()["answers"], unbroken.summary()["answers"]);
        // The last checkpoint now has its grade, so nothing is asked again.
        ending(&flags, 1, "exit").succeeds();
    }
}

#[cfg(unix)]
#[test]
fn a_command_that_writes_two_grades_for_an_answer_is_found_at_the_first_evaluation() {
    let sandbox = with_questions();
    let ran = graded_by(&sandbox, &format!("{SHORT} --device cpu"), "echo 1; echo 1");
    ran.fails(&["rows.jsonl, line 5", "more lines"]);
    assert!(!sandbox.path("run").exists());
}
