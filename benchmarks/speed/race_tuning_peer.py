#!/usr/bin/env python3
"""One epoch of DPO or GRPO in TRL or Unsloth, without vLLM. See race_tuning.py."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from race_peer import TARGETS, libraries, metrics_writer, peer_settings, unsloth_model


def vowels(completions: list[Any], **_: Any) -> list[float]:
    return [sum(letter in "aeiou" for letter in turns[0]["content"]) for turns in completions]


def trl_model(args: argparse.Namespace) -> tuple[Any, Any]:
    torch, tf, peft = libraries("torch", "transformers", "peft")
    base = tf.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, device_map="cuda"
    )
    lora = peft.LoraConfig(
        r=args.lora, lora_alpha=2 * args.lora, target_modules=TARGETS, task_type="CAUSAL_LM"
    )
    return base, lora


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["unsloth", "trl"])
    for name in ["--model", "--data", "--out", "--task"]:
        parser.add_argument(name, required=True)
    for name in ["--batch", "--lora", "--generations", "--max-tokens"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--no-recompute", action="store_true", help="faster, in more memory")
    parser.add_argument("--liger", action="store_true", help="TRL with Liger's kernels")
    parser.set_defaults(seq=4096, bits=16)
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")

    more: dict[str, Any] = {}
    if args.tool == "unsloth":
        model, tokenizer = unsloth_model(args)
    else:
        model, more["peft_config"] = trl_model(args)
        tokenizer = libraries("transformers")[0].AutoTokenizer.from_pretrained(args.model)
    datasets, trl = libraries("datasets", "trl")
    settings = peer_settings(args) | {"learning_rate": 1e-5, "use_liger_kernel": args.liger}
    if args.task == "dpo":
        kind, config = trl.DPOTrainer, trl.DPOConfig(max_length=args.seq, **settings)
    else:
        # A step's answers are written at once, and trained on in two halves.
        answers = args.batch * args.generations
        settings |= {"per_device_train_batch_size": answers // 2, "gradient_accumulation_steps": 2}
        kind, more["reward_funcs"] = trl.GRPOTrainer, vowels
        config = trl.GRPOConfig(
            num_generations=args.generations,
            max_completion_length=args.max_tokens,
            beta=0.0,
            **settings,
        )
    rows = datasets.Dataset.from_list(
        list(map(json.loads, Path(args.data).read_text().splitlines()))
    )
    trainer = kind(model, args=config, train_dataset=rows, processing_class=tokenizer, **more)
    trainer.add_callback(metrics_writer(Path(args.out) / "metrics.jsonl"))
    trainer.train()


if __name__ == "__main__":
    main()
