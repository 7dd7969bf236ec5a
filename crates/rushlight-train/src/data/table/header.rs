//! Finds the header in the first lines of a grid.

use super::line::Line;
use super::same_name;

/// The header is among this many first lines that hold anything.
pub(super) const HEAD_LINES: usize = 20;
/// What a column of texts is called in a name of several words, beside the likely names.
const NOUNS: [&str; 5] = ["description", "feedback", "name", "subject", "title"];

/// The header's index in `head`: the line with the most likely names, or else the first that is
/// about as full as the others.
pub(super) fn find(head: &[Line], likely: &[String]) -> usize {
    let widest = head.iter().map(Line::filled).max().unwrap_or(0);
    let full = head.iter().position(|line| line.filled() * 2 > widest);
    let full = if has_index(head) { 0 } else { full.unwrap_or(0) };
    let names = head.iter().map(|line| line.likely_names(likely)).enumerate();
    match names.rev().max_by_key(|&(_, names)| names) {
        Some((index, 2..)) => index,
        // One likely name further down may just be a label such as "question".
        Some((index, 1)) if index < full || widest == 1 => index,
        _ => full,
    }
}

/// Whether the line that [`find`] took for the header is one. The error says why that cannot be told.
pub(super) fn is_header(head: &[Line], at: usize, likely: &[String]) -> Result<bool, String> {
    let (first, below) = (&head[at], &head[at + 1..]);
    // A title shares no value with the rows, as a row's label does.
    let is_row = |line: &Line| {
        let is_shared = |(at, cell): (usize, &String)| {
            !cell.trim().is_empty() && below.iter().any(|row| row.cells.get(at) == Some(cell))
        };
        first.filled() > 1
            && line.filled() == first.filled()
            && line.likely_names(likely) < 2
            && line.cells.iter().enumerate().any(is_shared)
    };
    if head[..at].iter().any(is_row) {
        return Err("rows stand above this header; move it to the top".into());
    }
    let follows_title = at > 0 && head[at - 1].number + 1 == first.number;
    match (first.filled(), first.likely_names(likely)) {
        (1, _) if has_index(&head[at..]) => Ok(true),
        (1, 1) if follows_title && first.likely_names(&likely[..1]) == 0 => Err(format!(
            "{:?} could be the header or a row; if it is the header, name it with --text-column, or else add the header text as the first line",
            first.cells.concat()
        )),
        (_, 2..) | (1, 1) => Ok(true),
        (1, _) => is_name(first, below, likely),
        _ => {
            let is_number = |name: &str| name.parse::<u32>().is_ok();
            // pandas numbers the columns that have no names.
            let may_be_name = |name: &str| {
                is_number(name)
                    && (first.filled() > 2 || first.cells.iter().all(|it| is_number(it)))
            };
            let recurs = |&(at, name): &(usize, &String)| {
                !name.trim().is_empty()
                    && !may_be_name(name)
                    && below
                        .iter()
                        .any(|line| line.cells != first.cells && line.cells.get(at) == Some(name))
            };
            match first.cells.iter().enumerate().find(recurs) {
                Some((_, value)) => Err(format!(
                    "this is a row, since {value:?} stands in its column again; add a header above it, such as text,label"
                )),
                None => Ok(true),
            }
        }
    }
}

/// Whether the first cell of a lone column is its name, although it is no likely one.
fn is_name(first: &Line, below: &[Line], likely: &[String]) -> Result<bool, String> {
    let text = first.cells.concat();
    let (text, words) = (text.trim(), text.split_whitespace().count());
    let is_noun = |word: &str| {
        let mut nouns = likely.iter().map(String::as_str).chain(NOUNS);
        nouns.any(|noun| same_name(noun, word.strip_suffix('s').unwrap_or(word)))
    };
    let ends_as_name = text.rsplit([' ', '_']).next().is_some_and(is_noun);
    let is_sentence = words > 3 || text.ends_with(['.', '?', '!', '。', '？', '！']);
    let is_as_long = |line: &&Line| line.cells.concat().split_whitespace().count() <= 2 * words;
    let is_like_the_rest = below.iter().filter(is_as_long).count() * 2 >= below.len();
    if words == 1 && ends_as_name {
        Ok(true)
    } else if first.cells.len() == 1
        && (is_sentence || (words > 1 && !ends_as_name && is_like_the_rest))
    {
        Ok(false)
    } else {
        Err(format!(
            "{text:?} could be the header or a row; if it is the header, name it with --text-column, or else add the header text above it"
        ))
    }
}

/// Whether `lines` start as pandas writes a table: with an index that has no name and counts from 0.
fn has_index(lines: &[Line]) -> bool {
    let first_cell = |at: usize| Some(lines.get(at)?.cells.first()?.as_str());
    first_cell(0) == Some("") && first_cell(1) == Some("0")
}
