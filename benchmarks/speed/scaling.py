#!/usr/bin/env python3
"""Measures how the time and memory of `train` grow with the data and with the number of steps.

It needs Linux, and pandas with pyarrow and xlsxwriter. Memory is the process's own, without the
mapped token cache, which the system takes back when it is short.

    scaling.py target/release/rushlight --tokenizer FOLDER --text book.txt
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd  # type: ignore[import-not-found, import-untyped, unused-ignore]

POLL_SECONDS = 0.02
MEGABYTES = [10, 100]
STEPS = [1_000, 10_000]


def write_models(folder: Path, tokenizer: Path) -> None:
    """A GPT-2 and a BERT so narrow that a step costs little beside the trainer's own work."""
    gpt2 = json.loads((tokenizer / "config.json").read_text())
    gpt2 |= {"n_positions": 1024, "n_embd": 8, "n_head": 1, "n_layer": 1}
    bert = {"model_type": "bert", "vocab_size": gpt2["vocab_size"], "hidden_size": 8}
    bert |= {"num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    for name, config in [("decoder", gpt2), ("encoder", bert)]:
        (folder / name).mkdir()
        shutil.copy(tokenizer / "tokenizer.json", folder / name)
        (folder / name / "config.json").write_text(json.dumps(config))


def draw_texts(lines: list[str], megabytes: int) -> list[str]:
    rng = random.Random(0)
    texts, left = [], megabytes * 10**6
    while left > 0:
        texts.append("\n".join(rng.choices(lines, k=10)))
        left -= len(texts[-1])
    return texts


def table(texts: list[str]) -> pd.DataFrame:
    """Each text's first line is a prompt, and the rest is its response."""
    return pd.DataFrame([text.split("\n", 1) for text in texts], columns=["prompt", "response"])


def write_chats(path: Path, texts: list[str]) -> None:
    with path.open("w") as file:
        for text in texts:
            turns = zip(["user", "assistant"] * 2, text.split("\n", 3), strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)


def write_archive(path: Path, texts: list[str]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for first in range(0, len(texts), 10):
            archive.writestr(f"{first}.txt", "\n".join(texts[first : first + 10]))


def write_conll(path: Path, texts: list[str]) -> None:
    with path.open("w") as file:
        for text in texts:
            file.writelines(
                f"{word} {'B-PER' if word.isupper() else 'O'}\n" for word in text.split()
            )
            print(file=file)


WRITERS: dict[str, Callable[[Path, list[str]], object]] = {
    "text.txt": lambda path, texts: path.write_text("\n".join(texts)),
    "documents.zip": write_archive,
    "rows.csv": lambda path, texts: table(texts).to_csv(path, index=False),
    "rows.csv.gz": lambda path, texts: table(texts).to_csv(path, index=False),
    "rows.jsonl": lambda path, texts: table(texts).to_json(path, orient="records", lines=True),
    "array.json": lambda path, texts: table(texts).to_json(path, orient="records"),
    "columns.json": lambda path, texts: table(texts).to_json(path, orient="columns"),
    "rows.parquet": lambda path, texts: table(texts).to_parquet(path),
    "rows.xlsx": lambda path, texts: table(texts).to_excel(path, index=False),
    "chats.jsonl": write_chats,
    "words.conll": write_conll,
}


def own_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def measure(binary: Path, folder: Path, data: Path, steps: int) -> str:
    """The seconds and the peak memory of a run that starts with an empty cache."""
    model = folder / ("encoder" if data.suffix == ".conll" else "decoder")
    command = [str(binary), "train", "--model", str(model), "--data", str(data)]
    command += ["--from-scratch", "--device", "cpu", "--batch", "1"]
    command += ["--seq", "64" if data.suffix in (".txt", ".zip") else "512"]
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
        write_models(folder, arguments.tokenizer)
        texts = {megabytes: draw_texts(lines, megabytes) for megabytes in MEGABYTES}
        for file_name, write in WRITERS.items():
            data = folder / file_name
            for megabytes in MEGABYTES:
                write(data, texts[megabytes])
                cost = measure(arguments.binary, folder, data, 1)
                print(f"{megabytes} MB of text as {file_name}: {cost}", flush=True)
            data.unlink()
        for steps in STEPS:
            cost = measure(arguments.binary, folder, arguments.text, steps)
            print(f"{steps} steps: {cost}", flush=True)


if __name__ == "__main__":
    main()
