//! Cuts long documents into pieces that give the same ids as the whole, to share them among cores.

use tokenizers::{PostProcessor, PreTokenizerWrapper, Tokenizer};

const PIECE_BYTES: usize = 16 << 10;

pub(super) struct Piece<'a> {
    pub text: &'a str,
    pub ends_document: bool,
}

pub(super) fn cut<'a>(tokenizer: &Tokenizer, documents: &'a [impl AsRef<str>]) -> Vec<Piece<'a>> {
    let can_cut = splits_after_words(tokenizer);
    let mut pieces = Vec::new();
    for document in documents {
        let mut rest = document.as_ref();
        while can_cut && let Some(end) = word_end(rest, PIECE_BYTES) {
            pieces.push(Piece { text: &rest[..end], ends_document: false });
            rest = &rest[end..];
        }
        pieces.push(Piece { text: rest, ends_document: true });
    }
    pieces
}

/// Whether no token reaches from a word into the white space after it, and nothing is added to a
/// text's ends. GPT-2's pattern has that property; any other pipeline gets whole documents.
fn splits_after_words(tokenizer: &Tokenizer) -> bool {
    let byte_level = matches!(
        tokenizer.get_pre_tokenizer(),
        Some(PreTokenizerWrapper::ByteLevel(step)) if step.use_regex && !step.add_prefix_space
    );
    byte_level
        && tokenizer.get_normalizer().is_none()
        && tokenizer.get_post_processor().is_none_or(|step| step.added_tokens(false) == 0)
        && tokenizer.get_added_tokens_decoder().values().all(|token| {
            !token.rstrip && !token.single_word && !token.content.contains(char::is_whitespace)
        })
}

/// The first offset past `from` where white space follows something else.
fn word_end(text: &str, from: usize) -> Option<usize> {
    (from..text.len()).find(|&at| {
        matches!(text.as_bytes()[at], b' ' | b'\n') && !text[..at].ends_with(char::is_whitespace)
    })
}
