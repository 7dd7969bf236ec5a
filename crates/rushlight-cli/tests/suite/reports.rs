use std::fs::{self, File};

use rushlight_models::testing::save_tiny_bert;
use serde_json::json;

use crate::{Sandbox, TRAIN};

#[test]
fn the_report_has_curves_speed_settings_and_a_sample_in_which_markup_is_text() {
    let sandbox = Sandbox::new();
    sandbox.write("a&lt;.txt", sandbox.read("data.txt"));
    let command = TRAIN.replace("data.txt", "a&lt;.txt") + " --steps 3 --resume --sample </pre><b>";
    sandbox.run(&command).succeeds();
    let page = String::from_utf8(sandbox.read("run/report.html")).unwrap();
    for part in ["tiny on a&amp;lt;.txt", "&lt;/pre&gt;&lt;b&gt;", "3 of 3", "tokens/s", "--lr"] {
        assert!(page.contains(part), "{part} in {page}");
    }
    assert_eq!(["<svg", "<polyline", "</pre>"].map(|tag| page.matches(tag).count()), [3, 4, 1]);
    sandbox.run(&command).succeeds();
    assert!(sandbox.read("run/report.html") == page.as_bytes());
}

#[test]
fn each_start_of_a_run_gives_tensorboard_a_file_with_its_steps() {
    let sandbox = Sandbox::new();
    for steps in [3, 5] {
        sandbox.run(&format!("{TRAIN} --steps {steps} --no-sample --resume")).succeeds();
    }
    let mut losses = Vec::new();
    for name in sandbox.list("run/tensorboard") {
        let bytes = sandbox.read(&format!("run/tensorboard/{name}"));
        let values = bytes.windows(15).filter_map(|it| it.strip_prefix(b"train/loss\x15"));
        losses.extend(values.map(|value| f32::from_le_bytes(value.try_into().unwrap())));
    }
    assert!(sandbox.metrics().iter().map(|line| line["loss"].as_f64().unwrap() as f32).eq(losses));
}

#[test]
fn completions_know_the_flags_and_a_mistyped_flag_gets_a_suggestion() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(
            sandbox.run(&format!("completions {shell}")).succeeds().stdout.contains("val-data")
        );
    }
    let ran = sandbox.run(&format!("{TRAIN} --acumulate 2"));
    assert!(ran.status == Some(2) && ran.stderr.contains("'--accumulate'"), "{ran:?}");
}

#[test]
fn labels_and_the_names_of_runs_stay_text_in_both_pages() {
    let sandbox = Sandbox::new();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    sandbox.write("a.csv", "text,label\na,<script>\na,<img>\nb,<img>\nb,<img>\n");
    let command = "train --model bert --data a.csv --val-data a.csv --steps 2 --device cpu --out";
    sandbox.run(&format!("{command} run")).succeeds();
    sandbox.run(&format!("{command} <u>&amp; --lr 0.125")).succeeds();
    let summary = sandbox.summary();
    assert!(summary["labels"][0]["support"] == 3 && summary["confusions"][0]["count"].is_u64());

    sandbox.run("report run <u>&amp;").succeeds();
    for (name, parts) in [
        ("run/report.html", ["&lt;script&gt;", "Before training", "confusions"]),
        ("comparison.html", ["&lt;u&gt;&amp;amp;", "Validation accuracy", "0.125"]),
    ] {
        let page = String::from_utf8(sandbox.read(name)).unwrap();
        assert!(parts.iter().all(|part| page.contains(part)), "{page}");
        assert!(!["<script", "<img", "<u>"].iter().any(|tag| page.contains(tag)), "{page}");
    }
    sandbox.run("report run").succeeds();
    sandbox.run("report run --out a.csv").fails(&["a.csv exists and is no comparison"]);
    sandbox.run("report run --out run/report.html").fails(&["is no comparison"]);
    sandbox.run("report run bert").fails(&["bert has no steps"]);
}

#[test]
fn many_measures_are_each_drawn_once_and_in_their_order() {
    let sandbox = Sandbox::new();
    let names = Vec::from_iter((0..300).rev().map(|at| format!("m{at}x")));
    let lines = [1, 2].map(|step| {
        let mut line = json!({"step": step, "loss": 1, "lr": 0.1, "grad_norm": 1, "val_loss": 1});
        names.iter().for_each(|name| line[format!("val_{name}")] = 0.5.into());
        format!("{line}\n")
    });
    fs::create_dir(sandbox.path("run")).unwrap();
    sandbox.write("run/metrics.jsonl", lines.concat());
    // The second replaces the first, which is far longer than what is read of it.
    for _ in 0..2 {
        sandbox.run("report run run").succeeds();
    }
    let page = String::from_utf8(sandbox.read("comparison.html")).unwrap();
    let (figures, charts) = page.split_once("By step").unwrap();
    assert_eq!(figures.matches("Validation m").count(), names.len());
    assert_eq!(charts.matches("<svg").count(), names.len() + 3);
    assert!(names.iter().map(|name| charts.find(name).unwrap()).is_sorted());
}

#[test]
fn a_runs_file_that_is_too_large_is_refused_unread() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    sandbox.write("run/metrics.jsonl", r#"{"step": 1, "loss": 1, "lr": 0.1, "grad_norm": 1}"#);
    for (command, name) in
        [("report run", "summary.json"), ("train --out run --resume", "run.json")]
    {
        File::create(sandbox.path("run").join(name)).unwrap().set_len((1 << 30) + 1).unwrap();
        sandbox.run(command).fails(&[name, "larger than 1 GiB"]);
    }
    sandbox.run("report run --out run/summary.json").fails(&["is no comparison"]);
}
