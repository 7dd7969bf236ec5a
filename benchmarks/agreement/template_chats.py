"""The chats of check_templates.py. Each of their texts holds a word that no other has."""

from typing import Any

Json = dict[str, Any]


def user(number: int) -> Json:
    return {"role": "user", "content": f"Q{number}_ naïve?"}


def answer(number: int, **fields: Any) -> Json:
    return {"role": "assistant", "content": f'A{number}_ is "so".\nVoilà.', **fields}


def reasoned(number: int) -> Json:
    return answer(number, reasoning_content=f"Why{number}_ holds.")


def inline(number: int) -> Json:
    return answer(number, content=f"<think>\nWhy{number}_ holds.\n</think>\n\nA{number}_ it is.")


def calls(*numbers: int, **fields: Any) -> Json:
    def call(number: int) -> Json:
        arguments = {"port": f"Hull{number}_ Köln", "days": 1.5, "exact": True}
        function = {"name": f"tide{number}_", "arguments": arguments}
        return {"id": f"{number:09}", "type": "function", "function": function}

    return {"role": "assistant", "content": "", "tool_calls": list(map(call, numbers)), **fields}


def result(number: int) -> Json:
    link = {"name": f"tide{number}_", "tool_call_id": f"{number:09}"}
    return {"role": "tool", **link, "content": f"High{number}_"}


def tools(*numbers: int) -> list[Json]:
    def tool(number: int) -> Json:
        port = {"type": "string", "description": "Where <you> are, in °"}
        parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
        described = {"name": f"tide{number}_", "description": f"Tides{number}_"}
        return {"type": "function", "function": {**described, "parameters": parameters}}

    return list(map(tool, numbers))


SYSTEM = {"role": "system", "content": "Sys1_ is brief."}
THINKING = {"enable_thinking": True, "thinking": True}

CHATS: dict[str, Json] = {
    "one turn": {"messages": [user(1), answer(1)]},
    "system": {"messages": [SYSTEM, user(1), answer(1)]},
    "three turns": {
        "messages": [SYSTEM, user(1), answer(1), user(2), answer(2), user(3), answer(3)]
    },
    "ten turns": {"messages": [turn(n) for n in range(10) for turn in (user, answer)]},
    "white space": {"messages": [user(1), answer(1, content="\nA1_ \n"), user(2), answer(2)]},
    "weight 0": {"messages": [user(1), answer(1, weight=0), user(2), answer(2)]},
    "reasoning": {"messages": [SYSTEM, user(1), reasoned(1), user(2), reasoned(2)]},
    "reasoning, asked for": {
        "messages": [user(1), reasoned(1), user(2), answer(2)],
        "chat_template_kwargs": THINKING,
    },
    "no thinking": {
        "messages": [user(1), answer(1), user(2), answer(2)],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "think tags": {"messages": [user(1), inline(1), user(2), inline(2)]},
    "call": {"messages": [user(1), calls(1)], "tools": tools(1)},
    "call without tools": {"messages": [user(1), calls(1), result(1), answer(1)]},
    "call and result": {
        "messages": [SYSTEM, user(1), calls(1), result(1), answer(1), user(2), answer(2)],
        "tools": tools(1),
    },
    "two calls": {
        "messages": [user(1), calls(1, 2), result(1), result(2), answer(1)],
        "tools": tools(1, 2),
    },
    "call with text": {
        "messages": [user(1), calls(1, content="Look1_ first."), result(1), answer(1)],
        "tools": tools(1),
    },
    "call with reasoning": {
        "messages": [user(1), calls(1, reasoning_content="Ask1_."), result(1), reasoned(1)],
        "tools": tools(1),
        "chat_template_kwargs": THINKING,
    },
}
