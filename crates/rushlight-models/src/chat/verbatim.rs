//! Rows that go through no template: completions, and chats that were rendered beforehand.

use rushlight::Result;

use super::ChatRows;
use super::row::Row;
use crate::Tokenizer;

/// A handover without a special token must be this long to be told from ordinary text.
const DISTINCT_BYTES: usize = 7;
/// A special token with one of these in it opens a turn, unlike one such as `<filename>`.
const TURN_WORDS: [&str; 6] = ["im_start", "header", "turn", "user", "system", "inst"];

impl Tokenizer {
    /// Whether `text` has been through a chat template, as a prompt or as a whole chat. A text that
    /// only speaks of a template's tokens has not.
    pub fn is_rendered_chat(&self, text: &str) -> bool {
        let opens_turn =
            |token: &str| TURN_WORDS.iter().any(|it| token.to_lowercase().contains(it));
        let starts_with =
            |token: &str| text.starts_with(token) || self.after_bos(text).starts_with(token);
        self.special_texts().any(|token| starts_with(token) && opens_turn(token))
            || self.is_in_own_template(text)
    }

    /// Whether `text` starts as the template's chats do, and holds what opens the assistant's turn.
    fn is_in_own_template(&self, text: &str) -> bool {
        let Ok(dialect) = self.dialect() else { return false };
        let handover = dialect.bare_handover();
        let is_distinct = handover.len() >= DISTINCT_BYTES || self.ends_with_special(handover);
        let starts_alike = |preamble: &String| {
            let line = self.after_bos(preamble).lines().next().unwrap_or_default().trim_end();
            let token = self.special_texts().find(|token| line.starts_with(token));
            self.after_bos(text).starts_with(token.unwrap_or(line))
        };
        let [plain, instructed] = &dialect.preambles;
        let is_framed = starts_alike(plain) || (!instructed.is_empty() && starts_alike(instructed));
        is_distinct && is_framed && text.contains(handover)
    }

    fn after_bos<'a>(&self, text: &'a str) -> &'a str {
        self.chat.bos_token().and_then(|bos| text.strip_prefix(bos)).unwrap_or(text).trim_start()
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

    /// The tokens from which a model writes what [`encode_completion`](Self::encode_completion) teaches it.
    pub fn encode_completion_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        self.encode_part(&[self.frame(prompt)?.0, prompt].concat(), false)
    }

    /// The row of a chat that [has been rendered](Self::is_rendered_chat), of at most `most` tokens.
    /// Its answers are scored, or all of it where they cannot be told from the rest.
    pub fn encode_rendered_chat(&self, text: &str, most: usize) -> Result<ChatRows> {
        let Some(turns) = self.turns_in(text) else {
            return self.encode_completion("", text, most);
        };
        let ((mut start, end), mut row) = (self.frame(text)?, Row::default());
        for (read, answer) in turns {
            row.push(
                &[std::mem::take(&mut start), read].concat(),
                &self.with_end(answer, end),
                self,
            )?;
        }
        self.only_row(&row, most)
    }

    /// Each answer of `text` after what precedes it, if it is questions and answers in turn. Calls
    /// and results may be framed in ways that a plain chat does not show.
    fn turns_in<'a>(&self, text: &'a str) -> Option<Vec<(&'a str, &'a str)>> {
        let dialect = self.dialect().ok()?;
        if dialect.end.is_none() || !self.is_in_own_template(text) {
            return None;
        }
        let (handover, interlude) = (dialect.bare_handover(), dialect.interlude.trim());
        let (_, after_handover) = dialect.handover.split_once(handover)?;
        let ends = [dialect.end.as_deref(), dialect.earlier_end.as_deref(), self.chat.eos_token()];
        let has_special = |text: &str| self.special_texts().any(|token| text.contains(token));
        let (mut turns, mut rest) = (Vec::new(), text);
        while let Some((_, after)) = rest.split_once(handover) {
            let turn = after.strip_prefix(after_handover).unwrap_or(after);
            // A search for each token by itself would pass through all later turns if one never occurs.
            let end_at = |at: usize| {
                let found = ends.iter().flatten().filter(|it| turn[at..].starts_with(**it));
                Some((at, found.map(|it| it.len()).min()?))
            };
            let found = turn.char_indices().find_map(|(at, _)| end_at(at));
            let (words, end) = found.unwrap_or((turn.len(), 0));
            let (answer, later) = turn.split_at(words + end);
            let goes_on = later.trim_start().starts_with(interlude) && later.contains(handover);
            let is_last =
                [dialect.epilogue.trim(), "", self.chat.eos_token()?].contains(&later.trim());
            let is_plain = !has_special(&turn[..words]) && !turn[..words].contains(handover);
            if answer.trim().is_empty() || !is_plain || !(goes_on || is_last) {
                return None;
            }
            turns.push((&rest[..rest.len() - turn.len()], answer));
            rest = later;
        }
        Some(turns)
    }

    /// The start token that `text` lacks, if any, and the token that should end it.
    fn frame(&self, text: &str) -> Result<(&str, &str)> {
        let (bos, eos) = (self.chat.bos_token().unwrap_or_default(), self.chat.eos_token());
        let (starts_with_bos, end) = if self.is_in_own_template(text) {
            let dialect = self.dialect()?;
            (dialect.preambles[0].starts_with(bos), dialect.end.as_deref().or(eos))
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
