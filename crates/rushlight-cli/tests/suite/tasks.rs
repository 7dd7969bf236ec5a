use std::fs;

use rushlight_models::testing::{save_tiny_bert, save_tiny_llama};
use serde_json::{Value, json};

use crate::Sandbox;

const CHAT: &str = "train --model llama --data chats.jsonl --out run --batch 2 --device cpu";
const CLASSIFY: &str = "train --model bert --data table.csv --out run --batch 4 --device cpu";

/// Six questions, whose answers have 1 to 6 letters.
fn with_chats() -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_llama(&sandbox.path("llama"), json!({}));
    let row = |n| format!("{}\n", json!({"question": "q".repeat(9 * n), "answer": "a".repeat(n)}));
    sandbox.write("chats.jsonl", String::from_iter((1..=6).map(row)));
    sandbox
}

/// Twelve texts, sorted by their three labels.
fn with_table() -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    let mut table = "text,category\n".to_owned();
    for (letter, label) in [("x ", "10"), ("y ", "9"), ("z ", "zed")] {
        table.extend((2..6).map(|count| format!("{},{label}\n", letter.repeat(count))));
    }
    sandbox.write("table.csv", table);
    sandbox
}

#[track_caller]
pub fn assert_close(one: &Value, other: &Value) {
    assert!((one.as_f64().unwrap() - other.as_f64().unwrap()).abs() < 1e-4, "{one} and {other}");
}

/// Asserts that the finished run of `command` ends the same from its checkpoint before the last.
pub fn assert_resumes_exactly(sandbox: &Sandbox, command: &str) {
    let expected = sandbox.result();
    let last = sandbox.list("run/checkpoints").pop().unwrap();
    fs::remove_file(sandbox.path("run/checkpoints").join(last)).unwrap();
    fs::remove_dir_all(sandbox.path("run/model")).unwrap();
    let ran = sandbox.run(&format!("{command} --resume")).succeeds();
    assert!(ran.stderr.contains("resuming after step"), "{ran:?}");
    assert!(sandbox.result() == expected);
}

