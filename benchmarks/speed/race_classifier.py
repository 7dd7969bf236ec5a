#!/usr/bin/env python3
"""Races a whole fine-tuning of a classifier on one GPU, and prints a JSON line for each run.

A TOOL is rushlight or trainer, which is that of `transformers`, with any flags after plus signs, as
in `trainer+--compile=default`. Each is timed from outside, as in race.py. All train on every row, for
the same steps, from random weights, and save the model.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml  # type: ignore[import-not-found]
from tokenizers import Tokenizer

from race import watch

DRAW_WEIGHTS = """
import sys, transformers as tf
tf.AutoModelForMaskedLM.from_config(tf.AutoConfig.from_pretrained(sys.argv[1])).save_pretrained(sys.argv[2])
tf.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def count_tokens(data: Path, model: Path) -> int:
    with data.open(newline="", encoding="utf-8-sig") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    encoded = Tokenizer.from_file(str(model / "tokenizer.json")).encode_batch(texts)
    return sum(sum(row.attention_mask) for row in encoded)


def race(args: argparse.Namespace, work: Path) -> None:
    model, out = work / "model", work / "out"
    subprocess.run([sys.executable, "-c", DRAW_WEIGHTS, args.model, model], check=True)
    tokens = args.epochs * count_tokens(args.data, model)
    shared = ["--model", model, "--data", args.data.resolve(), "--out", out]
    shared += ["--label-column", args.label_column, "--epochs", args.epochs, "--batch", args.batch]
    for tool in args.tools:
        name, *flags = tool.split("+")
        if name == "rushlight":
            head = [args.binary.resolve(), "train", "--device", "cuda", "--val-fraction", "0"]
        else:
            head = [sys.executable, Path(__file__).resolve().with_name("race_classifier_peer.py")]
        shutil.rmtree(out, ignore_errors=True)
        result = watch([str(word) for word in [*head, *shared, *flags]], out, tokens, args.limit)
        print(json.dumps({"tool": tool, "tokens": tokens} | result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--model", required=True, help="an encoder's config and tokenizer")
    parser.add_argument("--data", type=Path, required=True, help="a CSV file with a column `text`")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--limit", type=float, default=300, help="seconds for one run")
    parser.add_argument("tools", nargs="+")
    args = parser.parse_args()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as work:
        race(args, Path(work))


if __name__ == "__main__":
    main()
