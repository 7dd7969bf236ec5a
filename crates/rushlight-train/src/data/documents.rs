//! Cuts a long document into pieces that give the same ids as the whole, while it is read.

use std::io::Read;

use rushlight::Result;
use rushlight_models::Tokenizer;

use super::file::DataFile;
use super::limits;
use crate::errors::invalid;

const PIECE_BYTES: usize = 16 << 10;
/// The most memory that the tokenizer takes for each byte that it is given at once.
const MEMORY_PER_BYTE: usize = 500;

pub(super) struct Piece {
    pub text: String,
    pub starts: bool,
    pub ends: bool,
}

/// Hands `take` the pieces of `document`, which is UTF-8 from `file`, with LF for CRLF.
pub(super) fn cut(
    mut document: impl Read,
    file: &DataFile,
    tokenizer: &Tokenizer,
    take: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let (mut bytes, mut text, mut starts) = (Vec::new(), String::new(), true);
    loop {
        // Doubling keeps the search linear where there is no place to cut.
        let wanted = PIECE_BYTES.max(text.len());
        let read = document.by_ref().take(wanted as u64).read_to_end(&mut bytes);
        let ends = read.map_err(|error| file.unreadable(error))? < wanted;
        // The end of a block may be half a character, or half a line end.
        let whole = match bytes.iter().rposition(|&byte| byte & 0xc0 != 0x80) {
            Some(last) if !ends => last - usize::from(last > 0 && bytes[last - 1] == b'\r'),
            _ => bytes.len(),
        };
        text += &String::from_utf8_lossy(&bytes[..whole]).replace("\r\n", "\n");
        bytes.drain(..whole);
        let end = if ends { None } else { tokenizer.document_cut(&text).filter(|&end| end > 0) };
        if end.unwrap_or(text.len()) > limits::UNCUT_BYTES {
            return Err(file.refuse(format_args!(
                "the tokenizer would have to take more than {} MiB of it at once; split it into smaller files",
                limits::UNCUT_BYTES >> 20
            )));
        }
        if ends {
            return take(Piece { text, starts, ends });
        }
        if let Some(end) = end {
            take(Piece { text: text.drain(..end).collect(), starts, ends })?;
            starts = false;
        }
    }
}

/// A start of `text` that has more than `most` tokens, or else all of it. No more need be tokenized.
pub(super) fn enough_of<'a>(text: &'a str, most: usize, tokenizer: &Tokenizer) -> Result<&'a str> {
    let mut bytes = PIECE_BYTES;
    while bytes < text.len() {
        if let Some(end) = tokenizer.document_cut(&text[..text.floor_char_boundary(bytes)]) {
            require_memory(end)?;
            if tokenizer.encode_truncated(&text[..end], most)?.1 {
                return Ok(&text[..end]);
            }
        }
        bytes *= 4;
    }
    require_memory(text.len())?;
    Ok(text)
}

/// Refuses to tokenize this many bytes at once where that could abort the process.
pub(super) fn require_memory(bytes: usize) -> Result<()> {
    if limits::has_memory(bytes.saturating_mul(MEMORY_PER_BYTE)) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "the tokenizer would have to take {:.1} MiB of text at once, for which there is too little memory; split the text",
        bytes as f64 / f64::from(1 << 20)
    )))
}
