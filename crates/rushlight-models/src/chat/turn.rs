//! One answer as the model should write it, after the prompt that it will get.
//!
//! The prompt is always the template's own. The answer is what the template adds for it when it
//! comes last, repaired where that lacks its reasoning, does not follow the prompt, or has no end.

use rushlight::Result;

use super::dialect::{MARK, shared_start};
use super::message::{ASSISTANT, CONTENT, Message, REASONING, Reasoning};
use super::writer::Writer;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";

pub(super) struct Turn {
    pub prompt: String,
    /// With its end token.
    pub answer: String,
    /// The fields of the answer for which there is no place.
    pub lost: Vec<&'static str>,
}

/// What a template writes for an answer.
struct Written {
    text: String,
    /// Whether it comes straight after the prompt. If not, the prompt has more, such as a `<think>`.
    follows: bool,
}

impl Writer<'_> {
    /// The last of `messages` as an answer to the others.
    pub fn turn(&self, messages: &[&Message]) -> Result<Turn> {
        let (&answer, before) = messages.split_last().expect("a turn has its answer");
        let prompt = match before {
            // A greeting that opens the chat has no prompt but what the template writes before it.
            [] => {
                self.renderer.whole([&Message::new(ASSISTANT, MARK)])?.split(MARK).take(1).collect()
            }
            _ => self.renderer.prompt(before.iter().copied())?,
        };
        let draft = Draft { writer: self, before, prompt: &prompt };
        let (reasoning, plain) = draft.split_reasoning(answer);
        let mut lost = Vec::new();
        let reasoned = match &reasoning {
            Some(reasoning) => draft.with_reasoning(answer, &plain, &reasoning.text)?,
            None => None,
        };
        let text = match reasoned {
            Some(text) => text,
            None => {
                lost.extend(reasoning.filter(|it| !it.text.is_empty()).map(|it| it.field));
                draft.without_reasoning(&plain)?
            }
        };
        if !holds(&text, &plain.content) {
            lost.push(CONTENT);
        }
        Ok(Turn { answer: self.ended(&text), prompt, lost })
    }

    /// `text` up to the token that ends the turn, of which it has exactly one.
    fn ended(&self, text: &str) -> String {
        let text = text.strip_suffix(&self.dialect.epilogue).unwrap_or(text.trim_end());
        let end = self.end_token();
        match text.strip_suffix(end) {
            Some(rest) if rest.trim_end().ends_with(end) => rest.trim_end().to_owned(),
            Some(_) => text.to_owned(),
            // A call may have an end token of its own.
            None if self.dialect.end.is_some() && self.tokenizer.ends_with_special(text) => {
                text.to_owned()
            }
            None => format!("{text}{end}"),
        }
    }
}

/// The ways to write an answer after one prompt.
struct Draft<'a> {
    writer: &'a Writer<'a>,
    before: &'a [&'a Message],
    prompt: &'a str,
}

impl Draft<'_> {
    fn opens_thought(&self) -> bool {
        self.prompt.trim_end().ends_with(THINK)
    }

    /// The prompt tells the model to answer without thinking.
    fn closes_thought(&self) -> bool {
        self.prompt.trim_end().ends_with(END_THINK)
    }

    fn end_of_thought(&self) -> &'static str {
        if self.prompt.ends_with(THINK) { END_THINK } else { "\n</think>\n\n" }
    }

    /// The answer's reasoning, from its field or from a `<think>` block, and the answer without it.
    fn split_reasoning(&self, answer: &Message) -> (Option<Reasoning>, Message) {
        let mut plain = answer.clone();
        let mut reasoning = plain.reasoning.take();
        if reasoning.is_none()
            && self.writer.knows_think_tags()
            && let Some((head, rest)) = answer.content.split_once(END_THINK)
        {
            let opened = head.trim_start().strip_prefix(THINK);
            if opened.is_some() || self.opens_thought() {
                let text = opened.unwrap_or(head).trim().to_owned();
                reasoning = Some(Reasoning { field: REASONING, text });
                plain.content = rest.trim_start_matches('\n').to_owned();
            }
        }
        (reasoning, plain)
    }

    /// The answer with its reasoning, if the prompt leaves a place for that.
    fn with_reasoning(
        &self,
        given: &Message,
        plain: &Message,
        reasoning: &str,
    ) -> Result<Option<String>> {
        if self.closes_thought() {
            return Ok(None);
        }
        let bare = self.written(plain)?;
        // Some templates put an empty thought before the one in the content.
        let most_thoughts = 1 + [reasoning, &plain.content].concat().matches(END_THINK).count();
        for form in [given, &plain.with_reasoning(reasoning)] {
            let Written { text, follows } = self.written(form)?;
            let shows = holds(&text, reasoning) && squeezed(&text) != squeezed(&bare.text);
            if follows && shows && text.matches(END_THINK).count() <= most_thoughts {
                return Ok(Some(text));
            }
        }
        let can_think = self.opens_thought() || (bare.follows && self.writer.knows_think_tags());
        if reasoning.is_empty() || !can_think {
            return Ok(None);
        }
        let opening = if self.opens_thought() { "" } else { "<think>\n" };
        let after_opening = bare.text.trim_start().trim_start_matches(THINK).trim_start();
        let rest = after_opening.strip_prefix(END_THINK).map_or(&*bare.text, str::trim_start);
        Ok(Some([opening, reasoning.trim(), self.end_of_thought(), rest].concat()))
    }

    /// An answer that has no reasoning. If the prompt opens a thought, it closes that first.
    fn without_reasoning(&self, plain: &Message) -> Result<String> {
        let Written { text, follows } = self.written(plain)?;
        if !follows
            && let Ok(thought) = self.written(&plain.with_reasoning(MARK))
            && thought.follows
            && thought.text.contains(MARK)
        {
            return Ok(thought.text.replace(MARK, ""));
        }
        if self.opens_thought() && !text.contains(END_THINK) {
            return Ok([self.end_of_thought(), &text].concat());
        }
        Ok(text)
    }

    fn written(&self, answer: &Message) -> Result<Written> {
        let renderer = &self.writer.renderer;
        let whole = renderer.whole(self.before.iter().copied().chain([answer]))?;
        if let Some(text) = whole.strip_prefix(self.prompt) {
            return Ok(Written { text: text.to_owned(), follows: true });
        }
        if self.before.is_empty() {
            let text = whole[shared_start(self.prompt, &whole)..].to_owned();
            return Ok(Written { text, follows: false });
        }
        // The template writes the earlier turns differently now, so only what follows them counts.
        let marked: Vec<_> = self.before.iter().map(|message| message.marked(MARK)).collect();
        let texts = [renderer.prompt(&marked)?, renderer.whole(marked.iter().chain([answer]))?];
        let [opening, turn] = texts.each_ref().map(|it| it.rsplit(MARK).next().unwrap_or_default());
        let shared = shared_start(opening, turn);
        Ok(Written { text: turn[shared..].to_owned(), follows: shared == opening.len() })
    }
}

/// Whether `part` stands in `text`, apart from white space, or as a string of JSON.
fn holds(text: &str, part: &str) -> bool {
    if text.contains(part.trim()) {
        return true;
    }
    let quoted = serde_json::Value::from(part.trim()).to_string();
    squeezed(text).contains(&squeezed(part)) || text.contains(&quoted[1..quoted.len() - 1])
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}
