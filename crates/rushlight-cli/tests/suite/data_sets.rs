//! Data sets on a hub of the test's own, and several sources in one run.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::{Ran, Sandbox};

const CARD: &str = "\u{feff}---\r
configs:\r
- config_name: main\r
  data_files:\r
  - split: train\r
    path: main/train-*\r
  - split: validation\r
    path: [main/held.jsonl]\r
  - split: test\r
    path: main/test*\r
- config_name: other\r
  data_dir: other\r
---\r
# A card";
const PAGE: usize = 2;

/// It has one data set, `test/set`.
struct Hub {
    sandbox: Sandbox,
    endpoint: String,
    downloads: Arc<Mutex<Vec<String>>>,
}

fn pairs(name: &str, count: usize) -> String {
    (0..count).map(|at| format!("{}\n", json!({"id": format!("{name}{at}"), "question": format!("{name} {at}"), "answer": "a"}))).collect()
}

impl Hub {
    fn start<const N: usize>(files: [(&'static str, String); N]) -> Self {
        let (listener, files) = (TcpListener::bind("127.0.0.1:0").unwrap(), BTreeMap::from(files));
        let (endpoint, downloads) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
        let log = Arc::clone(&downloads);
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(answer(stream, &files, &log)))
        });
        Self { sandbox: Sandbox::new(), endpoint, downloads }
    }

    fn with_subsets() -> Self {
        Self::start([
            ("README.md", CARD.into()),
            ("main/held.jsonl", pairs("v", 2)),
            ("main/test 100%#.jsonl", pairs("t", 1)),
            ("main/train-00000-of-00002.jsonl", pairs("a", 3)),
            ("main/train-00001-of-00002.jsonl", pairs("b", 4)),
            ("other/dev.csv", "id,prompt,response\nd,p,r\n".into()),
            ("other/my_train.csv", "id,prompt,response\no1,p,r\no2,q,r\n".into()),
        ])
    }

    fn run(&self, arguments: &str) -> Ran {
        let mut command = self.sandbox.command(&format!("{arguments} --model tiny --device cpu"));
        Ran::from(command.env("HF_ENDPOINT", &self.endpoint).env_remove("HF_HUB_OFFLINE"))
    }

    fn ids(&self, flags: &str) -> String {
        let lines = self.run(&format!("predict --max-tokens 1 {flags}")).lines();
        Vec::from_iter(lines.iter().map(|line| line["id"].as_str().unwrap())).join(" ")
    }
}

