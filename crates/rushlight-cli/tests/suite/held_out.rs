use std::fs;

use rushlight_models::testing::{save_png, save_tiny_llama, save_tiny_resnet};
use serde_json::json;

use crate::Sandbox;
use crate::labels::{with_bert, write_all};

/// What a dry run would train on, and what it would hold out.
#[track_caller]
fn counts(sandbox: &Sandbox, model: &str, data: &str) -> [usize; 2] {
    let ran = sandbox.run(&format!("train --model {model} --data {data} --dry-run")).succeeds();
    let line = ran.stdout.lines().find(|line| line.contains(" to train on, and ")).unwrap();
    let line = line.replace(',', "");
    Vec::from_iter(line.split(' ').filter_map(|word| word.parse().ok())).try_into().unwrap()
}

/// A labelled row for each of `letters`.
fn table(letters: &str) -> String {
    let rows = letters.chars().zip(0..).map(|(letter, row)| format!("{letter},{}\n", row % 2));
    format!("text,label\n{}", String::from_iter(rows))
}

#[test]
fn equal_texts_fall_on_one_side_whatever_their_labels() {
    let sandbox = with_bert();
    // Seven rows of each text, in either case, can only be held out together.
    let letters = "abcdefghijk";
    sandbox.write("table.csv", table(&(letters.repeat(4) + &letters.to_uppercase().repeat(3))));
    assert_eq!(counts(&sandbox, "bert", "table.csv --val-fraction 0.2"), [63, 14]);
    assert_eq!(counts(&sandbox, "bert", "table.csv --val-fraction 0.01"), [70, 7]);
    sandbox.write("table.csv", table(&"a".repeat(40)));
    assert_eq!(counts(&sandbox, "bert", "table.csv"), [40, 0]);
}

#[test]
fn the_answers_to_one_prompt_fall_on_one_side() {
    let sandbox = Sandbox::new();
    save_tiny_llama(&sandbox.path("llama"), json!({}));
    let write = |prompts: &str| {
        let rows =
            prompts.chars().flat_map(|it| ('0'..'5').map(move |answer| format!("{it},{answer}\n")));
        sandbox.write("chats.csv", format!("prompt,response\n{}", String::from_iter(rows)));
    };
    // Each row scores its answer and an end token.
    write("abcdefgh");
    assert_eq!(counts(&sandbox, "llama", "chats.csv --val-fraction 0.15"), [70, 10]);
    write("a");
    assert_eq!(counts(&sandbox, "llama", "chats.csv --val-fraction 0.2"), [8, 2]);
}

#[test]
fn a_document_that_is_held_out_has_no_copy_in_training() {
    let sandbox = Sandbox::new();
    let [once, twice] = ["a\nb\nc\nd\nz\nz\n", "a\nz\nb\nc\nd\nz\n"].map(|rows| {
        sandbox.write("rows.csv", format!("text\n{rows}"));
        let flags = "--val-fraction 0.3 --steps 1 --batch 1 --no-sample --device cpu";
        sandbox.run(&format!("train --model tiny --data rows.csv --out run {flags}")).succeeds();
        let metrics = sandbox.metrics();
        fs::remove_dir_all(sandbox.path("run")).unwrap();
        metrics[0]["loss"].clone()
    });
    assert_eq!(once, twice);
    write_all(&sandbox, &[("docs/a.txt", "01234567"), ("docs/b.txt", "89"), ("val.txt", "89")]);
    assert_eq!(counts(&sandbox, "tiny", "docs --val-data val.txt"), [8, 2]);
}

