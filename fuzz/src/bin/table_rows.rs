//! The columns of each task, with any values in them, are read or refused.

#![no_main]

use std::sync::LazyLock;

use rushlight_fuzz::{Input, allow, alter, pick, preview, settings};
use rushlight_train::Task;
use serde_json::{Value, json};

const TASKS: [Task; 10] = [
    Task::Text,
    Task::Chat,
    Task::Completion,
    Task::Dpo,
    Task::Kto,
    Task::Classify,
    Task::MultiLabel,
    Task::Regress,
    Task::Tag,
    Task::Embed,
];

/// Two rows for each task, with the model that takes them.
static TABLES: LazyLock<Vec<(&str, Value)>> = LazyLock::new(|| {
    let chat = |answer| json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}]);
    let two = |row: &dyn Fn(&str, usize) -> Value| json!([row("a", 0), row("b c", 1)]);
    vec![
        ("llama", two(&|text, _| json!({"text": text}))),
        ("llama", two(&|text, _| json!({"messages": chat(text.to_owned())}))),
        (
            "llama",
            two(
                &|text, _| json!({"instruction": "q", "input": "r", "output": text, "history": [["s", "t"]]}),
            ),
        ),
        ("llama", two(&|text, _| json!({"prompt": "q", "chosen": text, "rejected": "z"}))),
        (
            "llama",
            two(&|text, _| json!({"chosen": chat(text.to_owned()), "rejected": chat("z".into())})),
        ),
        (
            "llama",
            two(
                &|text, _| json!({"chosen": format!("Human: q\n\nAssistant: {text}"), "rejected": "Human: q\n\nAssistant: é"}),
            ),
        ),
        ("llama", two(&|text, at| json!({"prompt": "q", "completion": text, "label": at == 0}))),
        ("bert", two(&|text, at| json!({"premise": text, "hypothesis": "d", "label": at}))),
        ("bert", two(&|text, at| json!({"text": text, "score": at as f64 + 0.5}))),
        ("bert", two(&|text, _| json!({"text": text, "labels": [text, "x"]}))),
        ("bert", two(&|text, at| json!({"text": text, "labels": [at, 1, 0]}))),
        ("bert", two(&|text, _| json!({"tokens": [text, "d"], "ner_tags": ["B-PER", "O"]}))),
        ("bert", two(&|text, at| json!({"tokens": [text, "d"], "tags": [at, 2]}))),
        ("bert", two(&|text, _| json!({"anchor": text, "positive": "d", "negative": ["e", "f"]}))),
        (
            "llama",
            two(
                &|text, _| json!({"query": text, "positive": "d", "negative_1": "e", "negative_2": "f"}),
            ),
        ),
    ]
});

static SPARE: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "system": "s", "reasoning": "r", "context": "c", "title": "t", "split": "test", "id": 1,
        "label": "N/A", "labels": "a,b|c", "score": "1,5", "kto_tag": false, "text_pair": " ",
        "prompt": [{"role": "user", "content": "q"}], "tools": [{"name": "f"}], "negative_3": "g",
        "chat_template_kwargs": {"a": 1}, "image": "a.png", "weight": 0, "text": "<|endoftext|>",
    })
});

fn as_csv(rows: &[Value]) -> String {
    let cell = |value: &Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        format!("\"{}\"", text.replace('"', "\"\""))
    };
    let names = Vec::from_iter(rows.iter().take(1).filter_map(Value::as_object).flatten());
    let line = |of: &dyn Fn(&str) -> Value| {
        Vec::from_iter(names.iter().map(|(name, _)| cell(&of(name)))).join(",") + "\n"
    };
    let rows = rows.iter().map(|row| line(&|name| row[name].clone()));
    line(&|name| name.into()) + &String::from_iter(rows)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [flags, task, bytes @ ..] = bytes else { return };
    let input = &mut Input::new(bytes);
    let (model, mut rows) = pick(&TABLES, input).clone();
    alter(&mut rows, &SPARE, input);
    let mut settings = match &rows {
        Value::Array(rows) if flags & 1 == 1 => settings("a.csv", as_csv(rows).as_bytes()),
        _ => settings("a.json", rows.to_string().as_bytes()),
    };
    settings.val_fraction = Some(if flags & 2 == 0 { 0.0 } else { 0.5 });
    settings.shaping.seq = (flags & 12 == 12).then_some(1 + usize::from(flags >> 4));
    settings.reading.task = (*task >= 160).then(|| TASKS[usize::from(*task) % TASKS.len()]);
    allow(preview(model, &settings));
});
