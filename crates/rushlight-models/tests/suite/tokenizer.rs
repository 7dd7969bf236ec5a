use std::fs;

use rushlight_models::testing::edit_json;
use serde_json::json;

use crate::Tiny;

#[test]
fn long_documents_get_the_ids_that_they_get_whole() {
    let fragments = ["the", " ", "  ", "\n", "\n\n", "é\u{a0}", "'s", "12", "<|endoftext|>", "\t"];
    let mut state = 1u32;
    let mut fragment = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        fragments[(state >> 16) as usize % fragments.len()]
    };
    let documents =
        [(0..30_000).map(|_| fragment()).collect(), String::new(), "the end".to_owned()];
    for settings in [json!({}), json!({"add_prefix_space": true}), json!({"add_bos_token": true})] {
        let tiny = Tiny::new(json!({}));
        fs::write(tiny.path("tokenizer_config.json"), settings.to_string()).unwrap();
        let tokenizer = tiny.tokenizer();
        let whole = |text: &String| [tokenizer.encode(text).unwrap(), vec![tokenizer.eos_token()]];
        let expected: Vec<_> = documents.iter().flat_map(whole).flatten().collect();
        assert!(tokenizer.encode_documents(&documents).unwrap() == expected, "{settings}");
    }
}

#[test]
fn settings_beside_the_vocabulary_are_applied() {
    let tiny = Tiny::new(json!({}));
    let plain = tiny.tokenizer();
    assert_eq!(plain.encode(" the<|endoftext|>").unwrap(), [258, 261]);
    assert_eq!(plain.decode(&plain.encode("naïve 🕯\n").unwrap()).unwrap(), "naïve 🕯\n");

    let settings =
        json!({"add_bos_token": true, "add_prefix_space": true, "eos_token": {"content": "<end>"}});
    fs::write(tiny.path("tokenizer_config.json"), settings.to_string()).unwrap();
    fs::write(tiny.path("added_tokens.json"), r#"{"<end>": 262}"#).unwrap();
    assert_eq!(tiny.tokenizer().encode_documents(&["the<end>"]).unwrap(), [261, 258, 262, 262]);
}

#[test]
fn merges_may_be_saved_by_an_editor() {
    let tiny = Tiny::new(json!({}));
    let merges = fs::read_to_string(tiny.path("merges.txt")).unwrap();
    let edited = format!("\u{feff}{} \r\n", merges.replace('\n', " \r\n"));
    fs::write(tiny.path("merges.txt"), edited).unwrap();
    assert_eq!(tiny.tokenizer().encode(" the").unwrap(), [258]);
}

#[test]
fn tokenizer_json_is_preferred_and_never_truncates() {
    let tiny = Tiny::new(json!({}));
    let model = json!({"type": "BPE", "vocab": {"a": 0, "<|endoftext|>": 1}, "merges": []});
    fs::write(tiny.path("tokenizer.json"), json!({"version": "1.0", "model": model}).to_string())
        .unwrap();
    let truncation = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    edit_json(&tiny.path("tokenizer.json"), json!({"truncation": truncation}));
    assert_eq!(tiny.tokenizer().encode_documents(&["aaaa"]).unwrap(), [0, 0, 0, 0, 1]);
}

#[test]
fn a_merge_that_is_longer_than_every_token_is_an_error() {
    let tiny = Tiny::new(json!({}));
    let error = || {
        let files = rushlight_models::ModelFiles::folder(tiny.path("")).unwrap();
        rushlight_models::Tokenizer::load(&files).err().unwrap().to_string()
    };
    let line = "<|endoftext|> <|endoftext|>";
    fs::write(tiny.path("merges.txt"), line).unwrap();
    assert!(error().contains("merges.txt") && error().contains("merge 1"), "{}", error());
    for merge in [json!(line), json!(["<|endoftext|>", "<|endoftext|>"])] {
        let model = json!({"type": "BPE", "vocab": {"<|endoftext|>": 0}, "merges": [merge]});
        fs::write(tiny.path("tokenizer.json"), json!({"model": model}).to_string()).unwrap();
        assert!(error().contains("tokenizer.json") && error().contains("merge 1"), "{}", error());
    }
}
