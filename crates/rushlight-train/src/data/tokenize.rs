//! Streams a source through the tokenizer, on every core.

use std::io::{self, Write};
use std::ops::ControlFlow;

use rayon::prelude::*;
use rushlight::{Error, ErrorKind, Result};
use rushlight_models::Tokenizer;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::answers::Answers;
use super::columns::{Layout, Purpose, is_final_answer};
use super::encoded::{Encoded, Encoding};
use super::exchange::Exchange;
use super::file::DataFile;
use super::item::{Content, Item};
use super::other_columns::OtherColumns;
use super::source::{Part, Source};
use super::store::{self, SECOND, Store, Writer};
use super::table::{self, Row, Wanted, same_name, text_bytes};
use super::{Reading, cache, documents, limits, record};
use crate::{Event, Task};

/// This much text waits for the tokenizer, counting each row as at least `LEAST_ROW_BYTES`.
const BYTES_AT_ONCE: usize = 2 << 20;
const LEAST_ROW_BYTES: usize = 128;
pub(super) const ID: &str = "id";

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
    let is_input = source.asked.purpose == Purpose::Predict;
    let Reading { task, columns, ignore, is_graded, .. } = &source.reading;
    let version = (store::VERSION, store::REVISION, env!("CARGO_PKG_VERSION"));
    let key = format!(
        "{:?}",
        (
            version,
            tokenizer.checksum(),
            encoding,
            (is_input, source.task(), source.target),
            (task, columns, ignore, is_graded),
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
    answers: Answers,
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
        Ok(Self {
            writer: Writer::new(out).map_err(unwritable)?,
            former: Writer::new(io::sink()).map_err(unwritable)?,
            source,
            tokenizer,
            encoding,
            on_event,
            waiting: Vec::new(),
            waiting_bytes: 0,
            answers: Answers::default(),
            has_text: false,
        })
    }

    fn run(mut self) -> Result<()> {
        let source = self.source;
        let is_input = source.asked.purpose == Purpose::Predict;
        for part @ Part { file, layout, class, .. } in &source.parts {
            let Some(layout) = layout else {
                match class {
                    Some(_) if is_input => self.add_file(file, None)?,
                    Some(class) => self.add_file(file, Some(class))?,
                    None => self.add_document(file.text()?, file, 0)?,
                }
                continue;
            };
            let mut needed = layout.columns();
            if is_input {
                needed.push(ID);
            }
            let right = layout.right_answer(&part.names, &source.reading);
            needed.extend(right.filter(|it| source.reading.is_graded && is_final_answer(it)));
            let mut others = OtherColumns::new(source, part, layout, &needed);
            let spare = others.worth_reading(&mut self.writer.summary.unused);
            let wanted = Wanted { likely: &source.likely, needed: &needed, spare: &spare };
            table::read(file, wanted, &mut |row| {
                self.writer.summary.read += 1;
                others.count(&row, &mut self.writer.summary.unused);
                if is_input {
                    self.add_input(&row, file, layout)?;
                } else {
                    self.add_row(&row, file, layout)?;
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
        self.writer.summary.labels = self.answers.labels;
        self.writer.finish().map(drop).map_err(unwritable)
    }

    /// Adds a file that is one text for a classifier.
    fn add_file(&mut self, file: &'a DataFile, class: Option<&String>) -> Result<()> {
        if file.bytes > limits::ROW_BYTES as u64 {
            return Err(file.refuse(limits::row_too_long()));
        }
        let text = io::read_to_string(file.text()?).map_err(|error| file.unreadable(error))?;
        let text = text.replace("\r\n", "\n").trim_end_matches('\n').to_owned();
        let content = match class {
            Some(class) => {
                Content::text(text, self.answers.count(class, "the folder", file, 0, 1)?)
            }
            None => self.input(text)?,
        };
        self.add(Item { file, number: 0, content })
    }

    /// Adds a row to label, after the empty ones before it, since results are matched by position.
    fn add_input(&mut self, row: &Row, file: &'a DataFile, layout: &Layout) -> Result<()> {
        for empty in row.empty_rows_before() {
            self.add_input(&empty, file, layout)?;
        }
        if row.cells.iter().any(|(name, _)| same_name(name, ID)) {
            let summary = &mut self.writer.summary;
            summary.ids.resize(summary.rows + self.waiting.len(), Value::Null);
            summary.ids.push(row.get(ID).cloned().unwrap_or_default());
        }
        let malformed = |problem| file.at(row.number, problem);
        let text = |column| match row.get(column) {
            Some(_) => record::text(row, column).map_err(malformed),
            None => Ok(String::new()),
        };
        let content = match layout {
            Layout::Pair { text: first, pair } => Content::Text {
                text: text(first)?,
                pair: Some(text(pair)?),
                value: 0,
                labels: Vec::new(),
            },
            Layout::Words { words, .. } => {
                let words = if record::is_filled(row, words) {
                    record::texts(row, words).map_err(malformed)?
                } else {
                    Vec::new()
                };
                Content::Words { words, tags: Vec::new() }
            }
            _ => self.input(text(layout.columns()[0])?)?,
        };
        self.add(Item { file, number: row.number, content })
    }

    /// A text to predict for, which a tagger takes as words.
    fn input(&mut self, text: String) -> Result<Content> {
        if self.source.task() != Task::Tag {
            return Ok(Content::text(text, 0));
        }
        documents::require_memory(text.len())?;
        let words =
            Tokenizer::split_words(&text)?.into_iter().map(|word| text[word].to_owned()).collect();
        let summary = &mut self.writer.summary;
        summary.texts.resize(summary.rows + self.waiting.len(), None);
        summary.texts.push(Some(text));
        Ok(Content::Words { words, tags: Vec::new() })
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
                Content::text(text, 0)
            }
            Layout::Labelled { .. } | Layout::Words { .. } | Layout::Similar { .. } => {
                let Some(content) = self.answers.content(row, file, layout, self.source.target)?
                else {
                    self.writer.summary.unlabelled.add(|| file.place(number));
                    return Ok(());
                };
                content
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

    fn add(&mut self, item: Item<'a>) -> Result<()> {
        let is_blank = |text: &str| text.trim().is_empty();
        let texts = item.content.texts();
        self.has_text |= texts.iter().any(|text| !is_blank(text));
        let (bytes, is_empty) = match &item.content {
            Content::Exchange { exchange, bytes } => {
                self.has_text = true;
                (*bytes, exchange.has_empty_message())
            }
            _ => (
                texts.iter().map(|it| it.len()).sum(),
                texts.is_empty() || texts.iter().any(|it| is_blank(it)),
            ),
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
            let Encoded { tokens, was_cut, is_alike, about, former } =
                encoded.map_err(|error| item.file.at(item.number, error))?;
            let writer = &mut self.writer;
            item.count_if(was_cut, &mut writer.summary.cut);
            item.count_if(about.unanswered > 0, &mut writer.summary.unanswered);
            for unused in &about.unused {
                writer.summary.unused.add_field(unused, || item.file.place(item.number));
            }
            if let Some(former) = former.filter(|former| !former.is_empty()) {
                self.former.add_sequences(&former).map_err(unwritable)?;
            }
            let written = match item.content {
                Content::Piece(_) => writer.add_tokens(&tokens),
                Content::Text { value, .. } => {
                    writer.summary.has_types |= tokens.iter().any(|token| token & SECOND != 0);
                    writer.add_tokens(&tokens).and_then(|()| writer.end_row(value))
                }
                Content::Exchange { .. } if tokens.is_empty() => {
                    item.count_if(!is_alike, &mut writer.summary.unscored);
                    item.count_if(is_alike, &mut writer.summary.alike);
                    writer.summary.kept_before_unscored.push(writer.summary.rows);
                    continue;
                }
                _ => writer.add_sequences(&tokens),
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
