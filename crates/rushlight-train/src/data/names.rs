//! What the name of a file, a folder or a sheet says of its content.

use std::path::Path;

use super::file::Format;
use super::packing::{extension, is_compressed};

/// The stems of the files that describe a data set.
const DESCRIPTIONS: [&str; 11] = [
    "readme",
    "license",
    "licence",
    "dataset_info",
    "dataset_infos",
    "dataset_dict",
    "changelog",
    "citation",
    "metadata",
    "manifest",
    "sample_submission",
];
/// The last words in the names of JSON files that do so.
const JSON_DESCRIPTIONS: [&str; 15] = [
    "categories",
    "classes",
    "config",
    "croissant",
    "datapackage",
    "index",
    "info",
    "label",
    "labels",
    "meta",
    "metadata",
    "results",
    "schema",
    "state",
    "stats",
];
/// What is left beside data by the programs that made it.
const BY_PRODUCTS: [&str; 10] =
    ["bak", "crc", "err", "lock", "log", "md5", "orig", "out", "sha256", "tmp"];
/// Words that say nothing of which set a name stands for.
const FILLERS: [&str; 8] = ["data", "dataset", "images", "of", "part", "set", "shard", "split"];

/// One of the parts that a data set comes in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Set {
    Training,
    Validation,
    Test,
}

/// The word of a name that stands for a set.
pub(super) struct SetWord {
    pub set: Set,
    pub word: String,
    /// As in `wiki.test`, and unlike in `test-plan`.
    pub is_last: bool,
    pub is_first: bool,
    /// As in `test-00001-of-00002`.
    pub is_alone: bool,
}

impl SetWord {
    pub fn of(name: &str) -> Option<Self> {
        let mut words = words(name);
        words.retain(|word| !FILLERS.contains(&word.as_str()));
        let found = words.iter().enumerate().filter_map(|(at, word)| {
            let word = FILLERS.iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word);
            let (is_last, is_alone) = (at + 1 == words.len(), words.len() == 1);
            Some(Self {
                set: set_named(word)?,
                word: word.to_owned(),
                is_last,
                is_first: at == 0,
                is_alone,
            })
        });
        // A file such as `train_val.csv` is meant to be trained on.
        found.min_by_key(|found| (found.set != Set::Training, !found.is_last))
    }

    pub fn of_file(path: &Path) -> Option<Self> {
        // The set may stand where an extension would, as in `corpus.valid`.
        match set_named(&extension(path)) {
            Some(_) => Self::of(&format!("{}.{}", stem(path), extension(path))),
            None => Self::of(&spelled_stem(path)),
        }
    }

    /// Whether the word is seldom a topic, as `dev` and `testing` often are.
    pub fn is_plain(&self) -> bool {
        !["dev", "evals", "evaluation", "testing", "tests", "training", "validate"]
            .contains(&self.word.as_str())
    }
}

fn set_named(word: &str) -> Option<Set> {
    match word {
        "train" | "training" | "trainval" => Some(Set::Training),
        "val" | "valid" | "validation" | "dev" | "eval" | "evals" | "evaluation" | "validate" => {
            Some(Set::Validation)
        }
        "test" | "tests" | "testa" | "testb" | "testing" | "holdout" | "heldout" => Some(Set::Test),
        _ => None,
    }
}

/// The words of `ticketsTest` or `held-out_2`, in lower case.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for c in name.chars() {
        if !c.is_alphabetic() || (c.is_uppercase() && spaced.ends_with(char::is_lowercase)) {
            spaced.push(' ');
        }
        if c.is_alphabetic() {
            spaced.push(c);
        }
    }
    let spaced =
        spaced.to_lowercase().replace("hold out", "holdout").replace("held out", "heldout");
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// The name in lower case, without its extension and that of a compression.
pub(super) fn stem(path: &Path) -> String {
    spelled_stem(path).to_lowercase()
}

fn spelled_stem(path: &Path) -> String {
    if is_compressed(path) {
        return spelled_stem(&path.with_extension(""));
    }
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether a cell such as `test` puts its row in a set that is not for training.
pub(super) fn is_held_out(name: &str) -> bool {
    SetWord::of(name).is_some_and(|word| word.set != Set::Training)
}

pub(super) fn is_description(path: &Path) -> bool {
    let stem = stem(path);
    let is_json_one = |word: &String| JSON_DESCRIPTIONS.contains(&word.as_str());
    DESCRIPTIONS.contains(&stem.as_str())
        || (extension(path) == "json" && words(&stem).last().is_some_and(is_json_one))
}

pub(super) fn is_by_product(path: &Path) -> bool {
    // Old logs are numbered, as `scrape.log.1` is.
    let is_log = Format::of(path) == Format::Text && stem(path).ends_with(".log");
    let extension = extension(path);
    is_log || extension.ends_with('~') || BY_PRODUCTS.contains(&extension.as_str())
}

/// Whether it is named as text for people to read, unlike code or settings.
pub(super) fn is_prose(path: &Path) -> bool {
    ["md", "rst", "text", "txt"].contains(&extension(path).as_str())
}
