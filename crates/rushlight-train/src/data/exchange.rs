//! A row of which only the answers are learned: a chat, or a prompt and its completion.

use rushlight::Result;
use rushlight_models::{Chat, ChatTokens, Tokenizer, Unused};

use super::columns::{Layout, Turns};
use super::encoded::Encoded;
use super::store::{SCORED, SECOND, STARTS};
use super::table::Row;
use super::version_1::FormerChat;
use super::{Reading, Task, record};

pub(super) enum Exchange {
    /// A row of a resumed run of version 1, with its reading of today unless that is a refusal.
    Former(FormerChat, Option<Box<Exchange>>),
    Chat(Chat),
    /// A chat that has been through a template.
    Rendered(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// One or two answers to a prompt, each with whether it is a good one.
    Judged(Vec<(Exchange, bool)>),
}

impl Exchange {
    /// The error says what is wrong with the row.
    pub fn of(
        row: &Row,
        layout: &Layout,
        reading: &Reading,
        tokenizer: &Tokenizer,
    ) -> Result<Self, String> {
        let today = Self::of_today(row, layout, reading, tokenizer);
        if reading.is_version_1
            && let Some(former) = FormerChat::of(row, layout)
        {
            return Ok(Self::Former(former, today.ok().map(Box::new)));
        }
        today
    }

    fn of_today(
        row: &Row,
        layout: &Layout,
        reading: &Reading,
        tokenizer: &Tokenizer,
    ) -> Result<Self, String> {
        let rendered = layout.as_rendered(row, reading, tokenizer);
        match rendered.as_ref().unwrap_or(layout) {
            Layout::Chat { turns, beside } => {
                let chat = Chat::from_json(record::chat(row, turns, beside)?, &reading.ignore);
                chat.map(Self::Chat).map_err(|error| error.to_string())
            }
            Layout::Completion { prompt, completion } => {
                let mut others =
                    layout.columns().into_iter().filter(|it| it != prompt && it != completion);
                if let Some(lost) = others.find(|column| record::is_filled(row, column)) {
                    return Err(format!(
                        "{prompt:?} has been through a chat template, which leaves no place for {lost:?}; add --ignore {lost}"
                    ));
                }
                let (prompt, completion) =
                    (record::text(row, prompt)?, record::text(row, completion)?);
                Ok(Self::Completion { prompt, completion })
            }
            Layout::Rendered { text } => record::text(row, text).map(Self::Rendered),
            Layout::Preference { .. } | Layout::Judged { .. } => {
                let sides = layout.sides(row)?.into_iter().map(|side| {
                    Ok((Self::of_today(&side.row, &side.layout, reading, tokenizer)?, side.is_good))
                });
                sides.collect::<Result<_, _>>().map(Self::Judged)
            }
            _ => unreachable!("the others have no turns"),
        }
    }

    pub fn has_empty_message(&self) -> bool {
        match self {
            Self::Former(_, today) => today.as_ref().is_some_and(|it| it.has_empty_message()),
            Self::Chat(chat) => chat.has_empty_message(),
            Self::Judged(sides) => sides.iter().any(|(side, _)| side.has_empty_message()),
            Self::Rendered(text) | Self::Completion { completion: text, .. } => {
                text.trim().is_empty()
            }
        }
    }

    pub fn is_templated(&self) -> bool {
        match self {
            Self::Former(_, today) => today.as_ref().is_none_or(|it| it.is_templated()),
            Self::Judged(sides) => sides.iter().any(|(side, _)| side.is_templated()),
            other => matches!(other, Self::Chat(_)),
        }
    }

    pub fn encode(&self, tokenizer: &Tokenizer, seq: usize) -> Result<Encoded> {
        let mut about = match self {
            Self::Chat(chat) => tokenizer.encode_chat_rows(chat, seq)?,
            Self::Rendered(text) => tokenizer.encode_rendered_chat(text, seq)?,
            Self::Completion { prompt, completion } => {
                tokenizer.encode_completion(prompt, completion, seq)?
            }
            Self::Judged(sides) => return judged(sides, tokenizer, seq),
            Self::Former(former, today) => {
                let today = today.as_ref().and_then(|it| it.encode(tokenizer, seq).ok());
                return Ok(in_place_of(former.tokens(tokenizer, seq), today));
            }
        };
        let tokens = stored(&std::mem::take(&mut about.rows));
        Ok(Encoded { tokens, was_cut: about.is_cut, about, ..Encoded::default() })
    }
}

/// The answers one after another. The row has no tokens if an answer has none, or if the two are alike.
fn judged(sides: &[(Exchange, bool)], tokenizer: &Tokenizer, seq: usize) -> Result<Encoded> {
    let (mut all, mut is_whole) = (Encoded::default(), true);
    for (side, is_good) in sides {
        let Encoded { mut tokens, was_cut, about, .. } = side.encode(tokenizer, seq)?;
        is_whole &= !tokens.is_empty();
        all.is_alike = is_whole && tokens == all.tokens;
        all.was_cut |= was_cut;
        all.about.unanswered += about.unanswered;
        let is_new = |one: &Unused| all.about.unused.iter().all(|known| known.field != one.field);
        all.about.unused.extend(Vec::from_iter(about.unused.into_iter().filter(is_new)));
        if let Some(first) = tokens.first_mut() {
            *first |= if *is_good { 0 } else { SECOND };
            *first |= if all.tokens.is_empty() { 0 } else { STARTS };
        }
        all.tokens.extend(tokens);
    }
    if all.is_alike || !is_whole {
        all.tokens.clear();
    }
    Ok(all)
}

/// A run of version 1 has just the rows that it had, since its order and its split go by their numbers.
fn in_place_of(former: Vec<u32>, today: Option<Encoded>) -> Encoded {
    let mut encoded =
        today.unwrap_or_else(|| Encoded { tokens: former.clone(), ..Encoded::default() });
    if former.is_empty() || encoded.tokens.is_empty() {
        encoded.tokens = former.iter().take(2).map(|token| token & !SCORED).collect();
    }
    Encoded { former: Some(former), ..encoded }
}

impl Layout {
    /// The layout that takes `row` as it stands, if it has been through a chat template already.
    pub(super) fn as_rendered(
        &self,
        row: &Row,
        reading: &Reading,
        tokenizer: &Tokenizer,
    ) -> Option<Self> {
        let text_of = |column: &str| row.get(column)?.as_str();
        match self {
            // Version 1 cut these into windows, and a run of it goes on with those.
            Self::Text { text } if !reading.is_version_1 && reading.task != Some(Task::Text) => {
                tokenizer
                    .is_rendered_chat(text_of(text)?)
                    .then(|| Self::Rendered { text: text.clone() })
            }
            Self::Chat { turns: Turns::Pair { prompt, response: Some(response), .. }, .. } => {
                let is_rendered =
                    tokenizer.is_rendered_chat(&[text_of(prompt)?, text_of(response)?].concat());
                is_rendered.then(|| Self::Completion {
                    prompt: prompt.clone(),
                    completion: response.clone(),
                })
            }
            _ => None,
        }
    }
}

/// The rows of an exchange one after another, as a store holds them.
fn stored(rows: &[ChatTokens]) -> Vec<u32> {
    let mut tokens = Vec::new();
    for row in rows {
        let start = tokens.len();
        let flag = |(&id, &is_scored): (&u32, &bool)| if is_scored { id | SCORED } else { id };
        tokens.extend(row.ids.iter().zip(&row.scored).map(flag));
        if start > 0 {
            tokens[start] |= STARTS;
        }
    }
    tokens
}
