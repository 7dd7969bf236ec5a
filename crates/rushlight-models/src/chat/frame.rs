//! A template as the fixed texts between a plain chat's messages, for programs that run no Jinja.

use rushlight::Result;

use super::dialect::{MARK, unless_refused};
use super::message::{ASSISTANT, SYSTEM, USER};
use super::render::Renderer;
use crate::{Chat, Message, Tokenizer};

pub(crate) struct Frame {
    /// Before the first question, without a system prompt.
    pub opening: String,
    /// Before and after a system prompt.
    pub around_system: [String; 2],
    /// After an earlier question, and after its answer.
    pub between: [String; 2],
    /// After the last question.
    pub handover: String,
}

impl Frame {
    fn prompt(&self, system: Option<&str>, turns: &[String]) -> String {
        let mut text = system.map_or(self.opening.clone(), |it| self.around_system.join(it));
        for (number, turn) in turns.iter().enumerate() {
            text += turn;
            text +=
                if number + 1 == turns.len() { &self.handover } else { &self.between[number % 2] };
        }
        text
    }
}

impl Tokenizer {
    /// The prompt after `turns`, which is empty if the template refuses them.
    fn plain_prompt(&self, system: Option<&str>, turns: &[String]) -> Result<String> {
        let turns = [USER, ASSISTANT]
            .iter()
            .cycle()
            .zip(turns)
            .map(|(role, text)| Message::new(*role, text));
        let messages =
            Vec::from_iter(system.map(|text| Message::new(SYSTEM, text)).into_iter().chain(turns));
        let renderer = Renderer::new(&self.chat, self.dialect()?.spelling, &Chat::new(Vec::new()));
        unless_refused(renderer.prompt(&messages))
    }

    /// The text of a short chat, if the model has a template.
    pub(crate) fn sample_prompt(&self) -> Result<Option<String>> {
        if !self.has_chat_template() {
            return Ok(None);
        }
        let turns = ["Hello there", "Good day", "Thank you"].map(String::from);
        let plain = self.plain_prompt(None, &turns)?;
        if plain.is_empty() {
            self.plain_prompt(Some("Be brief"), &turns).map(Some)
        } else {
            Ok(Some(plain))
        }
    }

    /// The model's template as a frame, unless it does more than put such texts between messages.
    pub(crate) fn template_frame(&self) -> Result<Option<Frame>> {
        let marks = [MARK; 3].map(String::from);
        let [plain, instructed] =
            [self.plain_prompt(None, &marks)?, self.plain_prompt(Some(MARK), &marks)?];
        let [opening, after_question, after_answer, handover] =
            Vec::from_iter(plain.split(MARK))[..]
        else {
            return Ok(None);
        };
        let (around_system, system) = match Vec::from_iter(instructed.split(MARK))[..] {
            [before, after, _, _, _] => ([before, after], Some("Rules")),
            // A template with no place for it gets it as the start of the first question.
            _ => ([opening, "\n\n"], None),
        };
        let frame = Frame {
            opening: opening.to_owned(),
            around_system: around_system.map(String::from),
            between: [after_question, after_answer].map(String::from),
            handover: handover.to_owned(),
        };
        let turns = ["One", "Two", "Three", "Four", "Five"].map(String::from);
        for (system, count) in [(None, 1), (None, 5), (system, 1), (system, 5)] {
            if frame.prompt(system, &turns[..count])
                != self.plain_prompt(system, &turns[..count])?
            {
                return Ok(None);
            }
        }
        Ok(Some(frame))
    }
}
