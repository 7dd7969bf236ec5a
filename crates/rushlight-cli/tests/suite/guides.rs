//! The commands of the README and of the guides, as they stand, on tiny models.

use std::fs;
use std::path::Path;

use rushlight_models::testing::{save_tiny_bert, save_tiny_llama};
use serde_json::json;

use crate::{Ran, Sandbox};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// The commands that start with these are other programs', and are not run.
const OTHERS: [&str; 6] =
    ["cargo install", "cargo test", "llama-cli", "ollama", "pip install", "python3 -m venv"];

/// A clone's sample data, and a tiny model in a folder of each hub id that the pages name.
fn like_a_clone() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(format!("{ROOT}/examples"), sandbox.path("examples")).unwrap();
    for owner in ["HuggingFaceTB", "sentence-transformers"] {
        fs::create_dir(sandbox.path(owner)).unwrap();
    }
    for size in ["135M", "360M"] {
        let folder = sandbox.path(&format!("HuggingFaceTB/SmolLM2-{size}-Instruct"));
        save_tiny_llama(&folder, json!({"hidden_size": 32, "num_hidden_layers": 1}));
    }
    save_tiny_bert(&sandbox.path("sentence-transformers/all-MiniLM-L6-v2"), json!({}));
    sandbox
}

/// Each command of a page's `sh` blocks, on one line.
fn commands(page: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(ROOT).join(page)).unwrap().replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).map(str::to_owned).collect()
}

/// Runs a page's commands. Ranks take the CPU, and a launcher's command runs as one process.
fn follow(sandbox: &Sandbox, page: &str) {
    let mut count = 0;
    for line in commands(page) {
        if OTHERS.iter().any(|other| line.starts_with(other)) {
            continue;
        }
        let starts = ["rushlight ", "cargo run --release -p rushlight-cli -- "];
        let Some((_, arguments)) = starts.iter().find_map(|start| line.split_once(start)) else {
            panic!("{page} has an unknown command: {line}");
        };
        let script = format!(r#""$0" {}"#, arguments.replace("cuda:0,cuda:1", "cpu,cpu"));
        let mut shell = sandbox.program("sh");
        let ran = Ran::from(shell.args(["-c", &script, env!("CARGO_BIN_EXE_rushlight")]));
        assert_eq!(ran.status, Some(0), "{page}: {line}\n{}", ran.stderr);
        count += 1;
    }
    assert!(count > 0, "{page} has no command");
}

#[test]
fn the_readmes_command_tunes_a_model() {
    let sandbox = like_a_clone();
    follow(&sandbox, "README.md");
    assert_eq!(sandbox.summary()["status"], "finished");
}

/// In the README's order, since a guide may start from the result of an earlier one.
#[test]
fn the_guides_can_be_followed_one_after_another() {
    let readme = fs::read_to_string(Path::new(ROOT).join("README.md")).unwrap();
    let listed = readme.split("(docs/guides/").skip(1).map(|rest| rest.split(')').next().unwrap());
    let listed = Vec::from_iter(listed);
    assert_eq!(listed.len(), fs::read_dir(format!("{ROOT}/docs/guides")).unwrap().count());
    let sandbox = like_a_clone();
    for name in listed {
        follow(&sandbox, &format!("docs/guides/{name}"));
    }
}
