//! Streams a source through the tokenizer, on every core.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use rayon::prelude::*;
use rushlight::{Error, ErrorKind, Result};
use rushlight_models::{Chat, ChatTokens, Tokenizer};
use serde::Deserialize;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::columns::{Layout, Purpose};
use super::documents::{self, Piece};
use super::file::{DataFile, Format};
use super::labels::{self, Label, canonical};
use super::source::{Part, Source};
use super::store::{self, SCORED, Store, Tally, Writer};
use super::table::{self, Row, Wanted, same_name, text_bytes};
use super::{cache, limits, record};
use crate::Event;
use crate::errors::invalid;

/// This much text waits for the tokenizer, counting each row as at least `LEAST_ROW_BYTES`.
const BYTES_AT_ONCE: usize = 2 << 20;
const LEAST_ROW_BYTES: usize = 128;
const ID: &str = "id";

/// How text becomes tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Encoding {
    /// Each text whole and followed by the end token, with no rows.
    Documents { end: u32 },
    /// Each text or chat as a row of at most `seq` tokens.
    Rows { seq: usize },
}

/// Tokenizes `source`, and warns of the rows that are not used as they stand.
pub(crate) fn tokenize(
    source: &Source,
    tokenizer: &Tokenizer,
    encoding: Encoding,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Store> {
    let parts = source.parts.iter().map(|Part { file, layout, class }| {
        let how = (file.format, &file.shape, file.encoding.name(), file.is_version_1);
        (&file.path, file.checksum, how, layout, class)
    });
    let is_input = source.purpose == Purpose::Predict;
    let version = (store::VERSION, store::REVISION, env!("CARGO_PKG_VERSION"));
    let key = format!(
        "{:?}",
        (version, tokenizer.checksum(), encoding, is_input, &source.likely, Vec::from_iter(parts))
    );
    let store = cache::store(xxh3_128(key.as_bytes()), source.bytes(), &mut |out| {
        Pipeline::new(out, tokenizer, encoding, on_event)?.run(source)
    })?;
    if let Encoding::Rows { seq } = encoding {
        let summary = &store.summary;
        let all = summary.rows + summary.unscored.count + summary.unlabelled.count;
        let warn = |Tally { count, first }: &Tally, what: &str| {
            if *count > 0 {
                log::warn!("{count} of {all} rows {what} (the first: {first})");
            }
        };
        if summary.unlabelled.count == all {
            return Err(invalid(format_args!(
                "no row of {} has a label; fill them in, or name the right column with --label-column",
                source.path.display()
            )));
        }
        let nothing = format!("have no answer of the assistant within {seq} tokens");
        if summary.rows == 0 {
            let (path, first) = (source.path.display(), &summary.unscored.first);
            return Err(invalid(format_args!(
                "all rows of {path} {nothing} (the first: {first}); check the roles, or raise --seq"
            )));
        }
        warn(&summary.cut, &format!("are longer than --seq and were cut to {seq} tokens"));
        warn(&summary.unscored, &format!("{nothing}, and were left out"));
        warn(&summary.empty, "have an empty text or message, and are used as they are");
        warn(&summary.unlabelled, "have no label, and were left out");
    }
    Ok(store)
}

enum Content {
    Piece(Piece),
    Chat(Value),
    Text { text: String, label: u32 },
}

struct Item<'a> {
    file: &'a DataFile,
    /// Its row's, or 0 for a file that is one document.
    number: usize,
    content: Content,
}

#[derive(Default)]
struct Encoded {
    tokens: Vec<u32>,
    was_cut: bool,
}

