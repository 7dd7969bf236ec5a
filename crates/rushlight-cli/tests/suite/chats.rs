//! Chats and completions, from their files to the tokens that are scored.

use std::fs;

use rushlight_models::testing::{edit_json, save_tiny_llama};
use serde_json::{Value, json};

use crate::tasks::assert_resumes_exactly;
use crate::{Ran, Sandbox};

const TRAIN: &str = "train --model llama --data chats.jsonl --out run --batch 2 --device cpu";
const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}\
    {{ '<assistant>' if add_generation_prompt }}";
/// It shows tools and calls, and the reasoning of the last turn alone.
const RICH: &str = "{{ tools | tojson if tools is not none }}{{ mood }}{% for m in messages %}<{{ m.role }}>\
    {{ '(' ~ m.reasoning_content ~ ')' if loop.last and m.reasoning_content }}{{ m.content }}\
    {% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}\
    {{ '<assistant>' if add_generation_prompt }}";

pub fn with_template(template: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_llama(&sandbox.path("llama"), json!({}));
    sandbox.write("llama/chat_template.jinja", template);
    sandbox
}

pub fn with_plain_template() -> Sandbox {
    with_template(PLAIN)
}

pub fn dry_run(sandbox: &Sandbox, file: &str, flags: &str) -> Ran {
    sandbox.run(
        format!("train --model llama --data {file} --val-fraction 0 --dry-run {flags}").trim_end(),
    )
}

/// The rows that a dry run shows, with `$` for the end token.
#[track_caller]
pub fn shown(ran: Ran) -> Vec<String> {
    let text = ran.succeeds().stdout.replace("<|endoftext|>", "$");
    let rows = text.split("\n---\n").next().unwrap().split("--- row ").skip(1);
    rows.map(|row| row.split_once('\n').unwrap().1.trim_end_matches('\n').to_owned()).collect()
}

