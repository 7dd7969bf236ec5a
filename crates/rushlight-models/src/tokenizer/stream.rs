//! Turns tokens into text as they come.

use rushlight::Result;

use super::Tokenizer;

/// Decodes tokens one at a time, from [`Tokenizer::text_stream`]. Together its pieces are what
/// [`Tokenizer::decode`] gives.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, then those held back. A token's text can depend on whether
    /// another precedes it.
    ids: Vec<u32>,
    given: usize,
    stops: &'a [String],
    /// Text that may be the start of one of those.
    doubtful: String,
    has_stopped: bool,
}

impl Tokenizer {
    /// A decoder for tokens that are still being generated.
    pub fn text_stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            ids: Vec::new(),
            given: 0,
            stops: &[],
            doubtful: String::new(),
            has_stopped: false,
        }
    }
}

impl<'a> TextStream<'a> {
    /// Passes over a `prompt` that the text continues. Without that, some tokenizers drop the space
    /// before the first new word.
    pub fn skip(&mut self, prompt: &[u32]) -> Result<()> {
        prompt.iter().try_for_each(|&token| self.push(token).map(drop))
    }

    /// From here on, has the text end before the first of these strings that it comes to.
    pub fn stop_at(&mut self, stops: &'a [String]) {
        self.stops = stops;
    }

    /// Whether it has come to one. It then gives no more text.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The text that `token` completes, which is empty while a character lacks some of its bytes, or the
    /// text may be the start of a [stop string](Self::stop_at).
    pub fn push(&mut self, token: u32) -> Result<String> {
        if self.has_stopped {
            return Ok(String::new());
        }
        self.ids.push(token);
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(self.before_stop(&text))
    }

    fn before_stop(&mut self, new: &str) -> String {
        let mut text = std::mem::take(&mut self.doubtful) + new;
        let stops = || self.stops.iter().filter(|stop| !stop.is_empty());
        if let Some(at) = stops().filter_map(|stop| text.find(stop)).min() {
            self.has_stopped = true;
            text.truncate(at);
            return text;
        }
        let may_stop = |&at: &usize| stops().any(|stop| stop.starts_with(&text[at..]));
        let doubt = text.char_indices().map(|(at, _)| at).find(may_stop);
        self.doubtful = text.split_off(doubt.unwrap_or(text.len()));
        text
    }

    /// The text that is still held back.
    pub fn finish(mut self) -> Result<String> {
        Ok(self.before_stop(&self.held_back()?) + &self.doubtful)
    }

    fn held_back(&self) -> Result<String> {
        let given = self.tokenizer.decode(&self.ids[..self.given])?;
        match self.tokenizer.decode(&self.ids)?.strip_prefix(&given) {
            Some(rest) => Ok(rest.to_owned()),
            None => self.tokenizer.decode(&self.ids[self.given..]),
        }
    }
}
