#!/usr/bin/env python3
"""Writes the data of the runs in docs/reference/agreement.md into the working folder.

write_tuning_data.py BANKING77_TRAIN.csv GSM8K_TEST.jsonl
"""

import argparse
import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path


def write(name: str, rows: Iterable[object]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("gsm8k", type=Path)
    args = parser.parse_args()
    rng = random.Random(0)

    with args.banking77.open(newline="") as file:
        _, *queries = csv.reader(file)
    intents = sorted({intent for _, intent in queries})
    pairs = [
        {
            "prompt": f"What does this customer want? {text}",
            "chosen": intent.replace("_", " "),
            "rejected": rng.choice([it for it in intents if it != intent]).replace("_", " "),
        }
        for text, intent in rng.sample(queries, 1000)
    ]
    write("pairs.jsonl", pairs)
    judged = (
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ["chosen", "rejected"]
    )
    write("judged.jsonl", judged)

    write("problems.jsonl", map(json.loads, args.gsm8k.read_text().splitlines()[:400]))

    terms = rng.sample([(a, b) for a in range(10, 100) for b in range(10, 100)], 800)
    write("sums.jsonl", ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in terms))


if __name__ == "__main__":
    main()
