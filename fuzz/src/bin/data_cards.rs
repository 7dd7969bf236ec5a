//! A cached data set with any bytes as its card is read or refused.

#![no_main]

use std::sync::Once;

use rushlight_fuzz::{allow, path, preview, start_from, write};
use rushlight_train::TrainSettings;

const SET: &str = "hub/datasets--owner--set";
const FILES: [&str; 6] = [
    "data/train-00000-of-00001.csv",
    "data/test-00000-of-00002.csv",
    "more/a/dev.csv",
    "more/a/é.csv",
    "train.csv",
    "sound.wav",
];
const CARDS: [&str; 4] = [
    "---\nlicense: mit\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n  - split: validation\n    path: [\"**/[a-e]?v.csv\"]\n---\n# Title\n",
    "---\nconfigs:\n- config_name: a\n  default: true\n  data_dir: ./more/\n  sep: \",\"\n- config_name: b\n  data_files: train.csv\n---\n",
    "---\na: &a [train.csv, 'more/**/*.csv']\nb: &b {config_name: !!str c, data_files: *a, encoding: utf-8}\nconfigs: [*b]\n---\n",
    "\u{feff}# A card without settings\n",
];

static LAID_OUT: Once = Once::new();

start_from!(CARDS.map(Vec::from).into());

libfuzzer_sys::fuzz_target!(|card: &[u8]| {
    LAID_OUT.call_once(|| {
        write(&format!("{SET}/refs/main"), b"0");
        for (number, file) in FILES.iter().enumerate() {
            let rows = format!("text,label\na{number},yes\nb{number},no\n");
            write(&format!("{SET}/snapshots/0/{file}"), rows.as_bytes());
        }
    });
    write(&format!("{SET}/snapshots/0/README.md"), card);
    allow(preview("bert", &TrainSettings::new("hf:owner/set", path("run"))));
});