fn write(sandbox: &Sandbox, rows: impl IntoIterator<Item = Value>) {
    sandbox.write("chats.jsonl", String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
}

fn dry_run_of(sandbox: &Sandbox, row: Value, flags: &str) -> Ran {
    write(sandbox, [row]);
    dry_run(sandbox, "chats.jsonl", flags)
}

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn thinker(number: usize) -> Value {
    let answer = |text: &str| json!({"role": "assistant", "reasoning_content": format!("r{text}"), "content": text});
    json!({"messages": [turn("user", &format!("q{number}")), answer("a"), turn("user", "p"), answer("b")]})
}

#[test]
fn every_layout_of_a_chat_gives_the_same_tokens() {
    let sandbox = with_template(PLAIN);
    let messages = json!([turn("system", "s"), turn("user", "q\n\nc"), turn("assistant", "a")]);
    let parts = json!([{"type": "text", "text": "q\n\n"}, {"type": "text", "value": "c"}]);
    for row in [
        json!({"messages": messages, "prompt": "q", "tools": []}),
        json!({"messages": messages.to_string(), "system": "s"}),
        json!({"messages": [messages[0], {"role": "User", "content": parts, "name": null}, messages[2]]}),
        json!({"system": "s", "conversations": [{"from": "human", "value": "q\n\nc"}, {"from": "gpt", "value": "a"}]}),
        json!({"system": "s", "instruction": "q", "input": "c", "output": "a", "text": "s q c a"}),
        json!({"system": "s", "instruction": "q\r\n\r\nc", "input": "", "output": "a"}),
        json!({"system": "s", "instruction": "q", "question": "c", "answer": "a"}),
        json!({"system_prompt": "s", "Question": "q\n\nc", "Answer": "a", "label": true}),
        json!({"prompt": [messages[0], messages[1]], "completion": [messages[2]]}),
    ] {
        let expected = ["<system>s$<user>q\n\nc$<assistant>⟦a$⟧"];
        assert_eq!(shown(dry_run_of(&sandbox, row.clone(), "")), expected, "{row}");
    }
    let misspelled = json!({"messages": [turn("user", "q"), turn("asistant", "a")]});
    dry_run_of(&sandbox, misspelled, "").fails(&["line 1: message 2 has the role"]);
}

#[test]
fn a_key_that_first_stands_far_down_is_read() {
    let sandbox = with_template(PLAIN);
    let plain = vec![json!({"instruction": "q", "output": "a"}); 30];
    write(
        &sandbox,
        plain
            .iter()
            .cloned()
            .chain([json!({"instruction": "q", "output": "a", "tools": [{"name": "f"}]})]),
    );
    dry_run(&sandbox, "chats.jsonl", "")
        .fails(&["line 31", "\"tools\" would go unused in 1 of 31 rows"]);
}

#[test]
fn chats_that_pandas_wrote_into_cells_are_read() {
    let sandbox = with_template(RICH);
    let messages = r#"[{'role': 'user', 'content': ""it's""}, {'role': 'assistant', 'content': None, 'tool_calls': [{'name': 'f', 'arguments': '{""x"": true}'}]}]"#;
    for cell in [messages.to_owned(), messages.replace("}, {'role", "}\n {'role")] {
        for name in ["messages", "dialogue"] {
            sandbox.write("chats.csv", format!(",{name}\n0,\"{cell}\"\n"));
            assert_eq!(
                shown(dry_run(&sandbox, "chats.csv", "")),
                [r#"<user>it's$<assistant>⟦f{"x": true}$⟧"#]
            );
        }
    }
}

#[test]
fn only_the_completion_is_scored_after_a_prompt_of_messages() {
    let prompt = [turn("user", "q"), turn("assistant", "a"), turn("user", "p")];
    let row = json!({"prompt": prompt, "completion": [turn("assistant", "b")]});
    assert_eq!(
        shown(dry_run_of(&with_template(PLAIN), row, "")),
        ["<user>q$<assistant>a$<user>p$<assistant>⟦b$⟧"]
    );
}

#[test]
fn a_rows_variables_reach_the_template() {
    let row = json!({"prompt": "q", "response": "a", "reasoning": "r", "chat_template_kwargs": {"mood": "!"}});
    assert_eq!(shown(dry_run_of(&with_template(RICH), row, "")), ["!<user>q$<assistant>⟦(r)a$⟧"]);
}

#[test]
fn a_part_with_no_place_is_refused_with_its_count_unless_it_is_ignored() {
    let sandbox = with_template(PLAIN);
    let mut with_tools = thinker(0);
    with_tools["tools"] = json!([{"name": "f"}]);
    with_tools["messages"][0]["id"] = "m1".into();
    write(
        &sandbox,
        [json!({"messages": [turn("user", "q"), turn("assistant", "a")]}), thinker(1), with_tools],
    );
    let reasoning = "line 2: \"reasoning_content\" would go unused in 2 of 3 rows";
    let tools = "line 3: \"tools\" would go unused in 1 of 3 rows";
    dry_run(&sandbox, "chats.jsonl", "").fails(&[
        reasoning,
        tools,
        "--ignore reasoning_content,tools",
    ]);
    dry_run(&sandbox, "chats.jsonl", "--ignore reasoning_content").fails(&[tools]);
    sandbox.run("eval --model llama --data chats.jsonl --device cpu").fails(&[reasoning]);
    let ran = dry_run(&sandbox, "chats.jsonl", "--ignore reasoning_content,tools");
    assert!(ran.stderr.contains(r#"not using the column "tools" and the field "id""#), "{ran:?}");
    assert_eq!(shown(ran)[2], "<user>q0$<assistant>⟦a$⟧<user>p$<assistant>⟦b$⟧");
}

#[test]
fn a_chat_of_several_sequences_is_one_row_in_training_and_in_evaluation() {
    let sandbox = with_template(RICH);
    write(&sandbox, (0..10).map(thinker));
    assert_eq!(
        shown(dry_run(&sandbox, "chats.jsonl", ""))[..2],
        ["<user>q0$<assistant>⟦(ra)a$⟧", "<user>q0$<assistant>a$<user>p$<assistant>⟦(rb)b$⟧"]
    );
    let command = format!("{TRAIN} --val-fraction 0.2 --save-every 3 --lr 0.01 --no-sample");
    let ran = sandbox.run(&command).succeeds();
    assert!(ran.stderr.contains("96 tokens (24 more for validation): 4 steps"), "{ran:?}");
    assert_resumes_exactly(&sandbox, &command);

    let eval =
        |flags| sandbox.run(&format!("eval --model llama --device cpu --json {flags}")).json();
    let together = eval("--data chats.jsonl --batch 3");
    let apart = (0..10).flat_map(|number| {
        let (mut first, mut second) = (thinker(number), thinker(number));
        first["messages"].as_array_mut().unwrap().truncate(2);
        second["messages"][1]["weight"] = 0.into();
        [first, second]
    });
    write(&sandbox, apart);
    let apart = eval("--data chats.jsonl");
    assert_eq!([&together["tokens"], &apart["tokens"]], [120, 120]);
    assert!((together["loss"].as_f64().unwrap() - apart["loss"].as_f64().unwrap()).abs() < 1e-5);
}

#[test]
fn rows_that_hold_the_templates_tokens_stand_as_they_are() {
    let sandbox = with_template(PLAIN);
    let (prompt, end) = ("<user>q<|endoftext|><assistant>", "<|endoftext|>");
    for row in [
        json!({"prompt": prompt, "completion": "a"}),
        json!({"prompt": prompt, "completion": format!("a{end}")}),
        json!({"text": format!("{prompt}a{end}\n")}),
    ] {
        write(&sandbox, [row.clone(), row]);
        assert_eq!(shown(dry_run(&sandbox, "chats.jsonl", "")), ["<user>q$<assistant>⟦a$⟧"; 2]);
    }
    let text = json!({"text": format!("ab{end}")});
    write(&sandbox, [text.clone(), text]);
    assert_eq!(shown(dry_run(&sandbox, "chats.jsonl", "")), ["a⟦b$ab$⟧"]);
}

#[test]
fn the_task_may_be_chosen_and_is_printed() {
    let sandbox = with_template(PLAIN);
    fs::remove_file(sandbox.path("llama/chat_template.jinja")).unwrap();
    let row = json!({"prompt": "The sky is", "completion": " blue."});
    assert!(dry_run_of(&sandbox, row.clone(), "").stderr.contains("(task: chat)"));
    assert_eq!(shown(dry_run_of(&sandbox, row, "--task completion")), ["The sky is⟦ blue.$⟧"]);
    sandbox.run(&format!("{TRAIN} --task completion --val-fraction 0")).succeeds();
    assert!(!sandbox.path("run/model/chat_template.jinja").exists());

    let row = json!({"text": "abc", "summary": "d"});
    assert_eq!(shown(dry_run_of(&sandbox, row, "--task text")), ["a⟦bc$⟧"]);
    dry_run(&sandbox, "data.txt", "--task chat").fails(&["plain text", "--task chat"]);
    dry_run_of(&sandbox, json!({"text": "abc"}), "--task chat").fails(&["--task chat"]);
    dry_run_of(&sandbox, thinker(0), "--task completion").fails(&["--prompt-column"]);
}

#[test]
fn another_template_is_used_and_saved_with_the_result() {
    let sandbox = with_template(PLAIN);
    edit_json(&sandbox.path("llama/tokenizer_config.json"), json!({"chat_template": PLAIN}));
    save_tiny_llama(&sandbox.path("other"), json!({}));
    write(&sandbox, [thinker(0)]);
    dry_run(&sandbox, "chats.jsonl", "--chat-template other").fails(&["other", "no chat template"]);
    dry_run(&sandbox, "chats.jsonl", "--chat-template data.txt").fails(&["data.txt", "Jinja"]);
    sandbox.write("other/chat_template.jinja", RICH);
    for source in ["other", "other/chat_template.jinja"] {
        let ran = dry_run(&sandbox, "chats.jsonl", &format!("--chat-template {source}"));
        assert_eq!(shown(ran)[0], "<user>q0$<assistant>⟦(ra)a$⟧");
    }
    sandbox.run(&format!("{TRAIN} --chat-template other --val-fraction 0 --lora 2")).succeeds();
    for folder in ["run/model", "run/adapter"] {
        assert_eq!(sandbox.read(&format!("{folder}/chat_template.jinja")), RICH.as_bytes());
        let settings = sandbox.read(&format!("{folder}/tokenizer_config.json"));
        assert!(!String::from_utf8(settings).unwrap().contains("chat_template"));
    }
}

#[test]
fn chats_are_whole_up_to_the_context_and_only_a_given_seq_cuts_them() {
    let sandbox = with_template(PLAIN);
    edit_json(&sandbox.path("llama/config.json"), json!({"max_position_embeddings": 3000}));
    let row = |length| json!({"prompt": "q".repeat(1500), "response": "a".repeat(length)});
    write(&sandbox, [row(499), row(1)]);
    let ran = sandbox.run(&format!("{TRAIN} --val-fraction 0 --no-sample")).succeeds();
    assert!(ran.stderr.contains("on 502 tokens") && !ran.stderr.contains("warning"), "{ran:?}");

    write(&sandbox, [row(1), row(1600)]);
    dry_run(&sandbox, "chats.jsonl", "").fails(&[
        "line 2",
        "context of 3000",
        "1 of 2 rows",
        "--seq 3000",
    ]);
    let ran = dry_run(&sandbox, "chats.jsonl", "--seq 3000").succeeds();
    assert!(ran.stderr.contains("1 of 2 rows are longer than --seq"), "{ran:?}");
}

#[test]
fn a_run_keeps_the_date_that_its_template_wrote() {
    let sandbox = with_template(&format!("{{{{ strftime_now('%d %b') }}}}{PLAIN}"));
    write(&sandbox, (0..4).map(|number| json!({"prompt": number, "response": "a"})));
    let on = |date: &str, flags: &str| {
        let mut command = sandbox.command(&format!("{TRAIN} --steps 2 --save-every 1 {flags}"));
        Ran::from(command.env("RUSHLIGHT_DATE", date))
    };
    assert!(on("2020-02-03", "--dry-run").succeeds().stdout.contains("03 Feb<user>"));
    on("soon", "--dry-run").fails(&["RUSHLIGHT_DATE is \"soon\""]);
    on("2020-02-03", "--no-sample").succeeds();
    assert_resumes_exactly(&sandbox, &format!("{TRAIN} --no-sample"));
}

#[test]
fn generate_points_a_chat_model_to_its_template() {
    let sandbox = with_plain_template();
    for (flags, is_told) in [("llama", true), ("llama --chat", false), ("tiny", false)] {
        let command = format!("generate --prompt q --max-tokens 1 --device cpu --model {flags}");
        let ran = sandbox.run(&command).succeeds();
        assert_eq!(ran.stderr.contains("add --chat"), is_told, "{ran:?}");
    }
}
