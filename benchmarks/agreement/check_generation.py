#!/usr/bin/env python3
"""Checks in f32 that each row of a batch gets the greedy tokens that `transformers` gives it alone.

cargo build --release -p rushlight-models --example probe
check_generation.py target/release/examples/probe
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch

from check_models import INSTRUCT, Checks, checking, load, save_tiny, tf
from model_cases import DECODERS

NEW_TOKENS = 24
ENDS = {"bos_token_id": 0, "eos_token_id": 7}
QUESTIONS = ["What is the capital of France?", "Name three uses of a candle.", "Count to five."]


def check_batch(
    checks: Checks, what: str, folder: Any, model: Callable[[], Any], prompts: list[list[int]]
) -> None:
    """Three rows run at once, so that later ones take the place of those that end."""
    found = checks.ask(folder, prompts=prompts, generate=NEW_TOKENS, batch=3)["replies"]
    expected = []
    for prompt in prompts:
        # Dynamic rotary positions remember the longest text so far, so each row has a new model.
        own, ids = model(), torch.tensor([prompt])
        reply = own.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=NEW_TOKENS
        )[0, len(prompt) :].tolist()
        expected.append(reply[:-1] if reply[-1] == own.generation_config.eos_token_id else reply)
    detail = f"{sum(map(len, expected))} tokens in {len(prompts)} rows"
    checks.report(what, found == expected, detail)


def random_prompts(lengths: list[int]) -> list[list[int]]:
    """Each comes twice, so that they share pages."""
    prompts = [torch.randint(3, 50, [length]).tolist() for length in lengths]
    return [prompt for prompt in prompts for _ in range(2)]


def check_tiny_model(checks: Checks, name: str) -> None:
    folder, prompts = save_tiny(checks, DECODERS[name] | ENDS, True), random_prompts([1, 22, 9, 17])
    check_batch(checks, f"{name}: a batch", folder, functools.partial(load, folder, True), prompts)


def check_long_prompts(checks: Checks) -> None:
    for name in [
        "llama, tied, with padding",
        "mistral",
        "qwen2, one window",
        "gemma4_text",
        "lfm2",
        "qwen3_5_moe_text",
    ]:
        settings = DECODERS[name] | ENDS | {"max_position_embeddings": 8192}
        folder = save_tiny(checks, settings, True)
        prompts = random_prompts([2500, 40, 4200])
        model = functools.partial(load, folder, True)
        check_batch(checks, f"{name}: prompts in pieces", folder, model, prompts)


def check_adapters(checks: Checks) -> None:
    for name in ["llama", "gpt2", "mistral", "qwen2, one window", "qwen3"]:
        base = save_tiny(checks, DECODERS[name] | {"eos_token_id": 7}, True)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        folder = checks.folder()
        peft.get_peft_model(load(base, True), config).save_pretrained(str(folder))
        model = functools.partial(load, folder, True)
        check_batch(checks, f"{name} with LoRA", folder, model, random_prompts([1, 22, 9, 17]))


def check_pretrained(checks: Checks) -> None:
    chats = [[{"role": "user", "content": question}] for question in 2 * QUESTIONS]
    tokenizer, model = tf.AutoTokenizer.from_pretrained(INSTRUCT), load(INSTRUCT, True)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    check_batch(checks, INSTRUCT, INSTRUCT, lambda: model, prompts)


def main() -> None:
    parts = {"long": check_long_prompts, "adapters": check_adapters, "pretrained": check_pretrained}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's; PyTorch uses the CPU")
    parser.add_argument("--only", nargs="*", choices=list(parts), default=list(parts))
    args = parser.parse_args()

    with checking(args.probe, args.device) as checks:
        for part in args.only:
            parts[part](checks)


if __name__ == "__main__":
    main()
