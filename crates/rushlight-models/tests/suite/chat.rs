use std::fs;

use rushlight::Result;
use rushlight_models::testing::edit_json;
use rushlight_models::{Chat, ChatRows, ChatTokens, Message, ModelFiles, Tokenizer};
use serde_json::{Value, json};

use crate::{Tiny, assert_fails};

const END: &str = "<|endoftext|>";

fn chat(turns: &[&str]) -> Chat {
    let roles = ["user", "assistant"].into_iter().cycle();
    Chat::new(roles.zip(turns).map(|(role, text)| Message::new(role, *text)).collect())
}

/// The rows of a chat, parted by `|`, with their scored parts in brackets and `$` for the end token.
pub fn shown(tokenizer: &Tokenizer, encoded: &ChatRows) -> String {
    let row = |row: &ChatTokens| {
        let pairs: Vec<_> = row.ids.iter().copied().zip(row.scored.iter().copied()).collect();
        let mut text = String::new();
        for run in pairs.chunk_by(|left, right| left.1 == right.1) {
            let part = tokenizer.decode(&Vec::from_iter(run.iter().map(|it| it.0))).unwrap();
            text += &if run[0].1 { format!("[{part}]") } else { part };
        }
        text.replace(END, "$")
    };
    Vec::from_iter(encoded.rows.iter().map(row)).join("|")
}

fn learned(tokenizer: &Tokenizer, chat: &Chat) -> String {
    shown(tokenizer, &tokenizer.encode_chat_rows(chat, usize::MAX).unwrap())
}

fn prompt(tokenizer: &Tokenizer, chat: &Chat) -> Result<String> {
    tokenizer.decode(&tokenizer.encode_chat_prompt(chat)?)
}

fn through(tiny: &Tiny, template: &str, chat: &Chat) -> Result<String> {
    fs::write(tiny.path("chat_template.jinja"), template).unwrap();
    prompt(&tiny.tokenizer(), chat)
}

#[test]
fn templates_have_pythons_slices_and_methods() {
    let template = "{% for m in messages[::-1] %}{% if m.role.startswith('assist') %}\
        {% generation %}{{ m.content.split('|')[-1].strip() }}{% endgeneration %}\
        {% else %}{{ m.content }}{% endif %};{% endfor %}";
    assert_eq!(through(&Tiny::new(json!({})), template, &chat(&["a", "x| b "])).unwrap(), "b;a;");
}

