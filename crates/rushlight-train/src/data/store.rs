//! Tokenized data in one block of bytes, which is mapped from a file unless it is small.
//!
//! All numbers are little-endian. After the magic and the version come the tokens as `u32`, then for
//! each row its end in the tokens (`u64`) and its value (`u32`), then the [`Summary`] as JSON, its
//! length (`u64`), and a checksum of all before (`u64`).

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::{Deref, Range};

use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::Xxh3;

use super::labels::Label;
use super::tally::Tally;
use super::unused::UnusedParts;

/// Changes with anything that gives the same files other tokens or another summary.
pub(super) const REVISION: u32 = 5;
/// That of the layout of the tokens and the rows. It enters the checksum that checkpoints record.
pub(super) const VERSION: u32 = 3;
const MAGIC: &[u8; 12] = b"RUSHLIGHTTOK";
const HEADER_BYTES: usize = MAGIC.len() + 4;
const ROW_BYTES: usize = 12;
const FOOTER_BYTES: usize = 16;
/// What grows past this goes to a temporary file.
pub(super) const IN_MEMORY_BYTES: usize = 16 << 20;

/// The bit that marks a chat's token as one to predict, or a word's first piece.
pub(crate) const SCORED: u32 = 1 << 31;
/// The bit that marks the first token of a row's second sequence, and of later ones.
pub(crate) const STARTS: u32 = 1 << 30;
/// The bit that marks an entry as no token, but the index of a label: one of its row's, or the tag of
/// the word before it.
pub(crate) const LABEL: u32 = 1 << 29;
/// The bit that marks the first token of type 1 in a pair, or of a bad answer and its prompt.
pub(crate) const SECOND: u32 = 1 << 28;
/// An entry's id, or its label's index.
pub(crate) const ID_BITS: u32 = SECOND - 1;

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Summary {
    pub tokens: usize,
    /// Documents are joined, and have no rows.
    pub rows: usize,
    /// Of the tokens and the rows, wherever their files are.
    pub checksum: u64,
    pub largest_id: u32,
    /// In the order in which they first stand. A labelled row's value is an index into these.
    pub labels: Vec<Label>,
    pub cut: Tally,
    pub unscored: Tally,
    /// Preferences between two answers that are the same.
    pub alike: Tally,
    /// For each row of those two kinds, how many rows were kept before it.
    pub kept_before_unscored: Vec<usize>,
    pub empty: Tally,
    pub unlabelled: Tally,
    pub unanswered: Tally,
    /// The rows of tables that were read, whether or not they are used.
    pub read: usize,
    pub unused: UnusedParts,
    /// The prompts and responses that had been through a chat template.
    pub found_rendered: usize,
    /// Whether any row went through the chat template here.
    pub is_templated: bool,
    /// For a run of version 1 on chats, the checksum that that version took.
    pub former_checksum: Option<u64>,
    /// What a table to label calls its rows, up to the last that it calls anything.
    pub ids: Vec<serde_json::Value>,
    /// Each row's text, where that was split into words to tag.
    pub texts: Vec<Option<String>>,
    /// Whether any row is a pair with token types.
    pub has_types: bool,
    /// The most sequences in a row.
    pub most_parts: usize,
}

pub(crate) struct Store {
    bytes: Box<dyn Deref<Target = [u8]> + Send + Sync>,
    pub summary: Summary,
}

impl Store {
    /// Takes what a [`Writer`] has just written.
    pub(super) fn new(
        bytes: impl Deref<Target = [u8]> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let parse = || {
            let body = bytes.strip_prefix(MAGIC)?.strip_prefix(&VERSION.to_le_bytes())?;
            let (body, footer) = body.split_last_chunk::<FOOTER_BYTES>()?;
            let length = usize::try_from(u64::from_le_bytes(*footer.first_chunk()?)).ok()?;
            let (numbers, summary) = body.split_at(body.len().checked_sub(length)?);
            let summary: Summary = serde_json::from_slice(summary).ok()?;
            let expected =
                summary.tokens.checked_mul(4)?.checked_add(summary.rows.checked_mul(ROW_BYTES)?)?;
            (numbers.len() == expected).then_some(summary)
        };
        let summary = parse().ok_or_else(damaged)?;
        Ok(Self { bytes: Box::new(bytes), summary })
    }

    pub(super) fn map(file: &File) -> io::Result<Self> {
        // SAFETY: a store's file is never written once it is whole. The cache only renames and
        // removes files, which leaves a mapping as it is.
        Self::new(unsafe { Mmap::map(file) }?)
    }

