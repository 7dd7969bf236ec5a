//! A classifier's labels, spelled one way whatever the file's format.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use rushlight::Result;
use unicode_normalization::UnicodeNormalization;

use super::{Reading, Task};
use crate::errors::{invalid, listed, suggestion};

/// What pandas, databases and spreadsheets write where a value is missing.
const PLACEHOLDERS: [&str; 12] = [
    "nan", "<na>", "null", "\\n", "#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!",
    "#value!", "(null)",
];

/// One spelling of a label in the data.
#[derive(Clone, serde::Deserialize, serde::Serialize)]
pub(crate) struct Label {
    pub name: String,
    /// Where it first stands.
    pub place: String,
    pub examples: usize,
    /// What the file stores for it, if that is not its name.
    pub number: Option<usize>,
}

/// Without white space around it, with `1` for `1.0`, `true` for `TRUE`, and each accent joined to
/// its letter, since macOS parts them in the names of folders.
pub(super) fn canonical(label: &str) -> String {
    let label = label.trim();
    if let Some(truth) =
        ["true", "false"].into_iter().find(|truth| label.eq_ignore_ascii_case(truth))
    {
        return truth.into();
    }
    match label.split_once('.') {
        Some((whole, "0" | "00")) if whole.parse::<i64>().is_ok() => whole.into(),
        _ => label.nfc().collect(),
    }
}

/// Whether a cell with this text has no label.
pub(super) fn is_missing(label: &str) -> bool {
    let label = visible(label);
    label.is_empty() || PLACEHOLDERS.iter().any(|it| it.eq_ignore_ascii_case(&label))
}

/// The soft hyphen, and the marks of width, direction and order that copying brings along.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{180e}' | '\u{200b}' | '\u{200e}' | '\u{200f}'
    ) || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
        || (c.is_control() && !c.is_whitespace())
}

fn visible(label: &str) -> String {
    canonical(&label.replace(is_invisible, ""))
}

/// What the spellings of one label have in common.
fn essence(label: &str) -> String {
    // These choose a form of the letters around them.
    let is_form = |c| matches!(c, '\u{200c}' | '\u{200d}' | '\u{fe00}'..='\u{fe0f}');
    let label = visible(&label.replace(is_form, "")).nfkc().collect::<String>().to_lowercase();
    if let Some((whole, fraction)) = label.split_once('.')
        && whole.parse::<i64>().is_ok()
        && fraction.bytes().all(|digit| digit == b'0')
    {
        return whole.into();
    }
    let word = label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphabetic));
    let chars = Vec::from_iter(word.unwrap_or(&label).chars());
    let is_gap = |c: &char| c.is_whitespace() || matches!(c, '_' | '-');
    let mut essence = String::new();
    let mut runs = chars.chunk_by(|one, other| is_gap(one) == is_gap(other)).peekable();
    while let Some(run) = runs.next() {
        // A gap means something in `-1`, `A-` and `1-2`.
        let around = essence.chars().next_back().zip(runs.peek().map(|after| after[0]));
        let parts_words =
            around.is_some_and(|(before, after)| before.is_alphabetic() || after.is_alphabetic());
        if !(is_gap(&run[0]) && parts_words) {
            essence.extend(run.iter().map(|&c| if c.is_whitespace() { '_' } else { c }));
        }
    }
    essence
}

pub(super) fn number(name: &str) -> Option<f64> {
    name.parse::<f64>().ok().filter(|number| number.is_finite())
}

/// The classes of a model that is trained on `labels`: numbers by value, and then names in order.
pub(crate) fn classes(
    labels: &[Label],
    data: &Path,
    reading: &Reading,
    task: Task,
) -> Result<Vec<String>> {
    let named = labels.iter().find(|it| it.number.is_some() && number(&it.name).is_none());
    let bare = labels.iter().find(|it| it.number.is_none() && it.name.parse::<usize>().is_ok());
    if !reading.is_version_1
        && let Some((named, bare)) = named.zip(bare)
    {
        return Err(invalid(format_args!(
            "{}: the label {} is a number, but {} has named classes such as {:?}; give all sources the same labels",
            bare.place, bare.name, named.place, named.name
        )));
    }
    let mut names = if reading.is_version_1 {
        labels.iter().map(|label| label.name.clone()).collect()
    } else {
        if task == Task::Classify && reading.task != Some(Task::Classify) {
            check_are_classes(labels)?;
        }
        merged(labels)
    };
    if names.is_empty() {
        return Err(invalid(format_args!("no row of {} has any label", data.display())));
    }
    if names.len() < 2 && task != Task::MultiLabel {
        let (data, names) = (data.display(), listed(&names));
        return Err(invalid(format_args!(
            "{data} has only the label {names}; a classifier needs at least two"
        )));
    }
    names.sort_by(|one, other| match (number(one), number(other)) {
        (Some(a), Some(b)) => a.total_cmp(&b).then_with(|| one.cmp(other)),
        (Some(_), None) => Ordering::Less,
        (None, Some(_)) => Ordering::Greater,
        (None, None) => one.cmp(other),
    });
    Ok(names)
}

