//! The tokens that version 1 of the trainer gave a chat, which rendered it once, as a whole. A stored
//! run of that version knows its data only by their checksum. Nothing here may change.

use std::ops::Range;

use minijinja::Value;
use rushlight::Result;
use serde::Deserialize;
use serde_json::json;

use super::ChatTokens;
use super::jinja::{MARKS, MARKS_GENERATION};
use crate::Tokenizer;

type Json = serde_json::Value;

struct Former<'a> {
    tokenizer: &'a Tokenizer,
    tools: Option<&'a Json>,
}

impl Tokenizer {
    /// The ids and the marks that version 1 gave `messages`.
    #[doc(hidden)]
    pub fn encode_chat_as_version_1(
        &self,
        messages: &[Json],
        tools: Option<&Json>,
    ) -> Result<ChatTokens> {
        let former = Former { tokenizer: self, tools };
        let text = former.render(messages, None)?;
        let spans = match former.generation_blocks(messages, &text)? {
            Some(blocks) => blocks,
            None => former.answers(messages, &text)?,
        };
        let encoding = self.run(|inner| inner.encode(text, false))?;
        let overlaps = |&(start, end): &(usize, usize)| {
            spans.iter().any(|span| start < span.end && span.start < end)
        };
        let scored = encoding.get_offsets().iter().map(overlaps).collect();
        Ok(ChatTokens { ids: encoding.get_ids().to_vec(), scored })
    }
}

impl Former<'_> {
    /// With the variable `switch` on, if there is one.
    fn render(&self, messages: &[Json], switch: Option<&str>) -> Result<String> {
        let value =
            |json: &Json| Value::deserialize(json).expect("a template's values include JSON's");
        let with_aliases = |message: &Json| {
            let names = ["reasoning_content", "thinking", "reasoning"];
            let mut all = message.clone();
            if let Some(reasoning) = names.iter().find_map(|name| message.get(name)) {
                (all["thinking"], all["reasoning_content"]) =
                    (reasoning.clone(), reasoning.clone());
            }
            value(&all)
        };
        let variables = [
            ("messages", messages.iter().map(with_aliases).collect()),
            ("tools", self.tools.map_or(().into(), value)),
            ("add_generation_prompt", false.into()),
        ];
        let switch = switch.map(|name| (name, true.into()));
        self.tokenizer.chat.render(variables.into_iter().chain(switch), self.tools.is_some())
    }

    /// The template's `generation` blocks, each with its end token, if it has any.
    fn generation_blocks(
        &self,
        messages: &[Json],
        text: &str,
    ) -> Result<Option<Vec<Range<usize>>>> {
        if messages.iter().any(|message| message["role"] == "assistant" && !is_answer(message)) {
            return Ok(None);
        }
        let (mut plain, mut blocks, mut start) = (String::new(), Vec::new(), None);
        for c in self.render(messages, Some(MARKS_GENERATION))?.chars() {
            match MARKS.iter().position(|&mark| mark == c) {
                Some(0) => start = start.or(Some(plain.len())),
                Some(_) => blocks.extend(start.take().map(|start| start..plain.len())),
                None => plain.push(c),
            }
        }
        if plain != text || blocks.is_empty() {
            return Ok(None);
        }
        for block in &mut blocks {
            if !self.tokenizer.ends_with_special(text[block.clone()].trim_end()) {
                block.end += self.end_token_length(&text[block.end..]);
            }
        }
        Ok(Some(blocks))
    }

    /// An answer is the text that changes when a mark takes its place, from its opening on.
    fn answers(&self, messages: &[Json], text: &str) -> Result<Vec<Range<usize>>> {
        let opening = self.opening();
        let mut spans: Vec<Range<usize>> = Vec::new();
        for at in (0..messages.len()).filter(|&at| is_answer(&messages[at])) {
            let found = self.answer(messages, at, text).or_else(|_| {
                let start = &messages[..=at];
                self.answer(start, at, &self.render(start, None)?)
            })?;
            let Some(Range { start, end }) = found else { continue };
            let earlier = spans.last().map_or(0, |span| span.end).min(start);
            let opened = opening.as_ref().and_then(|opening| {
                Some(earlier + text.get(earlier..start)?.rfind(opening)? + opening.len())
            });
            spans.push(opened.unwrap_or(start)..end);
        }
        Ok(spans)
    }

    fn answer(&self, messages: &[Json], at: usize, text: &str) -> Result<Option<Range<usize>>> {
        let mut marked = messages.to_vec();
        marked[at] = json!({"role": "assistant", "content": MARKS[0]});
        let other = self.render(&marked, None)?;
        let start = common_length(text.chars(), other.chars());
        Ok(other[start..].split_once(MARKS[0]).map(|(_, after)| {
            let after = &after[self.end_token_length(after)..];
            start..text.len() - common_length(text[start..].chars().rev(), after.chars().rev())
        }))
    }

    fn opening(&self) -> Option<String> {
        let (plain, question) =
            (Self { tools: None, ..*self }, [json!({"role": "user", "content": "a"})]);
        let prompt = plain.render(&question, Some("add_generation_prompt")).ok()?;
        let added = prompt.strip_prefix(&plain.render(&question, None).ok()?)?;
        (!added.trim().is_empty()).then(|| added.to_owned())
    }

    fn end_token_length(&self, text: &str) -> usize {
        let rest = text.trim_start();
        let matching = self.tokenizer.special_texts().filter(|token| rest.starts_with(token));
        matching.map(|token| text.len() - rest.len() + token.len()).max().unwrap_or(0)
    }
}

fn is_answer(message: &Json) -> bool {
    message["role"] == "assistant" && message["weight"] != 0.0 && message["weight"] != false
}

fn common_length(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(c, _)| c.len_utf8()).sum()
}