    /// Maps a file of an earlier run. It is checked by reading, which keeps no page in this process.
    pub(super) fn open(file: &File) -> io::Result<Self> {
        let checked = file.metadata()?.len().checked_sub(8).ok_or_else(damaged)?;
        let mut reader = BufReader::with_capacity(1 << 20, file);
        let (mut sink, mut stored) = (Summing::new(io::sink()), [0; 8]);
        io::copy(&mut reader.by_ref().take(checked), &mut sink)?;
        reader.read_exact(&mut stored)?;
        if sink.checksum.digest() == u64::from_le_bytes(stored) {
            Self::map(file)
        } else {
            Err(damaged())
        }
    }

    #[cfg(test)]
    pub fn of_rows(rows: &[&[u32]]) -> Self {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes).unwrap();
        for row in rows {
            writer.add_tokens(row).and_then(|()| writer.end_row(0)).unwrap();
        }
        writer.finish().unwrap();
        Self::new(bytes).unwrap()
    }

    pub fn tokens(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = u32> + Clone {
        let tokens = self.bytes[HEADER_BYTES..].as_chunks().0;
        tokens[range].iter().map(|&bytes| u32::from_le_bytes(bytes))
    }

    /// Where a row's tokens are, and its value: its number of scored tokens, a label, or the
    /// bits of a number.
    pub fn row(&self, row: usize) -> (Range<usize>, usize) {
        let rows = self.bytes[HEADER_BYTES + 4 * self.summary.tokens..].as_chunks::<ROW_BYTES>().0;
        let end = |row: usize| u64::from_le_bytes(rows[row].as_chunks().0[0]) as usize;
        let value = u32::from_le_bytes(rows[row].as_chunks().0[2]);
        (row.checked_sub(1).map_or(0, end)..end(row), value as usize)
    }

    /// Where each of a row's sequences is. An empty row has none.
    pub fn sequences(&self, row: usize) -> Vec<Range<usize>> {
        let whole = self.row(row).0;
        let flagged = self.tokens(whole.clone()).zip(whole.start..);
        let later = flagged.filter(|(token, _)| token & STARTS != 0).map(|(_, at)| at);
        let bounds = Vec::from_iter([whole.start].into_iter().chain(later).chain([whole.end]));
        bounds.windows(2).map(|pair| pair[0]..pair[1]).filter(|it| !it.is_empty()).collect()
    }
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is damaged")
}

pub(super) struct Writer<'a> {
    out: BufWriter<Summing<Box<dyn Write + 'a>>>,
    rows: BufWriter<SpooledTempFile>,
    pub summary: Summary,
}

impl<'a> Writer<'a> {
    pub fn new(out: impl Write + 'a) -> io::Result<Self> {
        let out: Box<dyn Write> = Box::new(out);
        let mut out = BufWriter::with_capacity(1 << 18, Summing::new(out));
        out.write_all(MAGIC)?;
        out.write_all(&VERSION.to_le_bytes())?;
        let rows = BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES));
        Ok(Self { out, rows, summary: Summary::default() })
    }

    pub fn add_tokens(&mut self, tokens: &[u32]) -> io::Result<()> {
        self.summary.tokens += tokens.len();
        tokens.iter().try_for_each(|token| {
            if token & LABEL == 0 {
                self.summary.largest_id = self.summary.largest_id.max(token & ID_BITS);
            }
            self.out.write_all(&token.to_le_bytes())
        })
    }

    pub fn end_row(&mut self, value: u32) -> io::Result<()> {
        self.summary.rows += 1;
        self.rows.write_all(&(self.summary.tokens as u64).to_le_bytes())?;
        self.rows.write_all(&value.to_le_bytes())
    }

    /// Adds a row of sequences, whose value is its number of scored tokens.
    pub fn add_sequences(&mut self, tokens: &[u32]) -> io::Result<()> {
        let parts = 1 + tokens.iter().filter(|&token| token & STARTS != 0).count();
        self.summary.most_parts = self.summary.most_parts.max(parts);
        self.add_tokens(tokens)?;
        self.end_row(tokens.iter().filter(|&token| token & SCORED != 0).count() as u32)
    }

    /// Returns the checksum of the tokens and the rows.
    pub fn finish(self) -> io::Result<u64> {
        let Self { out, mut rows, mut summary } = self;
        let mut out = out.into_inner().map_err(io::IntoInnerError::into_error)?;
        rows.rewind()?;
        io::copy(rows.get_mut(), &mut out)?;
        let checksum = out.checksum.digest();
        summary.checksum = checksum;
        let summary = serde_json::to_vec(&summary)?;
        out.write_all(&summary)?;
        out.write_all(&(summary.len() as u64).to_le_bytes())?;
        out.inner.write_all(&out.checksum.digest().to_le_bytes())?;
        Ok(checksum)
    }
}

pub(crate) struct Summing<W> {
    inner: W,
    pub checksum: Xxh3,
}

impl<W> Summing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, checksum: Xxh3::new() }
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.checksum.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
