#!/usr/bin/env python3
"""The forms of `transformers` generation that race_generation.py times.

It prints a line after a first run, waits for a line, and then prints one about a timed run.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

# It builds its classes at run time, where a type checker cannot follow.
tf: Any = transformers

FORMS = {
    "eager": "generate, with its default cache",
    "compiled": "generate with a static cache, which compiles a step into a CUDA graph",
    "continuous": "generate_batch, with its paged cache",
}


def generate(model: Any, prompts: list[list[int]], width: int, form: str, new_tokens: int) -> int:
    """Returns the number of new tokens."""
    settings: dict[str, Any] = {"do_sample": False, "max_new_tokens": new_tokens, "pad_token_id": 0}
    if form == "continuous":
        config = tf.GenerationConfig(**settings, eos_token_id=-1)
        outputs = model.generate_batch(prompts, config, persistent_manager=True)
        return sum(len(output.generated_tokens) for output in outputs.values())
    if form == "compiled":
        settings["cache_implementation"] = "static"
    else:
        width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    given, seen = (torch.tensor(rows, device=model.device) for rows in [ids, mask])
    return int(model.generate(given, attention_mask=seen, **settings)[:, width:].cpu().numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=list(FORMS), help=str(FORMS))
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="a JSON list of lists of ids")
    parser.add_argument("--new-tokens", type=int, required=True)
    parser.add_argument("--alone", action="store_true", help="one at a time, but for the first")
    parser.add_argument("--batches", type=int, default=1, help="of prompts of similar length")
    args = parser.parse_args()

    start = time.monotonic()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tf.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, device_map=device
    )
    model.generation_config.eos_token_id = None
    prompts = json.loads(args.prompts.read_text())
    width = max(map(len, prompts))
    if args.alone:
        first, batches = prompts[:1], [[prompt] for prompt in prompts[1:]]
    else:
        # Equal sizes spare a second compilation, and the repeated prompts count as work.
        prompts = sorted(prompts + prompts[: -len(prompts) % args.batches], key=len)
        size = len(prompts) // args.batches
        batches = [prompts[at : at + size] for at in range(0, len(prompts), size)]
        first = batches[-1]

    # A static cache's size is part of what is compiled. The other forms need only a few steps.
    generate(model, first, width, args.form, args.new_tokens if args.form == "compiled" else 4)
    torch.cuda.empty_cache()
    print(json.dumps({"first_run_seconds": time.monotonic() - start}), flush=True)
    sys.stdin.readline()
    start = time.monotonic()
    tokens = sum(generate(model, batch, width, args.form, args.new_tokens) for batch in batches)
    print(json.dumps({"tokens": tokens, "seconds": time.monotonic() - start}), flush=True)


if __name__ == "__main__":
    main()