#[test]
fn files_for_validation_and_tests_are_never_trained_on() {
    let sandbox = with_bert();
    let [train, dev, test] = ["abcdefgh", "ijk", "lmnop"].map(table);
    write_all(
        &sandbox,
        &[("set/train.csv", &train), ("set/dev.csv", &dev), ("set/test.csv", &test)],
    );
    assert_eq!(counts(&sandbox, "bert", "set"), [8, 3]);
    assert_eq!(counts(&sandbox, "bert", "set --val-fraction 0.25"), [6, 2]);
    assert_eq!(counts(&sandbox, "bert", "set --val-data set/test.csv"), [8, 5]);
    assert_eq!(counts(&sandbox, "bert", "set/train.csv --val-data set"), [8, 8]);

    let flags = "--out run --steps 1 --batch 2 --device cpu";
    let ran = sandbox.run(&format!("train --model bert --data set {flags}")).succeeds();
    let uses = "training on set/train.csv; validation on set/dev.csv; leaving out set/test.csv";
    assert!(ran.stderr.replace('\\', "/").contains(uses), "{ran:?}");
    assert_eq!(sandbox.metrics()[0]["val_examples"], 3);
    assert_eq!(
        sandbox.run("eval --model run/model --data set --json --device cpu").json()["examples"],
        5
    );

    fs::remove_file(sandbox.path("set/train.csv")).unwrap();
    sandbox.run("train --model bert --data set --dry-run").fails(&["only data for validation"]);
}

#[test]
fn validation_data_is_known_by_any_path_and_by_its_rows() {
    let sandbox = with_bert();
    write_all(&sandbox, &[("set/a.csv", &table("abcd")), ("set/b.csv", &table("efghij"))]);
    fs::hard_link(sandbox.path("set/b.csv"), sandbox.path("link.csv")).unwrap();
    for path in ["set/b.csv", "./set/../set/b.csv", "link.csv"] {
        assert_eq!(counts(&sandbox, "bert", &format!("set --val-data {path}")), [4, 6]);
    }
    sandbox.write("other.csv", table("abz"));
    assert_eq!(counts(&sandbox, "bert", "set --val-data other.csv"), [8, 3]);
}

#[test]
fn images_are_parted_by_their_folders_and_by_their_content() {
    let sandbox = Sandbox::new();
    save_tiny_resnet(&sandbox.path("resnet"));
    let save = |folder: &str, shades: &[u8]| {
        fs::create_dir_all(sandbox.path(folder)).unwrap();
        for (number, &shade) in shades.iter().enumerate() {
            save_png(&sandbox.path(&format!("{folder}/{number}.png")), 8, 8, |_, _| [shade; 3]);
        }
    };
    save("set/train/dev", &[1, 2].repeat(3));
    save("set/train/ops", &[3, 4].repeat(3));
    assert_eq!(counts(&sandbox, "resnet", "set"), [9, 3]);
    save("set/val/ops", &[5, 6]);
    save("set/test/dev", &[7]);
    assert_eq!(counts(&sandbox, "resnet", "set"), [12, 2]);
}

#[test]
fn a_test_table_is_known_however_its_name_is_spelled() {
    for (training, test) in [
        ("train", "tests"),
        ("train", "hold-out"),
        ("ticketsTrain", "ticketsTest"),
        ("data", "held_out"),
        ("data", "test_questions"),
    ] {
        let sandbox = with_bert();
        fs::create_dir(sandbox.path("set")).unwrap();
        sandbox.write(&format!("set/{training}.csv"), table("abcd"));
        sandbox.write(&format!("set/{test}.csv"), table("efgh"));
        assert_eq!(counts(&sandbox, "bert", "set --val-fraction 0"), [4, 0], "{test}");
    }
}

#[test]
fn a_chat_and_its_start_fall_on_one_side() {
    let sandbox = crate::chats::with_plain_template();
    let chat = |texts: &[&str]| {
        let turns = ["user", "assistant"].iter().cycle().zip(texts);
        let turns =
            Vec::from_iter(turns.map(|(role, text)| json!({"role": role, "content": text})));
        format!("{}\n", json!({"messages": turns}))
    };
    let pair = |first| chat(&[first, "a"]) + &chat(&[first, "a", "r", "b"]);
    sandbox.write("chats.jsonl", ["p", "q", "s", "t"].map(pair).concat());
    // Each answer is scored with its end token, so a pair has six.
    assert_eq!(counts(&sandbox, "llama", "chats.jsonl --val-fraction 0.25"), [18, 6]);
    sandbox.write("start.jsonl", chat(&["q", "c"]));
    assert_eq!(counts(&sandbox, "llama", "chats.jsonl --val-data start.jsonl"), [18, 2]);
}
