//! A text with the answers in it, and its tokens.

use std::ops::Range;

use rushlight::Result;

use super::ChatTokens;
use crate::Tokenizer;

/// The bytes on each side of an answer's start that can sway the tokens there.
const MARGIN: usize = 48;
/// A long text is tokenized from a start of this size per token wanted, which doubles as needed.
const BYTES_PER_TOKEN: usize = 8;
const LEAST_BYTES: usize = 16 << 10;
/// The tokens at the end of such a start that the rest of the text could change.
const UNSURE_TOKENS: usize = 64;

#[derive(Default)]
pub(super) struct Row {
    pub text: String,
    answers: Vec<Range<usize>>,
    /// Whether the last answer is tokenized apart, because it would change its prompt's last
    /// token. No answer can follow it, since a later prompt has the two tokenized together.
    pub is_last_apart: bool,
}

impl Row {
    /// Appends a text to read, and then one to learn.
    pub fn push(&mut self, read: &str, answer: &str, tokenizer: &Tokenizer) -> Result<()> {
        self.text += read;
        let start = self.text.len();
        self.text += answer;
        self.answers.push(start..self.text.len());
        let from = self.text.floor_char_boundary(start.saturating_sub(MARGIN));
        let to = self.text.floor_char_boundary(start + MARGIN);
        let prompt = tokenizer.encode_part(&self.text[from..start], false)?;
        self.is_last_apart =
            !tokenizer.encode_part(&self.text[from..to], false)?.starts_with(&prompt);
        Ok(())
    }

    /// At most `most` tokens, up to the last that is scored, and whether the row had more.
    pub fn encode(&self, tokenizer: &Tokenizer, most: usize) -> Result<(ChatTokens, bool)> {
        let mut bytes = most.saturating_mul(BYTES_PER_TOKEN).max(LEAST_BYTES);
        let mut tokens = self.encode_start(tokenizer, bytes)?;
        while bytes < self.text.len() && tokens.ids.len() <= most.saturating_add(UNSURE_TOKENS) {
            bytes *= 2;
            tokens = self.encode_start(tokenizer, bytes)?;
        }
        let is_cut = tokens.ids.len() > most;
        // Nothing predicts the first token, and nothing depends on those after the last scored one.
        if let Some(first) = tokens.scored.first_mut() {
            *first = false;
        }
        let last = tokens.scored.iter().take(most).rposition(|&is_scored| is_scored);
        let kept = last.map_or(0, |last| last + 1);
        tokens.ids.truncate(kept);
        tokens.scored.truncate(kept);
        Ok((tokens, is_cut))
    }

    fn encode_start(&self, tokenizer: &Tokenizer, bytes: usize) -> Result<ChatTokens> {
        let text = &self.text[..self.text.floor_char_boundary(bytes)];
        let joint_bytes = match self.answers.last() {
            Some(last) if self.is_last_apart => last.start.min(text.len()),
            _ => text.len(),
        };
        let (joint, apart) = text.split_at(joint_bytes);
        let encoding = tokenizer.run(|inner| inner.encode(joint, false))?;
        let is_scored = |&(start, end): &(usize, usize)| {
            let next = self.answers.partition_point(|answer| answer.end <= start);
            // A token of white space may have been trimmed to nothing at the prompt's end.
            self.answers.get(next).is_some_and(|it| it.start <= start && it.start < end)
        };
        let mut scored: Vec<_> = encoding.get_offsets().iter().map(is_scored).collect();
        let mut ids = encoding.get_ids().to_vec();
        if !apart.is_empty() {
            ids.extend(continuation(tokenizer, apart)?);
            scored.resize(ids.len(), true);
        }
        Ok(ChatTokens { ids, scored })
    }
}

/// The ids of `text` in the middle of a document, without the space that SentencePiece's
/// tokenizers put before a first word.
fn continuation(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let ids = |text: &str| tokenizer.encode_part(text, false);
    if !ids("\na")?.ends_with(&ids("a")?)
        && let Some(rest) = ids(&format!("\n{text}"))?.strip_prefix(&ids("\n")?[..])
    {
        return Ok(rest.to_vec());
    }
    ids(text)
}
