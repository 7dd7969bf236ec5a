use std::fs;

use rushlight_models::testing::edit_json;
use rushlight_models::{ModelFiles, Tokenizer};
use serde_json::{Value, json};

use crate::{Tiny, assert_fails};

#[test]
fn long_documents_get_the_ids_that_they_get_whole() {
    let fragments = ["the", " ", "  ", "\n", "\n\n", "é\u{a0}", "'s", "12", "<|endoftext|>", "\t"];
    let mut state = 1u32;
    let mut fragment = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        fragments[(state >> 16) as usize % fragments.len()]
    };
    let document: String = (0..4000).map(|_| fragment()).collect();
    for settings in [json!({}), json!({"add_prefix_space": true}), json!({"add_bos_token": true})] {
        let tiny = Tiny::new(json!({}));
        fs::write(tiny.path("tokenizer_config.json"), settings.to_string()).unwrap();
        let tokenizer = tiny.tokenizer();
        let (mut ids, mut rest, mut cuts) = (Vec::new(), &document[..], 0);
        while let Some(cut) = tokenizer.document_cut(&rest[..rest.floor_char_boundary(700)]) {
            ids.extend(tokenizer.encode_part(&rest[..cut], cuts == 0).unwrap());
            (rest, cuts) = (&rest[cut..], cuts + 1);
        }
        ids.extend(tokenizer.encode_part(rest, false).unwrap());
        assert!(cuts > 10 && ids == tokenizer.encode(&document).unwrap(), "{settings}: {cuts}");
    }
}

#[test]
fn streamed_text_comes_in_whole_characters() {
    let tokenizer = Tiny::new(json!({})).tokenizer();
    let ids = tokenizer.encode("é the 🕯").unwrap();
    let mut stream = tokenizer.text_stream();
    let pieces: Vec<_> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    assert_eq!(pieces, ["", "é", " the", " ", "", "", "", "🕯"]);
    assert_eq!(stream.push(ids[0]).unwrap(), "");
    assert_eq!(stream.finish().unwrap(), "\u{fffd}");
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
    assert_eq!(tiny.tokenizer().encode("the<end>").unwrap(), [261, 258, 262]);
    assert_eq!(tiny.tokenizer().eos_token(), Some(262));
}

#[test]
fn thousands_of_added_tokens_get_their_ids_also_after_a_gap_in_the_vocabulary() {
    let tiny = Tiny::new(json!({}));
    edit_json(&tiny.path("vocab.json"), json!({"<300>": 300}));
    let added = Value::from_iter((300..20_000).map(|id| (format!("<{id}>"), id)));
    fs::write(tiny.path("added_tokens.json"), added.to_string()).unwrap();
    assert_eq!(tiny.tokenizer().encode("<19999><300><301>").unwrap(), [19_999, 300, 301]);

    edit_json(&tiny.path("added_tokens.json"), json!({"<late>": 20_001}));
    assert_fails(Tokenizer::load(&tiny.files()), "\"<late>\" cannot have the id 20001");
}

#[test]
fn an_id_far_past_the_others_is_refused() {
    let tiny = Tiny::new(json!({}));
    let cause = "the file is damaged (the token \"<far>\" has the id 4294967295,";
    edit_json(&tiny.path("vocab.json"), json!({"<far>": u32::MAX}));
    assert_fails(Tokenizer::load(&tiny.files()), &format!("vocab.json: {cause}"));
    let model = json!({"type": "BPE", "vocab": {"a": 0, "<far>": u32::MAX}, "merges": []});
    fs::write(tiny.path("tokenizer.json"), json!({"model": model}).to_string()).unwrap();
    assert_fails(Tokenizer::load(&tiny.files()), &format!("tokenizer.json: {cause}"));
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
    assert_eq!(tiny.tokenizer().encode("aaaa").unwrap(), [0, 0, 0, 0]);
}

#[test]
fn a_merge_that_is_longer_than_every_token_is_an_error() {
    let tiny = Tiny::new(json!({}));
    let error = || {
        let files = ModelFiles::folder(tiny.path("")).unwrap();
        Tokenizer::load(&files).err().unwrap().to_string()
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

#[test]
fn a_tokenizers_class_overrides_the_steps_in_its_file() {
    let tiny = Tiny::llama(json!({}));
    let ids = |settings, text| {
        edit_json(&tiny.path("tokenizer_config.json"), settings);
        tiny.tokenizer().encode(text).unwrap()
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let steps = json!([{"type": "Digits", "individual_digits": true}, bytes]);
    let steps = json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}});
    edit_json(&tiny.path("tokenizer.json"), steps);
    assert_eq!(ids(json!({}), "\n\n1").len(), 2);
    assert_eq!(ids(json!({"tokenizer_class": "GPT2Tokenizer"}), "\n\n1").len(), 3);

    let vocabulary = json!({"▁": 0, "a": 1, "<|endoftext|>": 2});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true});
    let file = json!({"model": model, "normalizer": {"type": "Prepend", "prepend": "▁"}});
    fs::write(tiny.path("tokenizer.json"), file.to_string()).unwrap();
    let text = "a<|endoftext|>a";
    assert_eq!(ids(json!({"tokenizer_class": "LlamaTokenizerFast"}), text), [0, 1, 2, 1]);
    assert_eq!(ids(json!({"legacy": true}), text), [0, 1, 2, 0, 1]);
}

#[test]
fn steps_that_tokenizers_panics_on_are_refused() {
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let frame = json!([{"SpecialToken": {"id": "missing", "type_id": 0}}, text]);
    let framing =
        json!({"type": "TemplateProcessing", "single": frame, "pair": frame, "special_tokens": {}});
    for (steps, phrase) in [
        (
            json!({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "?"}}),
            "tokenizer.json",
        ),
        (json!({"pre_tokenizer": {"type": "FixedLength", "length": 0}}), "tokenizer.json"),
        (json!({"post_processor": framing}), "the tokenizer's files do not agree"),
    ] {
        let tiny = Tiny::llama(json!({"num_hidden_layers": 1}));
        edit_json(&tiny.path("tokenizer.json"), steps);
        assert_fails(Tokenizer::load(&tiny.files()).and_then(|it| it.encode("a b")), phrase);
    }
}
