use serde_json::{Value, json};

use crate::Sandbox;
use crate::labels::{with_bert, write_all};

fn with_classifier() -> Sandbox {
    let sandbox = with_bert();
    sandbox.write("table.csv", "text,label\na,0\nb,1\n");
    let flags = "--out run --steps 1 --batch 2 --val-fraction 0 --device cpu";
    sandbox.run(&format!("train --model bert --data table.csv {flags}")).succeeds();
    sandbox
}

fn command(data: &str) -> String {
    format!("predict --model run/model --data {data} --batch 1 --device cpu")
}

/// The value of `key` in each line.
fn predicted(sandbox: &Sandbox, data: &str, key: &str) -> Value {
    let stdout = sandbox.run(&command(data)).succeeds().stdout;
    let lines = Vec::from_iter(stdout.lines().map(|line| line.parse::<Value>().unwrap()));
    assert!(lines.iter().zip(1..).all(|(line, row)| line["row"] == row), "{stdout}");
    lines.iter().map(|line| line[key].clone()).collect()
}

#[test]
fn each_row_gets_its_line_however_empty_it_is() {
    let sandbox = with_classifier();
    sandbox.write("clean.jsonl", r#"["a b c d", "", "e f", "g"]"#);
    let expected = predicted(&sandbox, "clean.jsonl", "score");
    assert!(expected[0] != expected[2] && expected[2] != expected[3], "{expected}");
    for (name, text) in [
        ("gap.csv", "text\na b c d\n\ne f\ng\n\n"),
        ("bare.csv", "a b c d\n\ne f\ng\n"),
        ("cells.csv", "note,text\nx,a b c d\n,\n\n,e f\n,g\n"),
        ("short.csv", "note,text\nx,a b c d\ny\n,e f\n,g\n"),
        ("lines.txt", "a b c d\r\n\r\ne f\r\ng"),
        ("mac.txt", "a b c d\r\re f\rg\r"),
        ("null.json", r#"[{"text": "a b c d"}, {"text": null}, {"text": "e f"}, {"text": "g"}]"#),
        ("none.json", r#"[{"text": "a b c d"}, {}, {"text": "e f"}, {"text": "g"}]"#),
    ] {
        sandbox.write(name, text);
        assert_eq!(predicted(&sandbox, name, "score"), expected, "{name}");
    }
    sandbox.write("bare.csv", "thanks\na b\nc d\ne f\n");
    sandbox.run(&command("bare.csv")).fails(&["bare.csv, line 1", "header or a row"]);
}

#[test]
fn a_line_names_its_rows_id_or_file() {
    let sandbox = with_classifier();
    sandbox.write("ids.csv", "ID,text\n007,a\n,\n\"x\"\"y\",\n");
    assert_eq!(predicted(&sandbox, "ids.csv", "id"), json!(["007", null, "x\"y"]));
    sandbox.write("ids.json", r#"[{"text": "a"}, {"id": 5, "text": "b"}, {"text": "c"}]"#);
    assert_eq!(predicted(&sandbox, "ids.json", "id"), json!([null, 5, null]));
    write_all(&sandbox, &[("set/a/1.txt", "a\nb"), ("set/b/1.txt", "c")]);
    let paths = predicted(&sandbox, "set", "path").to_string().replace("\\\\", "/");
    assert_eq!(paths, r#"["set/a/1.txt","set/b/1.txt"]"#);
}
