//! What is scored of a chat, under templates that each have one trait of a real one.

use std::fs;

use rushlight_models::{Chat, ChatRows, Tokenizer};
use serde_json::{Value, json};

use crate::chat::shown;
use crate::{Tiny, assert_fails};

const OPEN: &str = "{{ 'a:' if add_generation_prompt }}";
const OPEN_THOUGHT: &str = "{{ 'a:<think>\n' if add_generation_prompt }}";

/// A template that writes each turn as its role's letter, a colon, `body` and the end token.
fn template(body: &str, opening: &str) -> String {
    format!(
        "{{% for m in messages %}}{{{{ m.role[0] }}}}:{body}{{{{ eos_token }}}} {{% endfor %}}{opening}"
    )
}

pub fn tokenizer(template: &str) -> Tokenizer {
    let tiny = Tiny::new(json!({}));
    fs::write(tiny.path("chat_template.jinja"), template).unwrap();
    tiny.tokenizer()
}

fn plain() -> Tokenizer {
    tokenizer(&template("{{ m.content | trim }}", OPEN))
}

/// Texts are the user's and the assistant's in turn, and objects are messages as they stand.
fn chat(turns: Value) -> Value {
    let mut roles = ["user", "assistant"].into_iter().cycle();
    let message = |turn: &Value| {
        let mut message = if turn.is_object() { turn.clone() } else { json!({"content": turn}) };
        if message["role"].is_null() {
            message["role"] = roles.next().into();
        }
        message
    };
    json!({"messages": Value::from_iter(turns.as_array().unwrap().iter().map(message))})
}

fn with(mut chat: Value, key: &str, value: Value) -> Value {
    chat[key] = value;
    chat
}

fn encode(tokenizer: &Tokenizer, chat: Value) -> ChatRows {
    tokenizer.encode_chat_rows(&Chat::from_json(chat, &[]).unwrap(), usize::MAX).unwrap()
}

#[track_caller]
pub fn learned(tokenizer: &Tokenizer, chat: Value) -> String {
    let encoded = encode(tokenizer, chat);
    assert_eq!(encoded.unused, []);
    shown(tokenizer, &encoded)
}

fn refused(tokenizer: &Tokenizer, chat: Value) -> Vec<String> {
    let unused = encode(tokenizer, chat).unused.into_iter();
    unused.filter(|unused| unused.is_part).map(|unused| unused.field).collect()
}

fn reasoned(reasoning: &str, content: &str) -> Value {
    json!({"reasoning_content": reasoning, "content": content})
}

fn call(content: &str, names: &[&str]) -> Value {
    let call = |name| json!({"id": "call_0123456789", "name": name, "arguments": {"x": 1}});
    json!({"content": content, "tool_calls": Value::from_iter(names.iter().map(call))})
}

#[test]
fn answers_are_scored_with_one_end_token_and_nothing_else_is() {
    let turns = || chat(json!(["é", "é", "again", "", "so?", "a<|endoftext|>b ", "and"]));
    let expected = "u:é$ a:[é$] u:again$ a:[$] u:so?$ a:[a$b$]";
    assert_eq!(learned(&plain(), turns()), expected);
    assert_eq!(encode(&plain(), turns()).unanswered, 1);
    let block = "{% for m in messages %}{% generation %}{{ m.role[0] }}:{{ m.content | trim }}\
        {{ eos_token }} {% endgeneration %}{% endfor %}";
    assert_eq!(learned(&tokenizer(&[block, OPEN].concat()), turns()), expected);
    assert_eq!(learned(&plain(), chat(json!(["q", "a<|endoftext|>"]))), "u:q$ a:[a$]");
}

#[test]
fn one_row_has_the_ids_of_the_whole_rendering() {
    let (tokenizer, turns) = (plain(), Chat::from_json(chat(json!(["q", "a", "r"])), &[]).unwrap());
    let tokens = tokenizer.encode_chat(&turns).unwrap();
    let whole = "u:q<|endoftext|> a:a<|endoftext|> u:r<|endoftext|> ";
    assert_eq!(tokens.ids, tokenizer.encode(whole).unwrap());
    assert_eq!(Vec::from_iter((0..tokens.ids.len()).filter(|&at| tokens.scored[at])), [7, 8]);
    let reasoned = Chat::from_json(chat(json!(["q", reasoned("r", "a")])), &[]).unwrap();
    assert_fails(tokenizer.encode_chat(&reasoned), "no place for \"reasoning_content\"");
}

