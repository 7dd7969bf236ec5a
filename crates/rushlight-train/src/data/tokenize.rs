//! Streams a source through the tokenizer, on every core.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use rayon::prelude::*;
use rushlight::{Error, ErrorKind, Result};
use rushlight_models::Tokenizer;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::columns::{Layout, Purpose};
use super::documents::{self, Piece};
use super::exchange::Exchange;
use super::file::{DataFile, Format};
use super::item::{Content, Encoded, Item};
use super::labels::{self, Label, canonical};
use super::other_columns::OtherColumns;
use super::source::{Part, Source};
use super::store::{self, Store, Writer};
use super::table::{self, Row, Wanted, same_name, text_bytes};
use super::{Reading, cache, limits, record};
use crate::Event;

/// This much text waits for the tokenizer, counting each row as at least `LEAST_ROW_BYTES`.
const BYTES_AT_ONCE: usize = 2 << 20;
const LEAST_ROW_BYTES: usize = 128;
const ID: &str = "id";

/// How text becomes tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Encoding {
    /// Each text whole and followed by the end token, with no rows.
    Documents { end: u32 },
    /// Each text or chat as a row of at most `seq` tokens. A longer one is refused, unless it `may_cut`.
    Rows { seq: usize, may_cut: bool },
}

/// Tokenizes `source`, and warns of the rows that are not used as they stand.
pub(crate) fn tokenize(
    source: &Source,
    tokenizer: &Tokenizer,
    encoding: Encoding,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Store> {
    let parts = source.parts.iter().map(|Part { file, layout, class, .. }| {
        let how = (file.format, &file.shape, file.encoding.name(), file.is_version_1);
        (&file.path, file.checksum, how, layout, class)
    });
    let is_input = source.purpose == Purpose::Predict;
    let Reading { task, columns, ignore, .. } = &source.reading;
    let version = (store::VERSION, store::REVISION, env!("CARGO_PKG_VERSION"));
    let key = format!(
        "{:?}",
        (
            version,
            tokenizer.checksum(),
            encoding,
            is_input,
            (task, columns, ignore),
            Vec::from_iter(parts)
        )
    );
    let store = cache::store(xxh3_128(key.as_bytes()), source.bytes(), &mut |out| {
        Pipeline::new(out, source, tokenizer, encoding, on_event)?.run()
    })?;
    store.summary.report(&source.path, encoding, on_event)?;
    Ok(store)
}

struct Pipeline<'a> {
    writer: Writer<'a>,
    /// Takes the checksum of [`Encoded::former`].
    former: Writer<'a>,
    source: &'a Source,
    tokenizer: &'a Tokenizer,
    encoding: Encoding,
    on_event: &'a mut dyn FnMut(Event<'_>),
    waiting: Vec<Item<'a>>,
    waiting_bytes: usize,
    labels: HashMap<String, u32>,
    /// For each file, what it stores for the names of its classes.
    class_numbers: HashMap<PathBuf, HashMap<String, usize>>,
    has_text: bool,
}

impl<'a> Pipeline<'a> {
    fn new(
        out: &'a mut dyn Write,
        source: &'a Source,
        tokenizer: &'a Tokenizer,
        encoding: Encoding,
        on_event: &'a mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let (writer, waiting, labels) =
            (Writer::new(out).map_err(unwritable)?, Vec::new(), HashMap::new());
        Ok(Self {
            writer,
            former: Writer::new(io::sink()).map_err(unwritable)?,
            source,
            tokenizer,
            encoding,
            on_event,
            waiting,
            waiting_bytes: 0,
            labels,
            class_numbers: HashMap::new(),
            has_text: false,
        })
    }

