#!/usr/bin/env python3
"""Times LoRA on rows of one length, and on rows of many lengths with as many tokens in all."""

import argparse
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

ROWS = 64
MEAN_WORDS = 96


def uneven_lengths() -> list[int]:
    rng = random.Random(0)
    shares = [rng.lognormvariate(0.0, 0.9) for _ in range(ROWS)]
    lengths = [max(2, round(share * ROWS * MEAN_WORDS / sum(shares))) for share in shares]
    lengths[lengths.index(max(lengths))] += ROWS * MEAN_WORDS - sum(lengths)
    return lengths


def tokens_per_second(lengths: list[int], args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "rows.jsonl"), Path(folder, "run")
        rows = [
            {"prompt": " the" * (length // 2), "completion": " sea" * (length - length // 2)}
            for length in lengths
        ]
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = [
            "--task",
            "completion",
            "--lora",
            "8",
            "--batch",
            "4",
            "--val-fraction",
            "0",
            "--no-sample",
        ]
        paths = ["--model", args.model, "--data", str(data), "--out", str(out)]
        command = [args.binary, "train", "--device", args.device, *paths, *flags]
        summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    speed = re.search(r"Steady speed: ([\d,]+)", summary)
    assert speed, summary
    return int(speed[1].replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    lengths = uneven_lengths()
    even, uneven = (tokens_per_second(it, args) for it in ([MEAN_WORDS] * ROWS, lengths))
    print(f"rows of {MEAN_WORDS} words: {even} tokens/s")
    print(f"rows of {min(lengths)} to {max(lengths)} words: {uneven} tokens/s")
    print(f"uneven rows take {even / uneven:.2f} times as long")


if __name__ == "__main__":
    main()