#[test]
fn a_system_prompt_that_goes_with_the_last_question_is_there_as_at_inference() {
    let template = "{% for m in messages[1:] %}{% if m.role == 'user' %}\
        ({{ messages[0].content ~ ' ' if loop.last }}{{ m.content }})\
        {% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";
    let turns = chat(json!([{"role": "system", "content": "s"}, "q", "a", "r", "b"]));
    assert_eq!(learned(&tokenizer(template), turns), "(s q)[a$]|(q)a$(s r)[b$]");
}

#[test]
fn reasoning_that_the_template_strips_is_scored_and_an_open_thought_is_closed() {
    let tokenizer =
        tokenizer(&template("{{ m.content.split('</think>')[-1] | trim }}", OPEN_THOUGHT));
    for answer in [json!("<think>\nr\n</think>\n\na"), json!("r</think>a"), reasoned("r", "a")] {
        assert_eq!(
            learned(&tokenizer, chat(json!(["q", answer, "p", "b"]))),
            "u:q$ a:<think>\n[r\n</think>\n\na$]|u:q$ a:a$ u:p$ a:<think>\n[\n</think>\n\nb$]"
        );
    }
}

#[test]
fn each_turns_reasoning_is_scored_once_where_only_the_last_one_shows() {
    let body = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}";
    let opening = "{{ 'a:' ~ ('<think></think>' if enable_thinking is false else '') if add_generation_prompt }}";
    let tokenizer = tokenizer(&template(body, opening));
    assert_eq!(
        learned(&tokenizer, chat(json!(["q", reasoned("r", "a"), "p", reasoned("s", "b")]))),
        "u:q$ a:[<think>r</think>a$]|u:q$ a:a$ u:p$ a:[<think>s</think>b$]"
    );
    let tagged = chat(json!(["q", "<think>r</think>a"]));
    assert_eq!(learned(&tokenizer, tagged), "u:q$ a:[<think>r</think>a$]");

    let off = |turns| with(chat(turns), "chat_template_kwargs", json!({"enable_thinking": false}));
    for answer in ["a", "<think>\n\n</think>\n\na"] {
        assert_eq!(learned(&tokenizer, off(json!(["q", answer]))), "u:q$ a:<think></think>[a$]");
    }
    assert_eq!(refused(&tokenizer, off(json!(["q", reasoned("r", "a")]))), ["reasoning_content"]);
}

#[test]
fn a_turn_that_the_template_does_not_end_ends_with_the_tokenizers_token() {
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ '\n' }}{% endfor %}";
    assert_eq!(
        learned(&tokenizer(&[template, OPEN].concat()), chat(json!(["q", "a", "r", "b"]))),
        "u:q\na:[a$]|u:q\na:a\nu:r\na:[b$]"
    );
}

#[test]
fn a_prompt_keeps_its_last_token_where_the_answer_would_merge_with_it() {
    // The tokenizer joins a space and "the".
    let tokenizer =
        tokenizer(&template(" {{ m.content }}", "{{ 'a: ' if add_generation_prompt }}"));
    let encoded = encode(&tokenizer, chat(json!(["q", "the", "r", "b"])));
    assert_eq!(shown(&tokenizer, &encoded), "u: q$ a: [the$]|u: q$ a: the$ u: r$ a: [b$]");
    let prompt = Chat::from_json(chat(json!(["q"])), &[]).unwrap();
    assert!(encoded.rows[0].ids.starts_with(&tokenizer.encode_chat_prompt(&prompt).unwrap()));
}

#[test]
fn a_long_chat_has_the_rows_of_its_answers_taken_one_by_one() {
    let numbered = |count| chat((0..count).map(|at| format!("t{at}")).collect());
    let turn = |at| format!("u:t{at}$ a:[t{}$]", at + 1);
    let expected = Vec::from_iter((0..1000).step_by(2).map(turn)).join(" ");
    // Rendering the chat anew up to each answer would take quadratic time, and this refuses it.
    let guard = "{{ raise_exception('quadratic') if 9 < messages | length < 999 }}";
    let guarded = tokenizer(&[guard, &template("{{ m.content }}", OPEN)].concat());
    assert_eq!(learned(&guarded, numbered(1000)), expected);

    // A short chat cannot show what this template does.
    let counting = tokenizer(&template("{{ loop.index0 // 10 }}{{ m.content }}", OPEN));
    let learned = learned(&counting, numbered(24));
    assert!(learned.ends_with("a:[1t19$] u:2t20$ a:[2t21$] u:2t22$ a:[2t23$]"), "{learned}");
}

