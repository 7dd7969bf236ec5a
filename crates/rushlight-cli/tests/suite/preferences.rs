//! DPO and KTO.

use std::f64::consts::LN_2;
use std::fs;

use serde_json::{Value, json};

use crate::answers::{with_llama, write};
use crate::chats::{dry_run, shown, with_plain_template};
use crate::{Sandbox, assert_close};

const TRAIN: &str = "train --model llama --data rows.jsonl --out run --batch 4 --lr 0.02 \
    --schedule constant --warmup 0 --max-tokens 2 --no-sample";

fn pair(row: usize) -> Value {
    json!({"prompt": format!("q{row}"), "chosen": "a".repeat(1 + row % 3), "rejected": "z".repeat(1 + row % 4)})
}

fn judged(row: usize) -> Value {
    let (is_good, pair) = (!row.is_multiple_of(3), pair(row));
    let completion = &pair[if is_good { "chosen" } else { "rejected" }];
    json!({"prompt": pair["prompt"], "completion": completion, "label": is_good})
}

fn with_rows(row: fn(usize) -> Value) -> Sandbox {
    let sandbox = with_llama();
    write(&sandbox, (0..30).map(row));
    sandbox
}

fn chat(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect()
}

#[test]
fn each_layout_of_a_pair_gives_its_two_answers_after_one_prompt() {
    let sandbox = with_plain_template();
    let answer = |text| json!([{"role": "assistant", "content": text}]);
    let shared = |text| json!({"from": "gpt", "value": text});
    let (good, bad) = (chat(&["q", "a"]), chat(&["q", "b"]));
    for (row, flags) in [
        (json!({"prompt": "q", "chosen": "a", "rejected": "b"}), ""),
        (json!({"Question": "q", "Chosen Response": "a", "Rejected Response": "b"}), ""),
        (json!({"prompt": chat(&["q"]), "chosen": answer("a"), "rejected": answer("b")}), ""),
        (json!({"chosen": good, "rejected": bad}), ""),
        (
            json!({"prompt": "q", "chosen": good, "rejected": bad, "messages": good, "score_chosen": 8}),
            "",
        ),
        (json!({"messages": good, "chosen": good, "rejected": bad}), ""),
        (
            json!({"conversations": chat(&["q"]), "chosen": shared("a"), "rejected": shared("b")}),
            "",
        ),
        (
            json!({"x": "q", "y": "a", "z": "b"}),
            "--prompt-column x --response-column y --negative-column z",
        ),
    ] {
        write(&sandbox, [row.clone()]);
        let ran = dry_run(&sandbox, "rows.jsonl", flags);
        assert!(ran.stderr.contains("(task: dpo)") && ran.stdout.contains("⟦rejected⟧"), "{ran:?}");
        assert_eq!(shown(ran), ["<user>q$<assistant>⟦a$⟧", "<user>q$<assistant>⟦b$⟧"], "{row}");
    }
}

