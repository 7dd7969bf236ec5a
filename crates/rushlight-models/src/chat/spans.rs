//! Finds the assistant's turns in a rendered chat.

use std::ops::Range;

use rushlight::Result;

use super::template::{Form, MARKS};
use super::{ASSISTANT, Chat, ChatTemplate, Message};

/// The byte ranges of `text` that the assistant wrote, each with the token that ends it. `special`
/// lists the texts of the special tokens.
pub(super) fn of_assistant(
    template: &ChatTemplate,
    chat: &Chat,
    text: &str,
    special: &[&str],
) -> Result<Vec<Range<usize>>> {
    // A block does not say which message it belongs to.
    if template.has_generation_blocks(chat)
        && !chat.messages.iter().any(|message| message.is_assistants() && message.is_weightless())
        && let Some(mut blocks) = marked_blocks(&template.render(chat, Form::Marked)?, text)
    {
        for block in &mut blocks {
            if !special.iter().any(|token| text[block.clone()].trim_end().ends_with(token)) {
                block.end += end_token_length(&text[block.end..], special);
            }
        }
        return Ok(blocks);
    }
    by_substitution(template, chat, text, special)
}

/// Where the marks stand, unless they have changed the text.
fn marked_blocks(marked: &str, text: &str) -> Option<Vec<Range<usize>>> {
    let (mut plain, mut blocks, mut start) = (String::new(), Vec::new(), None);
    for c in marked.chars() {
        match MARKS.iter().position(|&mark| mark == c) {
            Some(0) => start = start.or(Some(plain.len())),
            Some(_) => blocks.extend(start.take().map(|start| start..plain.len())),
            None => plain.push(c),
        }
    }
    (plain == text).then_some(blocks)
}

/// Renders the chat with a mark in place of one turn at a time: what changes is that turn's text.
/// Unlike comparing prefixes, this holds for templates that treat the last turns differently.
fn by_substitution(
    template: &ChatTemplate,
    chat: &Chat,
    text: &str,
    special: &[&str],
) -> Result<Vec<Range<usize>>> {
    let opening = template.turn_opening();
    let mut spans: Vec<Range<usize>> = Vec::new();
    let is_scored = |message: &Message| message.is_assistants() && !message.is_weightless();
    for turn in (0..chat.messages.len()).filter(|&turn| is_scored(&chat.messages[turn])) {
        // A template may refuse a tool's reply once the mark has replaced the call.
        let found = find_turn(template, chat.clone(), turn, text, special).or_else(|error| {
            let cut = Chat { messages: chat.messages[..=turn].to_vec(), ..chat.clone() };
            let cut_text = template.render(&cut, Form::Whole)?;
            let found = find_turn(template, cut, turn, &cut_text, special)?;
            let is_in_place = |span: &Range<usize>| text.starts_with(&cut_text[..span.end]);
            if found.as_ref().is_none_or(is_in_place) { Ok(found) } else { Err(error) }
        })?;
        let Some(Range { start, end }) = found else { continue };

        // Whatever the template puts between the opening and the text, the model must write too.
        let earlier = spans.last().map_or(0, |span| span.end).min(start);
        let opened = opening.and_then(|opening| {
            Some(earlier + text[earlier..start].rfind(opening)? + opening.len())
        });
        spans.push(opened.unwrap_or(start)..end);
    }
    Ok(spans)
}

/// Where `turn` is in `text`, the rendering of `chat`, unless the template leaves it out.
fn find_turn(
    template: &ChatTemplate,
    mut chat: Chat,
    turn: usize,
    text: &str,
    special: &[&str],
) -> Result<Option<Range<usize>>> {
    chat.messages[turn] = Message::new(ASSISTANT, MARKS[0]);
    let other = template.render(&chat, Form::Whole)?;
    let start = common_length(text.chars(), other.chars());
    Ok(other[start..].split_once(MARKS[0]).map(|(_, after)| {
        let after = &after[end_token_length(after, special)..];
        start..text.len() - common_length(text[start..].chars().rev(), after.chars().rev())
    }))
}

/// The length of the special token that `text` starts with, with any white space before it.
fn end_token_length(text: &str, special: &[&str]) -> usize {
    let rest = text.trim_start();
    let matching = special.iter().filter(|token| rest.starts_with(**token));
    matching.map(|token| text.len() - rest.len() + token.len()).max().unwrap_or(0)
}

/// The bytes that two texts agree in before they differ.
fn common_length(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(c, _)| c.len_utf8()).sum()
}
