//! What a column of labels holds: a class, a value, or several labels.

use serde_json::Value;

use super::{labels, record};
use crate::Task;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target {
    Class,
    Value,
    /// A list of the labels that apply.
    Listed,
    /// A list of a 0 or a 1 for each label.
    Marked,
    /// The labels that apply in one text, with commas, semicolons or bars between them.
    Joined,
}

impl Target {
    /// That of labels such as `cells`, for `task` if it is known. The model has a head for `head`.
    pub(super) fn of(cells: &[Value], task: Option<Task>, head: Option<Task>) -> Self {
        let mut lists = Vec::from_iter(cells.iter().filter_map(as_list));
        // Classes may have names such as `[BUG]`.
        if lists.iter().all(|list| list.len() == 1) {
            lists = cells.iter().filter_map(record::as_list).collect();
        }
        // A few cells in brackets are more likely the names of classes.
        if lists.len() * 2 > cells.len() || (task == Some(Task::MultiLabel) && !lists.is_empty()) {
            let is_mark =
                |item: &Value| item.is_boolean() || [Some(0.0), Some(1.0)].contains(&item.as_f64());
            let are_marks =
                |list: &Vec<Value>| list.len() == lists[0].len() && list.iter().all(is_mark);
            let is_marked = lists[0].len() > 1 && lists.iter().all(are_marks);
            return if is_marked { Self::Marked } else { Self::Listed };
        }
        if task == Some(Task::MultiLabel) {
            return Self::Joined;
        }
        let numbers =
            Vec::from_iter(cells.iter().filter_map(|it| labels::number(record::plain(it)?.trim())));
        let has_fraction = numbers.iter().any(|number| number.fract() != 0.0);
        let are_values =
            numbers.len() * 2 > cells.len() && (has_fraction || head == Some(Task::Regress));
        if are_values { Self::Value } else { Self::Class }
    }

    pub(super) fn task(self) -> Task {
        match self {
            Self::Class => Task::Classify,
            Self::Value => Task::Regress,
            _ => Task::MultiLabel,
        }
    }
}

/// Also one without quotes, such as `[red, blue]`, as Spark and people write it.
fn as_list(cell: &Value) -> Option<Vec<Value>> {
    record::as_list(cell).or_else(|| {
        let items = cell.as_str()?.trim().strip_prefix('[')?.strip_suffix(']')?;
        let is_plain = !items.contains(['[', ']', '"', '\'']);
        is_plain.then(|| items.split(',').map(Value::from).collect())
    })
}

pub(super) fn is_missing(cell: &Value) -> bool {
    cell.as_str().is_some_and(labels::is_missing)
}

pub(super) fn is_value(text: &str) -> bool {
    value(text, "").is_ok()
}

/// The number in a cell. Spreadsheets in many languages write a comma for the point.
pub(super) fn value(text: &str, column: &str) -> std::result::Result<f32, String> {
    let text = text.trim();
    if let Some((whole, fraction)) = text.split_once(',')
        && fraction.len() == 3
        && whole.parse::<i16>().is_ok_and(|whole| whole != 0 && whole.abs() < 1000)
    {
        return Err(format!(
            "the comma in {text:?} may part thousands or a fraction; write a point, or no comma"
        ));
    }
    let truth = ["false", "true"].iter().position(|truth| text.eq_ignore_ascii_case(truth));
    let number = labels::number(&text.replacen(',', ".", 1)).or(truth.map(|truth| truth as f64));
    number.map(|number| number as f32).filter(|number| number.is_finite()).ok_or_else(|| {
        let shown = String::from_iter(text.chars().take(60));
        format!(
            "{column:?} holds {shown:?}, which is no number; correct it, or give --task classify"
        )
    })
}

/// Each label that a cell names, and whether it applies.
pub(super) fn several(
    cell: &Value,
    target: Target,
    column: &str,
) -> std::result::Result<Vec<(String, bool)>, String> {
    let name = |item: &Value| match item.as_f64() {
        Some(share) if share.fract() != 0.0 => Err(format!(
            "{column:?} holds {item}; list the labels that apply, or give each a 0 or a 1"
        )),
        _ => record::plain(item)
            .ok_or_else(|| format!("{column:?} lists something that is no label")),
    };
    match (target, as_list(cell)) {
        (Target::Marked, Some(marks)) => {
            let applies = |mark: &Value| match (mark.as_bool(), mark.as_f64()) {
                (Some(true), _) | (_, Some(1.0)) => Ok(true),
                (Some(false), _) | (_, Some(0.0)) => Ok(false),
                _ => Err(format!(
                    "{column:?} holds {mark}, where the first rows have a 0 or a 1 for each label"
                )),
            };
            marks
                .iter()
                .enumerate()
                .map(|(number, mark)| Ok((number.to_string(), applies(mark)?)))
                .collect()
        }
        (_, Some(items)) => items.iter().map(|item| Ok((name(item)?, true))).collect(),
        (Target::Joined, None) => {
            Ok(name(cell)?.split([',', ';', '|']).map(|it| (it.to_owned(), true)).collect())
        }
        (_, None) => Err(format!(
            "{column:?} is not a list, as it is in other rows; write one such as [\"a\", \"b\"]"
        )),
    }
}
