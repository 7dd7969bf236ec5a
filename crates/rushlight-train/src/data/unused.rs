//! Counts the columns and the fields of messages that no row takes in, and refuses to lose a part.

use std::collections::HashMap;

use rushlight::Result;
use rushlight_models::Unused;
use serde::{Deserialize, Serialize};

use super::columns::{Layout, Purpose, Spare, is_media};
use super::tally::Tally;
use super::{Reading, limits};
use crate::errors::{invalid, listed};

#[derive(Default, Deserialize, Serialize)]
#[serde(transparent)]
pub(crate) struct UnusedParts {
    entries: Vec<Entry>,
    /// The entry of each field and of each column, while rows are being counted.
    #[serde(skip)]
    indices: [HashMap<String, usize>; 2],
}

#[derive(Default, Deserialize, Serialize)]
struct Entry {
    name: String,
    is_column: bool,
    /// The rows in which it is plainly part of the example.
    part: Tally,
    /// Those in which it is prose under a name that says nothing.
    prose: Tally,
    /// Those that it puts in a set that is not for training.
    held_out: Tally,
    /// How often it repeats what is used. A column that mostly does so is a copy with slips.
    copies: usize,
    /// Why it cannot be used, and what to do about that.
    problem: String,
}

impl Entry {
    /// Those of the first `rows` that it makes a difference to, if that is a reason to refuse them.
    fn loss(&self, rows: usize) -> Option<&Tally> {
        if self.part.count > self.copies {
            Some(&self.part)
        } else if self.prose.count * 2 > rows {
            Some(&self.prose)
        } else if (1..rows).contains(&self.held_out.count) {
            Some(&self.held_out)
        } else {
            None
        }
    }
}

impl UnusedParts {
    pub(super) fn add_column(&mut self, name: &str) {
        self.entry(name, true);
    }

    pub(super) fn add_cell(
        &mut self,
        name: &str,
        spare: Spare,
        layout: &Layout,
        purpose: Purpose,
        place: impl FnOnce() -> String,
    ) {
        let Some(entry) = self.entry(name, true) else { return };
        let tally = match spare {
            Spare::Aside => return,
            Spare::Copy => return entry.copies += 1,
            Spare::HeldOut => &mut entry.held_out,
            Spare::Prose => &mut entry.prose,
            Spare::Part | Spare::Veto => &mut entry.part,
        };
        if tally.count == 0 {
            entry.problem = column_problem(name, spare, layout, purpose);
        }
        tally.add(place);
    }

    pub(super) fn add_field(&mut self, unused: &Unused, place: impl FnOnce() -> String) {
        let Some(entry) = self.entry(&unused.field, false) else { return };
        if !unused.is_part {
            return;
        }
        if entry.part.count == 0 {
            entry.problem = field_problem(unused);
        }
        entry.part.add(place);
    }

    /// There is none past the most columns that a table may have.
    fn entry(&mut self, name: &str, is_column: bool) -> Option<&mut Entry> {
        let indices = &mut self.indices[usize::from(is_column)];
        if !indices.contains_key(name) && self.entries.len() < limits::COLUMNS {
            indices.insert(name.to_owned(), self.entries.len());
            self.entries.push(Entry { name: name.to_owned(), is_column, ..Entry::default() });
        }
        self.entries.get_mut(*indices.get(name)?)
    }

    /// Refuses the parts that the `rows` so far would lose, unless the user has allowed that.
    pub(super) fn check(&self, rows: usize, is_complete: bool, reading: &Reading) -> Result<()> {
        // A run of version 1 began without them.
        if reading.is_version_1 {
            return Ok(());
        }
        let lost = self.entries.iter().filter(|it| !reading.ignores(&it.name));
        let lost = Vec::from_iter(lost.filter_map(|it| Some((it, it.loss(rows)?))));
        if lost.is_empty() {
            return Ok(());
        }
        let of = if is_complete { "of" } else { "of the first" };
        let lines = lost.iter().map(|(Entry { name, problem, .. }, Tally { count, first })| {
            format!("{first}: {name:?} would go unused in {count} {of} {rows} rows: {problem}\n")
        });
        let names = Vec::from_iter(lost.iter().map(|(it, _)| &*it.name)).join(",");
        let names = if names.contains(' ') { format!("{names:?}") } else { names };
        let them = if lost.len() > 1 { "them" } else { "it" };
        Err(invalid(format_args!(
            "{}To go on without {them}, add --ignore {names}",
            String::from_iter(lines)
        )))
    }

    /// Such as `the columns "id", "date"`, unless all is used.
    pub(super) fn describe(&self) -> Option<String> {
        let kinds = [(true, "column"), (false, "field")].map(|(is_column, noun)| {
            let entries = self.entries.iter().filter(|it| it.is_column == is_column);
            match &Vec::from_iter(entries.map(|it| &it.name))[..] {
                [] => None,
                [only] => Some(format!("the {noun} {}", listed(&[only]))),
                names => Some(format!("the {noun}s {}", listed(names))),
            }
        });
        kinds.into_iter().flatten().reduce(|columns, fields| format!("{columns} and {fields}"))
    }
}

fn column_problem(name: &str, spare: Spare, layout: &Layout, purpose: Purpose) -> String {
    let choices = match layout {
        _ if spare == Spare::Veto => {
            return "it marks bad answers, which would be learned like good ones. Remove those rows, or learn from them with --task kto and --label-column.".into();
        }
        _ if spare == Spare::HeldOut => {
            return "it sets these rows apart for validation or tests, and they would be mixed with the others. Give each set a file of its own.".into();
        }
        _ if is_media(name) => {
            return "a model of text cannot read images, sounds or videos.".into();
        }
        _ if ["chosen", "rejected"].contains(&name) => {
            return "it holds a preference, which --task dpo learns from the columns \"chosen\" and \"rejected\". To learn the better answers alone, name them with --response-column.".into();
        }
        Layout::Similar { .. } if spare == Spare::Part => {
            "Each pair would be learned as alike: keep only such rows, or learn the scores with --task regress"
        }
        _ if purpose != Purpose::Language => {
            "Name a second text with --pair-column, join the two, or choose with --text-column"
        }
        Layout::Text { .. } | Layout::Rendered { .. } => {
            "Choose with --text-column, or with --prompt-column and --response-column; labels are learned with --task classify"
        }
        _ => {
            "Write it into the prompt or the answer, or choose with --prompt-column and --response-column"
        }
    };
    format!("only the {layout} would be read. {choices}.")
}

fn field_problem(Unused { field, refusal, .. }: &Unused) -> String {
    let cause = match refusal {
        Some(refusal) => format!("the chat template refuses it ({refusal})"),
        None => "the chat template has no place for it".into(),
    };
    let switch = match &**field {
        "reasoning_content" | "thinking" | "reasoning" => {
            r#" If the template only has thinking turned off, give the rows "chat_template_kwargs": {"enable_thinking": true}."#
        }
        _ => "",
    };
    format!("{cause}. Use a model or a --chat-template that has one.{switch}")
}
