//! A tokenizer with any JSON for a few of its settings encodes, decodes and is exported, or is refused.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use rushlight::Result;
use rushlight_fuzz::{Input, allow, alter, chats, encode_chat, export_gguf, model, pick};
use rushlight_fuzz::{read_json, with_json};
use rushlight_models::{ModelFiles, Tokenizer};
use serde_json::Value;

const FILES: [&str; 6] = [
    "llama/tokenizer.json",
    "llama/tokenizer.json",
    "family-0/tokenizer.json",
    "llama/tokenizer_config.json",
    "bert/tokenizer_config.json",
    "gpt2/vocab.json",
];
const TEXT: &str = " the É 12\n\n中<|endoftext|>a";

static SPARE: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let steps = r#"{
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            {"type": "NFC"}, {"type": "Strip", "strip_left": true, "strip_right": true}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": "\\p{N}{1,3}|\\s+(?!\\S)"}, "behavior": "Isolated", "invert": false},
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
            {"type": "Digits", "individual_digits": true}, {"type": "FixedLength", "length": 2}]},
        "post_processor": {"type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"s": {"id": "s", "ids": [261], "tokens": ["s"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["a", -1.0], ["<|endoftext|>", 0.0]]},
        "truncation": {"max_length": 2, "stride": 1, "strategy": "LongestFirst", "direction": "Right"},
        "precompiled": {"type": "Precompiled", "precompiled_charsmap": "BAAAAAAAAAA="}
    }"#;
    let settings = r#"{
        "tokenizer_class": "LlamaTokenizer", "add_prefix_space": true, "legacy": false, "add_bos_token": true,
        "do_lower_case": true, "model_input_names": ["input_ids"], "pad_token": {"content": "a"}, "unk_token": "b",
        "chat_template": [{"name": "default", "template": "{{ messages }}"}], "model_max_length": 4,
        "added_tokens_decoder": {"262": {"content": "<a>", "special": true, "single_word": false, "lstrip": true, "rstrip": true, "normalized": false}}
    }"#;
    [steps, settings].map(|text| text.parse().unwrap())
});

fn run(folder: &Path) -> Result<()> {
    let tokenizer = Tokenizer::load(&ModelFiles::folder(folder)?)?;
    allow(tokenizer.encode_pair(TEXT, "b", 9));
    allow(tokenizer.encode_words(&["a", "the"], 9));
    allow(encode_chat(&tokenizer, chats()[0].clone(), 99));
    allow(export_gguf(folder));
    let (ids, mut stream) = (tokenizer.encode(TEXT)?, tokenizer.text_stream());
    ids.iter().try_for_each(|&id| stream.push(id).map(drop))?;
    stream.finish().and_then(|_| tokenizer.decode(&ids)).map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input::new(bytes);
    let file = pick(&FILES, input);
    let (folder, mut settings) = (model(file.split('/').next().unwrap()), read_json(file));
    alter(&mut settings, &SPARE[usize::from(file.contains("config"))], input);
    with_json(file, &settings, || allow(run(&folder)));
});
