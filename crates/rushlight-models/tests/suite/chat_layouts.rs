//! Every way of writing a chat down gives the same rows.

use rushlight_models::Chat;
use serde_json::{Value, json};

use crate::assert_fails;
use crate::chat::shown;
use crate::chat_rows::{learned, tokenizer};

const TEMPLATE: &str = "{{ tools | tojson if tools is not none }}\
    {% for m in messages %}{{ m.role[0] }}:{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}\
    {{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}\
    {{ eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}";

#[test]
fn calls_are_the_same_in_every_layout() {
    let (arguments, result) = (json!({"port": "Hull"}), json!({"tide": 4}));
    let tool = json!({"name": "tide", "parameters": {}});
    let tools = json!([{"type": "function", "function": tool}]);
    let call = json!({"name": "tide", "arguments": arguments});
    let as_text = json!({"arguments": arguments.to_string(), "name": "tide"});
    let [question, answer] = [("user", "q"), ("assistant", "a")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    let openai = |call: Value, result: Value| json!([question, call, result, answer]);
    let sharegpt = |call: String| {
        json!([{"from": "human", "value": "q"}, {"from": "function_call", "value": call},
            {"from": "observation", "value": r#"{"tide": 4}"#}, {"from": "gpt", "value": "a"}])
    };
    let part = |kind, value: Value| json!([{"type": kind, "value": value}]);
    let reply = json!({"role": "tool", "tool_call_id": "1", "content": result});
    for row in [
        json!({"tools": tools, "messages": openai(json!({"role": "assistant", "tool_calls": [call]}), reply.clone())}),
        json!({"tools": tools.to_string(), "messages": openai(
            json!({"role": "assistant", "content": null, "refusal": null, "function_call": null,
                "tool_calls": [{"id": "1", "type": "function", "function": as_text}]}),
            reply.clone(),
        )}),
        json!({"tools": tools, "messages": openai(
            json!({"role": "assistant", "tool_calls": [{"function": {"name": "tide"}, "params": arguments}]}),
            reply.clone(),
        )}),
        json!({"functions": [tool], "messages": openai(
            json!({"role": "assistant", "content": "", "tool_calls": [], "function_call": as_text}),
            json!({"role": "function", "name": "tide", "content": result}),
        )}),
        json!({"tools": json!([tool]).to_string(), "messages": sharegpt(call.to_string())}),
        json!({"tools": [json!({"name": "tide", "parameters": "{}"}).to_string()], "messages": sharegpt(json!([as_text]).to_string())}),
        json!({"tools": tools, "messages": sharegpt(format!("<tool_call>\n{call}\n</tool_call>"))}),
        json!({"tools": tools, "messages": openai(
            json!({"role": "assistant", "loss_weight": 1.0, "content": part("tool_call", call.to_string().into())}),
            json!({"role": "tool", "loss_weight": 0.0, "content": part("text", r#"{"tide": 4}"#.into())}),
        )}),
        json!({"tools": [{"name": "tide", "input_schema": {}}], "messages": openai(
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "tide", "input": arguments}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}),
        )}),
    ] {
        assert_eq!(
            learned(&tokenizer(TEMPLATE), row.clone()),
            r#"[{"type": "function", "function": {"name": "tide", "parameters": {}}}]u:q$a:[{"name": "tide", "arguments": {"port": "Hull"}}$]t:{"tide": 4}$a:[a$]"#,
            "{row}"
        );
    }
}

/// A chat of a question and this answer, and then of a plain exchange.
fn answering(mut answer: Value) -> Value {
    answer["role"] = "assistant".into();
    let turn = |role, content| json!({"role": role, "content": content});
    json!({"messages": [turn("user", "q"), answer, turn("user", "p"), turn("assistant", "b")]})
}

#[test]
fn reasoning_and_weights_are_read_under_all_their_names() {
    let tokenizer = tokenizer(TEMPLATE);
    let parts = |kind, key: &str| json!([{"type": kind, key: "r"}, {"type": "text", "text": "a"}]);
    for answer in [
        json!({"content": "a", "reasoning_content": "r", "reasoning": "r", "weight": 1, "train": true}),
        json!({"content": "a", "thinking": "r"}),
        json!({"content": parts("reasoning", "value")}),
        json!({"content": parts("thinking", "thinking")}),
    ] {
        assert_eq!(learned(&tokenizer, answering(answer)), "u:q$a:[(r)a$]u:p$a:[b$]");
    }
    for (key, value) in [
        ("weight", json!(0)),
        ("loss_weight", json!(0.0)),
        ("train", json!(false)),
        ("training", json!("False")),
        ("masked", json!(true)),
        ("label", json!(false)),
    ] {
        let chat = answering(json!({"content": "a", key: value}));
        assert_eq!(learned(&tokenizer, chat), "u:q$a:a$u:p$a:[b$]", "{key}");
    }
}

#[test]
fn an_empty_list_of_tools_is_none() {
    for tools in [json!([]), json!("[]"), json!(""), json!(null)] {
        let mut chat = answering(json!({"content": "a"}));
        chat["tools"] = tools;
        assert_eq!(learned(&tokenizer(TEMPLATE), chat), "u:q$a:[a$]u:p$a:[b$]");
    }
}

#[test]
fn what_cannot_be_learned_is_refused_unless_it_is_ignored() {
    let tokenizer = tokenizer(TEMPLATE);
    let image = json!([{"type": "image", "url": "a.png"}, {"type": "text", "text": "a"}]);
    for (answer, name) in [
        (json!({"content": "a", "weight": 0.5}), "weight"),
        (
            json!({"content": "a", "train_detail": [{"begin_offset": 0, "train": false}]}),
            "train_detail",
        ),
        (json!({"content": image}), "image"),
    ] {
        let chat = answering(answer);
        assert_fails(Chat::from_json(chat.clone(), &[]), &format!("--ignore {name}"));
        let chat = Chat::from_json(chat, &[name.into()]).unwrap();
        let encoded = tokenizer.encode_chat_rows(&chat, 99).unwrap();
        assert_eq!(shown(&tokenizer, &encoded), "u:q$a:[a$]u:p$a:[b$]");
    }
    for (answer, problem) in [
        (json!({"tool_calls": [{"name": "f", "arguments": "{\"x\": "}]}), "message 2 calls \"f\""),
        (json!({"tool_calls": [{"name": "f", "port": "Hull"}]}), "has \"port\" in its call"),
        (json!({"text": "a"}), "message 2 has no \"content\""),
    ] {
        assert_fails(Chat::from_json(answering(answer), &[]), problem);
    }
    let messages = json!([{"role": "system", "content": "s"}]);
    assert_fails(Chat::from_json(json!({"system": "t", "messages": messages}), &[]), "keep one");
}
