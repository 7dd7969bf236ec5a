//! Texts that are split into words already, as a tagger reads them.

use std::ops::Range;

use rushlight::{Error, ErrorKind, Result};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
};

use super::{Tokenizer, failed};
use crate::Row;
use crate::file_names::TOKENIZER_CONFIG;

impl Tokenizer {
    /// The bytes of each word of `text`. White space parts words, and each mark of punctuation and
    /// each Chinese character is one.
    pub fn split_words(text: &str) -> Result<Vec<Range<usize>>> {
        let mut split = PreTokenizedString::from(text);
        BertPreTokenizer.pre_tokenize(&mut split).map_err(failed)?;
        let is_ideograph = |c| matches!(c, '\u{3400}'..='\u{4dbf}' | '\u{4e00}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{2fa1f}');
        let mut words = Vec::new();
        for (word, (first, end), _) in
            split.get_splits(OffsetReferential::Original, OffsetType::Byte)
        {
            let mut start = first;
            for (at, ideograph) in word.match_indices(is_ideograph) {
                words.extend([start..first + at, first + at..first + at + ideograph.len()]);
                start = first + at + ideograph.len();
            }
            words.push(start..end);
        }
        words.retain(|word| !word.is_empty());
        Ok(words)
    }

    /// Rows of at most `most` tokens that together hold all `words`, each scored at its first piece
    /// against its number. A word that gives no token is read as the unknown one.
    pub fn encode_words(&self, words: &[&str], most: usize) -> Result<Vec<Row>> {
        let encoded = self.run(|inner| inner.encode(words, false))?;
        let mut pieces = vec![Vec::new(); words.len()];
        for (&id, word) in encoded.get_ids().iter().zip(encoded.get_word_ids()) {
            pieces[word.expect("no special token was added") as usize].push(id);
        }
        let [before, after] = &self.ends;
        let room = most.saturating_sub(before.len() + after.len()).max(1);
        let mut rows: Vec<Row> = Vec::new();
        for (number, mut pieces) in pieces.into_iter().enumerate() {
            if pieces.is_empty() {
                let problem =
                    || format!("the model's tokenizer finds no token in word {}", number + 1);
                pieces.push(self.unknown.ok_or_else(|| Error::new(ErrorKind::Invalid, problem()))?);
            }
            pieces.truncate(room);
            if rows.last().is_none_or(|row| row.ids.len() + pieces.len() > before.len() + room) {
                rows.push(Row { ids: before.clone(), scored: Vec::new() });
            }
            let row = rows.last_mut().expect("there is one now");
            row.scored.push((row.ids.len(), number as i64));
            row.ids.extend(pieces);
        }
        rows.iter_mut().for_each(|row| row.ids.extend(after));
        Ok(rows)
    }

    /// Has a tokenizer of bytes start every word with a space, as it stands within a text, and be
    /// saved so. Without that, words that come as a list would run together.
    pub fn add_prefix_space(&mut self) -> Result<()> {
        let Some(PreTokenizerWrapper::ByteLevel(step)) = self.inner.get_pre_tokenizer().cloned()
        else {
            return Ok(());
        };
        self.inner.with_pre_tokenizer(Some(step.add_prefix_space(true)));
        self.edit_saved(TOKENIZER_CONFIG, |it| it["add_prefix_space"] = true.into())?;
        if self.files.iter().any(|file| file.name == "tokenizer.json") {
            self.edit_saved("tokenizer.json", |it| {
                it["pre_tokenizer"]["add_prefix_space"] = true.into()
            })?;
        }
        Ok(())
    }
}
