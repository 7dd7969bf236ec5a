//! Rows that go through no template: completions, and chats that were rendered beforehand.

use rushlight::Result;

use super::ChatRows;
use super::row::Row;
use crate::Tokenizer;

/// A handover without a special token must be this long to be told from ordinary text.
const DISTINCT_BYTES: usize = 7;

impl Tokenizer {
    /// Whether `text` has been through a chat template, as a prompt or as a whole chat. A text that
    /// only speaks of a template's tokens has not.
    pub fn is_rendered_chat(&self, text: &str) -> bool {
        let (bos, eos) = (self.chat.bos_token(), self.chat.eos_token());
        let bare = bos.and_then(|bos| text.strip_prefix(bos)).unwrap_or(text).trim_start();
        let mut openers = self.special_texts().filter(|&token| ![bos, eos].contains(&Some(token)));
        openers.any(|token| bare.starts_with(token)) || self.is_in_own_template(text)
    }

    /// Whether `text` holds what opens the assistant's turn, and starts or ends as a chat does.
    fn is_in_own_template(&self, text: &str) -> bool {
        let Ok(dialect) = self.dialect() else { return false };
        let (handover, text) = (dialect.handover.trim(), text.trim());
        let bos = self.chat.bos_token().unwrap_or_default();
        let first = |text: &str| String::from_iter(text.trim_start().chars().take(3));
        let starts = [&*dialect.preamble, dialect.preamble.trim_start_matches(bos)].map(first);
        let is_framed = starts.contains(&first(text))
            || text.ends_with(handover)
            || self.ends_with_special(text);
        let is_distinct = handover.len() >= DISTINCT_BYTES || self.ends_with_special(handover);
        is_distinct && is_framed && text.contains(handover)
    }

    /// The row of `prompt` and `completion` as they stand, of at most `most` tokens. The completion
    /// is scored with its end token, which is added if it has none.
    pub fn encode_completion(
        &self,
        prompt: &str,
        completion: &str,
        most: usize,
    ) -> Result<ChatRows> {
        let text = [prompt, completion].concat();
        let (start, end) = self.frame(&text)?;
        let mut row = Row::default();
        row.push(&[start, prompt].concat(), &self.with_end(completion, end), self)?;
        self.only_row(&row, most)
    }

    /// The row of a chat that [has been rendered](Self::is_rendered_chat), of at most `most` tokens.
    /// Its answers are scored, or all of it if it is not in the model's own template.
    pub fn encode_rendered_chat(&self, text: &str, most: usize) -> Result<ChatRows> {
        if !self.is_in_own_template(text) {
            return self.encode_completion("", text, most);
        }
        let (dialect, (start, end)) = (self.dialect()?, self.frame(text)?);
        let handover = dialect.handover.trim();
        let space_after = &dialect.handover[dialect.handover.trim_end().len()..];
        let ends = [Some(end), dialect.earlier_end.as_deref(), self.chat.eos_token()];
        let text = [start, text].concat();
        let (mut row, mut rest) = (Row::default(), &*text);
        while let Some((_, after)) = rest.split_once(handover) {
            let turn = after.strip_prefix(space_after).unwrap_or(after);
            // A generation prompt at the end has no answer.
            if turn.trim().is_empty() {
                break;
            }
            let read = &rest[..rest.len() - turn.len()];
            let found = ends.iter().flatten().filter_map(|it| Some(turn.find(it)? + it.len()));
            let (answer, later) = turn.split_at(found.min().unwrap_or(turn.len()));
            row.push(read, &self.with_end(answer, end), self)?;
            rest = later;
        }
        self.only_row(&row, most)
    }

    /// The start token that `text` lacks, if any, and the token that should end it.
    fn frame(&self, text: &str) -> Result<(&str, &str)> {
        let (bos, eos) = (self.chat.bos_token().unwrap_or_default(), self.chat.eos_token());
        let (starts_with_bos, end) = if self.is_in_own_template(text) {
            let dialect = self.dialect()?;
            (dialect.preamble.starts_with(bos), dialect.end.as_deref().or(eos))
        } else {
            (self.chat.starts_with_bos, eos)
        };
        let start = if starts_with_bos && !text.starts_with(bos) { bos } else { "" };
        Ok((start, end.unwrap_or_default()))
    }

    fn with_end(&self, answer: &str, end: &str) -> String {
        if self.ends_with_special(answer.trim_end()) {
            answer.trim_end().to_owned()
        } else {
            [answer, end].concat()
        }
    }

    fn only_row(&self, row: &Row, most: usize) -> Result<ChatRows> {
        let (tokens, is_cut) = row.encode(self, most)?;
        let rows = if tokens.ids.is_empty() { Vec::new() } else { vec![tokens] };
        Ok(ChatRows { rows, is_cut, ..ChatRows::default() })
    }
}
