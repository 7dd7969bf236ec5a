//! CoNLL files: a word and its tags on each line, and an empty line after each sentence.

use std::ops::ControlFlow;

use rushlight::Result;
use serde_json::Value;

use super::{Row, Shape, Visit, delimited, same_name};
use crate::data::file::{DataFile, Format, extension};
use crate::data::limits;
use crate::data::sniff::Start;

const EXTENSIONS: [&str; 7] = ["conll", "conllu", "conllx", "iob", "iob2", "bio", "bmes"];
/// CoNLL-U has this many fields, of which the fourth is the part of speech.
const UNIVERSAL_FIELDS: usize = 10;

/// The name of the cell that lists a sentence's field of this number, from 1.
pub(crate) fn column(number: impl std::fmt::Display) -> String {
    format!("column {number}")
}

fn fields(line: &str) -> Vec<&str> {
    match line.contains('\t') {
        true => line.split('\t').map(str::trim).collect(),
        false => line.split(' ').filter(|field| !field.is_empty()).collect(),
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
    let lines = Vec::from_iter(start.whole_lines().map(str::trim).filter(|line| !line.is_empty()));
    let is_word = |line: &str| !line.starts_with('#') && !line.starts_with("-DOCSTART-");
    let width = lines.iter().find(|line| is_word(line)).map_or(0, |line| fields(line).len());
    let mut rows = Vec::from_iter(lines.iter().filter(|it| is_word(it)).map(|it| fields(it)));
    if rows.first().is_some_and(|fields| is_header(fields)) {
        rows.remove(0);
    }
    let all = rows.len();
    // A broken line is named when it is read.
    rows.retain(|fields| fields.len() == width);
    let has_entities = |&column: &usize| {
        let tags = || rows.iter().map(|fields| fields[column]);
        let known = tags().filter(|tag| is_entity_tag(tag)).count();
        known * 10 >= all * 9 && tags().any(marks_entity)
    };
    // Classes such as `B-Class` stand beside whole texts.
    let has_texts = rows.iter().filter(|fields| fields[0].contains(' ')).count() * 2 > all;
    let is_numbered =
        width > 2 && rows.iter().all(|it| it[0].starts_with(|c: char| c.is_ascii_digit()));
    let has_tag_first = width == 2 && has_entities(&0) && !has_entities(&1);
    let words = usize::from(is_numbered || has_tag_first);
    // CoNLL-2003 has chunks before its entities, and numbered files have nested entities after theirs.
    let mut marked =
        (usize::from(!has_tag_first)..width).filter(|it| *it != words && has_entities(it));
    let entities = if is_numbered { marked.next() } else { marked.next_back() };
    // The file's first entity may come after the part that was seen.
    let is_last_outside =
        !is_numbered && !has_tag_first && rows.iter().all(|it| it[width - 1] == "O");
    let entities = entities.map(|column| if is_last_outside { width - 1 } else { column });
    let is_even = width > 1
        && rows.len() * 10 >= all * 9
        && !rows.iter().flatten().any(|it| it.starts_with('['));
    let is_named = EXTENSIONS.contains(&extension(&file.path).as_str());
    if width > 0
        && (is_named
            || (entities.is_some() && !has_texts)
            || (is_expected && is_even && file.format == Format::Text))
    {
        let usual = if is_numbered && width == UNIVERSAL_FIELDS { 3 } else { width - 1 };
        let (tags, has_entities) =
            (entities.or((usual > words).then_some(usual)), entities.is_some());
        (file.format, file.shape) =
            (Format::Conll, Shape::Sentences { width, words, tags, has_entities });
    }
    Ok(())
}

/// Each sentence is a row, with a list for each field.
pub(super) fn read(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    let Shape::Sentences { width, words, tags, has_entities } = file.shape else {
        unreachable!("it was noticed")
    };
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
        if is_comment(line, width, tags.filter(|_| has_entities))
            || is_no_word
            || (first_line == 0 && is_header(&own))
        {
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
