#!/usr/bin/env python3
"""Checks what only models with experts have against `transformers`. check_families.py has the rest.

cargo build --release --bins --example probe
check_experts.py target/release/rushlight target/release/examples/probe [--real]
"""

import argparse
import json
import subprocess
from pathlib import Path

import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import common
from check_families import write_chats, write_tokenizer
from check_generation import QUESTIONS, check_batch
from check_models import Checks, checking, load, logits_of, save_tiny, tf, tiny_rows
from model_cases import DECODERS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def check_mxfp4(checks: Checks) -> None:
    folder, rows = (
        save_tiny(checks, DECODERS["gpt_oss"] | {"intermediate_size": 64}, True),
        tiny_rows(True),
    )
    file, model = folder / "model.safetensors", load(folder, True)
    weights = safetensors.torch.load_file(file)
    for name in [it for it in weights if ".experts." in it and not it.endswith("_bias")]:
        count, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, [count, outputs, inputs // 32, 16], dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    checks.close(
        "MXFP4: logits", 1e-4, checks.ask(folder, rows=rows), {"logits": logits_of(model, rows)}
    )
    answer = checks.ask(folder, rows=rows, lora=4, tune=True)
    merged = logits_of(load(answer["out"] / "model", True), rows)
    checks.close("MXFP4 with LoRA: the merged model", 1e-4, answer, {"logits": merged})


def check_balancing(checks: Checks, name: str, command: list[str]) -> None:
    """Takes three steps on all chats at once, with a weight at which the loss matters."""
    settings = DECODERS[name] | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    base, run = save_tiny(checks, settings, True), checks.folder()
    write_tokenizer(base)
    ids, labels = [], []
    for chat in write_chats(base / "chats.jsonl"):
        turns = [[1 + number % 2, *turn, 0] for number, turn in enumerate(chat)]
        own = torch.tensor([id for turn in turns for id in turn])
        is_scored = [turn[0] == 2 and at > 0 for turn in turns for at in range(len(turn))]
        ids.append(own[:-1])
        labels.append(own.where(torch.tensor(is_scored), common.IGNORED)[1:])
    pad, model, expected = torch.nn.utils.rnn.pad_sequence, load(base, True), []
    mask, targets = (
        pad([torch.ones_like(it) for it in ids], True),
        pad(labels, True, common.IGNORED),
    )
    optimizer = common.adamw(model.parameters(), 1e-3, 0.1)
    for _ in range(3):
        loss = model(pad(ids, True), attention_mask=mask, labels=targets, shift_labels=targets).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    flags = f"--model {base} --data {base}/chats.jsonl --out {run} --steps 3 --batch {len(ids)}"
    flags += " --lr 1e-3 --weight-decay 0.1 --schedule constant --warmup 0 --dtype f32"
    flags += " --no-sample --val-fraction 0"
    subprocess.run([*command, *flags.split()], capture_output=True, check=True)
    lines = (run / "metrics.jsonl").read_text().splitlines()
    gap = max(abs(json.loads(it)["loss"] - loss) for it, loss in zip(lines, expected, strict=True))
    checks.report(f"{name}: 3 steps with the balancing loss", gap < 1e-4, f"{gap:.1e}")


def check_granite(checks: Checks) -> None:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer, model = tf.AutoTokenizer.from_pretrained(GRANITE), load(GRANITE, True)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    check_batch(checks, GRANITE, GRANITE, lambda: model, prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("probe", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's; PyTorch uses the CPU")
    parser.add_argument("--real", action="store_true", help=f"also the replies of {GRANITE}")
    args = parser.parse_args()
    with checking(args.probe, args.device) as checks:
        check_mxfp4(checks)
        for name in ["qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe_text"]:
            check_balancing(checks, name, [args.binary, "train", "--device", args.device])
        if args.real:
            check_granite(checks)


if __name__ == "__main__":
    main()
