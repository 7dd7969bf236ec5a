//! Any bytes as a Jinja template render chats or are refused.

#![no_main]

use rushlight_fuzz::{TEMPLATES, allow, chats, encode_chat, numbered, start_from, tokenizer_with};

start_from!(numbered(TEMPLATES));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, template @ ..] = input else { return };
    let chats = chats();
    let chat = chats[usize::from(*choice) % chats.len()].clone();
    allow(tokenizer_with(Some(template)).and_then(|it| encode_chat(&it, chat, 256)));
});
