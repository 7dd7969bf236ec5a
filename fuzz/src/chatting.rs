//! Chats in each layout, and templates with each habit that needs a repair.

use rushlight::Result;
use rushlight_models::{Chat, ModelFiles, Tokenizer};
use serde_json::{Value, json};

use crate::{model, write};

pub const TEMPLATES: [&str; 4] = [
    "{% if tools %}{{ tools | tojson(indent=2) }}{% endif %}{% for m in messages %}<{{ m.role }}>\n\
     {% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}\
     {{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}\
     {% endfor %}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}",
    "{{ bos_token }}{% set ns = namespace(s='') %}{% for m in messages %}{% if m.role == 'system' %}\
     {% set ns.s = m.content %}{% elif m.role == 'user' %}[INST]{{ ns.s if loop.revindex < 3 }}\
     {{ m.content | trim }}[/INST]{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}\
     {% else %}{{ raise_exception('role ' ~ m.role) }}{% endif %}{% endfor %}",
    "{% macro f(m) %}{% if m.content is string %}{{ m.content.strip() }}{% else %}\
     {{ m.content | map(attribute='text') | join }}{% endif %}{% endmacro %}{{ strftime_now('%d %b %Y') }}\
     {% for m in messages %}{{ m.role | upper }}: {% generation %}{{ f(m) }}{% endgeneration %}{{ eos_token }}\
     {% endfor %}{% if add_generation_prompt %}ASSISTANT: <think>\n{% endif %}",
    "{{ '-' * 3 }}{{ range(1, 9, 2) | batch(2, 0) | list }}{{ [1, 2] | slice(3) | list }}{{ 2 ** 5 // 3 % 7 }}\
     {{ '%5.2f' | format(1.5) }}{{ '{:>4}'.format(1) }}{{ 'a\\nb' | indent(2) | replace('a', 'bc') }}{{ 1.5 | round(1) }}\
     {% for m in messages[::-1][::-1] %}{{ m.role[:9] }}{{ m.items() | list | length }}{{ m.content }}{% endfor %}",
];

pub fn chats() -> [Value; 4] {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    [
        json!({"messages": [
            {"role": "system", "content": "s"},
            {"role": "user", "content": "q é"},
            {"role": "assistant", "content": "<think>t</think>a", "weight": 1},
            {"role": "user", "content": [{"type": "text", "text": "r"}]},
            {"role": "assistant", "content": "b", "reasoning_content": "u"},
        ]}),
        json!({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": null, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": {"b": 2.5}},
            {"role": "assistant", "content": "a"},
        ]}),
        json!({"tools": "[{\"name\": \"f\"}]", "messages": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {}}"},
            {"from": "observation", "value": "o"},
            {"from": "gpt", "value": "a"},
        ]}),
        json!({"messages": [
            {"role": "developer", "content": "s"},
            {"role": "user", "content": "q", "name": "n"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "t"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "o"}]},
            {"role": "assistant", "content": "a"},
        ]}),
    ]
}

/// Without a `template`, chats go through the default one.
pub fn tokenizer_with(template: Option<&[u8]>) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::load(&ModelFiles::folder(model("llama"))?)?;
    if let Some(template) = template {
        tokenizer.use_chat_template(write("template.jinja", template))?;
    }
    Ok(tokenizer)
}

/// Encodes `chat` to be learned and to be answered, and returns the text of its prompt.
pub fn encode_chat(tokenizer: &Tokenizer, chat: Value, most: usize) -> Result<String> {
    let chat = Chat::from_json(chat, &[])?;
    crate::allow(tokenizer.encode_chat_rows(&chat, most).map(|encoded| {
        for row in encoded.rows {
            assert!(row.ids.len() == row.scored.len() && row.ids.len() <= most);
        }
    }));
    tokenizer.decode(&tokenizer.encode_chat_prompt(&chat)?)
}
