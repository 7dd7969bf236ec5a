//! A data set on the hub: which of its files make each split. They are chosen as `datasets` chooses them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern, PatternError};
use rushlight::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_norway::Value;

use super::{Download, HubRepo, is_repository_id};
use crate::errors::invalid;
use crate::file_names::is_plain_file_name;
use crate::small_file;

/// The second file's settings take the place of the first's.
const CARDS: [&str; 2] = ["README.md", ".huggingface.yaml"];
/// Enough to list a hundred thousand files one by one.
const LARGEST_CARD: u64 = 16 << 20;
const ABOUT_DATA: [&str; 6] = [
    "state.json",
    "README.md",
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
];
/// Of formats with equally many files, the last is taken.
const FORMATS: [&[&str]; 7] =
    [&["txt"], &["tsv"], &["csv"], &["json", "jsonl", "ndjson"], &["zip"], &["parquet"], UNREAD];
/// Beside these, a text or a table only describes the data.
const UNREAD: &[&str] =
    &["arrow", "tar", "tgz", "h5", "hdf5", "xml", "lance", "wav", "mp3", "flac", "mp4"];
const COMPRESSIONS: [&str; 4] = [".gz", ".zst", ".bz2", ".xz"];
const WILDCARDS: [char; 3] = ['*', '[', '?'];
/// Each usual split, by the words for it in a name.
const SPLITS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "dev", "val"],
    &["test", "testing", "eval", "evaluation"],
];
/// These settings of a subset would give other rows or columns than its files alone.
const LACKING: [&str; 7] =
    ["names", "column_names", "header", "skiprows", "usecols", "columns", "filters"];

/// Each split's name and files.
pub type Splits = Vec<(String, Vec<String>)>;

/// A data set's repository. Its files are downloaded when they are asked for, and none is ever run.
pub struct HubDataSet {
    id: PathBuf,
    repo: HubRepo,
    /// Sorted.
    files: Vec<String>,
}

#[derive(Deserialize)]
struct Card {
    configs: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
struct Subset {
    config_name: String,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<OneOrMore<Files>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    More(Vec<T>),
    One(T),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    ToTrainOn(String),
    OfSplit { split: String, path: OneOrMore<String> },
}

impl<T> OneOrMore<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::More(all) => all,
            Self::One(one) => std::slice::from_ref(one),
        }
    }
}