#[test]
fn a_dry_run_marks_only_the_answers_and_counts_the_rows_that_are_cut() {
    let sandbox = with_chats();
    fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    let ran = sandbox.run(&format!("{CHAT} --dry-run")).succeeds();
    assert!(ran.stderr.contains(r#"prompts in "question" with responses in "answer""#), "{ran:?}");
    // The answers' 21 letters, and an end token for each.
    assert!(
        ran.stdout.contains("⟦aa<|endoftext|>⟧") && ran.stdout.contains("27 scored"),
        "{ran:?}"
    );
    assert!(!sandbox.path("run").exists());

    let third = ran.stdout.split("row 3, ").nth(1).and_then(|rest| rest.split(' ').next());
    let seq = third.unwrap().parse::<usize>().unwrap() - 1;
    let ran = sandbox.run(&format!("train --model llama --data chats.jsonl --dry-run --seq {seq}"));
    for phrase in ["4 of 6 rows are longer", "chats.jsonl, line 3", "3 of 6 rows have no answer"] {
        assert!(ran.stderr.contains(phrase), "{ran:?}");
    }
    sandbox.run(&format!("{CHAT} --seq 4")).fails(&["all rows", "raise --seq"]);
}

#[test]
fn chats_that_cannot_be_learned_are_refused_even_in_a_dry_run() {
    let (sandbox, command) = (with_chats(), format!("{CHAT} --dry-run"));
    let call = json!({"role": "assistant", "tool_calls": [{"name": "add"}]});
    let row = json!({"messages": [{"role": "user", "content": "q"}, call]});
    sandbox.write("chats.jsonl", row.to_string());
    sandbox.run(&command).fails(&["chats.jsonl, line 1", "--ignore tool_calls"]);
    let template = "{% for m in messages %}>{{ m.content }}{{ m.tool_calls }}{% endfor %}";
    sandbox.write("llama/chat_template.jinja", template);
    sandbox.run(&command).fails(&["too short"]);

    // Two lists of 2⁶⁰ leaves, which take no memory.
    let endless = "{% set n = namespace(a=1, b=1) %}{% for _ in range(60) %}\
        {% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}";
    sandbox.write("llama/chat_template.jinja", endless);
    sandbox.run(&command).fails(&["too much work"]);
}

#[test]
fn lora_on_chats_writes_an_adapter_and_a_merged_model_that_agree() {
    let sandbox = with_chats();
    let command = format!(
        "{CHAT} --lora 2 --lora-targets q_proj,down_proj --lora-dropout 0.1 --recompute \
         --steps 5 --save-every 4 --lr 0.03 --val-data chats.jsonl"
    );
    assert!(sandbox.run(&command).succeeds().stdout.contains("Sample:"));
    let eval = |model| {
        sandbox.run(&format!("eval --model {model} --data chats.jsonl --device cpu --json")).json()
    };
    let (base, trained) = (eval("llama"), &sandbox.metrics()[4]["val_loss"]);
    assert_eq!(base["tokens"], 27);
    assert!(trained.as_f64().unwrap() < base["loss"].as_f64().unwrap() - 0.1);
    for model in ["run/model", "run/adapter"] {
        assert_close(&eval(model)["loss"], trained);
    }
    assert_resumes_exactly(&sandbox, &command);
    sandbox.run(&(command.replace("--lora 2", "--lora 3") + " --resume")).fails(&["rank was 2"]);
    let further = "train --model run/adapter --data chats.jsonl --out further --batch 2 --steps 1 \
                   --lora 2 --lora-alpha 9 --no-sample --device cpu";
    sandbox.run(further).fails(&["has the alpha 4, not 9"]);

    let generate =
        "generate --model run/model --chat --prompt q --max-tokens 3 --top-k 5 --device cpu";
    let answer = sandbox.run(&format!("{generate} --json")).json();
    let ran = sandbox.run(generate).succeeds();
    assert_eq!(ran.stdout, format!("{}\n", answer["text"].as_str().unwrap()));
    assert!(!ran.stderr.contains("no chat template"), "{ran:?}");
}

#[test]
fn rows_of_unlike_length_give_one_result_however_they_are_batched() {
    for (sandbox, command) in [(with_chats(), CHAT), (with_table(), CLASSIFY)] {
        let [whole, parts] = ["--batch 4", "--batch 1 --accumulate 4"].map(|batch| {
            let (command, _) = command.split_once(" --batch").unwrap();
            let flags = "--steps 2 --dropout 0 --val-fraction 0 --no-sample --device cpu";
            sandbox.run(&format!("{command} {batch} {flags}")).succeeds();
            let metrics = sandbox.metrics();
            assert_eq!(metrics.len(), 2);
            fs::remove_dir_all(sandbox.path("run")).unwrap();
            metrics
        });
        for key in ["loss", "grad_norm"] {
            whole.iter().zip(&parts).for_each(|(one, other)| assert_close(&one[key], &other[key]));
        }
    }
}

#[test]
fn a_classifier_learns_its_labels_and_predicts_them_in_order() {
    let sandbox = with_table();
    let command = format!("{CLASSIFY} --steps 40 --lr 0.02 --save-every 38 --val-fraction 0.25");
    sandbox.run(&command).succeeds();
    let last = sandbox.metrics().pop().unwrap();
    assert_eq!([&last["val_accuracy"], &last["val_examples"]], [&json!(1.0), &json!(3)]);
    let config: Value = serde_json::from_slice(&sandbox.read("run/model/config.json")).unwrap();
    assert_eq!(config["id2label"], json!({"0": "9", "1": "10", "2": "zed"}));
    assert_resumes_exactly(&sandbox, &command);

    sandbox.write("new.csv", "id;Text;Label\n1;z z z;zed\n2;x x x x;10.0\n3;y y y;zed\n");
    let flags = "--model run/model --batch 2 --device cpu";
    let scored = sandbox.run(&format!("eval {flags} --data new.csv --json")).json();
    assert_eq!([&scored["accuracy"], &scored["examples"]], [&json!(2.0 / 3.0), &json!(3)]);
    let predicted = sandbox.run(&format!("predict {flags} --data new.csv")).lines();
    assert_eq!(Vec::from_iter(predicted.iter().map(|line| &line["label"])), ["zed", "10", "9"]);
    assert!(predicted.iter().all(|line| (0.5..=1.0).contains(&line["score"].as_f64().unwrap())));
}

#[test]
fn a_table_that_does_not_suit_the_model_is_explained() {
    let sandbox = with_table();
    sandbox.write("other.csv", "text,category\nx,9\nz,zedd\n");
    sandbox.write("one.csv", "text,category\nx,9\nz,9\n");
    sandbox.write("blank.csv", "text,category\nx,\nz,\n");
    for (command, phrases) in [
        (
            format!("{CLASSIFY} --val-data other.csv"),
            &["other.csv, line 3", "never saw the label \"zedd\"", "mean \"zed\""][..],
        ),
        (
            format!("{CLASSIFY} --label-column catgory"),
            &["mean \"category\"", "are \"text\", \"category\""],
        ),
        (CLASSIFY.replace("table", "one"), &["at least two"]),
        (CLASSIFY.replace("table", "blank"), &["no row of blank.csv has a label"]),
        ("eval --model bert --data table.csv --grader exact --device cpu".into(), &["writes text"]),
        ("generate --model bert --prompt a --device cpu".into(), &["use predict"]),
    ] {
        sandbox.run(&command).fails(phrases);
        assert!(!sandbox.path("run").exists());
    }
}

#[test]
fn the_benchmark_takes_adapters_and_encoders() {
    let (chats, table) = (with_chats(), with_table());
    for (sandbox, model) in [(chats, "llama --lora 2 --recompute"), (table, "bert")] {
        let command = format!(
            "bench train --model {model} --batch 2 --seq 8 --warmup 1 --steps 1 --device cpu --json"
        );
        assert!(sandbox.run(&command).json()["loss"].as_f64() > Some(0.0));
    }
}