#[test]
fn tools_are_written_as_python_writes_json() {
    let tiny = Tiny::new(json!({}));
    let text = r#"{"tools": [{"z": "<é>", "a": [1, 2.0, 1e-7, null, true], "e": {}}],
        "messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"b": 1, "a": 2}}]}]}"#;
    let chat: Chat = serde_json::from_str(text).unwrap();
    for (template, expected) in [
        ("{{ tools[0] | tojson }}", r#"{"z": "<é>", "a": [1, 2.0, 1e-07, null, true], "e": {}}"#),
        (
            "{{ messages[0].tool_calls[0].function.arguments | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": 2,\n \"b\": 1\n}",
        ),
        ("{{ ['é', 1] | tojson(ensure_ascii=true, separators=(';', '=')) }}", r#"["\u00e9";1]"#),
        ("{{ documents is iterable }} {{ tools is iterable }}", "False True"),
        ("{{ strftime_now('%Y') | length }}", "4"),
    ] {
        assert_eq!(through(&tiny, template, &chat).unwrap(), expected);
    }
}

#[test]
fn a_template_cannot_read_files_or_run_away() {
    let (tiny, turns) = (Tiny::new(json!({})), chat(&["a", "b"]));
    let doubling = "{% set n = namespace(s='ab') %}{% for _ in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    for (template, expected) in [
        ("{% include 'config.json' %}", "cannot be read"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "too much work",
        ),
        ("\n", "it is empty"),
        (doubling, "too much work"),
        ("{{ '{:99999999999}'.format(1) }}", "too much work"),
        ("{{ 'a' * 9999999 }}", "too much work"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("\n{{ raise_exception('roles must alternate') }}", "roles must alternate (line 2"),
    ] {
        assert_fails(through(&tiny, template, &turns), expected);
    }
    let deep =
        "{% set n = namespace(x=1) %}{% for _ in range(90000) %}{% set n.x = [n.x] %}{% endfor %}";
    assert_eq!(through(&tiny, &format!("{deep}a"), &chat(&["a"])).unwrap(), "a");
    assert_fails(tiny.tokenizer().encode_chat(&chat(&["a"; 1001])), "at most 1000");
}

#[test]
fn no_template_is_deep_enough_to_overflow_the_stack() {
    let (tiny, turns) = (Tiny::new(json!({})), chat(&["a"]));
    let chain = |link: &str, count| format!("{{{{ 1{} }}}}", link.repeat(count));
    let branches =
        |count| format!("{{% if 0 %}}{}{{% else %}}1{{% endif %}}", "{%elif 0%}".repeat(count));
    for link in ["+0", "|abs", " and 1", " if 1", ".a", "[0]", "~''"] {
        assert_fails(through(&tiny, &chain(link, 100_000), &turns), "more than 2000 words");
    }
    assert_fails(through(&tiny, &branches(100_000), &turns), "elif more than 1000");
    let longest = branches(1000).replace("%}1{%", &format!("%}}{}{{%", chain("+0", 995)));
    assert_eq!(through(&tiny, &longest, &turns).unwrap(), "1");

    // The deepest lists that the least fuel can make, compared, printed and dropped.
    let nested = format!("{}n.x{}", "[".repeat(60), "]".repeat(60));
    let deep = format!(
        "{{% set n = namespace(x=1) %}}{{% for _ in range(460) %}}{{% set n.x = {nested} %}}{{% endfor %}}"
    );
    for (work, expected) in
        [("n.x == [n.x]", "False"), ("n.x < [n.x]", "True"), ("n.x is sameas n.x", "True")]
    {
        assert_eq!(through(&tiny, &format!("{deep}{{{{ {work} }}}}"), &turns).unwrap(), expected);
    }
    let printed = through(&tiny, &format!("{deep}{{{{ n.x }}}}"), &turns);
    assert!(printed.unwrap().starts_with("[[["));
}

#[test]
fn the_template_may_be_in_the_config_alone_or_in_a_list() {
    let tiny = Tiny::llama(json!({}));
    for setting in [
        json!("x"),
        json!([{"name": "rag", "template": "y"}, {"name": "default", "template": "x"}]),
    ] {
        edit_json(&tiny.path("tokenizer_config.json"), json!({"chat_template": setting}));
        assert_eq!(prompt(&tiny.tokenizer(), &chat(&["a"])).unwrap(), "x");
    }
}

#[test]
fn the_default_template_is_saved_with_a_model_that_learned_it() {
    let tiny = Tiny::new(json!({"eos_token_id": 7}));
    let (mut tokenizer, turns) = (tiny.tokenizer(), chat(&["Hi", "Hello", "Bye"]));
    let expected = "### User:\nHi\n\n### Assistant:\n[Hello$]";
    assert_eq!(learned(&tokenizer, &turns), expected);
    assert_eq!(prompt(&tokenizer, &chat(&["Hi"])).unwrap(), "### User:\nHi\n\n### Assistant:\n");
    assert!(!tiny.path("chat_template.jinja").exists() && !tokenizer.has_chat_template());

    tokenizer.mark_chat_tuned();
    tiny.load().save(&tokenizer, tiny.beside("tuned")).unwrap();
    let saved = Tokenizer::load(&ModelFiles::folder(tiny.beside("tuned")).unwrap()).unwrap();
    assert!(saved.has_chat_template());
    assert_eq!(learned(&saved, &turns), expected);
    let generation = fs::read(tiny.beside("tuned/generation_config.json")).unwrap();
    let generation: Value = serde_json::from_slice(&generation).unwrap();
    assert_eq!(generation["eos_token_id"], json!([tokenizer.eos_token(), 7]));
}

#[test]
fn the_template_for_tools_is_read_from_its_file_and_saved_again() {
    let tiny = Tiny::new(json!({}));
    fs::create_dir(tiny.path("additional_chat_templates")).unwrap();
    fs::write(tiny.path("additional_chat_templates/tool_use.jinja"), "tools").unwrap();
    assert_eq!(through(&tiny, "plain", &chat(&["a"])).unwrap(), "plain");
    tiny.load().save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
    let saved = Tokenizer::load(&ModelFiles::folder(tiny.beside("saved")).unwrap()).unwrap();
    let with_tools = serde_json::from_value(json!({"messages": [], "tools": [{}]})).unwrap();
    assert_eq!(prompt(&saved, &with_tools).unwrap(), "tools");
}

#[test]
fn an_adapters_own_template_wins_over_the_file_of_its_base() {
    let tiny = Tiny::llama(json!({}));
    fs::write(tiny.path("chat_template.jinja"), "base").unwrap();
    fs::create_dir(tiny.beside("adapter")).unwrap();
    let config = json!({"base_model_name_or_path": tiny.path(""), "r": 1, "lora_alpha": 1});
    fs::write(tiny.beside("adapter/adapter_config.json"), config.to_string()).unwrap();
    let rendered = || {
        let files = ModelFiles::folder(tiny.beside("adapter")).unwrap();
        prompt(&Tokenizer::load(&files).unwrap(), &chat(&["a"])).unwrap()
    };
    assert_eq!(rendered(), "base");
    let settings = json!({"eos_token": END, "chat_template": "own"});
    fs::write(tiny.beside("adapter/tokenizer_config.json"), settings.to_string()).unwrap();
    assert_eq!(rendered(), "own");
}
