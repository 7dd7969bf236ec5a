//! A language model's answers: `predict`, graders and `chat`.

use std::fs::{self, File};

use rushlight_models::testing::save_tiny_llama;
use serde_json::{Value, json};

use crate::{Ran, Sandbox};

const FLAGS: &str = "--model llama --max-tokens 6 --device cpu";
const TEMPLATE: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";

pub fn with_llama() -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_llama(&sandbox.path("llama"), json!({}));
    sandbox.write("llama/chat_template.jinja", TEMPLATE);
    sandbox
}

pub fn write(sandbox: &Sandbox, rows: impl IntoIterator<Item = Value>) {
    sandbox.write("rows.jsonl", String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
}

fn predict(sandbox: &Sandbox, flags: &str) -> Ran {
    sandbox.run(&format!("predict {FLAGS} --data rows.jsonl{flags}"))
}

fn generate(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.run(&format!("generate {FLAGS} --temperature 0 --json {flags}")).json()
}

#[test]
fn each_layout_is_answered_as_generate_answers_its_prompt() {
    let sandbox = with_llama();
    let prompts = ["a", "abcdefghijklmnopqrstuvwxyz", "xyz"];
    let alone = |flags| {
        prompts.map(|it| generate(&sandbox, &format!("--prompt {it}{flags}"))["tokens"].take())
    };
    let (plain, chatted) = (alone(""), alone(" --chat"));
    type Row = fn(&str) -> Value;
    let layouts: [(Row, _, _); 9] = [
        (|it| json!({"text": it}), " --task chat", &chatted),
        (|it| json!({"prompt": it, "answer": ["a", "b"]}), "", &chatted),
        (|it| json!({"prompt": it, "id": it}), "", &chatted),
        (|it| json!({"question": it, "answer": "b", "label": false}), "", &chatted),
        (|it| json!({"messages": [{"role": "user", "content": it}]}), "", &chatted),
        (
            |it| json!({"messages": [{"role": "user", "content": it}, {"role": "assistant", "content": "b"}]}),
            "",
            &chatted,
        ),
        (|it| json!({"text": it, "category": "b"}), " --prompt-column text", &chatted),
        (|it| json!({"text": it}), "", &plain),
        (|it| json!({"prompt": it}), " --task completion", &plain),
    ];
    for (row, flags, expected) in layouts {
        write(&sandbox, prompts.map(row));
        let lines = predict(&sandbox, flags).lines();
        assert_eq!(
            Vec::from_iter(lines.iter().map(|line| line["tokens"].clone())),
            expected,
            "{}",
            row("a")
        );
        assert!(
            lines[2]["row"] == 3
                && lines[2]["id"] == row("xyz")["id"]
                && lines[2]["finish"] == "length"
        );
    }
    sandbox.write("lines.txt", prompts.join("\n"));
    let lines = sandbox.run(&format!("predict {FLAGS} --data lines.txt")).lines();
    assert_eq!(lines[1]["tokens"], plain[1]);
}

#[test]
fn no_part_of_a_prompt_is_lost_in_silence() {
    let sandbox = with_llama();
    let tools = json!([{"type": "function", "function": {"name": "add", "parameters": {}}}]);
    for (row, phrase) in [
        (json!({"question": "q", "choices": ["x", "y"]}), "--ignore choices"),
        (json!({"prompt": "q", "tools": tools}), "--ignore tools"),
        (json!({"prompt": "q".repeat(300)}), "read at most"),
    ] {
        write(&sandbox, [row]);
        predict(&sandbox, "").fails(&["rows.jsonl, line 1", phrase]);
    }
    sandbox.write("llama/chat_template.jinja", "{{ tools | tojson }}".to_owned() + TEMPLATE);
    write(&sandbox, [json!({"prompt": "q", "tools": tools}), json!({"prompt": "q"})]);
    let lines = predict(&sandbox, "").lines();
    assert_ne!(lines[0]["tokens"], lines[1]["tokens"]);
}

#[test]
fn empty_prompts_and_empty_rows_are_named() {
    let sandbox = with_llama();
    write(&sandbox, ["a", " ", ""].map(|it| json!({"prompt": it})));
    let ran = predict(&sandbox, "");
    assert!(
        ran.stderr.contains("2 of 3 prompts are empty") && ran.stderr.contains("line 2"),
        "{ran:?}"
    );
    assert_eq!(ran.lines().len(), 3);

    sandbox.write("rows.csv", "prompt,answer\na,1\n,\nb,2\n");
    let ran = sandbox.run(&format!("predict {FLAGS} --data rows.csv"));
    ran.fails(&["rows.csv, line 3", "the row is empty"]);
    // As in training, there is nothing to grade in such a row.
    let figures =
        sandbox.run(&format!("eval {FLAGS} --data rows.csv --grader exact --json")).json();
    assert_eq!(figures["tokens"], 4);
}

#[cfg(unix)]
#[test]
fn the_loss_and_the_grade_can_both_come_from_a_pipe() {
    use std::io::Write;

    let (sandbox, (reader, mut writer)) = (with_llama(), std::io::pipe().unwrap());
    writeln!(writer, "{}", json!({"prompt": "a", "answer": "1"})).unwrap();
    drop(writer);
    let mut eval =
        sandbox.command(&format!("eval {FLAGS} --data /dev/stdin --grader exact --json"));
    let figures = Ran::from(eval.stdin(reader)).json();
    assert!(figures["loss"].is_f64() && figures["grade"].is_f64(), "{figures}");
}

/// It has learned to answer `a` with `1 or 2`, and `b` with `3`.
fn with_tuned_llama() -> Sandbox {
    let sandbox = with_llama();
    write(
        &sandbox,
        [("a", "1 or 2"), ("b", "3")].map(|(q, a)| json!({"question": q, "answer": a})),
    );
    let flags = "--steps 150 --lr 0.02 --val-fraction 0 --no-sample --device cpu";
    sandbox.run(&format!("train --model llama --data rows.jsonl --out run {flags}")).succeeds();
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    fs::rename(sandbox.path("run/model"), sandbox.path("llama")).unwrap();
    sandbox
}

#[test]
fn answers_end_at_stop_strings_and_are_graded() {
    let sandbox = with_tuned_llama();
    let run = |command: &str| sandbox.run(&format!("{command} --model llama --device cpu"));
    let lines = run("predict --data rows.jsonl --stop or --stop 3x").lines();
    assert_eq!([&lines[0]["text"], &lines[1]["text"], &lines[0]["finish"]], ["1 ", "3", "stop"]);
    assert_eq!(
        run("generate --chat --prompt a --temperature 0 --stop or").succeeds().stdout,
        "1 \n"
    );

    write(
        &sandbox,
        [("a", "2"), ("a", "1"), ("b", " 3"), ("b", "3.0")]
            .map(|(q, a)| json!({"question": q, "answer": a})),
    );
    for (grader, grade) in [("exact", 0.25), ("number", 0.75), ("contains", 0.75), ("json", 0.5)] {
        let figures = run(&format!("eval --data rows.jsonl --json --grader {grader}")).json();
        assert!(
            figures["grade"] == grade && figures["cut_off"] == 0.0 && figures["loss"].is_f64(),
            "{grader}: {figures}"
        );
    }
    let figures = run("eval --data rows.jsonl --json --grader exact --max-tokens 3").json();
    assert_eq!(figures["cut_off"], 0.5);
    write(
        &sandbox,
        [json!({"question": "a", "answer": "2"}), json!({"question": "b", "answer": "many"})],
    );
    run("eval --data rows.jsonl --grader number").fails(&["rows.jsonl, line 2", "no number"]);
    let chat = json!([{"role": "user", "content": "b"}]);
    for (row, column) in [
        (json!({"problem": "b", "solution": "so 4", "answer": 3}), "answer"),
        (json!({"prompt": "b", "rejected": "4", "chosen": "3"}), "chosen"),
        (json!({"prompt": "b", "category": "4", "expected": "3"}), "expected"),
        (json!({"messages": chat, "reasoning": "4", "answer": "3"}), "answer"),
    ] {
        write(&sandbox, [row]);
        let ran = run("eval --data rows.jsonl --json --grader exact");
        assert!(ran.stderr.contains(&format!("against the column {column:?}")), "{ran:?}");
        assert_eq!(ran.json()["grade"], 1.0);
    }
    write(&sandbox, [json!({"question": "b", "answer": {"a": 1}})]);
    assert_eq!(run("eval --data rows.jsonl --json --grader json").json()["grade"], 0.0);
    write(&sandbox, [json!({"question": "a"})]);
    run("eval --data rows.jsonl --grader exact").fails(&["rows.jsonl, line 1", "no answer"]);
}

#[cfg(unix)]
fn graded_by(sandbox: &Sandbox, script: &str) -> Ran {
    let mut command =
        sandbox.command(&format!("eval {FLAGS} --data rows.jsonl --json --grader-timeout 2"));
    Ran::from(command.args(["--grader-command", script]))
}

#[cfg(unix)]
#[test]
fn a_command_gets_each_answer_with_its_row_as_json() {
    let sandbox = with_llama();
    let rows = ["$(touch x)", "b\nc"]
        .map(|it| json!({"prompt": it, "tests": ["it is so in all of these cases"]}));
    write(&sandbox, rows.clone());
    let script =
        r#"n=0; while read -r line; do printf '%s\n' "$line" >> got; n=$((n+1)); echo $n; done"#;
    assert_eq!(graded_by(&sandbox, script).json()["grade"], 1.5);
    let (got, answers) = (
        String::from_utf8(sandbox.read("got")).unwrap(),
        predict(&sandbox, " --ignore tests").lines(),
    );
    let expected = rows.iter().zip(answers).map(
        |(row, answer)| json!({"prompt": row["prompt"], "completion": answer["text"], "row": row}),
    );
    assert!(got.lines().map(|line| line.parse::<Value>().unwrap()).eq(expected), "{got}");
    assert!(!sandbox.path("x").exists());
}

#[cfg(unix)]
#[test]
fn a_command_that_fails_is_named_with_its_row_and_ended() {
    let sandbox = with_llama();
    // More than a pipe holds.
    write(&sandbox, [0, 1].map(|_| json!({"prompt": "a", "notes": "x".repeat(1 << 20)})));
    for (script, phrases) in [
        ("read -r line; echo 1", ["line 2", "ended without a grade"]),
        ("sleep 600; echo 1", ["line 1", "no grade within 2 s"]),
        ("echo 1; echo nan; sleep 600", ["line 2", "wrote \"nan\""]),
        ("yes x | tr -d '\\n'", ["line 1", "is no number"]),
        ("while read -r line; do echo 1; done; exit 3", ["the grader", "status: 3"]),
        ("yes 1", ["the grader", "more lines"]),
    ] {
        graded_by(&sandbox, script).fails(&phrases);
    }
}

#[cfg(unix)]
#[test]
fn a_busy_grader_does_not_outlive_a_killed_command() {
    let sandbox = with_llama();
    write(&sandbox, [json!({"prompt": "a"})]);
    // Our standard error stays open, and this call waits, for as long as the grader lives.
    let ran = graded_by(&sandbox, "kill -s KILL $PPID; sleep 100; echo alive >&2");
    assert!(ran.status.is_none() && !ran.stderr.contains("alive"), "{ran:?}");
}

#[test]
fn a_chat_remembers_its_turns_until_it_starts_again() {
    let sandbox = with_tuned_llama();
    let flags = "--model llama --device cpu --temperature 0 --max-tokens 9";
    sandbox.write("typed", "a\n\nxy\n/new\nb\n");
    let mut command = sandbox.command(&format!("chat {flags}"));
    let ran = Ran::from(command.stdin(File::open(sandbox.path("typed")).unwrap())).succeeds();
    let turns = [("user", "a"), ("assistant", "1 or 2"), ("user", "xy")];
    write(
        &sandbox,
        [
            json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}),
        ],
    );
    let second = sandbox.run(&format!("predict {flags} --data rows.jsonl")).json();
    assert_eq!(ran.stdout, format!("1 or 2\n{}\n3\n", second["text"].as_str().unwrap()));
}

#[test]
fn flags_for_writing_that_are_out_of_range_are_refused_as_they_are_read() {
    for flag in ["--min-p 2", "--repetition-penalty 0"] {
        let ran =
            Sandbox::new().run(&format!("train --model absent --data absent --out run {flag}"));
        assert!(ran.stderr.contains("expected a number from"), "{ran:?}");
    }
}

#[test]
fn predict_ends_when_nobody_reads() {
    let sandbox = with_llama();
    write(&sandbox, ["a", "b"].map(|text| json!({"text": text})));
    let mut command = sandbox.command(&format!("predict {FLAGS} --data rows.jsonl"));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // That warning follows the last answer.
    assert!(predict(&sandbox, "").stderr.contains("were cut off"));
    assert!(!Ran::from(command.stdout(writer)).succeeds().stderr.contains("were cut off"));
}
