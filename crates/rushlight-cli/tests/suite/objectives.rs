//! The tasks beside a language model's and one label to a text.

use std::fs;

use rushlight_models::testing::{save_tiny_bert, save_tiny_llama};
use serde_json::{Value, json};

use crate::Sandbox;
use crate::tasks::{assert_close, assert_resumes_exactly};

const TRAIN: &str = "train --model start --data rows.jsonl --out run --device cpu";
const LEARN: &str =
    "--batch 8 --steps 80 --lr 0.01 --dropout 0 --save-every 78 --val-data rows.jsonl";
const LETTERS: [&str; 4] = ["a", "b", "c", "d"];

/// Each family of encoder, with a window that the rows exceed where it has one.
fn encoders() -> [Value; 4] {
    ["bert", "xlm-roberta", "mpnet", "modernbert"].map(|family| {
        json!({
            "model_type": family, "pad_token_id": 0, "hidden_size": 16, "hidden_act": "gelu",
            "local_attention": 4, "global_attn_every_n_layers": 2, "initializer_range": 0.1,
        })
    })
}

/// A row for each two of the letters, and an encoder as `start`.
fn with_rows(encoder: Value, row: impl Fn(usize, usize) -> Value) -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_bert(&sandbox.path("start"), encoder);
    let lines = (0..16).map(|number| format!("{}\n", row(number / 4, number % 4)));
    sandbox.write("rows.jsonl", String::from_iter(lines));
    sandbox
}

fn with_bert(row: impl Fn(usize, usize) -> Value) -> Sandbox {
    with_rows(encoders()[0].clone(), row)
}

/// Trains as `task` and resumes. Returns the saved model's figures, which are those that were
/// selected, and its predictions.
#[track_caller]
fn learned(sandbox: &Sandbox, task: &str, flags: &str) -> (Value, Vec<Value>) {
    let command = format!("{TRAIN} {LEARN}{flags}");
    let ran = sandbox.run(&command).succeeds();
    assert!(ran.stderr.contains(&format!("(task: {task})")), "{ran:?}");
    assert_resumes_exactly(sandbox, &command);
    let flags = "--model run --data rows.jsonl --device cpu";
    let figures = sandbox.run(&format!("eval {flags} --json")).json();
    for (name, value) in figures.as_object().unwrap() {
        assert_close(value, &sandbox.summary()["selected"][name]);
    }
    let predicted = sandbox.run(&format!("predict {flags}")).lines();
    assert_eq!(predicted.len(), 16);
    (figures, predicted)
}

fn text(one: usize, other: usize) -> String {
    format!("{} {}", LETTERS[one], LETTERS[other])
}

#[test]
fn a_pair_is_classified_by_its_second_text() {
    let sandbox = with_bert(
        |one, other| json!({"premise": LETTERS[one], "hypothesis": LETTERS[other], "label": LETTERS[other]}),
    );
    let (figures, _) = learned(&sandbox, "classify", "");
    assert_eq!([&figures["accuracy"], &figures["macro_f1"]], [1.0, 1.0]);
    let command = "predict --model run --data rows.jsonl --device cpu --top-k 9";
    let lines = sandbox.run(command).lines();
    assert_eq!(lines.len(), 16);
    for (line, label) in lines.iter().zip(LETTERS.iter().cycle()) {
        let top = line["top"].as_array().unwrap();
        let scores = Vec::from_iter(top.iter().map(|it| it["score"].as_f64().unwrap()));
        assert_eq!([&line["label"], &top[0]["label"]], [label, label]);
        assert!(scores.len() == 4 && scores.is_sorted_by(|one, next| one >= next), "{line}");
        assert_close(&json!(scores.iter().sum::<f64>()), &json!(1));
    }
}

#[test]
fn a_model_gets_pairs_only_if_it_learned_from_them_or_the_columns_are_named() {
    let sandbox = with_bert(|one, other| json!({"text": text(one, other), "label": one}));
    sandbox.write("pairs.csv", "question,answer,label\na,b,0\nc,d,1\n");
    for (learned, other, column) in
        [("rows.jsonl", "pairs.csv", "question"), ("pairs.csv", "rows.jsonl", "text")]
    {
        let command = TRAIN.replace("rows.jsonl", learned);
        sandbox.run(&format!("{command} --steps 1 --lora 2 --val-fraction 0")).succeeds();
        for model in ["run/model", "run/adapter"] {
            let predict = format!("predict --model {model} --device cpu --data");
            sandbox.run(&format!("{predict} {learned}")).succeeds();
            sandbox.run(&format!("{predict} {other}")).fails(&["but the model learned from"]);
            sandbox.run(&format!("{predict} {other} --text-column {column}")).succeeds();
        }
        fs::remove_dir_all(sandbox.path("run")).unwrap();
    }
}

