use std::fs;

use rushlight_models::testing::save_tiny_bert;
use serde_json::json;

use crate::{Ran, Sandbox};

pub fn with_bert() -> Sandbox {
    let sandbox = Sandbox::new();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    sandbox
}

pub fn write_all(sandbox: &Sandbox, files: &[(&str, &str)]) {
    for (name, text) in files {
        fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
        sandbox.write(name, text);
    }
}

/// A dry run on a row for each of `labels`.
fn dry_run(sandbox: &Sandbox, labels: &[&str], flags: &str) -> Ran {
    let rows = labels.iter().zip('a'..).map(|(label, text)| format!("{text}\t{label}\n"));
    sandbox.write("table.tsv", format!("text\tlabel\n{}", String::from_iter(rows)));
    sandbox.run(&format!("train --model bert --data table.tsv --dry-run{flags}"))
}

#[test]
fn spellings_of_one_label_are_one_class() {
    let sandbox = with_bert();
    for (labels, classes) in [
        (&["Pos", "pos", "pos", "pos.", "neg", "ne\u{200b}g"][..], "2 labels: neg, pos."),
        (
            &["card_arrival", "card arrival", "Card\u{a0} Arrival", "x"],
            "2 labels: card_arrival, x.",
        ),
        (&["caf\u{e9}", "cafe\u{301}", "\u{feff}tea"], "2 labels: caf\u{e9}, tea."),
        (&["1", "-1", "1.000", "A-", "A", "1-2", "12"], "6 labels: -1, 1, 12, 1-2, A, A-."),
    ] {
        let ran = dry_run(&sandbox, labels, "").succeeds();
        assert!(ran.stdout.contains(classes), "{ran:?}");
    }
    sandbox.write("val.csv", "text,label\nz,CARD ARRIVAL\n");
    let ran = dry_run(&sandbox, &["card_arrival", "x"], " --val-data val.csv").succeeds();
    assert!(ran.stdout.contains("and 1 for validation"), "{ran:?}");
}

#[test]
fn rows_without_a_label_are_left_out_and_counted() {
    let ran = dry_run(&with_bert(), &["1", "", "0", "NaN", "#N/A", "null", "1"], "").succeeds();
    assert!(ran.stdout.contains("3 rows with 2 labels: 0, 1."), "{ran:?}");
    let line = "4 of 7 rows have no label, and were left out (the first: table.tsv, line 3)";
    assert!(ran.stderr.contains(line), "{ran:?}");
}

#[test]
fn doubtful_labels_are_classes_only_on_request() {
    let sandbox = with_bert();
    for (labels, phrase) in [
        (["0", "2,5", "5"], "\"2,5\" is a number with a fraction"),
        (["yes", "N/A", "no"], "\"N/A\" may stand for a missing value"),
        (["a", "a,b", "b"], "\"a,b\" lists several labels"),
        (["a", "['a', 'c']", "b"], "lists several labels"),
        (["EU", "NA", "APAC"], "\"NA\" may stand for a missing value"),
        (["0", "None", "1"], "\"None\" may stand for a missing value"),
        (["yes", "-", "no"], "\"-\" may stand for a missing value"),
        (["O", "B-PER", "I-PER"], "is a word's tag"),
        (["a", "A", "b"], "\"A\" differs only in case from \"a\""),
    ] {
        dry_run(&sandbox, &labels, "").fails(&["table.tsv, line 3", phrase, "--task classify"]);
        let ran = dry_run(&sandbox, &labels, " --task classify").succeeds();
        assert!(ran.stdout.contains("3 labels"), "{ran:?}");
    }
}

#[test]
fn minus_one_is_a_class_of_a_scale_and_doubtful_beside_counted_classes() {
    let sandbox = with_bert();
    dry_run(&sandbox, &["0", "-1", "1", "2"], "").fails(&["line 3", "missing value"]);
    dry_run(&sandbox, &["0", "-1", "1"], "").succeeds();
    dry_run(&sandbox, &["0", "-1", "1", "2", "-2"], "").succeeds();
}

#[test]
fn brackets_hold_lists_only_where_some_hold_several_labels() {
    let sandbox = with_bert();
    for (labels, task, names) in [
        (["[red, blue]", "[]", "[red]"], "multi-label", "blue, red"),
        (["[bug]", "[idea]", "[bug]"], "classify", "[bug], [idea]"),
    ] {
        let ran = dry_run(&sandbox, &labels, "").succeeds();
        assert!(ran.stderr.contains(task) && ran.stdout.contains(names), "{ran:?}");
    }
}

#[test]
fn a_folder_of_texts_for_each_class_gives_a_row_for_each_file() {
    let sandbox = with_bert();
    let files = [("dev/1", "a\nb\n"), ("dev/2.txt", "c"), ("ops/1.txt", "d"), ("README", "About")];
    for (name, text) in files {
        write_all(&sandbox, &[(&format!("set/{name}"), text)]);
    }
    let ran = sandbox.run("train --model bert --data set --dry-run").succeeds();
    assert!(ran.stdout.contains("3 rows with 2 labels: dev, ops."), "{ran:?}");
}
