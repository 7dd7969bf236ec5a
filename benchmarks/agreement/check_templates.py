#!/usr/bin/env python3
"""Checks how Rushlight trains on chats, over many chat templates, against `transformers`.

Each answer must be scored once, whole and with an end token, after the very ids that
`apply_chat_template` gives as its prompt. A chat may instead be refused by the name of a part that
`transformers` cannot show either.

    cargo build -p rushlight-models --example chat_rows
    python benchmarks/agreement/check_templates.py target/debug/examples/chat_rows
"""

import argparse
import copy
import importlib.util
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from template_chats import CHATS

Json = dict[str, Any]
# Each text of the chats holds a word such as `Q1_` or `Why2_`, by which it is found again.
WORD = re.compile(r"[A-Za-z]+\d+_")
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")
# These join white space across the start of an answer, as real tokenizers do.
MERGES = [("Ċ", "Ċ"), ("Ġ", "A"), ("Ġ", "Ġ")]


def make_tokenizer(source: str, folder: str) -> Any:
    """A tokenizer of bytes, a few merges and the special tokens that the template names."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    inner = tokenizers.ByteLevelBPETokenizer({token: id for id, token in enumerate(tokens)}, MERGES)
    inner.add_special_tokens(sorted(set(SPECIAL.findall(source))))
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=inner._tokenizer, chat_template=source, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def spellings(messages: list[Json]) -> Iterator[list[Json]]:
    """The messages as they are, and as the templates want them that take no other form."""
    yield messages
    as_text, as_parts = copy.deepcopy(messages), copy.deepcopy(messages)
    for message in as_text:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(
                call["function"]["arguments"], ensure_ascii=False
            )
    yield as_text
    for message in as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    yield as_parts


def renderings(tokenizer: Any, chat: Json, count: int, is_prompt: bool) -> Iterator[str]:
    for messages in spellings(chat["messages"][:count]):
        try:
            yield tokenizer.apply_chat_template(
                messages,
                chat.get("tools"),
                add_generation_prompt=is_prompt,
                tokenize=False,
                **chat.get("chat_template_kwargs", {}),
            )
        except (jinja2.TemplateError, TypeError):
            continue


def words(value: Any) -> list[str]:
    return WORD.findall(json.dumps(value, ensure_ascii=False).replace("\\n", " "))


def answers_of(chat: Json) -> list[int]:
    return [
        at
        for at, message in enumerate(chat["messages"])
        if message["role"] == "assistant" and message.get("weight") != 0
    ]


def scored_runs(rows: list[Json]) -> Iterator[tuple[list[int], list[int]]]:
    """Each stretch of scored ids, after all the ids before it in its row."""
    for row in rows:
        start = 0
        for is_scored, run in itertools.groupby(row["scored"]):
            end = start + len(list(run))
            if is_scored:
                yield row["ids"][:start], row["ids"][start:end]
            start = end


def faults(tokenizer: Any, chat: Json, rows: list[Json]) -> Iterator[str]:
    runs, answers = list(scored_runs(rows)), answers_of(chat)
    if len(runs) != len(answers):
        yield f"{len(runs)} stretches are scored for {len(answers)} answers"
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    for at, (prompt, answer) in zip(answers, runs, strict=False):
        text = tokenizer.decode(answer)
        expected = renderings(tokenizer, chat, at, True)
        if not any(tokenizer.encode(it, add_special_tokens=False) == prompt for it in expected):
            yield f"message {at + 1} follows another prompt: {tokenizer.decode(prompt)[-200:]!r}"
        # Some templates write the name of a call twice.
        found = [word for word, _ in itertools.groupby(WORD.findall(text))]
        if sorted(found) != sorted(words(chat["messages"][at])):
            yield f"message {at + 1} is scored as {text!r}"
        if answer[-1] not in special or answer[-2] == answer[-1]:
            yield f"message {at + 1} does not end with one end token: {text!r}"
        thought = tokenizer.decode(prompt).rstrip()[-7:] + text
        if "<think>" in thought and thought.count("</think>") != 1:
            yield f"message {at + 1} does not close its thought once: {text!r}"
    shown = " ".join(tokenizer.decode(row["ids"]) for row in rows)
    yield from (f"{word} is in no row" for word in words(chat) if word not in shown)


def is_shown_whole(tokenizer: Any, chat: Json) -> bool:
    """Whether `transformers` shows every part of the chat, in answers that follow their prompts."""
    shown = ""
    for at in answers_of(chat):
        prompts = list(renderings(tokenizer, chat, at, True))
        wholes = renderings(tokenizer, chat, at + 1, False)
        follow = [it for it in wholes if any(it.startswith(prompt) for prompt in prompts)]
        is_closed = any(prompt.rstrip().endswith("</think>") for prompt in prompts)
        if not follow or (is_closed and "<think>" in chat["messages"][at]["content"]):
            return False
        shown += " ".join(follow)
    return all(word in shown for word in words(chat))


def rendered_faults(tokenizer: Any, chat: Json, text: str, rows: list[Json]) -> Iterator[str]:
    """Of a chat that was rendered beforehand, either just the answers are scored, or everything."""
    scored = " ".join(tokenizer.decode(ids) for _, ids in scored_runs(rows))
    answers = words([message for message in chat["messages"] if message["role"] == "assistant"])
    # A call's name also stands among the tools.
    shown = set(WORD.findall(text)).difference(words(chat.get("tools")))
    if shown.intersection(WORD.findall(scored)) not in (shown, shown.intersection(answers)):
        yield f"rendered beforehand, it is scored as {scored!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", help="the example chat_rows")
    parser.add_argument("templates", nargs="*", type=Path, help="default: those of the package trl")
    parser.add_argument("--show", action="store_true", help="print every answer and refusal")
    args = parser.parse_args()
    if not args.templates:
        trl = importlib.util.find_spec("trl")
        if trl is None or trl.origin is None:
            sys.exit("install trl, or name some .jinja files")
        args.templates = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))

    counts: Counter[str] = Counter()
    for template in args.templates:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = make_tokenizer(template.read_text(), folder)
            texts = [
                next(renderings(tokenizer, chat, len(chat["messages"]), False), "")
                for chat in CHATS.values()
            ]
            job = json.dumps({"model": folder, "chats": [*CHATS.values(), *texts]})
            output = json.loads(subprocess.check_output([args.program], input=job, text=True))
        results = zip(CHATS.items(), output, texts, output[len(CHATS) :], strict=False)
        for (name, chat), found, text, of_text in results:
            refusal = found.get("error") or ", ".join(found["refused"])
            if not refusal:
                problems = list(faults(tokenizer, chat, found["rows"]))
            elif "error" in found:
                problems = [f"no part is named: {refusal}"]
            else:
                problems = [f"refused for {refusal}"] if is_shown_whole(tokenizer, chat) else []
            problems += rendered_faults(tokenizer, chat, text, of_text["rows"])
            counts["wrong" if problems else "refused by name" if refusal else "right"] += 1
            for problem in problems:
                print(f"{template.stem}, {name}: {problem}")
            if args.show:
                scored = [tokenizer.decode(ids) for _, ids in scored_runs(found.get("rows", []))]
                print(f"{template.stem}, {name}: {refusal or scored}")
    print(f"{len(args.templates)} templates, {len(CHATS)} chats: {dict(counts)}")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
