//! Cuts long documents into parts that give the same ids as the whole.

use rushlight::Result;

use super::Tokenizer;

/// The bytes on each side of a cut that it is tried with: more than any token holds.
const MARGIN: usize = 256;
const MOST_TRIES: usize = 16;

impl Tokenizer {
    /// A late offset at which a document that starts with `text` can be cut without changing its
    /// ids, if there is one. [`encode_part`](Self::encode_part) takes the parts.
    #[doc(hidden)]
    pub fn document_cut(&self, text: &str) -> Option<usize> {
        let is_word_end = |at: usize| at > 0 && !text[..at].ends_with(char::is_whitespace);
        let spaces = (0..text.len().saturating_sub(MARGIN)).rev();
        let spaces =
            spaces.filter(|&at| matches!(text.as_bytes()[at], b' ' | b'\n') && is_word_end(at));
        // Some tokenizers join a line break to the punctuation before it.
        let candidates = spaces.flat_map(|at| {
            let is_alone = !text[at + 1..].starts_with(char::is_whitespace);
            [at].into_iter().chain(is_alone.then_some(at + 1))
        });
        // Chinese has no spaces, and neither has minified code.
        let head = &text[..text.floor_char_boundary(text.len().saturating_sub(MARGIN))];
        let is_mark = |c: char| c.is_ascii_punctuation() || "、。，".contains(c);
        let marks = head.rmatch_indices(is_mark).map(|(at, _)| at);
        let marks = marks.filter(|&at| text[..at].ends_with(char::is_alphabetic));
        let mut candidates = candidates.take(MOST_TRIES).chain(marks.take(MOST_TRIES));
        candidates.find(|&at| self.keeps_ids(text, at).unwrap_or(false))
    }

    /// The ids of one part of a document. The first part gets the special tokens that open a text.
    #[doc(hidden)]
    pub fn encode_part(&self, text: &str, starts_document: bool) -> Result<Vec<u32>> {
        let opening = if starts_document { &self.ends[0][..] } else { &[] };
        Ok([opening, &self.encode_bare(text)?].concat())
    }

    /// The special tokens that follow a document's last part.
    #[doc(hidden)]
    pub fn closing_ids(&self) -> &[u32] {
        &self.ends[1]
    }

    fn keeps_ids(&self, text: &str, at: usize) -> Result<bool> {
        let start = text.floor_char_boundary(at.saturating_sub(MARGIN));
        let end = text.floor_char_boundary(at + MARGIN);
        let parts = [self.encode_bare(&text[start..at])?, self.encode_bare(&text[at..end])?];
        Ok(self.encode_bare(&text[start..end])? == parts.concat())
    }
}