fn answer(
    mut stream: TcpStream,
    files: &BTreeMap<&str, String>,
    log: &Mutex<Vec<String>>,
) -> io::Result<()> {
    let request = Vec::from_iter(
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let path = request[0]
        .split(' ')
        .nth(1)
        .unwrap()
        .replace("%20", " ")
        .replace("%23", "#")
        .replace("%25", "%");
    let file = path
        .strip_prefix("/datasets/test/set/resolve/abc/")
        .and_then(|name| files.get_key_value(name));
    let (status, body) = if path == "/api/datasets/test/set/revision/main" {
        ("200 OK".to_owned(), json!({"sha": "abc"}).to_string())
    } else if let Some(rest) = path.strip_prefix("/api/datasets/test/set/tree/abc?recursive=true") {
        let first = rest.strip_prefix("&cursor=").map_or(0, |it| it.parse().unwrap());
        let entries =
            files.keys().skip(first).take(PAGE).map(|name| json!({"type": "file", "path": name}));
        let next = format!("\r\nLink: <abc?recursive=true&cursor={}>; rel=\"next\"", first + PAGE);
        let status = format!("200 OK{}", if first + PAGE < files.len() { &next } else { "" });
        (
            status,
            Value::from_iter(entries.chain([json!({"type": "directory", "path": "train.csv"})]))
                .to_string(),
        )
    } else if let Some((name, text)) = file {
        if request[0].starts_with("GET") {
            log.lock().unwrap().push(name.to_string());
        }
        (
            format!("200 OK\r\nETag: \"{}\"", name.replace(|it: char| !it.is_alphanumeric(), "")),
            text.clone(),
        )
    } else {
        ("404 Not Found".to_owned(), String::new())
    };
    write!(
        stream,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[test]
fn subsets_and_splits_choose_the_files_across_pages() {
    let hub = Hub::with_subsets();
    assert_eq!(hub.ids("--data hf:test/set --subset main"), "t0");
    assert_eq!(*hub.downloads.lock().unwrap(), ["README.md", "main/test 100%#.jsonl"]);
    assert_eq!(hub.ids("--data hf:test/set --subset main --split train"), "a0 a1 a2 b0 b1 b2 b3");
    assert_eq!(hub.ids("--data hf:test/set/other hf:test/set/other:train --data hf:test/set:validation --subset main"), "d o1 o2 v0 v1");
    hub.run("eval --data hf:test/set").fails(&["hf:test/set", "--subset: main, other"]);
    hub.run("eval --data hf:test/set/main:dev").fails(&["\"dev\"", "train, validation, test"]);
    hub.run("eval --data hf:test/none").fails(&["hf:test/none", "check the name"]);
    hub.run("eval --data data.txt --split test").fails(&["--split", "hf:OWNER/NAME"]);
}

#[test]
fn a_run_validates_on_the_split_for_that_resumes_from_the_cache_and_names_the_data_in_its_card() {
    let hub = Hub::with_subsets();
    hub.run("train --data hf:test/set --subset main --out run --steps 2 --batch 2 --no-sample --max-tokens 0").succeeds();
    let settings = &hub.sandbox.summary()["settings"];
    assert_eq!([&settings["Training rows"], &settings["Validation rows"]], [7, 2]);
    assert!(hub.sandbox.path("hf/hub/datasets--test--set/snapshots/abc/main/held.jsonl").is_file());
    hub.sandbox.run("train --out run --resume --steps 3 --device cpu --no-sample").succeeds();
    assert!(
        String::from_utf8(hub.sandbox.read("run/model/README.md"))
            .unwrap()
            .contains("datasets: [\"test/set\"]")
    );

    let offline = |flags: &str| {
        hub.sandbox.run(&format!("eval --model tiny --device cpu --data hf:test/set/main{flags}"))
    };
    offline("").fails(&["the cached copy has no main/test"]);
    fs::remove_dir_all(hub.sandbox.path("hf/hub/datasets--test--set/.rushlight")).unwrap();
    offline(":train").succeeds();
    fs::remove_file(
        hub.sandbox
            .path("hf/hub/datasets--test--set/snapshots/abc/main/train-00001-of-00002.jsonl"),
    )
    .unwrap();
    offline(":train").fails(&["lacks some of 2 files"]);
}

#[test]
fn without_a_card_the_names_give_the_splits_and_no_script_is_run() {
    let sharded = Hub::start([
        ("data/train_sft-00000-of-00001-f3.jsonl", pairs("s", 1)),
        ("notes.json", "{}".into()),
    ]);
    assert_eq!(sharded.ids("--data hf:test/set"), "s0");
    let unnamed = Hub::start([
        ("a.jsonl", pairs("a", 1)),
        ("b.json", pairs("b", 1)),
        ("LICENSE.txt", "x".into()),
        ("dataset_infos.json", "{}".into()),
    ]);
    assert_eq!(unnamed.ids("--data hf:test/set:train"), "a0 b0");
    let only_test = Hub::start([("test.jsonl", pairs("t", 9))]);
    only_test.run("train --data hf:test/set --out run").fails(&["--split", ": test"]);
    let arrows = Hub::start([("data.arrow", "x".into()), ("stats.json", pairs("s", 1))]);
    arrows.run("eval --data hf:test/set").fails(&["data.arrow", "not read"]);
    let card = "---\nconfigs:\n- {config_name: a, data_files: [a.jsonl, empty.jsonl, b.csv]}\n- {config_name: b, data_files: [a.jsonl, gone.csv]}\n---";
    let listed = Hub::start([
        ("README.md", card.into()),
        ("a.jsonl", pairs("a", 1)),
        ("empty.jsonl", String::new()),
        ("b.csv", "id,prompt,response\nb,p,r\n".into()),
    ]);
    assert_eq!(listed.ids("--data hf:test/set/a"), "a0 b");
    listed.run("eval --data hf:test/set/b").fails(&["gone.csv"]);
    let scripted = Hub::start([("set.py", "print()".into()), ("raw.csv", "text\na\n".into())]);
    scripted.run("eval --data hf:test/set").fails(&["set.py", "no script is ever run"]);
    assert!(scripted.downloads.lock().unwrap().is_empty());
    let escaping = Hub::start([("a:b/x.jsonl", pairs("t", 1)), ("../../y.jsonl", pairs("t", 1))]);
    escaping.run("eval --data hf:test/set").fails(&["a:b/x.jsonl"]);
    assert!(escaping.downloads.lock().unwrap().is_empty());
}

#[test]
fn sources_in_different_layouts_train_as_one_file_of_their_rows() {
    let chat = |question: &str| json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "a"}]});
    let [mixed, joined] = [Sandbox::new(), Sandbox::new()];
    mixed.write("a.jsonl", format!("{}\n{}\n", chat("b"), chat("c")));
    mixed.write("b.csv", "instruction,output\nd,a\n");
    mixed.write("c.json", json!([{"conversations": [{"from": "human", "value": "e"}, {"from": "gpt", "value": "a"}]}]).to_string());
    joined.write(
        "all.jsonl",
        String::from_iter(["b", "c", "d", "e"].map(|it| format!("{}\n", chat(it)))),
    );
    let train = "train --model tiny --out run --device cpu --batch 2 --val-fraction 0 --no-sample --lr 0.01 --schedule constant";
    mixed.run(&format!("{train} --steps 1 --data a.jsonl b.csv --data c.json")).succeeds();
    mixed.run("train --out run --resume --steps 3 --device cpu --no-sample").succeeds();
    joined.run(&format!("{train} --steps 3 --data all.jsonl")).succeeds();
    assert!(mixed.result() == joined.result());
    mixed
        .run("eval --model tiny --device cpu --data a.jsonl data.txt")
        .fails(&["data.txt holds plain text", "a.jsonl holds chats"]);
}

