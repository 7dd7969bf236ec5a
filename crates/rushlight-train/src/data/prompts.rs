//! Rows as prompts for a model to answer, each with the answer that it should give, if the row has one.

use std::ops::ControlFlow;

use rushlight::Result;
use rushlight_models::{Chat, Message, Tokenizer};
use serde_json::{Map, Value, json};

use super::columns::{Layout, Turns, is_answer, judgement_among};
use super::documents::require_memory;
use super::file::DataFile;
use super::other_columns::OtherColumns;
use super::preferred::refuse_bad_answer;
use super::table::{self, Row, Wanted, same_name, text_bytes};
use super::tally::Tally;
use super::tokenize::ID;
use super::unused::UnusedParts;
use super::{Source, Task, record};
use crate::errors::invalid;

/// The rows that become prompts.
#[derive(Clone, Copy)]
pub(crate) enum Picked<'a> {
    /// The empty ones too, since results are matched to rows by their position.
    All,
    /// Those that training reads.
    Filled,
    /// Those of the filled ones with these rising numbers, from 0. Training has checked their columns.
    Only(&'a [usize]),
}

impl Picked<'_> {
    fn has(self, number: usize) -> bool {
        if let Self::Only(rows) = self { rows.binary_search(&number).is_ok() } else { true }
    }

    fn ends_before(self, number: usize) -> bool {
        matches!(self, Self::Only(rows) if rows.last().is_none_or(|&last| last < number))
    }
}

#[derive(Clone)]
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    pub is_templated: bool,
    /// A text, or a list of messages.
    pub asked: Value,
    pub answer: Option<String>,
    /// Whether training would score that answer.
    pub has_answer_turn: bool,
    pub id: Option<Value>,
    /// All of the row, if that was asked for.
    pub cells: Map<String, Value>,
    pub place: String,
}

