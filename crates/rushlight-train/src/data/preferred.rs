//! Takes a row of preferences apart into its answers, each of which is then read as any chat is.

use std::collections::HashSet;

use serde_json::Value;

use super::columns::{Layout, Turns, judgement_among};
use super::source::{Part, Source};
use super::table::{self, Row, Wanted};
use super::{Task, record};

/// The cell for what the answers have in common, and its name in a message.
const START: &str = "the answers' prompt";

/// One answer with its prompt, as a row of its own.
pub(super) struct Side {
    pub row: Row,
    pub layout: Layout,
    pub is_good: bool,
}

impl Layout {
    /// The answers of a row of preferences, the better first, and none for any other layout. The
    /// error says what is wrong with the row.
    pub(super) fn sides(&self, row: &Row) -> Result<Vec<Side>, String> {
        match self {
            Self::Preference { chosen, rejected } => two_sides(row, chosen, rejected),
            Self::Judged { chat, label } => {
                let cell = record::cell(row, label)?;
                let is_good = judgement(cell)
                    .ok_or_else(|| format!("{label:?} holds {cell:.60}, not true or false"))?;
                let (row, layout) = with_last_answer(row, chat)?;
                Ok(vec![Side { row, layout, is_good }])
            }
            _ => Ok(Vec::new()),
        }
    }

    fn answering_in(&self, column: &str) -> Self {
        let mut layout = self.clone();
        if let Self::Chat { turns: Turns::Pair { response, .. }, .. } = &mut layout {
            *response = Some(column.into());
        }
        layout
    }
}

fn boolean(cell: &Value) -> Option<bool> {
    record::plain(cell)?.trim().to_lowercase().parse().ok()
}

fn judgement(cell: &Value) -> Option<bool> {
    boolean(cell).or_else(|| match &*record::plain(cell)?.trim().to_lowercase() {
        "1" | "1.0" | "yes" | "good" | "desirable" => Some(true),
        "0" | "0.0" | "-1" | "-1.0" | "no" | "bad" | "undesirable" => Some(false),
        _ => None,
    })
}

/// A label is about a chat's last answer, so the turns before that are only read.
fn with_last_answer(row: &Row, chat: &Layout) -> Result<(Row, Layout), String> {
    let Layout::Chat { turns, .. } = chat else { unreachable!("preferences are of chats") };
    if let Turns::Listed(column) = turns
        && let Some(messages) = row.get(column).and_then(record::as_messages)
        && let Some(question) = messages.iter().rposition(record::is_question)
    {
        return Ok(parted_chat(row, chat, column, &messages, question + 1));
    }
    Ok((record::with_history_masked(row, turns)?, chat.clone()))
}

fn two_sides(row: &Row, chat: &Layout, rejected: &str) -> Result<Vec<Side>, String> {
    let Layout::Chat { turns, .. } = chat else { unreachable!("preferences are of chats") };
    let (Turns::Listed(chosen) | Turns::Pair { response: Some(chosen), .. }) = turns else {
        unreachable!("preferences have a chosen answer")
    };
    let columns = [chosen, rejected];
    let cells = [record::cell(row, chosen)?, record::cell(row, rejected)?];
    let no_prompt = || {
        format!(
            "{chosen:?} and {rejected:?} do not start alike, so the row has no prompt; name its column with --prompt-column"
        )
    };
    let sides = match (cells.map(record::as_messages), turns) {
        ([Some(better), Some(worse)], _)
            if let count @ 1.. = shared_messages(&better, &worse)
                && adds_nothing(turns, row, &better, count) =>
        {
            [(columns[0], better), (columns[1], worse)]
                .map(|(column, messages)| parted_chat(row, chat, column, &messages, count))
        }
        (answers, Turns::Pair { prompt, .. }) => {
            let asks_anew = |answer: &Vec<Value>| {
                let (first, asked) = (&answer[0], row.get(prompt));
                first["role"] == "system"
                    || (record::is_question(first) && first.get("content") != asked)
            };
            if answers.iter().flatten().any(asks_anew) {
                return Err(format!(
                    "{chosen:?} and {rejected:?} are whole chats, but do not both start with {prompt:?}; make them alike, or add --ignore {prompt}"
                ));
            }
            let row = record::with_history_masked(row, turns)?;
            columns.map(|column| (row.clone(), chat.answering_in(column)))
        }
        ([None, None], _) => {
            if let Some(lost) = chat.columns()[1..].iter().find(|it| record::is_filled(row, it)) {
                return Err(format!(
                    "texts without a prompt are taken as they stand, which leaves no place for {lost:?}; add --ignore {lost}"
                ));
            }
            let texts = [record::text(row, chosen)?, record::text(row, rejected)?];
            let bytes = Some(shared_bytes(&texts[0], &texts[1])).filter(|&it| it > 0);
            let bytes = bytes.ok_or_else(no_prompt)?;
            [0, 1].map(|side| {
                let (start, rest) = texts[side].split_at(bytes);
                let layout =
                    Layout::Completion { prompt: START.into(), completion: columns[side].into() };
                (parted(row, start.into(), columns[side], rest.into()), layout)
            })
        }
        _ => return Err(no_prompt()),
    };
    let side = |((row, layout), is_good)| Side { row, layout, is_good };
    Ok(sides.into_iter().zip([true, false]).map(side).collect())
}