#[test]
fn what_two_answers_start_with_is_only_read() {
    let sandbox = with_plain_template();
    let (good, bad) = (chat(&["q", "x", "r", "a"]), chat(&["q", "x", "r", "b"]));
    let start = "<user>q$<assistant>x$<user>r$<assistant>";
    for row in [
        json!({"chosen": good, "rejected": bad}),
        json!({"prompt": "r", "chosen": good, "rejected": bad}),
    ] {
        write(&sandbox, [row]);
        assert_eq!(
            shown(dry_run(&sandbox, "rows.jsonl", "")),
            ["a", "b"].map(|it| format!("{start}⟦{it}$⟧"))
        );
    }
    let history = json!([["q", "x"]]);
    write(&sandbox, [json!({"history": history, "prompt": "r", "chosen": "a", "rejected": "b"})]);
    let both = ["a", "b"].map(|it| format!("{start}⟦{it}$⟧"));
    assert_eq!(shown(dry_run(&sandbox, "rows.jsonl", "")), both);
    write(&sandbox, [("a", true), ("b", false)].map(|(answer, label)| {
        json!({"history": history, "prompt": "r", "completion": answer, "label": label})
    }));
    assert_eq!(shown(dry_run(&sandbox, "rows.jsonl", "")), both);
    let [a, b] = ["a", "b"].map(|it| format!("\"{{'from': 'gpt', 'value': '{it}'}}\""));
    sandbox.write("a.csv", format!("history,prompt,chosen,rejected\n\"[['q', 'x']]\",r,{a},{b}\n"));
    assert_eq!(shown(dry_run(&sandbox, "a.csv", "")), both);
    sandbox.write("a.csv", "chosen,rejected\nIt is blue.,It is black.\n");
    assert_eq!(shown(dry_run(&sandbox, "a.csv", "")), ["It is⟦ blue.$⟧", "It is⟦ black.$⟧"]);
    write(&sandbox, [false, true].map(|label| json!({"messages": good, "label": label})));
    assert_eq!(
        shown(dry_run(&sandbox, "rows.jsonl", "")),
        [(); 2].map(|()| format!("{start}⟦a$⟧"))
    );
}

#[test]
fn a_label_makes_the_task_kto_where_it_is_a_boolean_and_some_answer_is_bad() {
    let sandbox = with_plain_template();
    for (labels, flags, task) in [
        (["TRUE", "False"], "", "kto"),
        (["true", "true"], "", "chat"),
        (["1", "0"], "--task kto", "kto"),
        (["good", "bad"], "--task kto --label-column LABEL", "kto"),
    ] {
        sandbox.write(
            "a.csv",
            format!("prompt,completion,label\nq,a,{}\nr,b,{}\n", labels[0], labels[1]),
        );
        let ran = dry_run(&sandbox, "a.csv", flags).succeeds();
        assert!(ran.stderr.contains(&format!("(task: {task})")), "{ran:?}");
        assert_eq!(ran.stdout.matches("label ⟦bad⟧").count(), usize::from(task == "kto"));
    }
    for label in ["true", "false"] {
        sandbox.write(
            &format!("{label}.csv"),
            format!("prompt,completion,label\nq,{label},{label}\n"),
        );
    }
    let ran = dry_run(&sandbox, "true.csv false.csv", "").succeeds();
    assert!(ran.stdout.contains("⟦good⟧") && ran.stdout.contains("⟦bad⟧"), "{ran:?}");
}

#[test]
fn what_is_no_preference_is_refused_or_counted() {
    let sandbox = with_llama();
    let alike = json!({"prompt": "q", "chosen": "a", "rejected": "a"});
    let vague = json!({"prompt": "q", "completion": "a", "label": "maybe"});
    for (rows, flags, phrases) in [
        (
            vec![pair(0), json!({"prompt": "q", "chosen": "a"})],
            "",
            ["line 2", "\"rejected\" has no value"],
        ),
        (vec![json!({"chosen": "a", "rejected": "b"})], "", ["line 1", "--prompt-column"]),
        (vec![alike.clone()], "", ["line 1", "the same chosen and rejected answer"]),
        (vec![judged(0), vague], "", ["line 2", "\"maybe\", not true or false"]),
        (vec![judged(0), judged(1)], "--batch 1", ["KTO", "--batch"]),
        (vec![judged(0)], "--task dpo", ["--negative-column", "\"label\""]),
        (vec![pair(0)], "--task kto", ["rows.jsonl", "--task dpo"]),
        (vec![judged(0)], "--task grpo --grader exact", ["line 1", "marks the answer as a bad"]),
        (
            vec![
                json!({"prompt": "r", "chosen": chat(&["q", "a"]), "rejected": chat(&["q", "b"])}),
            ],
            "",
            ["line 1", "--ignore prompt"],
        ),
        (
            vec![json!({"riddle": "Why so?", "chosen": "It is", "rejected": "It was"})],
            "",
            ["\"riddle\"", "--prompt-column"],
        ),
        (vec![pair(0)], "--beta 0", ["dpo", "--beta of 0"]),
        (vec![pair(0)], "--generations 4", ["--generations", "dpo"]),
        (vec![pair(0)], "--response-column chosen --beta 0.2", ["--beta", "chat"]),
    ] {
        write(&sandbox, rows);
        dry_run(&sandbox, "rows.jsonl", flags).fails(&phrases);
    }
    write(&sandbox, [pair(0), alike]);
    let ran = dry_run(&sandbox, "rows.jsonl", "").succeeds();
    assert!(ran.stderr.contains("1 of 2 rows have the same chosen and rejected answer"), "{ran:?}");
}

