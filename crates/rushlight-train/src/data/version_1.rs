//! Tells the chats to which version 1 of the trainer certainly gave today's tokens. If a stored run
//! has only such chats and its tokens differ all the same, then its data has changed.

use serde_json::Value;

use super::columns::{Layout, Turns};
use super::record;
use super::table::Row;

/// Whether `row` is a chat of nothing but texts, which `Tokenizer::has_plain_chat_template` needs too.
pub(super) fn is_plain(row: &Row, layout: &Layout) -> bool {
    let Layout::Chat { turns, beside } = layout else { return false };
    let is_lone_text = |column: &String| row.get(column).is_some_and(Value::is_string);
    if let Turns::Pair { prompt, response, .. } = turns {
        let mut columns = layout.columns().into_iter().filter(|it| it != prompt && it != response);
        let is_json = |column| record::text(row, column).is_ok_and(|it| it.starts_with('['));
        if columns.any(|it| record::is_filled(row, it))
            || [prompt, response].iter().any(|it| !is_lone_text(it) || is_json(it))
        {
            return false;
        }
    }
    let Ok(Value::Object(chat)) = record::chat(row, turns, beside) else { return false };
    let messages = chat["messages"].as_array();
    chat.len() == 1 && messages.is_some_and(|messages| messages.iter().all(is_plain_message))
}

fn is_plain_message(message: &Value) -> bool {
    let has_two_fields = message.as_object().is_some_and(|fields| fields.len() == 2);
    let has_usual_role =
        ["system", "user", "assistant"].iter().any(|role| message["role"] == *role);
    // Tags may be reasoning or a template's tokens, and a leading space may merge with the prompt.
    let is_prose = |text: &str| !text.contains(['<', '[']) && text.trim() == text;
    has_two_fields && has_usual_role && message["content"].as_str().is_some_and(is_prose)
}
