#!/usr/bin/env python3
"""Checks a tiny random model of each family of language models against `transformers` and `peft`.

cargo build --release --bins --example probe
check_families.py target/release/rushlight target/release/examples/probe [--only 'gemma*']

The families are the entries of DECODERS in model_cases.py.
"""

import argparse
import json
import subprocess
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch

import common
from check_generation import check_tiny_model
from check_models import (
    Checks,
    auto_class,
    check_adapter,
    check_architecture,
    check_untrained_rows,
    checking,
    load,
    logits_of,
    save_tiny,
    tiny_rows,
)
from model_cases import DECODERS

STEPS, BATCH, RATE = 3, 3, 1e-3
WORDS = ["</s>", "<user>", "<assistant>", *(f"w{id}" for id in range(3, 50))]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
Turns = list[list[int]]


def write_tokenizer(folder: Path) -> None:
    vocabulary = {word: id for id, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w3"}
    tokenizer: dict[str, Any] = {
        "version": "1.0",
        "model": model,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {id: {"content": word, "special": True} | flags for id, word in enumerate(WORDS[:3])}
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE, "added_tokens_decoder": added}
    tokenizer["added_tokens"] = [{"id": id} | token for id, token in added.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_chats(path: Path) -> list[Turns]:
    """Each has two or four turns of one to seven words."""
    chats: list[Turns] = []
    while len(chats) < STEPS * BATCH:
        lengths = torch.randint(1, 8, [2 + 2 * (len(chats) % 2)]).tolist()
        chats.append([torch.randint(3, 50, [length]).tolist() for length in lengths])
    with path.open("w") as file:
        for chat in chats:
            texts = [" ".join(WORDS[id] for id in turn) for turn in chat]
            turns = zip(2 * ["user", "assistant"], texts, strict=False)
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)
    return chats


def train(model: Any, chats: list[Turns]) -> list[float]:
    optimizer, losses = common.adamw(model.parameters(), RATE, 0.1), []
    for start in range(0, len(chats), BATCH):
        logits, targets = [], []
        for chat in chats[start : start + BATCH]:
            ids, labels = [], []
            for number, turn in enumerate(chat):
                ids += [1 + number % 2, *turn, 0]
                answer = [*turn, 0] if number % 2 else (len(turn) + 1) * [common.IGNORED]
                labels += [common.IGNORED, *answer]
            logits.append(logits_of(model, [ids[:-1]]))
            targets += labels[1:]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(targets))
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_steps(checks: Checks, name: str, command: list[str], has_lora: bool) -> None:
    """Trains through the command, and has `transformers` load what that saves."""
    what = f"{name}: {STEPS} steps{' of LoRA' if has_lora else ''}"
    start = base = save_tiny(checks, DECODERS[name], True)
    write_tokenizer(base)
    theirs, run, data = load(base, True), checks.folder(), base / "chats.jsonl"
    if has_lora:
        start = checks.ask(base, rows=[[3, 4]], lora=4, tune=True)["out"] / "adapter"
        theirs = peft.PeftModel.from_pretrained(theirs, start, is_trainable=True).eval()
    expected = train(theirs, write_chats(data))
    flags = f"--steps {STEPS} --batch {BATCH} --lr {RATE} --weight-decay 0.1 --schedule constant"
    flags += " --warmup 0 --dropout 0 --dtype f32 --no-shuffle --no-sample --val-fraction 0"
    flags += " --lora 4" if has_lora else ""
    paths = ["--model", str(start), "--data", str(data), "--out", str(run)]
    done = subprocess.run([*command, *paths, *flags.split()], capture_output=True, check=False)
    if done.returncode:
        return checks.report(what, False, done.stderr.decode())
    lines = (run / "metrics.jsonl").read_text().splitlines()
    gap = max(abs(json.loads(it)["loss"] - loss) for it, loss in zip(lines, expected, strict=True))
    checks.report(f"{what}: losses", gap < 1e-4, f"{gap:.1e}")

    auto = auto_class(base, True)
    saved, problems = auto.from_pretrained(run / "model", output_loading_info=True)
    rows = tiny_rows(True)
    gap = (logits_of(saved, rows) - logits_of(theirs, rows)).abs().max().item()
    before, after = (
        safetensors.torch.load_file(it / "model.safetensors") for it in [base, run / "model"]
    )
    towers = [
        it
        for it in before
        if "text_config" in saved.config and "language_model" not in it and "lm_head" not in it
    ]
    is_whole = before.keys() == after.keys() and all(before[it].equal(after[it]) for it in towers)
    is_sound = is_whole and not any(problems.values()) and gap < 1e-3
    return checks.report(f"{what}: the saved model", is_sound, f"{gap:.1e}, {len(towers)} carried")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("probe", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's; PyTorch uses the CPU")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of names")
    args = parser.parse_args()
    with checking(args.probe, args.device) as checks:
        for name in DECODERS:
            if not any(fnmatch(name, pattern) for pattern in args.only):
                continue
            check_architecture(checks, name)
            check_tiny_model(checks, name)
            # The rest is the same for a family's other entries.
            if "," not in name:
                check_adapter(checks, name)
                for choice in [False, True]:
                    check_untrained_rows(checks, name, is_tied=choice)
                    check_steps(
                        checks, name, [args.binary, "train", "--device", args.device], choice
                    )


if __name__ == "__main__":
    main()
