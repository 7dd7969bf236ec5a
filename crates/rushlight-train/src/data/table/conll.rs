//! CoNLL files: a word and its tags on each line, and an empty line after each sentence.

use std::ops::ControlFlow;

use rushlight::Result;
use serde_json::Value;

use super::{Row, Visit, delimited, same_name};
use crate::data::file::{DataFile, Format};
use crate::data::limits;
use crate::data::packing::extension;
use crate::data::shape::Shape;
use crate::data::sniff::Start;

const EXTENSIONS: [&str; 7] = ["conll", "conllu", "conllx", "iob", "iob2", "bio", "bmes"];
/// CoNLL-U has this many fields.
const UNIVERSAL_FIELDS: usize = 10;
/// The one of them that is its usual tag, counted from 0.
const PART_OF_SPEECH: usize = 3;

/// The name of the cell that lists a sentence's field of this number, from 1.
pub(crate) fn column(number: impl std::fmt::Display) -> String {
    format!("column {number}")
}

fn fields(line: &str) -> Vec<&str> {
    if line.contains('\t') {
        line.split('\t').map(str::trim).collect()
    } else {
        line.split(' ').filter(|field| !field.is_empty()).collect()
    }
}

/// A line may also start with the word `#`, and then has the fields of any other, and a tag in the
/// field of the `entities`.
fn is_comment(line: &str, width: usize, entities: Option<usize>) -> bool {
    let is_remark = |own: Vec<&str>| {
        own.len() != width
            || line.contains(" = ")
            || entities.is_some_and(|at| !is_entity_tag(own[at]))
    };
    line.starts_with("-DOCSTART-") || (line.starts_with('#') && is_remark(fields(line)))
}

fn is_header(fields: &[&str]) -> bool {
    let has =
        |names: &[&str]| fields.iter().any(|field| names.iter().any(|it| same_name(it, field)));
    has(&["word", "token", "form"]) && has(&["tag", "label", "ner", "ner_tag"])
}

fn marks_entity(tag: &str) -> bool {
    matches!(tag.as_bytes(), [b'B' | b'I' | b'E' | b'S' | b'L' | b'U' | b'M', b'-', _, ..])
}

fn is_entity_tag(tag: &str) -> bool {
    tag == "O" || marks_entity(tag)
}

/// Takes `file` for CoNLL if its name or its tags say so. If it `is_expected` to be, any tags will do.
pub(crate) fn notice(file: &mut DataFile, is_expected: bool) -> Result<()> {
    if !matches!(file.format, Format::Text | Format::Delimited) || extension(&file.path) == "csv" {
        return Ok(());
    }
    let start = Start::of(file)?;
    let Some(sample) = Sample::of(&start) else { return Ok(()) };
    let (width, words, entities) = (sample.width, sample.words(), sample.entities());
    let is_conll = EXTENSIONS.contains(&extension(&file.path).as_str())
        || (entities.is_some() && !sample.has_texts())
        || (is_expected && file.format == Format::Text && sample.is_even());
    if is_conll {
        let usual = if sample.is_numbered() && width == UNIVERSAL_FIELDS {
            PART_OF_SPEECH
        } else {
            width - 1
        };
        let tags = entities.or((usual > words).then_some(usual));
        file.format = Format::Conll;
        file.shape = Shape::Sentences { width, words, tags, has_entities: entities.is_some() };
    }
    Ok(())
}

/// The first lines of a file that may be words with their tags.
struct Sample<'a> {
    /// The number of fields in the first of them.
    width: usize,
    /// The fields of those that have as many. A broken line is named when it is read.
    rows: Vec<Vec<&'a str>>,
    /// How many there are, with the broken ones.
    lines: usize,
}

impl<'a> Sample<'a> {
    /// There is none of a file that starts with no word.
    fn of(start: &'a Start) -> Option<Self> {
        let is_word = |line: &&str| {
            !line.is_empty() && !line.starts_with('#') && !line.starts_with("-DOCSTART-")
        };
        let mut rows =
            Vec::from_iter(start.whole_lines().map(str::trim).filter(is_word).map(fields));
        let width = rows.first()?.len();
        if is_header(&rows[0]) {
            rows.remove(0);
        }
        let lines = rows.len();
        rows.retain(|fields| fields.len() == width);
        Some(Self { width, rows, lines })
    }