#[test]
fn what_only_looks_like_another_task_is_classified() {
    let sandbox = with_bert(|_, _| json!({}));
    for table in ["text\tpositive\na b\t1\nc d\t0\n", &"a b\tB-Class\nc d\tE-Class\n".repeat(9)] {
        let header = if table.starts_with("text") { "" } else { "text\tlabel\n" };
        sandbox.write("a.tsv", header.to_owned() + table);
        let ran = sandbox.run("train --model start --data a.tsv --val-fraction 0 --dry-run");
        assert!(ran.succeeds().stderr.contains("(task: classify)"), "{table}");
    }
}

#[test]
fn numbers_with_fractions_are_values_to_regress_on() {
    let sandbox =
        with_bert(|one, other| json!({"text": text(one, other), "label": one as f64 / 2.0}));
    let (figures, lines) = learned(&sandbox, "regress", "");
    let errors = (0..).zip(&lines).map(|(row, line)| {
        (line["value"].as_f64().unwrap() - f64::from(row / 4) / 2.0).powi(2) / 16.0
    });
    assert_close(&json!(errors.sum::<f64>()), &figures["mse"]);
    assert!(figures["mse"].as_f64() < Some(0.01) && figures["spearman"].as_f64() > Some(0.95));
}

#[test]
fn a_text_gets_several_labels_or_none() {
    let labels = |one, other| {
        Vec::from_iter((0..2).filter(|it| [one, other].contains(it)).map(|it| LETTERS[it]))
    };
    let sandbox =
        with_bert(|one, other| json!({"text": text(one, other), "labels": labels(one, other)}));
    let (figures, lines) = learned(&sandbox, "multi-label", "");
    assert_eq!(figures["micro_f1"], 1.0);
    for (row, line) in lines.iter().enumerate() {
        let mut given =
            Vec::from_iter(line["labels"].as_array().unwrap().iter().flat_map(Value::as_str));
        given.sort();
        assert_eq!(given, labels(row / 4, row % 4));
    }
}

/// `ax` and `bx` are two pieces each, and make a name together.
fn tagged(one: usize, other: usize) -> [Vec<&'static str>; 2] {
    let phrases = [
        (&["ax", "bx"][..], &["B-PER", "I-PER"][..]),
        (&["c"], &["B-LOC"]),
        (&["dd"], &["O"]),
        (&["e", "f"], &["O", "O"]),
    ];
    [[phrases[one].0, phrases[other].0].concat(), [phrases[one].1, phrases[other].1].concat()]
}

#[test]
fn every_encoder_tags_words_and_finds_spans_in_plain_text() {
    for encoder in encoders() {
        let sandbox = with_rows(encoder.clone(), |one, other| {
            let [tokens, tags] = tagged(one, other);
            json!({"tokens": tokens, "ner_tags": tags})
        });
        let (figures, lines) = learned(&sandbox, "tag", "");
        assert_eq!([&figures["f1"], &figures["words"]], [&json!(1.0), &json!(48)], "{encoder}");
        assert_eq!(lines[1]["tags"], json!(["B-PER", "I-PER", "B-LOC"]));

        sandbox.write("new.txt", "ç  ax bx\n");
        let line = sandbox.run("predict --model run --data new.txt --device cpu").json();
        let spans = line["spans"].as_array().unwrap().iter();
        let spans = spans.map(|it| json!([it["label"], it["text"], it["start"], it["end"]]));
        assert_eq!(
            json!(Vec::from_iter(spans)),
            json!([["LOC", "ç", 0, 1], ["PER", "ax bx", 3, 8]])
        );
    }
}

#[test]
fn a_conll_file_gives_what_lists_give() {
    let sandbox = with_bert(|one, other| {
        let [tokens, tags] = tagged(one, other);
        json!({"tokens": tokens, "tags": tags})
    });
    let command = format!("{TRAIN} --steps 3 --batch 4");
    sandbox.run(&command).succeeds();
    let expected = sandbox.result();
    for (start, line, end) in [
        ("", "WORD\tTAG", "\n"),
        ("", "TAG\tWORD", "\n"),
        ("# first\n", "WORD TAG", "\n"),
        ("# id 7 domain=en\n", "WORD _ _ TAG", "\n"),
        ("\u{feff}-DOCSTART- -X- O\r\n\r\n", "WORD NN TAG", "\r\n"),
    ] {
        let sentences = (0..16).map(|row| {
            let [tokens, tags] = tagged(row / 4, row % 4);
            let filled = |(word, tag)| line.replace("WORD", word).replace("TAG", tag) + end;
            String::from_iter(tokens.into_iter().zip(tags).map(filled))
        });
        sandbox.write("rows.conll", start.to_owned() + &Vec::from_iter(sentences).join(end));
        fs::remove_dir_all(sandbox.path("run")).unwrap();
        sandbox.run(&command.replace("jsonl", "conll")).succeeds();
        assert!(sandbox.result() == expected, "{line}");
    }
}