/// One name for each class: its commonest spelling. Lone letters keep their case, as `a` and `A` do
/// among characters.
fn merged(labels: &[Label]) -> Vec<String> {
    let mut commonest_first = Vec::from_iter(labels);
    commonest_first.sort_by_key(|label| std::cmp::Reverse(label.examples));
    let (mut classes, mut variants) = (HashMap::new(), Vec::new());
    for label in commonest_first {
        let name = visible(&label.name);
        let key = if name.chars().count() == 1 { name } else { essence(&name) };
        let class: &Label = classes.entry(key).or_insert(label);
        if class.name != label.name {
            variants.push((label, class));
        }
    }
    if let Some((Label { name, place, .. }, class)) = variants.first() {
        let more = match variants.len() - 1 {
            0 => String::new(),
            count => format!(", and {count} more spellings likewise"),
        };
        log::warn!("{place}: took the label {name:?} for {:?}{more}", class.name);
    }
    classes.into_values().map(|label| visible(&label.name)).collect()
}

/// Refuses the labels that are more often something other than classes.
fn check_are_classes(labels: &[Label]) -> Result<()> {
    let refuse = |label: &Label, problem: &str| {
        let Label { name, place, .. } = label;
        Err(invalid(format_args!(
            "{place}: the label {name:?} {problem}, or give --task classify to take it for a class"
        )))
    };
    // Spreadsheets in many languages write a comma for the point.
    let value = |label: &Label| number(&label.name.replacen(',', ".", 1));
    let numbers = labels.iter().filter(|label| value(label).is_some()).count();
    let all = HashSet::<_>::from_iter(labels.iter().map(|label| &*label.name));
    let has_all = |names: [&str; 3]| names.iter().all(|name| all.contains(name));
    let words = labels.iter().filter(|label| label.name.starts_with(char::is_alphabetic)).count();
    let mut letters = HashMap::new();
    for label in labels {
        let name = visible(&label.name);
        if numbers * 2 > labels.len() && value(label).is_some_and(|value| value.fract() != 0.0) {
            let problem = "is a number with a fraction; give --task regress to learn it as a value";
            return refuse(label, problem);
        }
        let is_odd_one = numbers >= 2 && numbers + 1 == labels.len();
        let may_be_missing = ["NA", "N/A", "n/a"].contains(&&*name)
            || (is_odd_one && ["None", "none", "na", "?", "-"].contains(&&*name))
            // As in SNLI, for the rows on which its annotators did not agree.
            || (name == "-1" && has_all(["0", "1", "2"]) && !all.contains("-2"))
            || (name == "-" && words >= 2 && words + 1 == labels.len());
        // A file that names its classes has settled that.
        if may_be_missing && label.number.is_none() {
            return refuse(label, "may stand for a missing value; empty its cells");
        }
        if name.strip_prefix("B-").is_some_and(|kind| has_all(["O", &name, &format!("I-{kind}")])) {
            let problem = "is a word's tag; give each sentence one row with lists of words and tags, save the file as CoNLL";
            return refuse(label, problem);
        }
        let is_list = name.starts_with("['") || name.starts_with("[\"");
        let parts = Vec::from_iter(name.split([',', ';', '|']).map(str::trim));
        if is_list || (parts.len() > 1 && parts.iter().all(|part| all.contains(part))) {
            return refuse(
                label,
                "lists several labels; give --task multi-label to learn them all",
            );
        }
        if name.chars().count() == 1
            && let Some(other) = letters.insert(essence(&name), name.clone())
            && other != name
        {
            return refuse(
                label,
                &format!("differs only in case from {other:?}; spell them alike"),
            );
        }
    }
    Ok(())
}

/// The index in `classes` of each of `labels`.
pub(crate) fn indices(labels: &[Label], classes: &[String]) -> Result<Vec<usize>> {
    let exact: HashMap<_, _> = classes.iter().map(String::as_str).zip(0..).collect();
    let mut alike = HashMap::<_, Vec<_>>::new();
    for (index, class) in classes.iter().enumerate() {
        alike.entry(essence(class)).or_default().push(index);
        // `transformers` calls the classes of numbered labels LABEL_0, LABEL_1 and so on.
        if let Some(number) = class.strip_prefix("LABEL_") {
            alike.entry(essence(number)).or_default().push(index);
        }
    }
    let find = |Label { name, place, number, .. }: &Label| {
        if let Some(&index) = exact.get(name.as_str()).or_else(|| exact.get(&*visible(name))) {
            return Ok(index);
        }
        let numbered = || alike.get(&number.as_ref()?.to_string());
        match alike.get(&essence(name)).or_else(numbered).map(Vec::as_slice) {
            Some(&[index]) => Ok(index),
            Some(&[one, other, ..]) => Err(invalid(format_args!(
                "{place}: the label {name:?} could be the model's {:?} or its {:?}; spell it as one of them",
                classes[one], classes[other]
            ))),
            _ if self::number(name).is_some()
                && classes
                    .iter()
                    .all(|it| it.starts_with(char::is_alphabetic) && !it.starts_with("LABEL_")) =>
            {
                Err(invalid(format_args!(
                    "{place}: training never saw the label {name:?}; write the name that it stands for. The labels are {}",
                    listed(classes),
                )))
            }
            _ => Err(invalid(format_args!(
                "{place}: training never saw the label {name:?}{}; correct it, remove its examples, or add some to the training data. The labels are {}",
                suggestion(name, classes),
                listed(classes),
            ))),
        }
    };
    labels.iter().map(find).collect()
}
