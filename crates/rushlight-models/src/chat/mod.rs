//! Turns conversations into tokens through a model's chat template.
//!
//! `layouts` reads a chat, and `writer` lays its answers out in rows. For each, `turn` gives the
//! prompt and the answer, and `unused` finds what the template leaves out. Nothing here knows any
//! model: `dialect` learns what it needs from the template itself.

mod dialect;
mod failure;
mod frame;
mod guard;
mod jinja;
mod json;
mod layouts;
mod message;
mod render;
mod row;
mod template;
mod turn;
mod unused;
mod verbatim;
mod version_1;
mod writer;

use std::collections::HashSet;

use rushlight::{Error, ErrorKind, Result};

pub(crate) use self::dialect::Dialect;
pub(crate) use self::frame::Frame;
use self::message::{CALLS, REASONING, SYSTEM, TOOLS};
pub use self::message::{Chat, Message};
pub(crate) use self::template::{ChatTemplate, Sources};
pub use self::unused::Unused;
use self::writer::Writer;
use crate::Tokenizer;

/// A template that rewrites earlier turns renders the chat once for each answer.
const MOST_MESSAGES: usize = 1000;
/// The chat is rendered with and without each field that only a template may know.
const MOST_FIELDS: usize = 100;
/// The parts for which a template may refuse a whole chat, in the order in which they are suspected.
const REFUSABLE: [&[&str]; 6] = [
    &[SYSTEM],
    &[REASONING],
    &[TOOLS],
    &[CALLS],
    &[CALLS, TOOLS],
    &[CALLS, TOOLS, SYSTEM, REASONING],
];

/// A row of tokens as a model is trained on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatTokens {
    /// Their ids.
    pub ids: Vec<u32>,
    /// For each id, whether it belongs to an answer or ends one.
    pub scored: Vec<bool>,
}

/// All that a model learns from one conversation.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatRows {
    /// Each answer is scored in one of these, after the prompt that it gets at inference. There is
    /// one row, unless the template rewrites earlier turns. Each ends with its last scored token.
    pub rows: Vec<ChatTokens>,
    /// Whether an answer lies past the most tokens that were asked for, in whole or in part.
    pub is_cut: bool,
    /// The fields that the rows leave out.
    pub unused: Vec<Unused>,
    /// How many messages follow the last answer, and so are in no row.
    pub unanswered: usize,
}

impl Tokenizer {
    /// The rows, of at most `most` tokens, in which a model learns the answers of `chat`.
    ///
    /// ```no_run
    /// use rushlight_models::{Chat, Message, ModelFiles, Tokenizer};
    ///
    /// let files = ModelFiles::open("HuggingFaceTB/SmolLM2-135M-Instruct", |_download| {})?;
    /// let chat = Chat::new(vec![Message::new("user", "2 + 2?"), Message::new("assistant", "4")]);
    /// let encoded = Tokenizer::load(&files)?.encode_chat_rows(&chat, 8192)?;
    /// assert!(encoded.unused.is_empty() && !encoded.is_cut);
    /// assert_eq!(encoded.rows[0].scored.iter().filter(|&&scored| scored).count(), 2);
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn encode_chat_rows(&self, chat: &Chat, most: usize) -> Result<ChatRows> {
        check_size(chat)?;
        let error = match Writer::new(self, chat)?.rows(most) {
            Err(error) if error.kind() == ErrorKind::Invalid => error,
            other => return other,
        };
        for parts in REFUSABLE {
            let mut rest = chat.clone();
            let removed = Vec::from_iter(parts.iter().filter(|part| rest.remove(part)));
            if !removed.is_empty()
                && let Ok(mut rows) = Writer::new(self, &rest)?.rows(most)
            {
                let refused =
                    |part: &&str| Unused { refusal: Some(error.to_string()), ..Unused::part(part) };
                rows.unused.extend(removed.into_iter().map(refused));
                return Ok(rows);
            }
        }
        Err(error)
    }

