//! Rows as prompts for a model to answer, each with the answer that it should give, if the row has one.

use std::ops::ControlFlow;

use rushlight::Result;
use rushlight_models::{Chat, Message, Tokenizer};
use serde_json::{Map, Value};

use super::columns::{Layout, Turns, is_answer};
use super::file::DataFile;
use super::other_columns::OtherColumns;
use super::table::{self, Row, Wanted, same_name};
use super::tokenize::ID;
use super::unused::UnusedParts;
use super::{Source, record};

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

impl Source {
    /// A prompt for each row, or each line of plain text. With `keeps_cells` every column has a use.
    pub fn prompts(&self, tokenizer: &Tokenizer, keeps_cells: bool) -> Result<Vec<Prompt>> {
        let (mut prompts, mut unused) = (Vec::new(), UnusedParts::default());
        let lines = Layout::Text { text: "text".into() };
        for part in &self.parts {
            let (file, layout) = (&part.file, part.layout.as_ref().unwrap_or(&lines));
            let mut needed = layout.columns();
            let names = part.names.iter().map(String::as_str);
            needed.extend(names.filter(|name| keeps_cells || is_answer(name)).chain([ID]));
            let mut others = OtherColumns::new(self, part, layout, &needed);
            let spare = others.worth_reading(&mut unused);
            table::read(
                file,
                Wanted { likely: &self.likely, needed: &needed, spare: &spare },
                &mut |row| {
                    if !keeps_cells {
                        others.count(&row, &mut unused);
                    }
                    // Results are matched to rows by their position.
                    let empty = (1..=row.empty_before).rev().map(|before| Row {
                        number: row.number - before,
                        cells: Vec::new(),
                        empty_before: 0,
                    });
                    for row in Vec::from_iter(empty).into_iter().chain([row]) {
                        let mut prompt = self.prompt(&row, file, layout, tokenizer, &mut unused)?;
                        prompt.cells.extend(row.cells.into_iter().filter(|_| keeps_cells));
                        prompts.push(prompt);
                    }
                    Ok(ControlFlow::Continue(()))
                },
            )?;
        }
        unused.check(prompts.len(), true, &self.reading)?;
        if prompts.is_empty() { Err(self.empty()) } else { Ok(prompts) }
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
        let failed = |error: rushlight::Error| malformed(error.to_string());
        let text = |column: &str| {
            row.get(column).map(|_| record::text(row, column)).transpose().map_err(malformed)
        };
        let rendered = layout.as_rendered(row, &self.reading, tokenizer);
        let (tokens, asked, answer) = match rendered.as_ref().unwrap_or(layout) {
            Layout::Chat { turns, beside } => {
                let mut json =
                    record::chat(row, &answerable(turns, row), beside).map_err(malformed)?;
                let mut chat =
                    Chat::from_json(json.clone(), &self.reading.ignore).map_err(failed)?;
                let (answer, mut messages) = (chat.take_answer(), json["messages"].take());
                if let (Some(_), Value::Array(messages)) = (&answer, &mut messages) {
                    messages.pop();
                }
                let asked = match (turns, &messages[0]["content"], &messages[1]) {
                    (Turns::Pair { .. }, Value::String(only), Value::Null) => only.clone().into(),
                    _ => messages,
                };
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
                (tokenizer.encode_completion_prompt(&prompt), prompt.into(), text(completion)?)
            }
            plain => {
                let prompt = text(plain.columns()[0])?.unwrap_or_default();
                (tokenizer.encode_completion_prompt(&prompt), prompt.into(), None)
            }
        };
        let is_apart = |name: &str| is_answer(name) && !layout.columns().contains(&name);
        let apart = row
            .cells
            .iter()
            .filter(|(name, _)| is_apart(name))
            .find_map(|(_, cell)| record::plain(cell));
        let has_id = row.cells.iter().any(|(name, _)| same_name(name, ID));
        Ok(Prompt {
            tokens: tokens.map_err(failed)?,
            is_templated: matches!(layout, Layout::Chat { .. }),
            asked,
            has_answer_turn: answer.is_some(),
            answer: answer.or(apart),
            id: has_id.then(|| row.get(ID).cloned().unwrap_or_default()),
            cells: Map::new(),
            place: file.place(row.number),
        })
    }
}

/// `turns` without a response that `row` leaves empty.
fn answerable(turns: &Turns, row: &Row) -> Turns {
    let mut turns = turns.clone();
    if let Turns::Pair { response, .. } = &mut turns {
        response.take_if(|column| !record::is_filled(row, column));
    }
    turns
}
