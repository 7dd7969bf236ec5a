//! A run's folder with any JSON for a few values in one of its files is read or refused.

#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, thread};

use rushlight::comm::{self, Communicator, Options};
use rushlight::{Device, Result};
use rushlight_fuzz::{Input, allow, alter, join_header, model, path, pick, read_json};
use rushlight_fuzz::{settings, split_header, write};
use rushlight_models::{Model, ModelConfig, ModelFiles};
use rushlight_train::{StoredRun, Summary, TrainSettings, compare_runs, train, train_among};
use serde_json::{Value, json};

const CHECKPOINT: &str = "run/checkpoints/step-00000002.safetensors";
const METRICS: &str = "run/metrics.jsonl";
/// Each file, the part of it to alter, and whether the run is then resumed. It never is with altered
/// settings, since those may name a command.
const PARTS: [(&str, &str, bool); 9] = [
    ("run/run.json", "", false),
    ("run/run.json", "/settings", false),
    ("run/summary.json", "", false),
    (METRICS, "", false),
    (CHECKPOINT, "", false),
    (CHECKPOINT, "/run/settings", false),
    (CHECKPOINT, "/shares", false),
    (CHECKPOINT, "/position", true),
    ("run/reference.json", "/scores", true),
];

/// The files of a run on preferences, whose two ranks have shared out the weights.
static RUN: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let rows = ["a", "b", "c", "d"].map(|it| json!({"prompt": it, "chosen": "y", "rejected": "n"}));
    let mut settings = settings("a.json", json!(rows).to_string().as_bytes());
    (settings.conditions.steps, settings.conditions.batch) = (Some(2), Some(2));
    (settings.val_fraction, settings.habits.shard_weights) = (Some(0.25), true);
    let (files, settings) = (&ModelFiles::folder(model("llama")).unwrap(), &settings);
    thread::scope(|scope| {
        for transport in comm::threads(2) {
            let comm =
                Communicator::new(transport, &Device::cpu().unwrap(), Options::new()).unwrap();
            scope.spawn(move || drop(train_among(&comm, files, settings, |_| {}).unwrap()));
        }
    });
    files_in(&path("run"))
});

fn files_in(path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.to_owned(), fs::read(path).unwrap())],
    }
}

fn rewrite(file: &str, change: impl FnOnce(&mut Value)) {
    let original = fs::read(path(file)).unwrap();
    let bytes = match file {
        CHECKPOINT => {
            let (mut header, values) = split_header(&original);
            let notes = &mut header["__metadata__"];
            let mut manifest = notes["rushlight.manifest"].as_str().unwrap().parse().unwrap();
            change(&mut manifest);
            let (text, mut checksum) = (manifest.to_string(), flate2::Crc::new());
            checksum.update(text.as_bytes());
            notes["rushlight.manifest"] = text.into();
            notes["rushlight.manifest_crc32"] = checksum.sum().to_string().into();
            join_header(&header, values)
        }
        METRICS => {
            let lines = serde_json::Deserializer::from_slice(&original).into_iter::<Value>();
            let mut lines = lines.map(|line| line.unwrap()).collect();
            change(&mut lines);
            let lines = lines.as_array().into_iter().flatten();
            String::from_iter(lines.map(|line| format!("{line}\n"))).into()
        }
        _ => {
            let mut contents = read_json(file);
            change(&mut contents);
            contents.to_string().into()
        }
    };
    write(file, &bytes);
}

fn resuming() -> TrainSettings {
    let mut settings = TrainSettings::default();
    (settings.out, settings.resume) = (Some(path("run")), true);
    settings
}

fn resume() -> Result<()> {
    let mut settings = resuming();
    settings.conditions.steps = Some(3);
    train(&ModelFiles::folder(model("llama"))?, &settings, &Device::cpu()?, |_| {}).map(drop)
}

fn read_settings() -> Result<()> {
    let Some(run) = StoredRun::to_resume(&resuming(), None)? else { return Ok(()) };
    run.fill_in(&mut resuming(), None).and(run.model()).map(drop)
}

fn load(model: &str) -> Result<Model> {
    let files = ModelFiles::open(path(model), |_| {})?;
    Model::load(&ModelConfig::load(&files)?, &files, &Device::cpu()?)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (input, files) = (&mut Input::new(bytes), &*RUN);
    fs::remove_dir_all(path("run")).unwrap();
    for (file, bytes) in files {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, bytes).unwrap();
    }
    let &(file, part, resumes) = pick(&PARTS, input);
    let spare =
        json!({"stage": "saved", "version": 1, "val_loss": 1.0, "reward": 0.5, "epochs": 2});
    rewrite(file, |contents| alter(contents.pointer_mut(part).unwrap(), &spare, input));
    match file {
        _ if resumes => allow(resume()),
        CHECKPOINT => {
            allow(read_settings());
            allow(load(CHECKPOINT));
        }
        "run/run.json" => {
            allow(load("run"));
            // A checkpoint's description comes first.
            fs::remove_dir_all(path("run/checkpoints")).unwrap();
            allow(read_settings());
        }
        _ => {
            allow(Summary::read(path("run")).map(|it| it.map(|it| it.gains().len())));
            allow(compare_runs(&[path("run"), path("run")], &path("comparison.html")));
        }
    }
});