#[test]
fn numbered_tags_are_measured_by_word_and_give_no_spans() {
    let sandbox = with_bert(
        |one, other| json!({"tokens": [LETTERS[one], LETTERS[other]], "ner_tags": [one, other]}),
    );
    let (figures, _) = learned(&sandbox, "tag", "");
    assert!(figures["accuracy"] == 1.0 && figures["f1"].is_null(), "{figures}");
    sandbox.write("new.txt", "b a");
    let line = sandbox.run("predict --model run --data new.txt --device cpu").json();
    assert_eq!(line, json!({"row": 1, "tags": ["1", "0"], "words": ["b", "a"]}));
}

#[test]
fn rows_whose_answers_do_not_fit_are_refused() {
    let sandbox = with_bert(|_, _| json!({}));
    let words = |tags| json!({"tokens": ["a", "b"], "tags": tags});
    let label = |label| json!({"text": "a", "label": label});
    let pair = |positive| json!({"query": "a", "positive": positive});
    for (flags, rows, phrase) in [
        ("tag", [json!([0, 1]), json!([1])].map(words), "line 2: it has 2 words and 1 tags"),
        ("tag", [json!([0, 1]), json!([1, -100])].map(words), "line 2: -100 is no tag"),
        ("regress", [json!(0.5), json!("high")].map(label), "line 2: \"label\" holds \"high\""),
        ("multi-label", [json!([0, 1]), json!([0.5, 1])].map(label), "line 2: \"label\" holds 0.5"),
        (
            "embed",
            [json!(["b"]), json!(["b", "c"])].map(pair),
            "line 2: \"positive\" must hold one",
        ),
        ("embed", [json!("b"), json!("b")].map(pair), "only one positive"),
        ("embed --batch 1", [json!("b"), json!("c")].map(pair), "teaches nothing"),
    ] {
        sandbox.write("rows.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
        sandbox.run(&format!("{TRAIN} --val-fraction 0 --task {flags}")).fails(&[phrase]);
        assert!(!sandbox.path("run").exists());
    }
}

/// Each anchor has a positive of its own, and some rows repeat it.
fn triplet(one: usize, other: usize) -> Value {
    let (other, repeats) = (other % 3, 1 + one);
    json!({"anchor": text(one, other), "positive": format!("{one} {other}"), "negative": "z ".repeat(repeats)})
}

#[test]
fn anchors_come_nearest_to_their_positives() {
    let sandbox = with_bert(triplet);
    let (figures, lines) = learned(&sandbox, "embed", "");
    assert!(sandbox.summary()["before"]["mrr"].as_f64() < Some(0.7));
    assert_eq!([&figures["mrr"], &figures["recall_at_1"]], [1.0, 1.0]);
    assert_eq!(lines[0]["embedding"].as_array().unwrap().len(), 16);
    assert!(sandbox.path("run/model/modules.json").exists());
}

#[test]
fn negatives_span_the_step_however_it_is_split_into_passes_and_among_ranks() {
    let sandbox = with_bert(triplet);
    let [whole, parts @ ..] = [
        "cpu --batch 6",
        "cpu --batch 2 --accumulate 3",
        "cpu,cpu --batch 6",
        "cpu,cpu --batch 3 --accumulate 2",
        "cpu,cpu,cpu,cpu --batch 3 --accumulate 2 --shard-weights",
    ]
    .map(|split| {
        let flags = "--steps 4 --lr 0.003 --dropout 0 --val-fraction 0";
        sandbox.run(&format!("{} {flags}", TRAIN.replace("cpu", split))).succeeds();
        let metrics = sandbox.metrics();
        assert_eq!(metrics.len(), 4);
        fs::remove_dir_all(sandbox.path("run")).unwrap();
        metrics
    });
    for (part, whole) in parts.iter().flat_map(|part| part.iter().zip(&whole)) {
        assert_close(&part["loss"], &whole["loss"]);
        let [part, whole] = [part, whole].map(|it| it["grad_norm"].as_f64().unwrap());
        assert!((part / whole - 1.0).abs() < 1e-3, "{part} and {whole}");
    }
}

#[test]
fn a_decoder_classifies_by_its_last_token_with_or_without_adapters() {
    for flags in ["", " --lora 4"] {
        let sandbox =
            with_bert(|one, other| json!({"text": text(one, other), "label": LETTERS[other]}));
        fs::remove_dir_all(sandbox.path("start")).unwrap();
        save_tiny_llama(&sandbox.path("start"), json!({}));
        let (figures, _) = learned(&sandbox, "classify", flags);
        assert_eq!(figures["accuracy"], 1.0);
        if !flags.is_empty() {
            let adapted =
                sandbox.run("eval --model run/adapter --data rows.jsonl --device cpu --json");
            assert_close(&adapted.json()["loss"], &figures["loss"]);
        }
    }
}
