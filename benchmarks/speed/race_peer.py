#!/usr/bin/env python3
"""One epoch on chats in Unsloth, TRL, or TRL with Liger, scored on the answers. See race.py."""

import argparse
import importlib
import json
import os
from pathlib import Path
from typing import Any

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# SmolLM2's template, with the marks by which TRL finds the answers.
MARKED_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)


def libraries(*names: str) -> list[Any]:
    """Imported late and in this order, since Unsloth patches those that come after it."""
    return [importlib.import_module(name) for name in names]


def model_type(args: argparse.Namespace) -> str:
    return str(json.loads(Path(args.model, "config.json").read_text())["model_type"])


def targets(args: argparse.Namespace) -> list[str]:
    """Rushlight's. Unsloth takes the last three of the usual ones for the experts too."""
    is_linear = model_type(args).startswith("qwen3_5")
    return TARGETS + (["in_proj_qkv", "in_proj_z", "out_proj"] if is_linear else [])


def unsloth_model(args: argparse.Namespace) -> tuple[Any, Any]:
    [unsloth] = libraries("unsloth")
    recompute = False if args.no_recompute else "unsloth"
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        args.model,
        max_seq_length=args.seq,
        load_in_4bit=args.bits == 4,
        full_finetuning=not args.lora,
        use_gradient_checkpointing=recompute,
    )
    if args.lora:
        model = unsloth.FastLanguageModel.get_peft_model(
            model,
            r=args.lora,
            lora_alpha=2 * args.lora,
            target_modules=targets(args),
            use_gradient_checkpointing=recompute,
        )
    return model, tokenizer


def unsloth_trainer(args: argparse.Namespace, rows: list[Any], settings: dict[str, Any]) -> Any:
    model, tokenizer = unsloth_model(args)
    templates, datasets, trl = libraries("unsloth.chat_templates", "datasets", "trl")
    texts = [tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows]
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        args=trl.SFTConfig(dataset_text_field="text", dataset_num_proc=1, **settings),
    )
    marks = ["<|im_start|>user\n", "<|im_start|>assistant\n"]
    return templates.train_on_responses_only(trainer, *marks)


def trl_trainer(args: argparse.Namespace, rows: list[Any], settings: dict[str, Any]) -> Any:
    torch, tf, datasets, peft, trl = libraries("torch", "transformers", "datasets", "peft", "trl")
    tokenizer = tf.AutoTokenizer.from_pretrained(args.model)
    tokenizer.chat_template = MARKED_TEMPLATE
    adapted = {"target_modules": targets(args)}
    if model_type(args) == "qwen3_moe":
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        adapted = {"target_modules": TARGETS[:4], "target_parameters": experts}
    lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, **adapted)
    return trl.SFTTrainer(
        model=tf.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.bfloat16, device_map="cuda"
        ),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=lora if args.lora else None,
        args=trl.SFTConfig(
            assistant_only_loss=True, use_liger_kernel=args.tool == "liger", **settings
        ),
    )


def peer_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "output_dir": args.out,
        "per_device_train_batch_size": args.batch,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "bf16": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": not args.no_recompute,
    }


def metrics_writer(path: Path) -> Any:
    def on_log(_args: Any, state: Any, _control: Any, logs: Any = None, **_: Any) -> None:
        if logs and "loss" in logs:
            line = json.dumps({"step": state.global_step, "loss": float(logs["loss"])})
            with path.open("a") as file:
                print(line, file=file)

    callback = libraries("transformers")[0].TrainerCallback()
    callback.on_log = on_log
    return callback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["unsloth", "trl", "liger"])
    for name in ["--model", "--data", "--out"]:
        parser.add_argument(name, required=True)
    for name, default in [("--batch", 8), ("--seq", 1024), ("--lora", 0), ("--bits", 16)]:
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--no-recompute", action="store_true", help="faster, in more memory")
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")

    rows = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
    rate = 2e-4 if args.lora else 1e-4
    settings = peer_settings(args) | {"max_length": args.seq, "learning_rate": rate}
    trainer = (unsloth_trainer if args.tool == "unsloth" else trl_trainer)(args, rows, settings)
    trainer.add_callback(metrics_writer(Path(args.out) / "metrics.jsonl"))
    trainer.train()
    trainer.save_model(args.out)


if __name__ == "__main__":
    main()
