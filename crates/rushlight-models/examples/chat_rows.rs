//! Answers `benchmarks/agreement/check_templates.py`: for each line `{"model", "chats"}` of standard input,
//! prints the rows in which the model would learn each chat. A text stands for a rendered one.

use rushlight_models::{Chat, ModelFiles, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Job {
    model: String,
    chats: Vec<Value>,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for line in std::io::stdin().lines() {
        let Job { model, chats } = serde_json::from_str(&line?)?;
        let tokenizer = Tokenizer::load(&ModelFiles::open(model, |_| {})?)?;
        let answer =
            |chat| rows(&tokenizer, chat).unwrap_or_else(|it| json!({"error": it.to_string()}));
        println!("{}", Value::from_iter(chats.into_iter().map(answer)));
    }
    Ok(())
}

fn rows(tokenizer: &Tokenizer, chat: Value) -> rushlight::Result<Value> {
    let encoded = match chat.as_str() {
        Some(rendered) => tokenizer.encode_rendered_chat(rendered, usize::MAX)?,
        None => tokenizer.encode_chat_rows(&Chat::from_json(chat, &[])?, usize::MAX)?,
    };
    let rows = encoded.rows.iter().map(|row| json!({"ids": row.ids, "scored": row.scored}));
    let refused = encoded.unused.iter().filter(|it| it.is_part).map(|it| it.field.as_str());
    Ok(json!({"rows": Value::from_iter(rows), "refused": Value::from_iter(refused)}))
}