#[test]
fn rows_are_cut_after_their_last_scored_token_within_the_limit() {
    let turns = |last: &str| Chat::from_json(chat(json!(["q", "ab", "r", last])), &[]).unwrap();
    for (most, last, expected, is_cut) in [
        (20, "c", "u:q$ a:[ab$] u:r$ a:[c$]", false),
        (19, "c", "u:q$ a:[ab$] u:r$ a:[c]", true),
        (18, "c", "u:q$ a:[ab$]", true),
        (7, "c", "", true),
        (20, &"c".repeat(1 << 20), "u:q$ a:[ab$] u:r$ a:[cc]", true),
    ] {
        let encoded = plain().encode_chat_rows(&turns(last), most).unwrap();
        assert_eq!((&*shown(&plain(), &encoded), encoded.is_cut), (expected, is_cut));
    }
}

#[test]
fn a_part_for_which_the_template_has_no_place_is_named() {
    let (system, tools) = (json!({"role": "system", "content": "s"}), json!([{"name": "f"}]));
    let result = json!({"role": "tool", "name": "f", "content": "r"});
    let one_call = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}";
    let only = |roles| format!("{{{{ m.content if m.role in {roles} }}}}");
    let raises = "{{ raise_exception('no') if m.role in ['system', 'tool'] }}{{ m.content }}";
    for (body, chat, expected) in [
        // That the reasoning also stands in the answer must not mislead.
        ("{{ m.content }}", chat(json!(["q", reasoned("4", "4")])), &["reasoning_content"][..]),
        ("{{ m.content }}", chat(json!(["q", {"thinking": "r", "content": "a"}])), &["thinking"]),
        ("{{ m.content }}", with(chat(json!(["q", "a"])), "tools", tools), &["tools"]),
        (
            "{{ m.content }}",
            with(chat(json!(["q", "a"])), "documents", json!([{"text": "d"}])),
            &["documents"],
        ),
        ("{{ m.content }}", chat(json!(["q", call("", &["f"])])), &["tool_calls"]),
        (
            "{{ m.content }}",
            chat(json!([{"content": "q", "name": "Ann", "id": "x"}, "a"])),
            &["name"],
        ),
        ("{{ m.name }}{{ m.content }}", chat(json!([{"content": "q", "name": "Ann"}, "a"])), &[]),
        ("{{ m.content[:3] }}", chat(json!(["q", "answer"])), &["content"]),
        (one_call, chat(json!(["q", call("", &["f"]), result])), &[]),
        (one_call, chat(json!(["q", call("", &["f", "g"])])), &["tool_calls"]),
        (one_call, chat(json!(["q", call("Let me see.", &["f"])])), &["content"]),
        (&only("['user', 'assistant']"), chat(json!([system, "s", "a"])), &["system"]),
        (&only("['user', 'assistant']"), chat(json!(["q", result, "a"])), &["tool"]),
        (raises, chat(json!([system, "q", "a"])), &["system"]),
        (
            raises,
            chat(json!(["q", call("b", &["f"]), result, {"role": "assistant", "content": "a"}])),
            &["tool_calls"],
        ),
    ] {
        assert_eq!(refused(&tokenizer(&template(body, OPEN)), chat.clone()), expected, "{chat}");
    }
}

#[test]
fn a_template_gets_calls_and_texts_in_the_form_that_it_needs() {
    let result = json!({"role": "tool", "tool_call_id": "call_0123456789", "content": {"y": [2]}});
    let turns =
        || chat(json!(["q", call("", &["f"]), result, {"role": "assistant", "content": "a"}]));
    let calls = |body: &str| {
        format!("{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}{body}{{% endfor %}}")
    };
    let nine =
        "{{ raise_exception('nine') if c.id | length != 9 }}{{ c.function.arguments | tojson }}";
    for body in [
        calls("{{ c.function.arguments | tojson }}") + "{{ m.content }}",
        calls("{{ '' + c.function.arguments }}") + "{{ m.content }}",
        calls(nine) + "{{ m.content }}",
        calls(nine) + "{{ m.content | tojson if m.role == 'tool' else m.content }}",
        calls(nine) + "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ] {
        assert_eq!(
            learned(&tokenizer(&template(&body, OPEN)), turns()),
            r#"u:q$ a:[f{"x": 1}$] t:{"y": [2]}$ a:[a$]"#,
            "{body}"
        );
    }
}

