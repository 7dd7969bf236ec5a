#!/usr/bin/env python3
"""Prints what `rushlight eval --json` should print, computed by `transformers`.

torch_eval.py --model run/model --data other.txt
"""

import argparse
import json
import math

import torch

import common


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_text_flags(parser)
    args = parser.parse_args()

    model = common.load_model(args).eval()
    ids, labels = common.read_windows(args)
    batches = zip(torch.split(ids, args.batch), torch.split(labels, args.batch), strict=True)
    with torch.no_grad():
        total = sum(common.summed_loss(model, *batch, args).item() for batch in batches)
    tokens = common.count_scored(labels)
    loss = total / tokens
    print(json.dumps({"loss": loss, "perplexity": math.exp(loss), "tokens": tokens}))


if __name__ == "__main__":
    main()