impl HubDataSet {
    /// Lists the data set `id`, such as `openai/gsm8k`.
    pub fn open(id: &str) -> Result<Self> {
        if !is_repository_id(id) {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("hf:{id} is not a data set's name; write hf:OWNER/NAME"),
            ));
        }
        let (repo, mut files) = HubRepo::open_data_set(id)?;
        files.sort();
        Ok(Self { id: format!("hf:{id}").into(), repo, files })
    }

    /// The path of `file` in the cache.
    pub fn fetch(&self, file: &str, on_download: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        if !file.split('/').all(is_plain_file_name) {
            return Err(invalid(
                &self.id,
                format_args!("its file {file:?} has a name that no cache can hold"),
            ));
        }
        let path = self.repo.fetch_reporting(file, on_download)?;
        if !path.exists() {
            return Err(invalid(
                &self.id,
                format_args!("the cached copy has no {file}; run once with access to the hub"),
            ));
        }
        Ok(path)
    }

    /// Those of the subset of this `name`, or of the default one.
    pub fn splits(&self, name: Option<&str>) -> Result<Splits> {
        let subset = self.subset(name)?;
        let is_lacking = |(key, value): &(&String, &Value)| match (key.as_str(), value.as_str()) {
            ("sep" | "delimiter", mark) => !matches!(mark, Some("," | ";" | "\t" | "\\t" | "|")),
            ("encoding", name) => {
                !name.is_some_and(|it| it.to_lowercase().replace('-', "").starts_with("utf8"))
            }
            (key, _) => LACKING.contains(&key),
        };
        if let Some((key, _)) = subset.others.iter().find(is_lacking) {
            return Err(invalid(
                &self.id,
                format_args!(
                    "its README.md sets {key}, which Rushlight lacks; load it with datasets, and give the rows"
                ),
            ));
        }
        let folder =
            subset.data_dir.as_deref().map(|it| it.trim_start_matches("./").trim_matches('/'));
        let start = match folder {
            None | Some("" | ".") => String::new(),
            Some(folder) => format!("{folder}/"),
        };
        let files = self.files.iter().filter_map(|file| file.strip_prefix(&start));
        let files = Vec::from_iter(files.filter(|file| may_be_data(file)));
        let mut splits = match &subset.data_files {
            Some(listed) => self.as_listed(listed.all(), &files)?,
            None => by_names(&files),
        };
        for (split, files) in &mut splits {
            if subset.data_files.is_none() {
                keep_commonest_format(files);
            }
            if let Some(file) = files.iter().find(|file| is_of(file, UNREAD)) {
                return Err(invalid(
                    &self.id,
                    format_args!(
                        "its file {file} is in a format that is not read; load it with datasets, and give the rows"
                    ),
                ));
            }
            if self.repo.is_offline()
                && let Some(missing) = missing_shard(files)
            {
                return Err(invalid(
                    &self.id,
                    format_args!(
                        "the cached copy of {split} lacks some of {missing} files; run once with access to the hub"
                    ),
                ));
            }
            files.iter_mut().for_each(|file| file.insert_str(0, &start));
        }
        splits.retain(|(_, files)| !files.is_empty());
        if splits.is_empty() {
            return Err(invalid(
                &self.id,
                "it has no files in Parquet, JSON, CSV or plain text; load it with datasets, and give the rows",
            ));
        }
        Ok(splits)
    }

    fn subset(&self, name: Option<&str>) -> Result<Subset> {
        let mut subsets = Vec::new();
        for file in CARDS.into_iter().filter(|card| self.files.iter().any(|file| file == card)) {
            subsets = read_card(&self.fetch(file, &mut |_| {})?)?.unwrap_or(subsets);
        }
        if subsets.is_empty() {
            let script = format!(
                "{}.py",
                self.id.to_string_lossy().rsplit(['/', ':']).next().unwrap_or_default()
            );
            if self.files.contains(&script) {
                return Err(invalid(
                    &self.id,
                    format_args!(
                        "its rows come from the script {script}, and no script is ever run; choose a copy in Parquet, JSON or CSV"
                    ),
                ));
            }
            subsets.push(Subset { config_name: "default".into(), ..Subset::default() });
        }
        let names = Vec::from_iter(subsets.iter().map(|it| it.config_name.clone()));
        let is_meant = |subset: &Subset| match name {
            Some(name) => subset.config_name == name,
            None => names.len() == 1 || subset.default || subset.config_name == "default",
        };
        subsets.into_iter().find(is_meant).ok_or_else(|| {
            let problem = name.map_or("it has several subsets".into(), |name| {
                format!("it has no subset {name:?}")
            });
            invalid(
                &self.id,
                format_args!("{problem}; choose one with --subset: {:.1000}", names.join(", ")),
            )
        })
    }

    fn as_listed(&self, listed: &[Files], files: &[&str]) -> Result<Splits> {
        let mut all = Vec::new();
        for entry in listed {
            let (split, patterns) = match entry {
                Files::ToTrainOn(pattern) => ("train", std::slice::from_ref(pattern)),
                Files::OfSplit { split, path } => (split.as_str(), path.all()),
            };
            for text in patterns {
                let mut found = matching(text, files).map_err(|error| {
                    invalid(
                        &self.id,
                        format_args!("its README.md names the files {text:?}: {error}"),
                    )
                })?;
                // Without the hub, another program may have cached only some splits.
                if found.is_empty() && !text.contains(WILDCARDS) && !self.repo.is_offline() {
                    return Err(invalid(
                        &self.id,
                        format_args!(
                            "its README.md names {text}, which is missing or in a format that is not read"
                        ),
                    ));
                }
                keep_commonest_format(&mut found);
                all.extend(found.into_iter().map(|file| (split, file)));
            }
        }
        // `datasets` repeats such a file too, so a card may mean it.
        let mut seen = HashSet::new();
        if let Some((split, file)) = all.iter().find(|&entry| !seen.insert(entry)) {
            let id = self.id.display();
            log::warn!(
                "{id}: its README.md names {file} more than once for {split}, so that split repeats its rows"
            );
        }
        Ok(grouped(all))
    }
}

/// Those of the sorted `files` that `pattern` names.
fn matching(pattern: &str, files: &[&str]) -> Result<Vec<String>, PatternError> {
    let text = pattern.trim_start_matches("./");
    let pattern = Pattern::new(text)?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    // A card may have a pattern for each file, so each is tried only on the files that start as it does.
    let start = text.split(WILDCARDS).next().unwrap_or_default();
    let from = files.partition_point(|&file| file < start);
    let near = files[from..].iter().take_while(|file| file.starts_with(start));
    Ok(near.filter(|file| pattern.matches_with(file, options)).map(|it| it.to_string()).collect())
}

/// The subsets that a card lists in its front matter.
fn read_card(path: &Path) -> Result<Option<Vec<Subset>>> {
    let bytes = small_file::read(path, LARGEST_CARD)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let yaml = match text.strip_prefix("---") {
        Some(rest) => rest.split("\n---").next().unwrap_or_default(),
        None if path.ends_with(CARDS[0]) => "",
        None => text,
    };
    let card: Option<Card> = serde_norway::from_str(yaml).map_err(|error| {
        invalid(path, format_args!("its list of subsets cannot be read: {error}"))
    })?;
    Ok(card.and_then(|card| card.configs))
}