#[test]
fn a_greeting_is_scored_without_what_the_template_puts_before_it() {
    let preamble = "{{ 's:usual ' if messages and messages[0].role != 'system' }}";
    let tokenizer = tokenizer(&[preamble, &template("{{ m.content }}", OPEN)].concat());
    let turns = chat(json!([{"role": "assistant", "content": "hi"}, "q", "a"]));
    assert_eq!(learned(&tokenizer, turns), "s:usual a:[hi$] u:q$ a:[a$]");
}

#[test]
fn a_developer_is_the_system_to_a_template_that_knows_none() {
    let turns = || chat(json!([{"role": "developer", "content": "s"}, "q", "a"]));
    assert_eq!(learned(&plain(), turns()), "s:s$ u:q$ a:[a$]");
    let knowing = tokenizer(&template("{{ '!' if m.role == 'developer' }}{{ m.content }}", OPEN));
    assert_eq!(learned(&knowing, turns()), "d:!s$ u:q$ a:[a$]");
}

#[test]
fn completions_and_rendered_chats_stand_as_they_are() {
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}\
        {{ '<assistant>' if add_generation_prompt }}";
    let tokenizer = tokenizer(template);
    for (completion, expected) in [(" blue.", "[ blue.$]"), (" b<|endoftext|>\n", "[ b$]")] {
        let encoded = tokenizer.encode_completion("The sky is", completion, 99).unwrap();
        assert_eq!(shown(&tokenizer, &encoded), format!("The sky is{expected}"));
    }
    let whole = "<user>q$<assistant>a$<user>r$<assistant>b".replace('$', "<|endoftext|>");
    for end in ["", "<|endoftext|>", "<|endoftext|>\n"] {
        let encoded = tokenizer.encode_rendered_chat(&format!("{whole}{end}"), 99).unwrap();
        assert_eq!(shown(&tokenizer, &encoded), "<user>q$<assistant>[a$]<user>r$<assistant>[b$]");
    }
    let with_result = "<user>q$<assistant>a$<tool>r$b$".replace('$', "<|endoftext|>");
    let encoded = tokenizer.encode_rendered_chat(&with_result, 99).unwrap();
    assert_eq!(shown(&tokenizer, &encoded), "<[user>q$<assistant>a$<tool>r$b$]");
    assert!(tokenizer.is_rendered_chat(&whole));
    assert!(
        !Tiny::new(json!({})).tokenizer().is_rendered_chat("### Human: Hi### Assistant: Hello.")
    );
    assert!(!tokenizer.is_rendered_chat("What does <|endoftext|><assistant> mean?"));
}

#[test]
fn each_answer_of_a_rendered_chat_ends_at_the_first_of_the_end_tokens() {
    let tiny = Tiny::new(json!({}));
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}\
        {{ '<assistant>' if add_generation_prompt }}";
    fs::write(tiny.path("chat_template.jinja"), template).unwrap();
    let end = json!({"content": "<end>", "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false});
    let settings = json!({"added_tokens_decoder": {"262": end}});
    fs::write(tiny.path("tokenizer_config.json"), settings.to_string()).unwrap();
    let tokenizer = tiny.tokenizer();
    let turns =
        "<user>q<end><assistant>é<end>".repeat(300) + "<user>q<end><assistant>b<|endoftext|>";
    let encoded = tokenizer.encode_rendered_chat(&turns, usize::MAX).unwrap();
    let expected = "<user>q<end><assistant>[é<end>]".repeat(300) + "<user>q<end><assistant>[b$]";
    assert_eq!(shown(&tokenizer, &encoded), expected);
}

#[test]
fn a_chat_may_have_a_hundred_different_extra_fields() {
    let mut message = Value::from_iter((0..100).map(|at| (format!("f{at}"), at)));
    message["content"] = "a".into();
    let turns = chat(json!([message, message]));
    assert_eq!(encode(&plain(), turns.clone()).unused.len(), 100);
    let more = Chat::from_json(with(turns, "chat_template_kwargs", json!({"x": 1})), &[]).unwrap();
    let expected = "more than 100 different extra fields and variables, such as \"x\"";
    assert_fails(plain().encode_chat_rows(&more, 99), expected);
}
