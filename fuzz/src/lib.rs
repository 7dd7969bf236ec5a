//! What the targets share.

mod altering;
mod chatting;
mod headers;
mod models;
mod seeds;

use std::io::{Cursor, Write};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use rushlight::Result;
use rushlight_models::ModelFiles;
use rushlight_train::{Preview, TrainSettings};
use serde_json::Value;
use tempfile::TempDir;
use zip::write::{SimpleFileOptions, ZipWriter};

pub use self::altering::{Input, alter, pick};
pub use self::chatting::{TEMPLATES, chats, encode_chat, tokenizer_with};
pub use self::headers::{join_header, split_header};
pub use self::models::{export_gguf, model, run_model};
pub use self::seeds::{mutate, numbered};

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: every target asks for a path before it starts a thread.
    unsafe {
        // A fuzzed name must not reach the network, or the user's caches.
        env::set_var("HF_HUB_OFFLINE", "1");
        env::set_var("HF_HUB_CACHE", folder.path().join("hub"));
        env::set_var("RUSHLIGHT_CACHE", folder.path().join("cache"));
    }
    folder
});

pub fn path(name: &str) -> PathBuf {
    FOLDER.path().join(name)
}

pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

pub fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap()
}

/// Does `work` while the file `name` has `contents`.
pub fn with_json(name: &str, contents: &Value, work: impl FnOnce()) {
    let original = fs::read(path(name)).unwrap();
    write(name, contents.to_string().as_bytes());
    work();
    write(name, &original);
}

/// Takes either outcome. `FUZZ_LOG=1` prints it, which shows how far the inputs get.
pub fn allow<T>(outcome: Result<T>) {
    if env::var_os("FUZZ_LOG").is_some() {
        eprintln!("outcome: {}", outcome.map_or_else(|it| it.to_string(), |_| "read".into()));
    }
}

pub fn zip(files: &[(&str, &[u8])], method: zip::CompressionMethod) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        archive.start_file(name, SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// The settings for training on all of a file.
pub fn settings(name: &str, bytes: &[u8]) -> TrainSettings {
    let mut settings = TrainSettings::new(write(name, bytes), path("run"));
    settings.val_fraction = Some(0.0);
    settings
}

/// What `train --dry-run` makes of the data.
pub fn preview(model_name: &str, settings: &TrainSettings) -> Result<Preview> {
    rushlight_train::preview(&ModelFiles::folder(model(model_name))?, settings, usize::MAX, |_| {})
}