fn may_be_data(file: &str) -> bool {
    let is_hidden = |name: &str| name.starts_with('.') || name.starts_with("__");
    let name = file.rsplit('/').next().unwrap_or(file);
    !file.split('/').any(is_hidden)
        && !ABOUT_DATA.contains(&name)
        && FORMATS.iter().any(|format| is_of(file, format))
}

fn keep_commonest_format(files: &mut Vec<String>) {
    let count = |format: &&[&str]| files.iter().filter(|file| is_of(file, format)).count();
    let format = FORMATS.into_iter().max_by_key(count).expect("there are some");
    files.retain(|file| is_of(file, format));
}

fn is_of(file: &str, format: &[&str]) -> bool {
    let bare = COMPRESSIONS.iter().find_map(|end| file.strip_suffix(end)).unwrap_or(file);
    bare.rsplit_once('.')
        .is_some_and(|(_, end)| format.iter().any(|it| it.eq_ignore_ascii_case(end)))
}

/// Gathers files by their splits, which keep the order in which they first come.
fn grouped(files: impl IntoIterator<Item = (impl Into<String>, String)>) -> Splits {
    let (mut splits, mut places) = (Splits::new(), HashMap::<String, usize>::new());
    for (split, file) in files {
        let place = *places.entry(split.into()).or_insert_with_key(|split| {
            splits.push((split.clone(), Vec::new()));
            splits.len() - 1
        });
        splits[place].1.push(file);
    }
    splits
}

/// What stands before `-00000-of-00003` in a name, and that count.
fn shard(file: &str) -> Option<(&str, usize)> {
    let (numbered, rest) = file.rsplit_once("-of-")?;
    let (start, number) = numbered.rsplit_once('-')?;
    if number.len() != 5 || number.parse::<usize>().is_err() {
        return None;
    }
    Some((start, rest.get(..5)?.parse().ok()?))
}

/// The count of a series of which `files` have fewer.
fn missing_shard(files: &[String]) -> Option<usize> {
    let mut found = BTreeMap::new();
    for series in files.iter().filter_map(|file| shard(file)) {
        *found.entry(series).or_insert(0) += 1;
    }
    found.into_iter().find(|((_, count), found)| found < count).map(|((_, count), _)| count)
}

/// The splits of a subset that lists no files: by numbered shards, or else by the names of folders, or else of files.
fn by_names(files: &[&str]) -> Splits {
    let of_shard = |file: &str| match file.strip_prefix("data/").and_then(shard) {
        Some((split, _)) if file.matches('/').count() == 1 => vec![split.to_owned()],
        _ => Vec::new(),
    };
    let rules: [fn(&str) -> Vec<String>; 4] = [
        of_shard,
        |file| splits_named_in(file.rsplit_once('/').map_or("", |(folders, _)| folders)),
        |file| splits_named_in(file.rsplit('/').next().unwrap_or(file)),
        |_| vec!["train".to_owned()],
    ];
    let by_rule =
        |rule: fn(&str) -> Vec<String>| {
            grouped(files.iter().flat_map(|&file| {
                rule(file).into_iter().map(move |split| (split, file.to_owned()))
            }))
        };
    rules.into_iter().map(by_rule).find(|splits| !splits.is_empty()).unwrap_or_default()
}

fn splits_named_in(names: &str) -> Vec<String> {
    let words = Vec::from_iter(names.split(|it: char| "-._ /".contains(it) || it.is_ascii_digit()));
    let named = SPLITS.iter().filter(|split| split.iter().any(|word| words.contains(word)));
    named.map(|split| split[0].to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_finds_its_files_wherever_its_first_wildcard_is() {
        let files = ["a.csv", "a/b/c.csv", "a/c.csv", "ab.csv", "b.csv", "é.csv"];
        for (pattern, expected) in [
            ("./ab.csv", "ab.csv"),
            ("a*", "a.csv ab.csv"),
            ("a/**/c.csv", "a/b/c.csv a/c.csv"),
            ("**/c.csv", "a/b/c.csv a/c.csv"),
            ("[ab].csv", "a.csv b.csv"),
            ("?.csv", "a.csv b.csv é.csv"),
            ("a", ""),
            ("ü*", ""),
        ] {
            assert_eq!(matching(pattern, &files).unwrap().join(" "), expected, "{pattern}");
        }
    }

    #[test]
    fn splits_keep_their_order_and_a_file_that_is_named_twice() {
        let named = [("train", "b"), ("test", "c"), ("train", "a"), ("train", "b")];
        let splits = grouped(named.map(|(split, file)| (split, file.to_owned())));
        let shown = splits.iter().map(|(split, files)| format!("{split}: {}", files.concat()));
        assert_eq!(Vec::from_iter(shown), ["train: bab", "test: c"]);
    }

    #[test]
    fn a_card_that_is_too_large_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(CARDS[0]);
        std::fs::File::create(&path).unwrap().set_len(LARGEST_CARD + 1).unwrap();
        let error = read_card(&path).err().unwrap().to_string();
        assert!(error.ends_with("README.md: it must be a file of at most 16 MiB"), "{error}");
    }
}
