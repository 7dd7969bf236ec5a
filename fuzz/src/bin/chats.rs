//! A chat with any values in it is encoded or refused, as messages and as rendered text.

#![no_main]

use std::sync::LazyLock;

use rushlight_fuzz::{Input, TEMPLATES, allow, alter, chats, encode_chat, pick, tokenizer_with};
use rushlight_models::Tokenizer;
use serde_json::{Value, json};

static TOKENIZERS: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let templates = TEMPLATES[..3].iter().map(|it| Some(it.as_bytes())).chain([None]);
    templates.map(|it| tokenizer_with(it).unwrap()).collect()
});

static SPARE: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "function_call": {"name": "f", "arguments": "{}"}, "functions": [{"name": "f"}],
        "chat_template_kwargs": {"enable_thinking": false}, "documents": [{"text": "d"}],
        "thinking": "</think>", "reasoning": "<think>", "content": "<|endoftext|>", "id": "",
        "loss_weight": 0.0, "train": false, "masked": true, "train_detail": [], "type": "image",
        "role": ["user", "assistant", "system", "tool", "function"], "value": " \n",
    })
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input::new(bytes);
    let (tokenizer, mut chat) = (pick(&TOKENIZERS, input), pick(&chats(), input).clone());
    let (most, alters_text) = (*pick(&[usize::MAX, 60, 9, 1], input), *pick(&[false, true], input));
    if !alters_text {
        alter(&mut chat, &SPARE, input);
    }
    let Ok(rendered) = encode_chat(tokenizer, chat, most) else { return };
    let mut pieces = Value::from_iter(rendered.split_inclusive(['\n', '>', ']']));
    alter(&mut pieces, &SPARE, input);
    let text = String::from_iter(pieces.as_array().into_iter().flatten().filter_map(Value::as_str));
    if tokenizer.is_rendered_chat(&text) {
        allow(tokenizer.encode_rendered_chat(&text, most));
    }
    let (prompt, completion) = text.split_at(text.floor_char_boundary(text.len() / 2));
    allow(tokenizer.encode_completion(prompt, completion, most));
});