#[test]
fn the_loss_follows_from_the_log_probabilities_that_supervised_tuning_scores() {
    let sandbox = with_rows(pair);
    sandbox.run(&format!("{TRAIN} --steps 2 --beta 0.3 --device cpu")).succeeds();
    let eval = |flags: &str| {
        sandbox.run(&format!("eval --data rows.jsonl --json --device cpu {flags}")).json()
    };
    let reward = |column| {
        write(&sandbox, [json!({"prompt": "q5", "completion": pair(5)[column]})]);
        let [tuned, first] = ["run", "llama"].map(|model| {
            let figures = eval(&format!("--model {model}"));
            -figures["loss"].as_f64().unwrap() * figures["tokens"].as_f64().unwrap()
        });
        0.3 * (tuned - first)
    };
    let (chosen, rejected) = (reward("chosen"), reward("rejected"));
    write(&sandbox, [pair(5)]);
    let (figures, margin) = (eval("--model run/model"), chosen - rejected);
    let found = ["loss", "margin", "chosen_reward", "reward_accuracy"]
        .map(|it| figures[it].as_f64().unwrap());
    assert_close(&found, &[(-margin).exp().ln_1p(), margin, chosen, 1.0], 1e-5);

    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    write(&sandbox, [("chosen", true), ("rejected", false)].map(|(column, label)| {
        json!({"prompt": "q5", "completion": pair(5)[column], "label": label})
    }));
    let figures = eval("--model run");
    let expected = [(sigmoid(-chosen) + sigmoid(rejected)) / 2.0, margin];
    assert_close(&["loss", "margin"].map(|it| figures[it].as_f64().unwrap()), &expected, 1e-5);
}

#[test]
fn a_run_learns_the_preference_relative_to_the_model_that_it_starts_from() {
    for (rows, first_loss) in [(pair as fn(usize) -> Value, LN_2), (judged, 0.5)] {
        let sandbox = with_rows(rows);
        let train = format!("{TRAIN} --val-data rows.jsonl --lora 4 --epochs 3 --device cpu");
        sandbox.run(&train).succeeds();
        let (before, after) = (&sandbox.summary()["before"], &sandbox.summary()["selected"]);
        assert!(
            before["margin"] == 0.0 && after["reward_accuracy"].as_f64() > Some(0.9),
            "{after}"
        );
        assert!(sandbox.curve("margin").iter().any(|&margin| margin > 0.1));
        let eval = "eval --data rows.jsonl --batch 4 --json --device cpu --model";
        let figures = sandbox.run(&format!("{eval} run/adapter")).json();
        assert_close(
            &[figures["margin"].as_f64().unwrap()],
            &[after["margin"].as_f64().unwrap()],
            1e-4,
        );
        sandbox.run(&format!("{eval} llama")).fails(&["--reference"]);

        // The adapter that a run goes on with is part of its reference.
        fs::rename(sandbox.path("run"), sandbox.path("first")).unwrap();
        sandbox.run(&train.replace("llama", "first/adapter")).succeeds();
        assert_close(&sandbox.curve("loss")[..1], &[first_loss], 1e-5);
        let [own, of_base] = ["run", "run --reference llama"].map(|model| {
            sandbox.run(&format!("{eval} {model}")).json()["margin"].as_f64().unwrap()
        });
        assert_close(&[of_base - own], &[figures["margin"].as_f64().unwrap()], 1e-4);
    }
}

