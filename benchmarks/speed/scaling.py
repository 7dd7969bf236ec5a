#!/usr/bin/env python3
"""Measures how the time and memory of `train` grow with the data and with the number of steps.

It needs Linux and only the standard library. Memory is the process's own, without the mapped token
cache, which the system takes back when it is short.

    scaling.py target/release/rushlight --tokenizer FOLDER --text book.txt
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

POLL_SECONDS = 0.02
MEGABYTES = [10, 100]
STEPS = [1_000, 10_000]


def write_model(folder: Path, tokenizer: Path) -> None:
    """A GPT-2 so narrow that a step costs little beside the trainer's own work."""
    folder.mkdir()
    shutil.copy(tokenizer / "tokenizer.json", folder)
    shape = {"n_positions": 64, "n_embd": 8, "n_head": 1, "n_layer": 1}
    config = json.loads((tokenizer / "config.json").read_text()) | shape
    (folder / "config.json").write_text(json.dumps(config))


def write_data(path: Path, lines: list[str], megabytes: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        if path.suffix == ".csv":
            table.writerow(["text"])
        while file.tell() < megabytes * 10**6:
            prompt, response = ("\n".join(rng.choices(lines, k=count)) for count in (1, 10))
            if path.suffix == ".csv":
                table.writerow([response])
            elif path.suffix == ".jsonl":
                print(json.dumps({"prompt": prompt, "response": response}), file=file)
            else:
                print(response, file=file)


def own_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def measure(binary: Path, folder: Path, data: Path, steps: int) -> str:
    """The seconds and the peak memory of a run that starts with an empty cache."""
    command = [str(binary), "train", "--model", str(folder / "model"), "--data", str(data)]
    command += ["--from-scratch", "--device", "cpu", "--batch", "1", "--seq", "64"]
    command += ["--val-fraction", "0", "--steps", str(steps)]
    with tempfile.TemporaryDirectory(dir=folder) as run, (folder / "log").open("w") as log:
        environment = os.environ | {"RUSHLIGHT_CACHE": f"{run}/cache"}
        began, peak = time.monotonic(), 0.0
        process = subprocess.Popen(
            [*command, "--out", f"{run}/out"], stdout=log, stderr=log, env=environment
        )
        while process.poll() is None:
            peak = max(peak, own_megabytes(process.pid))
            time.sleep(POLL_SECONDS)
        seconds = time.monotonic() - began
    if process.returncode != 0:
        sys.exit((folder / "log").read_text())
    return f"{seconds:.1f} s, {peak:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="the folder of a GPT-2")
    parser.add_argument("--text", type=Path, required=True, help="its lines are drawn at random")
    arguments = parser.parse_args()
    lines = [line for line in arguments.text.read_text().splitlines() if line.strip()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", arguments.tokenizer)
        for data in [folder / f"data.{extension}" for extension in ("txt", "csv", "jsonl")]:
            for megabytes in MEGABYTES:
                write_data(data, lines, megabytes)
                cost = measure(arguments.binary, folder, data, 1)
                print(f"{megabytes} MB of {data.suffix}: {cost}", flush=True)
        for steps in STEPS:
            cost = measure(arguments.binary, folder, arguments.text, steps)
            print(f"{steps} steps: {cost}", flush=True)


if __name__ == "__main__":
    main()