impl Prompt {
    pub fn check_length(&self, most: usize) -> Result<()> {
        let (place, count) = (&self.place, self.tokens.len());
        if count > most {
            return Err(invalid(format_args!(
                "{place}: the prompt has {count} tokens, but the model is to read at most {most}; shorten it"
            )));
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        let is_blank = |text: &Value| text.as_str().is_some_and(|it| it.trim().is_empty());
        match &self.asked {
            Value::Array(messages) => messages.iter().all(|message| is_blank(&message["content"])),
            text => is_blank(text),
        }
    }

    /// Takes the last answer out of a chat that has been through a template, if that ends with one.
    fn take_rendered_answer(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let text = self.asked.as_str().unwrap_or_default();
        let Some(row) = tokenizer.encode_rendered_chat(text, usize::MAX)?.rows.pop() else {
            return Ok(());
        };
        // Where the turns cannot be told apart, all after the first token is scored.
        let last_read = row.scored.iter().rposition(|is_scored| !is_scored).unwrap_or(0);
        if let (1.., [answer @ .., _end]) = (last_read, &row.ids[last_read + 1..]) {
            self.tokens = row.ids[..=last_read].to_vec();
            self.asked = tokenizer.decode(&self.tokens)?.into();
            self.answer = Some(tokenizer.decode(answer)?);
            (self.is_templated, self.has_answer_turn) = (true, true);
        }
        Ok(())
    }

    /// A cell of messages stands for its last turn, and any other structure for its JSON.
    fn take_answer_from(&mut self, cell: Option<&Value>) {
        let turns =
            cell.and_then(record::as_messages).map(|messages| json!({"messages": messages}));
        let answer = match turns {
            Some(turns) => Chat::from_json(turns, &[]).ok().and_then(|mut chat| chat.take_answer()),
            None => cell.map(|cell| record::plain(cell).unwrap_or_else(|| cell.to_string())),
        };
        self.has_answer_turn &= answer == self.answer;
        self.answer = answer;
    }
}

impl Source {
    /// A prompt for each of the `picked` rows, or lines of plain text.
    pub fn prompts(
        &self,
        tokenizer: &Tokenizer,
        picked: Picked<'_>,
        keeps_cells: bool,
    ) -> Result<Vec<Prompt>> {
        let (mut prompts, mut unused, mut read) = (Vec::new(), UnusedParts::default(), 0);
        let lines = Layout::Text { text: "text".into() };
        for part in &self.parts {
            let (file, layout) = (&part.file, part.layout.as_ref().unwrap_or(&lines));
            let mut needed = layout.columns();
            let names = part.names.iter().map(String::as_str);
            needed.extend(names.clone().filter(|name| is_answer(name)).chain([ID]));
            let right = layout.right_answer(&part.names, &self.reading);
            // A label beside the answer that a built-in grader goes by.
            let has_own = matches!(layout, Layout::Chat { .. } | Layout::Completion { .. })
                && right.is_none_or(|right| layout.columns().contains(&right));
            let takes_all = matches!(picked, Picked::All);
            let label = if has_own && !keeps_cells && !takes_all {
                let label = judgement_among(&part.names, &self.reading).ok().flatten();
                label.filter(|label| !layout.columns().contains(&label.as_str()))
            } else {
                None
            };
            needed.extend(label.as_deref());
            let mut others = OtherColumns::new(self, part, layout, &needed);
            let spare =
                if keeps_cells { names.collect() } else { others.worth_reading(&mut unused) };
            let wanted = Wanted { likely: &self.likely, needed: &needed, spare: &spare };
            table::read(file, wanted, &mut |row| {
                if picked.ends_before(read) {
                    return Ok(ControlFlow::Break(()));
                }
                read += 1;
                if !picked.has(read - 1) {
                    return Ok(ControlFlow::Continue(()));
                }
                others.count(&row, &mut unused);
                refuse_bad_answer(&row, label.as_ref()).map_err(|it| file.at(row.number, it))?;
                let mut rows = Vec::new();
                if takes_all {
                    rows.extend(row.empty_rows_before());
                }
                rows.push(row);
                for row in rows {
                    let mut prompt = self.prompt(&row, file, layout, tokenizer, &mut unused)?;
                    let rendered = layout.as_rendered(&row, &self.reading, tokenizer);
                    if !takes_all
                        && let Layout::Rendered { .. } = rendered.as_ref().unwrap_or(layout)
                    {
                        prompt
                            .take_rendered_answer(tokenizer)
                            .map_err(|error| file.at(row.number, error))?;
                    }
                    if let Some(column) = right {
                        prompt.take_answer_from(row.get(column));
                    }
                    if keeps_cells {
                        prompt.cells.extend(row.cells);
                    }
                    prompts.push(prompt);
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        if let Picked::Only(_) = picked {
            return Ok(prompts);
        }
        warn_of_empty(&prompts);
        match unused.check(prompts.len(), true, &self.reading) {
            // They may be meant for the grader alone.
            Err(error) if keeps_cells => {
                log::warn!("the model does not see all that the grader does. {error}")
            }
            checked => checked?,
        }
        if prompts.is_empty() { Err(self.empty()) } else { Ok(prompts) }
    }

    /// What the answers of the first table are graded against.
    pub fn describe_right_answer(&self) -> String {
        let column = self
            .parts
            .iter()
            .find_map(|part| part.layout.as_ref()?.right_answer(&part.names, &self.reading));
        column.map_or("grading against each chat's last turn".into(), |it| {
            format!("grading against the column {it:?}")
        })
    }

    fn prompt(
        &self,
        row: &Row,
        file: &DataFile,
        layout: &Layout,
        tokenizer: &Tokenizer,
        unused: &mut UnusedParts,
    ) -> Result<Prompt> {
        let malformed = |problem: String| file.at(row.number, problem);
        if let Some(side) = layout.sides(row).map_err(malformed)?.first() {
            let mut prompt = self.prompt(&side.row, file, &side.layout, tokenizer, unused)?;
            if !side.is_good {
                prompt.answer = None;
            }
            return Ok(prompt);
        }
        let failed = |error: rushlight::Error| malformed(error.to_string());
        let text = |column: &str| {
            row.get(column).map(|_| record::text(row, column)).transpose().map_err(malformed)
        };
        let is_templated =
            matches!(layout, Layout::Chat { .. }) || self.reading.task == Some(Task::Chat);
        let rendered = layout.as_rendered(row, &self.reading, tokenizer);
        let (tokens, asked, answer) = match rendered.as_ref().unwrap_or(layout) {
            Layout::Chat { turns, beside } => {
                let mut json =
                    record::chat(row, &answerable(turns, row), beside).map_err(malformed)?;
                let mut chat =
                    Chat::from_json(json.clone(), &self.reading.ignore).map_err(failed)?;
                let (answer, mut messages) = (chat.take_answer(), json["messages"].take());
                if let Value::Array(messages) = &mut messages {
                    if answer.is_some() {
                        messages.pop();
                    }
                    messages.iter_mut().for_each(record::give_usual_keys);
                }
                let asked = match (turns, &messages[0]["content"], &messages[1]) {
                    (Turns::Pair { .. }, Value::String(only), Value::Null) => only.clone().into(),
                    _ => messages,
                };
                require_memory(text_bytes(&asked) + text_bytes(&json)).map_err(failed)?;
                let tokens = match asked.as_str().filter(|it| tokenizer.is_rendered_chat(it)) {
                    Some(rendered) => tokenizer.encode_completion_prompt(rendered),
                    None => tokenizer.encode_chat_prompt(&chat),
                };
                // What the template would leave out of a row to train on, it leaves out of the prompt.
                chat.push(Message::new("assistant", "Yes."));
                for lost in
                    tokenizer.encode_chat_rows(&chat, 1).map(|it| it.unused).unwrap_or_default()
                {
                    unused.add_field(&lost, || file.place(row.number));
                }
                (tokens, asked, answer)
            }
            Layout::Completion { prompt, completion } => {
                let prompt = text(prompt)?.unwrap_or_default();
                require_memory(prompt.len()).map_err(failed)?;
                (tokenizer.encode_completion_prompt(&prompt), prompt.into(), text(completion)?)
            }
            plain => {
                let prompt = text(plain.columns()[0])?.unwrap_or_default();
                require_memory(prompt.len()).map_err(failed)?;
                let tokens = if is_templated {
                    tokenizer.encode_chat_prompt(&Chat::new(vec![Message::new("user", &prompt)]))
                } else {
                    tokenizer.encode_completion_prompt(&prompt)
                };
                (tokens, prompt.into(), None)
            }
        };
        let has_id = row.cells.iter().any(|(name, _)| same_name(name, ID));
        Ok(Prompt {
            tokens: tokens.map_err(failed)?,
            is_templated,
            asked,
            has_answer_turn: answer.is_some(),
            answer,
            id: has_id.then(|| row.get(ID).cloned().unwrap_or_default()),
            cells: Map::new(),
            place: file.place(row.number),
        })
    }
}

fn warn_of_empty(prompts: &[Prompt]) {
    let mut empty = Tally::default();
    for prompt in prompts.iter().filter(|prompt| prompt.is_empty()) {
        empty.add(|| prompt.place.clone());
    }
    if let Tally { count: count @ 1.., first } = empty {
        let all = prompts.len();
        log::warn!(
            "{count} of {all} prompts are empty, and are answered as they are (the first: {first})"
        );
    }
}

/// `turns` without a response that `row` leaves empty, or fills with a value to grade against.
fn answerable(turns: &Turns, row: &Row) -> Turns {
    let mut turns = turns.clone();
    if let Turns::Pair { response, .. } = &mut turns {
        let is_turn =
            |cell: &Value| record::plain(cell).is_some() || record::as_messages(cell).is_some();
        response.take_if(|column| {
            !record::is_filled(row, column) || !row.get(column).is_some_and(is_turn)
        });
    }
    turns
}