/// How many messages open both chats, if a question is among them. Each chat keeps its last.
fn shared_messages(one: &[Value], other: &[Value]) -> usize {
    let pairs = one[..one.len() - 1].iter().zip(&other[..other.len() - 1]);
    let count = pairs.take_while(|(one, other)| one == other).count();
    if one[..count].iter().any(record::is_question) { count } else { 0 }
}

/// Whether the row's prompt, if it has one, only repeats what the `chosen` chat holds. Its first
/// `shared` messages are those of the rejected one too.
fn adds_nothing(turns: &Turns, row: &Row, chosen: &[Value], shared: usize) -> bool {
    let Turns::Pair { history, prompt, context, .. } = turns else { return true };
    if history.iter().chain(context).any(|column| record::is_filled(row, column)) {
        return false;
    }
    let text = |message: &Value| {
        let content = message.get("content").or_else(|| message.get("value"))?;
        Some(record::plain(content).unwrap_or_else(|| content.to_string()).trim().to_owned())
    };
    let Some(cell) = row.get(prompt) else { return true };
    let texts = |messages: &[Value]| HashSet::<_>::from_iter(messages.iter().map(text));
    match record::as_messages(cell) {
        Some(asked) => texts(&asked).is_subset(&texts(chosen)),
        None => texts(&chosen[..shared]).contains(&record::plain(cell).map(|it| it.trim().into())),
    }
}

/// The length of the texts' common start, up to its last space so that no word is split. What is
/// scored in both answers alike cancels out.
fn shared_bytes(one: &str, other: &str) -> usize {
    let alike = one.chars().zip(other.chars()).take_while(|(one, other)| one == other);
    let shared = &one[..alike.map(|(character, _)| character.len_utf8()).sum()];
    shared.rfind(' ').filter(|&space| space > 0).unwrap_or(shared.len())
}

/// `row` with the first `count` of the `messages` in its `column` as the prompt to the rest.
fn parted_chat(
    row: &Row,
    chat: &Layout,
    column: &str,
    messages: &[Value],
    count: usize,
) -> (Row, Layout) {
    let mut layout = chat.clone();
    if let Layout::Chat { turns, .. } = &mut layout {
        let (prompt, response) = (START.into(), Some(column.into()));
        *turns =
            Turns::Pair { history: None, prompt, context: Vec::new(), reasoning: None, response };
    }
    (parted(row, messages[..count].into(), column, messages[count..].into()), layout)
}

/// The first cell of a name is the one that is read.
fn parted(row: &Row, start: Value, column: &str, rest: Value) -> Row {
    let cells = [(START.into(), start), (column.into(), rest)];
    Row { cells: cells.into_iter().chain(row.cells.iter().cloned()).collect(), ..*row }
}

/// Fails if the column `label` says that the answer of `row` is a bad one.
pub(super) fn refuse_bad_answer(row: &Row, label: Option<&String>) -> Result<(), String> {
    match label.filter(|label| row.get(label).and_then(boolean) == Some(false)) {
        Some(label) => Err(format!(
            "{label:?} marks the answer as a bad one, so nothing can be graded against it; remove such rows"
        )),
        None => Ok(()),
    }
}

impl Source {
    /// Takes chats for judged ones if KTO is asked for, or if all have a boolean label and some are bad.
    pub(super) fn notice_judgements(&mut self) -> rushlight::Result<()> {
        let is_asked = self.asked.task == Some(Task::Kto);
        if !is_asked && !self.asked.may_prefer {
            return Ok(());
        }
        let mut labels = Vec::new();
        for Part { file, layout, names, .. } in &self.parts {
            let label = match layout {
                Some(Layout::Chat { .. }) => judgement_among(names, &self.reading),
                _ => Ok(None),
            };
            match label.map_err(|problem| file.refuse(problem))? {
                Some(label) => labels.push(label),
                None if is_asked => return Err(file.refuse(
                    "--task kto needs chats, or prompts with completions, and a label of true or false; name them with --prompt-column, --response-column and --label-column",
                )),
                None => return Ok(()),
            }
        }
        if is_asked || self.has_false(&labels)? {
            for (part, label) in self.parts.iter_mut().zip(labels) {
                part.layout =
                    part.layout.take().map(|it| Layout::Judged { chat: it.into(), label });
            }
        }
        Ok(())
    }

    /// Whether a part's column among `labels` has a false before anything that is no boolean.
    fn has_false(&self, labels: &[String]) -> rushlight::Result<bool> {
        let mut found = Some(true);
        for (part, label) in self.parts.iter().zip(labels) {
            let wanted = Wanted { likely: &self.likely, needed: &[label], spare: &[] };
            table::read(&part.file, wanted, &mut |row| {
                found = row.get(label).map_or(found, boolean);
                Ok(table::read_on_if(found == Some(true)))
            })?;
            if found != Some(true) {
                break;
            }
        }
        Ok(found == Some(false))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_prompt_of_messages_adds_nothing_only_if_the_chat_has_them_all() {
        let message = |at: usize| json!({"role": "user", "content": at.to_string()});
        let chosen = Vec::from_iter((0..5000).map(message));
        let (prompt, context) = ("prompt".into(), Vec::new());
        let turns = Turns::Pair { history: None, prompt, context, reasoning: None, response: None };
        for (asked, is_copy) in [(0..5000, true), (1..5001, false)] {
            let cells = vec![("prompt".into(), asked.map(message).collect())];
            let row = Row { number: 1, cells, empty_before: 0 };
            assert_eq!(adds_nothing(&turns, &row, &chosen, 1), is_copy);
        }
    }
}
