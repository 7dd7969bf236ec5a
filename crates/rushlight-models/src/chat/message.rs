//! A conversation, whichever layout it was written in.

use serde_json::{Map, Value};

pub(super) const ASSISTANT: &str = "assistant";
pub(super) const SYSTEM: &str = "system";
pub(super) const TOOL: &str = "tool";
pub(super) const USER: &str = "user";

/// The names under which a chat's parts are reported, and may be ignored.
pub(super) const CALLS: &str = "tool_calls";
pub(super) const CONTENT: &str = "content";
pub(super) const REASONING: &str = "reasoning_content";
pub(super) const TOOLS: &str = "tools";

/// A conversation, with the tools that the assistant may call.
///
/// It deserializes as [`Chat::from_json`] reads it.
#[derive(Clone, Debug)]
pub struct Chat {
    pub(super) messages: Vec<Message>,
    /// Each in OpenAI's form.
    pub(super) tools: Vec<Value>,
    /// What else the template is given, such as `enable_thinking`.
    pub(super) variables: Map<String, Value>,
}

/// One turn of a [`Chat`].
#[derive(Clone, Debug)]
pub struct Message {
    pub(super) role: String,
    pub(super) content: String,
    /// A tool's result that was given as JSON. `content` is then its text.
    pub(super) result: Option<Value>,
    pub(super) reasoning: Option<Reasoning>,
    pub(super) calls: Vec<Call>,
    /// Whether this is an answer that the model is to learn.
    pub(super) is_scored: bool,
    /// The fields that only a template may know.
    pub(super) others: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(super) struct Reasoning {
    /// Its name in the data.
    pub field: &'static str,
    pub text: String,
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Message {
    /// A turn of `role`, which is usually `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let role = role.into();
        Self {
            is_scored: role == ASSISTANT,
            role,
            content: content.into(),
            result: None,
            reasoning: None,
            calls: Vec::new(),
            others: Map::new(),
        }
    }

    pub(super) fn is_system(&self) -> bool {
        matches!(&*self.role, SYSTEM | "developer")
    }

    pub(super) fn is_result(&self) -> bool {
        matches!(&*self.role, TOOL | "ipython" | "environment")
    }

    fn is_blank(&self) -> bool {
        self.content.trim().is_empty() && self.calls.is_empty()
    }

    pub(super) fn with_reasoning(&self, text: &str) -> Self {
        let reasoning = Some(Reasoning { field: REASONING, text: text.to_owned() });
        Self { reasoning, ..self.clone() }
    }

    /// With `mark` after its content, to find where a template puts that.
    pub(super) fn marked(&self, mark: &str) -> Self {
        Self { content: self.content.clone() + mark, result: None, ..self.clone() }
    }
}

impl Chat {
    /// A conversation of these turns, with no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new(), variables: Map::new() }
    }

    /// Adds a turn at the end.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Takes out the last turn if it is the assistant's, and gives its text.
    pub fn take_answer(&mut self) -> Option<String> {
        self.messages.pop_if(|last| last.role == ASSISTANT).map(|last| last.content)
    }

    /// Whether a message has neither text nor a call.
    pub fn has_empty_message(&self) -> bool {
        self.messages.iter().any(Message::is_blank)
    }

    /// Takes out a part, by the name under which it is reported. Says whether the chat had it.
    pub(super) fn remove(&mut self, part: &str) -> bool {
        let count = self.messages.len();
        let mut had_field = false;
        match part {
            TOOLS => had_field = !std::mem::take(&mut self.tools).is_empty(),
            SYSTEM => self.messages.retain(|message| !message.is_system()),
            REASONING => {
                for message in &mut self.messages {
                    had_field |= message.reasoning.take().is_some();
                }
            }
            CALLS => {
                had_field = self.messages.iter().any(|message| !message.calls.is_empty());
                self.remove_calls();
            }
            role => self.messages.retain(|message| message.role != role),
        }
        had_field || self.messages.len() < count
    }

    /// Their results go with them. What the assistant says around a call becomes one turn.
    fn remove_calls(&mut self) {
        let mut follows_call = false;
        for mut message in std::mem::take(&mut self.messages) {
            let had_calls = !std::mem::take(&mut message.calls).is_empty();
            if message.is_result() || (had_calls && message.is_blank()) {
                continue;
            }
            if follows_call
                && message.role == ASSISTANT
                && let Some(earlier) = self.messages.pop()
            {
                message.content = earlier.content + "\n\n" + &message.content;
            }
            follows_call = had_calls;
            self.messages.push(message);
        }
    }
}
