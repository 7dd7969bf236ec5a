//! Lays the answers of a chat out in rows.
//!
//! An answer joins the row of the one before it if its prompt starts with that row. Where the
//! template rewrites earlier turns, as by dropping their reasoning, it gets a row of its own.

use rushlight::Result;

use super::dialect::Dialect;
use super::message::{Chat, Message, USER};
use super::render::Renderer;
use super::row::Row;
use super::turn::Turn;
use super::unused::{Unused, note};
use super::{ChatRows, ChatTokens};
use crate::Tokenizer;

/// Up to this many answers, rendering the whole chat again for each is as quick as any shortcut.
const FEW_ANSWERS: usize = 8;

pub(super) struct Writer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub dialect: &'a Dialect,
    pub renderer: Renderer<'a>,
    pub chat: &'a Chat,
}

impl<'a> Writer<'a> {
    pub fn new(tokenizer: &'a Tokenizer, chat: &'a Chat) -> Result<Self> {
        let dialect = tokenizer.dialect()?;
        let renderer = Renderer::new(&tokenizer.chat, dialect.spelling, chat);
        Ok(Self { tokenizer, dialect, renderer, chat })
    }

    pub fn knows_think_tags(&self) -> bool {
        self.tokenizer.chat.mentions("think>")
    }

    /// The token that ends a plain answer: the template's, or else the tokenizer's.
    pub fn end_token(&self) -> &'a str {
        self.dialect.end.as_deref().or(self.tokenizer.chat.eos_token()).unwrap_or_default()
    }

    /// The rows of at most `most` tokens.
    pub fn rows(&self, most: usize) -> Result<ChatRows> {
        let messages = Vec::from_iter(&self.chat.messages);
        let answers = Vec::from_iter((0..messages.len()).filter(|&at| messages[at].is_scored));
        let mut rows = ChatRows::default();
        let Some(&last) = answers.last() else { return Ok(rows) };
        rows.unanswered = messages.len() - 1 - last;
        rows.unused = self.unused(&answers)?;

        if answers.len() > FEW_ANSWERS
            && let Some((row, lost)) = self.in_one_row(&messages, &answers)
        {
            self.finish(&row, most, &mut rows)?;
            lost.into_iter().for_each(|field| note(&mut rows.unused, Unused::part(field)));
            return Ok(rows);
        }
        let mut row = Row::default();
        for &at in &answers {
            let Turn { prompt, answer, lost } = self.turn(&messages[..=at])?;
            lost.into_iter().for_each(|field| note(&mut rows.unused, Unused::part(field)));
            if row.is_last_apart || !prompt.starts_with(&row.text) {
                let fits = self.finish(&std::mem::take(&mut row), most, &mut rows)?;
                if !fits {
                    return Ok(rows);
                }
            }
            row.push(&prompt[row.text.len()..], &answer, self.tokenizer)?;
        }
        self.finish(&row, most, &mut rows)?;
        Ok(rows)
    }

    /// Adds the tokens of `row`, and says whether any answer of it lies within `most`.
    fn finish(&self, row: &Row, most: usize, rows: &mut ChatRows) -> Result<bool> {
        let (tokens, is_cut): (ChatTokens, _) = row.encode(self.tokenizer, most)?;
        let fits = !tokens.ids.is_empty();
        rows.is_cut |= is_cut;
        if fits {
            rows.rows.push(tokens);
        }
        Ok(fits)
    }

    /// The row of a long chat in linear time, if the template never rewrites an earlier turn.
    ///
    /// What each answer adds to the row is taken from a short chat that ends with it. The result
    /// counts only if it is what the whole chat gives for its last answer.
    fn in_one_row(
        &self,
        messages: &[&Message],
        answers: &[usize],
    ) -> Option<(Row, Vec<&'static str>)> {
        let system = messages.iter().take_while(|message| message.is_system()).count();
        let Turn { prompt, answer, mut lost } = self.turn(&messages[..=answers[0]]).ok()?;
        let mut row = Row::default();
        row.push(&prompt, &answer, self.tokenizer).ok()?;
        for (&earlier, &at) in answers.iter().zip(&answers[1..]) {
            let question = messages[..earlier].iter().rfind(|message| message.role == USER);
            let mut short = Vec::from_iter(messages[..system].iter().chain(question).copied());
            short.push(messages[earlier]);
            let before = self.turn(&short).ok()?;
            short.extend(&messages[earlier + 1..=at]);
            let turn = self.turn(&short).ok()?;
            let gap = turn.prompt.strip_prefix(&before.prompt)?.strip_prefix(&before.answer)?;
            if row.is_last_apart {
                return None;
            }
            row.push(gap, &turn.answer, self.tokenizer).ok()?;
            lost.extend(turn.lost);
        }
        let last = self.turn(&messages[..=*answers.last()?]).ok()?;
        (row.text.strip_prefix(&last.prompt) == Some(&last.answer)).then_some((row, lost))
    }
}