#[test]
fn a_card_has_the_results_but_no_path_and_no_row_and_goes_along_in_an_export() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "secret.jsonl",
        String::from_iter(
            (0..20).map(|at| format!("{}\n", json!({"question": format!("{at}"), "answer": "zq"}))),
        ),
    );
    let model = sandbox.path("tiny");
    let train = format!(
        "train --model {} --data secret.jsonl --out run --device cpu --steps 2 --lora 2",
        model.display()
    );
    sandbox
        .run(&format!(
            "{train} --val-fraction 0.2 --seq 32 --max-tokens 0 --stop secret --no-sample"
        ))
        .succeeds();
    sandbox.run("export --model run/adapter --out new/merged").succeeds();
    let card = String::from_utf8(sandbox.read("run/model/README.md")).unwrap();
    assert!(
        ["task `chat`", "| `loss` | `", "| `--lora` | `2` |"]
            .iter()
            .all(|part| card.contains(part)),
        "{card}"
    );
    assert!(["secret", "zq", "tiny", "/"].iter().all(|part| !card.contains(part)), "{card}");
    assert_eq!(sandbox.read("new/merged/README.md"), card.as_bytes());
    assert_eq!(
        sandbox.read("new/merged/model.safetensors"),
        sandbox.read("run/model/model.safetensors")
    );

    let edited = card.replace("# Model card", "# Mine");
    sandbox.write("run/model/README.md", &edited);
    sandbox
        .run("train --out run --resume --steps 3 --select last --device cpu --no-sample")
        .succeeds();
    assert_eq!(sandbox.read("run/model/README.md"), edited.as_bytes());
    assert!(
        String::from_utf8(sandbox.read("run/adapter/README.md")).unwrap().contains("step 3 of 3")
    );

    let checkpoint = sandbox
        .list("run/checkpoints")
        .into_iter()
        .find(|it| it.ends_with(".safetensors"))
        .unwrap();
    sandbox
        .run(&format!("export --model run/checkpoints/{checkpoint} --out gguf/a.gguf --quant Q8_0"))
        .succeeds();
    assert_eq!(sandbox.list("gguf"), ["Modelfile", "a.gguf"]);
    sandbox.run("export --model run --out folder --quant q8_0").fails(&["end --out in .gguf"]);
}
