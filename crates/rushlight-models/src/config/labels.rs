//! The names of a classifier's labels.

use std::collections::BTreeMap;

use rushlight::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::checks::check_count;
use crate::errors::invalid;
use crate::small_file::SmallFile;

/// Of those that a file gives only the number of, since each then gets a name.
const MOST_NUMBERED: usize = 1_000_000;

/// What the logits of a classifier stand for. `transformers` calls it the `problem_type`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Problem {
    /// Their softmax is the chance of each label.
    #[default]
    #[serde(rename = "single_label_classification")]
    OneLabel,
    /// The sigmoid of each is the chance that its label applies.
    #[serde(rename = "multi_label_classification")]
    SeveralLabels,
    /// The only one is the value itself.
    #[serde(rename = "regression")]
    Value,
}

impl Problem {
    /// That of a head with so many `outputs`, where it is not stated.
    pub(super) fn usual(outputs: usize) -> Self {
        if outputs == 1 { Self::Value } else { Self::OneLabel }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Labels {
    /// Empty if the folder has no head that is supported.
    pub names: Vec<String>,
    pub problem: Problem,
    /// Whether the head learned from pairs of texts. Only Rushlight writes that down.
    pub reads_pairs: Option<bool>,
    /// Whether the caller gave them, and so expects to train the head.
    pub are_chosen: bool,
    /// Whether they are not those of the folder's head.
    pub are_new: bool,
}

#[derive(Deserialize)]
struct Stored {
    id2label: Option<BTreeMap<usize, Value>>,
    num_labels: Option<usize>,
    problem_type: Option<Problem>,
    reads_pairs: Option<bool>,
}

impl Labels {
    /// Those of a classifier's config. A head with several values counts as none.
    pub fn parse(file: &SmallFile) -> Result<Self> {
        let Stored { id2label, num_labels, problem_type, reads_pairs } = file.json()?;
        let names: Vec<_> = match id2label {
            Some(names) if !names.keys().copied().eq(0..names.len()) => {
                return Err(invalid(&file.path, "the ids in id2label must count up from 0"));
            }
            Some(names) => {
                let text =
                    |name: &Value| name.as_str().map_or_else(|| name.to_string(), Into::into);
                names.values().map(text).collect()
            }
            None => numbered(file, "num_labels", num_labels.unwrap_or(2))?,
        };
        let problem = problem_type.unwrap_or(Problem::usual(names.len()));
        let is_supported =
            problem == Problem::SeveralLabels || problem == Problem::usual(names.len());
        Ok(if is_supported {
            Self { names, problem, reads_pairs, ..Self::default() }
        } else {
            Self::default()
        })
    }

    /// Takes `names`, but keeps the order of the head if it has the same ones, however it spells them.
    pub fn choose(&mut self, names: Vec<String>) {
        self.are_chosen = true;
        match self.respelled(&names, str::to_owned).or_else(|| self.respelled(&names, loosely)) {
            Some(respelled) => self.names = respelled,
            None => (self.names, self.are_new) = (names, true),
        }
    }

    /// `names` in the head's order, if `key` pairs each with one of the head's.
    fn respelled(&self, names: &[String], key: fn(&str) -> String) -> Option<Vec<String>> {
        let mut left: BTreeMap<_, _> = names.iter().map(|name| (key(name), name.clone())).collect();
        let paired: Option<Vec<_>> = self.names.iter().map(|own| left.remove(&key(own))).collect();
        paired.filter(|paired| paired.len() == names.len())
    }

    pub fn write(&self, config: &mut Map<String, Value>) {
        let numbered = || self.names.iter().enumerate();
        let names = numbered().map(|(id, name)| (id.to_string(), json!(name)));
        config.insert("id2label".into(), names.collect());
        config.insert("label2id".into(), numbered().map(|(id, name)| (name, id)).collect());
        config.insert("problem_type".into(), json!(self.problem));
        if let Some(reads_pairs) = self.reads_pairs {
            config.insert("reads_pairs".into(), reads_pairs.into());
        }
        config.retain(|key, _| key != "num_labels" && key != "_num_labels");
    }
}

/// What `transformers` calls labels that were given no names.
pub(super) fn numbered(file: &SmallFile, setting: &str, count: usize) -> Result<Vec<String>> {
    check_count(file, (setting, count), MOST_NUMBERED)?;
    Ok((0..count).map(|id| format!("LABEL_{id}")).collect())
}

fn loosely(name: &str) -> String {
    name.trim().trim_start_matches("LABEL_").trim_end_matches(".0").to_lowercase()
}
