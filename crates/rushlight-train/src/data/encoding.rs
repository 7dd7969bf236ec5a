//! Checks that a file is text in its encoding, since decoding would replace bad bytes in silence.

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use rushlight::Result;

use crate::errors::invalid;

/// The encoding that `--encoding` names, or else UTF-8.
pub(super) fn named(name: Option<&str>) -> Result<&'static Encoding> {
    let Some(name) = name else { return Ok(UTF_8) };
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        invalid(format_args!(
            "--encoding {name:?} is not known; give a name such as windows-1252, windows-1250, latin1, shift_jis, gbk or utf-16le"
        ))
    })
}

/// What the blocks of a file have shown so far.
pub(super) struct Check {
    decoder: Decoder,
    decoded: Vec<u8>,
    pub line_ends: usize,
    pub first_bad_line: Option<usize>,
    pub nuls: usize,
}

impl Check {
    /// A byte-order mark overrules `encoding`.
    pub fn new(encoding: &'static Encoding) -> Self {
        let decoder = encoding.new_decoder();
        Self { decoder, decoded: Vec::new(), line_ends: 0, first_bad_line: None, nuls: 0 }
    }

    pub fn encoding(&self) -> &'static Encoding {
        self.decoder.encoding()
    }

    /// Takes the file's next block. An empty one is its end.
    pub fn add(&mut self, mut block: &[u8]) {
        let is_last = block.is_empty();
        self.decoded.resize(block.len() + 16, 0);
        loop {
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(block, &mut self.decoded, is_last);
            for &byte in &self.decoded[..written] {
                self.nuls += usize::from(byte == 0);
                self.line_ends += usize::from(byte == b'\n');
            }
            block = &block[read..];
            match result {
                DecoderResult::InputEmpty => return,
                DecoderResult::OutputFull => {}
                DecoderResult::Malformed(..) => {
                    self.first_bad_line.get_or_insert(self.line_ends + 1);
                }
            }
        }
    }
}