    fn run(mut self) -> Result<()> {
        let source = self.source;
        let is_input = source.purpose == Purpose::Predict;
        for part @ Part { file, layout, class, .. } in &source.parts {
            let Some(layout) = layout else {
                match class {
                    Some(class) => self.add_file(file, (!is_input).then_some(class))?,
                    None => self.add_document(file.text()?, file, 0)?,
                }
                continue;
            };
            let mut needed = layout.columns();
            needed.extend(is_input.then_some(ID));
            let mut others = OtherColumns::new(source, part, layout, &needed);
            let spare = others.worth_reading(&mut self.writer.summary.unused);
            let wanted = Wanted { likely: &source.likely, needed: &needed, spare: &spare };
            table::read(file, wanted, &mut |row| {
                self.writer.summary.read += 1;
                others.count(&row, &mut self.writer.summary.unused);
                match layout {
                    Layout::Text { text } if is_input => self.add_input(&row, file, text)?,
                    _ => self.add_row(&row, file, layout)?,
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        self.flush()?;
        self.writer.summary.check(source, self.encoding, true)?;
        if !self.has_text && self.writer.summary.unlabelled.count == 0 {
            return Err(source.empty());
        }
        if self.former.summary.rows > 0 {
            self.writer.summary.former_checksum = Some(self.former.finish().map_err(unwritable)?);
        }
        self.writer.finish().map(drop).map_err(unwritable)
    }

    /// Adds a file that is one text for a classifier.
    fn add_file(&mut self, file: &'a DataFile, class: Option<&String>) -> Result<()> {
        if file.bytes > limits::ROW_BYTES as u64 {
            return Err(file.refuse(limits::row_too_long()));
        }
        let text = io::read_to_string(file.text()?).map_err(|error| file.unreadable(error))?;
        let text = text.replace("\r\n", "\n").trim_end_matches('\n').to_owned();
        let label = class.map_or(Ok(0), |class| self.label(class, "the folder", file, 0))?;
        self.add(Item { file, number: 0, content: Content::Text { text, label } })
    }

    /// Adds a row to label, after the empty ones before it, since results are matched by position.
    fn add_input(&mut self, row: &Row, file: &'a DataFile, column: &str) -> Result<()> {
        let item = |number, text| Item { file, number, content: Content::Text { text, label: 0 } };
        for before in (1..=row.empty_before).rev() {
            self.add(item(row.number - before, String::new()))?;
        }
        if row.cells.iter().any(|(name, _)| same_name(name, ID)) {
            let summary = &mut self.writer.summary;
            summary.ids.resize(summary.rows + self.waiting.len(), Value::Null);
            summary.ids.push(row.get(ID).cloned().unwrap_or_default());
        }
        let text = row.get(column).map_or(Ok(String::new()), |_| record::text(row, column));
        self.add(item(row.number, text.map_err(|problem| file.at(row.number, problem))?))
    }

    fn add_document(
        &mut self,
        document: impl io::Read,
        file: &'a DataFile,
        number: usize,
    ) -> Result<()> {
        documents::cut(document, file, self.tokenizer, &mut |piece| {
            self.add(Item { file, number, content: Content::Piece(piece) })
        })
    }

    fn add_row(&mut self, row: &Row, file: &'a DataFile, layout: &Layout) -> Result<()> {
        let number = row.number;
        let malformed = |problem| file.at(number, problem);
        let content = match layout {
            Layout::Text { text } => {
                let text = record::text(row, text).map_err(malformed)?;
                if let Encoding::Documents { .. } = self.encoding {
                    return self.add_document(text.as_bytes(), file, number);
                }
                Content::Text { text, label: 0 }
            }
            Layout::Labelled { text, label } => {
                // A line that lacks a field is more likely broken than unlabelled.
                let name = match row.get(label) {
                    None if file.format != Format::Delimited => String::new(),
                    _ => record::text(row, label).map_err(malformed)?,
                };
                let is_placeholder = labels::is_missing(&name)
                    && !file.is_version_1
                    && self.class_number(&canonical(&name), label, file).is_none();
                if name.trim().is_empty() || is_placeholder {
                    self.writer.summary.unlabelled.add(|| file.place(number));
                    return Ok(());
                }
                let text = record::text(row, text).map_err(malformed)?;
                let label = self.label(&name, label, file, number)?;
                Content::Text { text, label }
            }
            _ => {
                let (reading, summary) = (&self.source.reading, &mut self.writer.summary);
                let exchange =
                    Exchange::of(row, layout, reading, self.tokenizer).map_err(malformed)?;
                let is_templated = exchange.is_templated();
                summary.is_templated |= is_templated;
                summary.found_rendered +=
                    usize::from(!is_templated && matches!(layout, Layout::Chat { .. }));
                let bytes = row.cells.iter().map(|(_, value)| text_bytes(value)).sum();
                Content::Exchange { exchange, bytes }
            }
        };
        self.add(Item { file, number, content })
    }

    /// Counts an example of the label `name`, and returns the label's index.
    fn label(&mut self, name: &str, column: &str, file: &DataFile, row: usize) -> Result<u32> {
        let (name, labels) = (canonical(name), &mut self.writer.summary.labels);
        if let Some(&index) = self.labels.get(&name) {
            labels[index as usize].examples += 1;
            return Ok(index);
        }
        if name.len() > limits::LABEL_BYTES || labels.len() == limits::CLASSES {
            let (classes, bytes) = (limits::CLASSES, limits::LABEL_BYTES);
            return Err(file.at(row, format_args!(
                "{column:?} holds over {classes} labels, or one of over {bytes} bytes; name the right column with --label-column"
            )));
        }
        let (index, number) = (labels.len() as u32, self.class_number(&name, column, file));
        let labels = &mut self.writer.summary.labels;
        labels.push(Label { name: name.clone(), place: file.place(row), examples: 1, number });
        self.labels.insert(name, index);
        Ok(index)
    }

    /// What `file` stores for the class `name`, if it names its classes.
    fn class_number(&mut self, name: &str, column: &str, file: &DataFile) -> Option<usize> {
        let numbers = self.class_numbers.entry(file.path.clone()).or_insert_with(|| {
            table::class_names(file, column).iter().map(|name| canonical(name)).zip(0..).collect()
        });
        numbers.get(name).copied()
    }

    fn add(&mut self, item: Item<'a>) -> Result<()> {
        let is_blank = |text: &str| text.trim().is_empty();
        let (bytes, is_empty) = match &item.content {
            Content::Piece(Piece { text, .. }) | Content::Text { text, .. } => {
                self.has_text |= !is_blank(text);
                (text.len(), is_blank(text))
            }
            Content::Exchange { exchange, bytes } => {
                self.has_text = true;
                (*bytes, exchange.has_empty_message())
            }
        };
        item.count_if(is_empty, &mut self.writer.summary.empty);
        self.waiting.push(item);
        self.waiting_bytes += bytes.max(LEAST_ROW_BYTES);
        if self.waiting_bytes >= BYTES_AT_ONCE {
            self.flush()?;
            self.writer.summary.check(self.source, self.encoding, false)?;
            (self.on_event)(Event::Tokenizing { tokens: self.writer.summary.tokens });
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let (tokenizer, encoding) = (self.tokenizer, self.encoding);
        let items = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        let encoded: Vec<_> =
            items.par_iter().map(|item| item.encode(tokenizer, encoding)).collect();
        for (item, encoded) in items.iter().zip(encoded) {
            let Encoded { tokens, was_cut, about, former } =
                encoded.map_err(|error| item.file.at(item.number, error))?;
            let writer = &mut self.writer;
            item.count_if(was_cut, &mut writer.summary.cut);
            item.count_if(about.unanswered > 0, &mut writer.summary.unanswered);
            for unused in &about.unused {
                writer.summary.unused.add_field(unused, || item.file.place(item.number));
            }
            if let Some(former) = former.filter(|former| !former.is_empty()) {
                self.former.add_chat(&former).map_err(unwritable)?;
            }
            let written = match item.content {
                Content::Piece(_) => writer.add_tokens(&tokens),
                Content::Text { label, .. } => {
                    writer.add_tokens(&tokens).and_then(|()| writer.end_row(label))
                }
                Content::Exchange { .. } if tokens.is_empty() => {
                    item.count_if(true, &mut writer.summary.unscored);
                    continue;
                }
                Content::Exchange { .. } => writer.add_chat(&tokens),
            };
            written.map_err(unwritable)?;
        }
        Ok(())
    }
}

fn unwritable(error: io::Error) -> Error {
    let advice = "free some space, or set RUSHLIGHT_CACHE to a folder on a larger disk";
    Error::new(ErrorKind::Io, format!("cannot store the data's tokens: {error}; {advice}"))
}
