#!/usr/bin/env python3
"""Repeats a run of `rushlight train --no-shuffle --val-fraction 0` in `transformers`.

It takes the same flags, and writes OUT/metrics.jsonl for compare_metrics.py. Give both sides
`--dropout 0`, since their random numbers differ. For LoRA, start both from one adapter's folder.

    torch_train.py --model openai-community/gpt2 --data book.txt --out peer --steps 200 --dropout 0
"""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from transformers import get_scheduler

import common


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_text_flags(parser)
    parser.add_argument("--out", type=Path, required=True)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int)
    length.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--schedule", choices=["cosine", "linear", "constant"], default="cosine")
    parser.add_argument("--warmup", type=int, help="default: a twentieth of the steps")
    parser.add_argument("--weight-decay", type=float, default=0.01)
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--dropout", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-shuffle", action="store_true", help="always so")
    parser.add_argument("--val-fraction", type=float, choices=[0], help="always 0")
    return parser.parse_args()


def main() -> None:
    args = parse_flags()
    torch.random.manual_seed(args.seed)
    model = common.load_model(args, args.dropout).train()
    ids, labels = common.read_windows(args)
    rows = args.batch * args.accumulate
    epoch = list(zip(torch.split(ids, rows), torch.split(labels, rows), strict=True))
    steps = args.steps or args.epochs * len(epoch)
    optimizer = common.adamw(model.parameters(), args.lr, args.weight_decay)
    schedule = get_scheduler(
        "constant_with_warmup" if args.schedule == "constant" else args.schedule,
        optimizer,
        num_warmup_steps=steps // 20 if args.warmup is None else args.warmup,
        num_training_steps=steps,
    )

    scaler = GradScaler(args.device, enabled=common.dtype_name(args) == "f16")
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "metrics.jsonl").open("x") as metrics:
        for step in range(steps):
            ids, labels = epoch[step % len(epoch)]
            scored, loss = common.count_scored(labels), 0.0
            for start in range(0, len(ids), args.batch):
                batch = slice(start, start + args.batch)
                part = common.summed_loss(model, ids[batch], labels[batch], args) / scored
                torch.autograd.backward(scaler.scale(part))
                loss += part.item()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf).item()
            line = {
                "step": step + 1,
                "loss": loss,
                "lr": schedule.get_last_lr()[0],
                "grad_norm": norm if math.isfinite(norm) else None,
            }
            print(json.dumps(line), file=metrics, flush=True)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()


if __name__ == "__main__":
    main()
