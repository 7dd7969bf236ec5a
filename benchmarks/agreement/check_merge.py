#!/usr/bin/env python3
"""Measures how much of a LoRA run's gain its merged model keeps, and how likely it is to stop.

check_merge.py RUN HELD_OUT.jsonl

Each row holds a prompt and then its response. All models are computed in f32 by `transformers`,
so that they differ only in their weights.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

# These build their classes at run time, where a type checker cannot follow.
tf: Any = transformers


def load(folder: str | Path) -> Any:
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def measure(model: Any, rows: list[tuple[list[int], list[int]]]) -> tuple[float, float]:
    """The mean loss of the answers' tokens, and the mean chance of each answer's last token."""
    losses = []
    for prompt, answer in rows:
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")
        )
    stops = torch.stack([row[-1] for row in losses]).neg().exp()
    return torch.cat(losses).mean().item(), stops.mean().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    tf.logging.disable_progress_bar()
    adapter, merged = args.run / "adapter", args.run / "model"

    tokenizer = tf.AutoTokenizer.from_pretrained(merged)
    stop_ids = tf.GenerationConfig.from_pretrained(merged).eos_token_id
    stop = stop_ids[0] if isinstance(stop_ids, list) else stop_ids
    rows = []
    for line in args.data.read_text().splitlines():
        question, answer = json.loads(line).values()
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rows.append((prompt, [*tokenizer.encode(answer, add_special_tokens=False), stop]))

    base = load(
        json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    )
    results = {"base": measure(base, rows)}
    tuned = peft.PeftModel.from_pretrained(base, adapter)
    results["adapter"] = measure(tuned, rows)
    results["merged"] = measure(load(merged), rows)
    nearest = tuned.merge_and_unload()
    for parameter in nearest.parameters():
        parameter.copy_(parameter.bfloat16())
    results["nearest in bf16"] = measure(nearest, rows)

    start, gain = results["base"][0], results["base"][0] - results["adapter"][0]
    for name, (loss, chance) in results.items():
        print(f"{name:16} loss {loss:.4f}  gain {(start - loss) / gain:6.1%}  stops {chance:.3f}")


if __name__ == "__main__":
    main()