#[test]
fn eval_has_the_reference_as_the_run_had_it_or_refuses() {
    let sandbox = with_rows(pair);
    let first = format!("{TRAIN} --response-column chosen --steps 1 --device cpu");
    sandbox.run(&first.replace("--out run", "--out first")).succeeds();
    let flags = "--val-data rows.jsonl --lora 2 --bits 4 --steps 2 --device cpu";
    sandbox.run(&format!("{} {flags}", TRAIN.replace("llama", "first"))).succeeds();
    let eval = "eval --data rows.jsonl --batch 4 --json --device cpu --model run";
    let [found, own] = [&sandbox.run(eval).json(), &sandbox.summary()["selected"]]
        .map(|figures| figures["chosen_reward"].as_f64().unwrap());
    assert_close(&[found], &[own], 1e-4);
    sandbox.run("train --out first --resume --steps 2 --no-sample --device cpu").succeeds();
    sandbox.run(eval).fails(&["other weights than when the run started", "--reference"]);
}

#[test]
fn a_run_resumes_exactly_with_its_kept_scores_or_without_them() {
    for (rows, flags) in [(pair as fn(usize) -> Value, ""), (judged, " --lora 2 --bits 4")] {
        let train = format!("{TRAIN} --steps 12 --save-every 5 --keep 3 --device cpu{flags}");
        let sandbox = with_rows(rows);
        sandbox.run(&train).succeeds();
        let (unbroken, scores) = (sandbox.result(), sandbox.read("run/reference.json"));
        for damage in [None, Some(""), Some(r#"{"version": 1, "scorer": 0, "scores": {}}"#)] {
            for name in &sandbox.list("run/checkpoints")[1..] {
                fs::remove_file(sandbox.path(&format!("run/checkpoints/{name}"))).unwrap();
            }
            if let Some(text) = damage {
                sandbox.write("run/reference.json", text);
            }
            let resume = "train --out run --resume --no-sample --device cpu";
            sandbox.run(&format!("{resume} --beta 0.2")).fails(&["beta was 0.1 and is now 0.2"]);
            let ran = sandbox.run(resume).succeeds();
            assert!(ran.stderr.contains("resuming after step 5") && sandbox.result() == unbroken);
            assert!(sandbox.read("run/reference.json") == scores);
        }
    }
}

#[test]
fn ranks_and_smaller_passes_take_the_same_steps() {
    for rows in [pair, judged] {
        let [whole, others @ ..] = [
            "4 --device cpu",
            "4 --device cpu,cpu,cpu",
            "4 --device cpu,cpu,cpu --shard-weights",
            "1 --accumulate 4 --device cpu",
        ]
        .map(|flags| {
            let sandbox = with_rows(rows);
            let train = TRAIN.replace("--batch 4", &format!("--batch {flags}"));
            sandbox.run(&format!("{train} --steps 9 --eval-every 9")).succeeds();
            let validated = sandbox.curve("val_loss")[8..].to_vec();
            [sandbox.curve("loss"), sandbox.curve("grad_norm"), validated].concat()
        });
        others.iter().for_each(|other| assert_close(other, &whole, 2e-4));
    }
}

#[test]
fn the_dropout_of_a_config_is_off_and_a_grader_goes_by_the_chosen_answer() {
    let sandbox = Sandbox::new();
    rushlight_models::testing::edit_json(
        &sandbox.path("tiny/config.json"),
        json!({"resid_pdrop": 0.5}),
    );
    write(
        &sandbox,
        (0..8).map(|row| json!({"chosen": format!("{row} a"), "rejected": format!("{row} b")})),
    );
    let train = TRAIN.replace("llama", "tiny");
    sandbox.run(&format!("{train} --steps 1 --grader exact --device cpu")).succeeds();
    assert_close(&sandbox.curve("loss"), &[LN_2], 1e-5);
    assert_eq!(sandbox.summary()["answers"][0]["expected"], " a");
}
