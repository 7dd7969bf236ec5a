#!/usr/bin/env python3
"""Compares the losses in two metrics.jsonl files: step by step, and the mean of the last 20.

compare_metrics.py run/metrics.jsonl peer/metrics.jsonl
"""

import argparse
import json
import math
from pathlib import Path
from statistics import fmean

LAST = 20


def losses(path: Path) -> list[float]:
    values = (json.loads(line)["loss"] for line in path.read_text().splitlines())
    return [math.inf if value is None else value for value in values]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path)
    parser.add_argument("reference", type=Path)
    args = parser.parse_args()
    ours, reference = losses(args.ours), losses(args.reference)
    if not ours or len(ours) != len(reference):
        parser.error(f"the files hold {len(ours)} and {len(reference)} steps")

    differences = [a - b for a, b in zip(ours, reference, strict=True)]
    print(" step      ours reference difference")
    for index, difference in enumerate(differences):
        print(f"{index + 1:5} {ours[index]:9.5f} {reference[index]:9.5f} {difference:+10.2e}")
    print(f"largest difference: {max(map(abs, differences)):.2e}")
    mean, expected = fmean(ours[-LAST:]), fmean(reference[-LAST:])
    count = min(LAST, len(ours))
    print(
        f"mean of the last {count}: {mean:.5f} against {expected:.5f} ({mean / expected - 1:+.3%})"
    )


if __name__ == "__main__":
    main()