    /// The ids that `apply_chat_template` gives in `transformers`, with those marked that the
    /// assistant is to learn.
    ///
    /// A chat that cannot be learned whole from that one row is an error.
    /// [`encode_chat_rows`](Self::encode_chat_rows) takes any.
    pub fn encode_chat(&self, chat: &Chat) -> Result<ChatTokens> {
        let ChatRows { rows, unused, .. } = self.encode_chat_rows(chat, usize::MAX)?;
        if let Some(Unused { field, .. }) = unused.iter().find(|unused| unused.is_part) {
            return Err(invalid(format!("the chat template has no place for {field:?}")));
        }
        let whole = Writer::new(self, chat)?.renderer.whole(&chat.messages)?;
        let ids = self.encode_part(&whole, false)?;
        let mut scored = match &rows[..] {
            [] => Vec::new(),
            [only] if ids.starts_with(&only.ids) => only.scored.clone(),
            _ => {
                return Err(invalid(
                    "the template does not write this chat's answers after the prompts that they get at inference; use encode_chat_rows".into(),
                ));
            }
        };
        scored.resize(ids.len(), false);
        Ok(ChatTokens { ids, scored })
    }

    /// The tokens of a conversation and of the opening of the assistant's next turn, from which
    /// [`generate`](crate::CausalLm::generate) goes on.
    pub fn encode_chat_prompt(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.encode_part(&Writer::new(self, chat)?.renderer.prompt(&chat.messages)?, false)
    }

    /// Whether the model came with a chat template. If not, chats go through a plain default.
    pub fn has_chat_template(&self) -> bool {
        !self.chat.is_default()
    }

    /// The day that the chat template writes as today, such as `2026-01-31`, if it writes one.
    pub fn chat_date(&self) -> Option<String> {
        Some(self.chat.date.as_ref()?.as_ref().ok()?.to_string())
    }

    /// Has a chat template that writes the date take `day` for today.
    pub fn set_chat_date(&mut self, day: &str) {
        if let Some(date) = &mut self.chat.date {
            *date = day.parse().map_err(|_| format!("{day:?} is not a date such as 2026-01-31"));
            self.known_dialect.take();
        }
    }

    /// Notes that the model is being trained on chats. A model that is saved with this tokenizer
    /// then has the template that was used, and stops at the token that ends the assistant's turn.
    pub fn mark_chat_tuned(&mut self) {
        self.chat.is_learned = true;
    }

    /// Notes that the model is being trained on answers that end with `token`, and that go through
    /// no template. If it is a special token, a model that is saved with this tokenizer stops at it.
    pub fn mark_tuned_to_end_with(&mut self, token: u32) {
        let text = self.inner.id_to_token(token).unwrap_or_default();
        let is_special = self.special_texts().any(|special| special == text);
        self.chat.end_of_data = is_special.then_some(token);
    }

    /// The token that a model tuned on chats has learned to end its turns with.
    #[doc(hidden)]
    pub fn learned_stop_token(&self) -> Option<u32> {
        if !self.chat.is_learned {
            return self.chat.end_of_data;
        }
        self.inner.token_to_id(self.dialect().ok()?.end.as_deref().or(self.chat.eos_token())?)
    }

    pub(crate) fn dialect(&self) -> Result<&Dialect> {
        let find = || Dialect::of(&self.chat, &Vec::from_iter(self.special_texts()));
        self.known_dialect.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn ends_with_special(&self, text: &str) -> bool {
        self.special_texts().any(|token| text.ends_with(token))
    }

    fn special_texts(&self) -> impl Iterator<Item = &str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let special = added.filter(|token| token.special).map(|token| token.content.as_str());
        special.chain(self.chat.eos_token()).filter(|text| !text.is_empty())
    }
}

fn check_size(chat: &Chat) -> Result<()> {
    let count = chat.messages.len();
    if count > MOST_MESSAGES {
        return Err(invalid(format!(
            "the chat has {count} messages; split it into chats of at most {MOST_MESSAGES}"
        )));
    }
    let of_messages = chat.messages.iter().flat_map(|message| message.others.keys());
    let mut seen = HashSet::new();
    let mut fields = of_messages.chain(chat.variables.keys()).filter(|&name| seen.insert(name));
    match fields.nth(MOST_FIELDS) {
        Some(name) => Err(invalid(format!(
            "the chat has more than {MOST_FIELDS} different extra fields and variables, such as {name:?}; remove those that the template does not use"
        ))),
        None => Ok(()),
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