struct Pipeline<'a> {
    writer: Writer<'a>,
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
        tokenizer: &'a Tokenizer,
        encoding: Encoding,
        on_event: &'a mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let (writer, waiting, labels) =
            (Writer::new(out).map_err(unwritable)?, Vec::new(), HashMap::new());
        Ok(Self {
            writer,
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

    fn run(mut self, source: &'a Source) -> Result<()> {
        let is_input = source.purpose == Purpose::Predict;
        for Part { file, layout, class } in &source.parts {
            let Some(layout) = layout else {
                match class {
                    Some(class) => self.add_file(file, (!is_input).then_some(class))?,
                    None => self.add_document(file.text()?, file, 0)?,
                }
                continue;
            };
            let mut needed = layout.columns();
            needed.extend(is_input.then_some(ID));
            table::read(file, Wanted { likely: &source.likely, needed: &needed }, &mut |row| {
                match layout {
                    Layout::Text { text } if is_input => self.add_input(&row, file, text)?,
                    _ => self.add_row(&row, file, layout)?,
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        self.flush()?;
        if !self.has_text && self.writer.summary.unlabelled.count == 0 {
            return Err(source.empty());
        }
        self.writer.finish().map_err(unwritable)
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
                if name.trim().is_empty() || (labels::is_missing(&name) && !file.is_version_1) {
                    self.writer.summary.unlabelled.add(|| file.place(number));
                    return Ok(());
                }
                let text = record::text(row, text).map_err(malformed)?;
                let label = self.label(&name, label, file, number)?;
                Content::Text { text, label }
            }
            Layout::Chat { turns, system, tools } => {
                Content::Chat(record::chat(row, turns, system, tools).map_err(malformed)?)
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
        let numbers = self.class_numbers.entry(file.path.clone()).or_insert_with(|| {
            table::class_names(file, column).iter().map(|name| canonical(name)).zip(0..).collect()
        });
        let (index, number) = (labels.len() as u32, numbers.get(&name).copied());
        labels.push(Label { name: name.clone(), place: file.place(row), examples: 1, number });
        self.labels.insert(name, index);
        Ok(index)
    }

    fn add(&mut self, item: Item<'a>) -> Result<()> {
        let is_blank = |text: &str| text.trim().is_empty();
        let (bytes, is_empty) = match &item.content {
            Content::Piece(Piece { text, .. }) | Content::Text { text, .. } => {
                self.has_text |= !is_blank(text);
                (text.len(), is_blank(text))
            }
            Content::Chat(chat) => {
                self.has_text = true;
                let mut messages = chat["messages"].as_array().into_iter().flatten();
                let is_empty = messages.any(|message| {
                    message["content"].as_str().is_some_and(is_blank)
                        && message["tool_calls"].is_null()
                });
                (text_bytes(chat), is_empty)
            }
        };
        item.count_if(is_empty, &mut self.writer.summary.empty);
        self.waiting.push(item);
        self.waiting_bytes += bytes.max(LEAST_ROW_BYTES);
        if self.waiting_bytes >= BYTES_AT_ONCE {
            self.flush()?;
            (self.on_event)(Event::Tokenizing { tokens: self.writer.summary.tokens });
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let (tokenizer, encoding) = (self.tokenizer, self.encoding);
        let items = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        let encoded: Vec<_> =
            items.par_iter().map(|item| item.content.encode(tokenizer, encoding)).collect();
        for (item, encoded) in items.iter().zip(encoded) {
            let Encoded { tokens, was_cut } =
                encoded.map_err(|error| item.file.at(item.number, error))?;
            let writer = &mut self.writer;
            item.count_if(was_cut, &mut writer.summary.cut);
            let value = match item.content {
                Content::Piece(_) => None,
                Content::Text { label, .. } => Some(label),
                Content::Chat(_) if tokens.is_empty() => {
                    item.count_if(true, &mut writer.summary.unscored);
                    continue;
                }
                Content::Chat(_) => {
                    Some(tokens.iter().filter(|&token| token & SCORED != 0).count() as u32)
                }
            };
            writer.add_tokens(&tokens).map_err(unwritable)?;
            value.map_or(Ok(()), |value| writer.end_row(value)).map_err(unwritable)?;
        }
        Ok(())
    }
}

impl Item<'_> {
    fn count_if(&self, counts: bool, tally: &mut Tally) {
        if counts {
            tally.add(|| self.file.place(self.number));
        }
    }
}

impl Content {
    fn encode(&self, tokenizer: &Tokenizer, encoding: Encoding) -> Result<Encoded> {
        match (self, encoding) {
            (Self::Piece(piece), Encoding::Documents { end }) => {
                documents::require_memory(piece.text.len())?;
                let mut tokens = tokenizer.encode_part(&piece.text, piece.starts)?;
                if piece.ends {
                    tokens.extend(tokenizer.closing_ids().iter().chain([&end]));
                }
                Ok(Encoded { tokens, was_cut: false })
            }
            (Self::Text { text, .. }, Encoding::Rows { seq }) => {
                let (tokens, was_cut) = documents::encode_start(text, seq, tokenizer)?;
                if tokens.is_empty() {
                    return Err(invalid("the model's tokenizer finds no tokens in the text"));
                }
                Ok(Encoded { tokens, was_cut })
            }
            (Self::Chat(chat), Encoding::Rows { seq }) => {
                if chat["messages"][0].is_null() {
                    return Ok(Encoded::default());
                }
                let chat = encode_chat(chat, tokenizer)?;
                // Nothing predicts the first token, and nothing depends on those after the last scored one.
                let is_scored = |at: usize| at > 0 && chat.scored[at];
                let kept = (0..seq.min(chat.ids.len()))
                    .rfind(|&at| is_scored(at))
                    .map_or(0, |last| last + 1);
                let tokens =
                    (0..kept).map(|at| chat.ids[at] | if is_scored(at) { SCORED } else { 0 });
                Ok(Encoded { tokens: tokens.collect(), was_cut: chat.ids.len() > seq })
            }
            _ => unreachable!("the encoding suits the layout"),
        }
    }
}

/// A template that knows no tools would teach the model to answer with nothing where it calls one.
fn encode_chat(chat: &Value, tokenizer: &Tokenizer) -> Result<ChatTokens> {
    let encode = |chat: &Value| tokenizer.encode_chat(&Chat::deserialize(chat).map_err(invalid)?);
    let has_call = |message: &Value| text_bytes(&message["tool_calls"]) > 0;
    let tokens = encode(chat)?;
    if chat["messages"].as_array().is_some_and(|messages| messages.iter().any(has_call)) {
        let mut plain = chat.clone();
        let messages = plain["messages"].as_array_mut().into_iter().flatten();
        messages.filter_map(Value::as_object_mut).for_each(|it| drop(it.remove("tool_calls")));
        if encode(&plain).is_ok_and(|plain| plain.ids == tokens.ids) {
            return Err(invalid(
                "the model's chat template leaves \"tool_calls\" out; write the calls into \"content\", or use a model that knows tools",
            ));
        }
    }
    Ok(tokens)
}

fn unwritable(error: io::Error) -> Error {
    let advice = "free some space, or set RUSHLIGHT_CACHE to a folder on a larger disk";
    Error::new(ErrorKind::Io, format!("cannot store the data's tokens: {error}; {advice}"))
}
