#!/usr/bin/env python3
"""Fine-tunes an encoder on a CSV table in PyTorch, as `rushlight train` does, and prints JSON.

torch_classify.py --model sentence-transformers/all-MiniLM-L6-v2 --data train.csv \\
    --val-data test.csv --label-column category --warmup 93 --schedule linear --weight-decay 0

Each batch is padded to its longest row. `--stop-after N` times only the run's first steps.
"""

import argparse
import csv
import json
import math
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
import transformers
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "agreement"))
import common

Example = tuple[str, str]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face folder or a hub id")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 CSV file")
    parser.add_argument("--val-data", type=Path, help="another, to measure the accuracy on")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stop-after", type=int, metavar="N", help="steps to take at most")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--schedule", choices=["cosine", "linear"], default="cosine")
    parser.add_argument("--warmup", type=int, help="default: 5%% of the steps")
    parser.add_argument("--weight-decay", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    common.add_device_flags(parser)
    return parser.parse_args()


def read_table(path: Path, args: argparse.Namespace) -> list[Example]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [(row[args.text_column], row[args.label_column]) for row in csv.DictReader(file)]


class Classifier:
    def __init__(self, args: argparse.Namespace, labels: list[str]) -> None:
        self.args = args
        self.classes = {label: index for index, label in enumerate(labels)}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, num_labels=len(labels), dtype=torch.float32
        ).to(args.device)

    def logits_and_classes(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        texts = [text for text, _ in examples]
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with common.autocast(self.args):
            logits = self.model(**inputs.to(self.args.device)).logits.float()
        classes = [self.classes[label] for _, label in examples]
        return logits, torch.tensor(classes, device=self.args.device)

    def accuracy(self, examples: list[Example]) -> float:
        self.model.eval()
        correct = 0
        with torch.no_grad():
            for start in range(0, len(examples), self.args.batch):
                logits, classes = self.logits_and_classes(examples[start : start + self.args.batch])
                correct += int((logits.argmax(1) == classes).sum())
        return correct / len(examples)


def shuffled_batches(examples: list[Example], args: argparse.Namespace) -> Iterator[list[Example]]:
    for _ in range(args.epochs):
        for rows in torch.split(torch.randperm(len(examples)), args.batch):
            yield [examples[row] for row in rows.tolist()]


def main() -> None:
    args = parse_flags()
    torch.manual_seed(args.seed)
    examples = read_table(args.data, args)
    classifier = Classifier(args, sorted({label for _, label in examples}))
    model = classifier.model.train()
    steps = args.epochs * math.ceil(len(examples) / args.batch)
    optimizer = common.adamw(model.parameters(), args.lr, args.weight_decay)
    warmup = steps // 20 if args.warmup is None else args.warmup
    schedule = transformers.get_scheduler(args.schedule, optimizer, warmup, steps)

    taken, last, started = 0, torch.zeros(()), time.perf_counter()
    for batch in islice(shuffled_batches(examples, args), args.stop_after):
        last = torch.nn.functional.cross_entropy(*classifier.logits_and_classes(batch))
        torch.autograd.backward(last)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        taken += 1
    loss = last.item()
    seconds = time.perf_counter() - started

    report = {
        "peer": f"torch {torch.__version__} eager",
        "model": args.model,
        "steps": taken,
        "train_s": round(seconds, 1),
        "step_ms": round(1e3 * seconds / max(taken, 1), 1),
        "loss": round(loss, 4),
    }
    if args.val_data:
        report["accuracy"] = round(classifier.accuracy(read_table(args.val_data, args)), 4)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