    /// The field with the words.
    fn words(&self) -> usize {
        usize::from(self.is_numbered() || self.has_tag_first())
    }

    /// The field with the tags of entities.
    fn entities(&self) -> Option<usize> {
        if self.has_tag_first() {
            return Some(0);
        }
        let mut marked = (self.words() + 1..self.width).filter(|&it| self.has_entities_in(it));
        // Numbered files have nested entities after theirs, and CoNLL-2003 has chunks before its own.
        if self.is_numbered() {
            return marked.next();
        }
        let (last_marked, last) = (marked.next_back()?, self.width - 1);
        // The file's first entity may come after the part that was seen.
        Some(if self.column(last).all(|tag| tag == "O") { last } else { last_marked })
    }

    /// Whether each line starts with its word's number.
    fn is_numbered(&self) -> bool {
        self.width > 2 && self.column(0).all(|it| it.starts_with(|c: char| c.is_ascii_digit()))
    }

    fn has_tag_first(&self) -> bool {
        self.width == 2 && self.has_entities_in(0) && !self.has_entities_in(1)
    }

    fn has_entities_in(&self, field: usize) -> bool {
        self.is_nearly_all(self.column(field).filter(|tag| is_entity_tag(tag)).count())
            && self.column(field).any(marks_entity)
    }

    /// Classes such as `B-Class` stand beside whole texts.
    fn has_texts(&self) -> bool {
        self.column(0).filter(|first| first.contains(' ')).count() * 2 > self.lines
    }

    /// Whether the lines have several fields, equally many, and no lists.
    fn is_even(&self) -> bool {
        self.width > 1
            && self.is_nearly_all(self.rows.len())
            && !self.rows.iter().flatten().any(|field| field.starts_with('['))
    }

    fn is_nearly_all(&self, count: usize) -> bool {
        count * 10 >= self.lines * 9
    }

    fn column(&self, field: usize) -> impl Iterator<Item = &'a str> {
        self.rows.iter().map(move |fields| fields[field])
    }
}

/// Each sentence is a row, with a list for each field.
pub(super) fn read(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    let Shape::Sentences { width, words, tags, has_entities } = file.shape else {
        unreachable!("it was noticed")
    };
    let entities = if has_entities { tags } else { None };
    let (mut lists, mut first_line, mut bytes) = (vec![Vec::<Value>::new(); width], 0, 0);
    let mut end_sentence = |lists: &mut [Vec<Value>], number| {
        if lists[0].is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let cells =
            lists.iter_mut().zip(1..).map(|(list, at)| (column(at), std::mem::take(list).into()));
        visit(Row { number, cells: cells.collect(), empty_before: 0 })
    };
    let mut is_stopped = false;
    delimited::read_lines(file, &mut |row| {
        let line = row.cells[0].1.as_str().expect("a line is text");
        if (row.empty_before > 0 || line.starts_with("-DOCSTART-"))
            && end_sentence(&mut lists, first_line)?.is_break()
        {
            is_stopped = true;
            return Ok(ControlFlow::Break(()));
        }
        let own = fields(line);
        // CoNLL-U numbers a contraction 1-2, and a word that is only understood 1.1.
        let is_no_word = words == 1 && tags != Some(0) && own[0].contains(['-', '.']);
        if is_comment(line, width, entities) || is_no_word || (first_line == 0 && is_header(&own)) {
            return Ok(ControlFlow::Continue(()));
        }
        if own.len() != width {
            let count = own.len();
            return Err(file.at_line(row.number, format_args!(
                "it has {count} fields, and the file's first word has {width}; give each word its tags"
            )));
        }
        if lists[0].is_empty() {
            (first_line, bytes) = (row.number, 0);
        }
        bytes += line.len() + width * size_of::<Value>();
        if bytes > limits::ROW_BYTES {
            return Err(
                file.at_line(first_line, "the sentence does not end; put an empty line after each")
            );
        }
        lists.iter_mut().zip(own).for_each(|(list, field)| list.push(field.into()));
        Ok(ControlFlow::Continue(()))
    })?;
    if is_stopped { Ok(()) } else { end_sentence(&mut lists, first_line).map(drop) }
}
