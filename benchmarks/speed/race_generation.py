#!/usr/bin/env python3
"""Races greedy generation in bf16 on one GPU, and prints a JSON line for each run.

A job is MODEL:WORK:TOOL[,TOOL...]. Each of GSM8K's questions gets 256 new tokens from random weights. The WORK `one`
takes the first five, one after another, and `all` takes all together. A TOOL is rushlight, or a
form of `transformers` in race_generation_peer.py, with any flags after plus signs.

Each tool is timed after a first run, which compiles. Loading is not timed, but reading the prompts
is. The peers compile side by side, and then take turns.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import jinja2
from tokenizers import Tokenizer

from race import MODELS, make_model

NEW_TOKENS = 256
ALONE = 5
# Rushlight's default.
BATCH = 256
H100_BYTES_PER_SECOND = 3.35e12


@dataclass
class Run:
    job: str
    tool: str
    model: Path
    is_alone: bool
    flags: list[str]


def write_prompts(gsm8k: Path, tokenizer: Path, work: Path) -> list[int]:
    """Writes them as chats and as ids, and returns their lengths."""
    questions = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
    chats = [[{"role": "user", "content": question}] for question in questions]
    template = jinja2.Template((tokenizer / "chat_template.jinja").read_text())
    texts = [template.render(messages=chat, add_generation_prompt=True) for chat in chats]
    encoded = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode_batch(texts)
    for name, count in [("one", ALONE), ("all", len(chats))]:
        lines = [json.dumps({"messages": chat}) + "\n" for chat in chats[:count]]
        (work / f"{name}.jsonl").write_text("".join(lines))
        (work / f"{name}.json").write_text(json.dumps([row.ids for row in encoded[:count]]))
    return [len(row.ids) for row in encoded]


def predict(binary: Path, run: Run, new_tokens: int) -> list[tuple[float, int]]:
    """The time from the command's start to each of its lines, and that line's tokens."""
    data = run.model.with_name("one.jsonl" if run.is_alone else "all.jsonl")
    command = [binary, "predict", "--device", "cuda", "--model", run.model, "--data", data]
    command += ["--max-tokens", str(new_tokens), *run.flags]
    command += ["--batch", "1"] if run.is_alone else []
    start = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.monotonic() - start, line) for line in process.stdout or []]
    if process.returncode:
        raise RuntimeError(f"rushlight failed in {run.job}")
    return [(seconds, len(json.loads(line)["tokens"])) for seconds, line in lines]


def time_rushlight(binary: Path, run: Run) -> dict[str, float]:
    first = predict(binary, run, NEW_TOKENS)
    lines = predict(binary, run, NEW_TOKENS)
    if run.is_alone:
        start, timed = lines[0][0], lines[1:]
    else:
        # Without new tokens, the command only loads.
        start, timed = predict(binary, run, 0)[-1][0], lines
    return {
        "tokens": sum(tokens for _, tokens in timed),
        "seconds": lines[-1][0] - start,
        "first_run_seconds": first[-1][0],
        "whole_run_seconds": lines[-1][0],
    }


def weight_bytes(run: Run) -> int:
    """What a step reads of the weights: all but an embedding that is not also the head."""
    config = json.loads((run.model / "config.json").read_text())
    unread = 0 if config["tie_word_embeddings"] else config["vocab_size"] * config["hidden_size"]
    return sum(file.stat().st_size for file in run.model.glob("*.safetensors")) - 2 * int(unread)


def cache_bytes(run: Run, lengths: list[int]) -> float:
    """What a new token reads of the cache, on average."""
    config = json.loads((run.model / "config.json").read_text())
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    lengths = lengths[1:ALONE] if run.is_alone else lengths
    of_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * size
    return float(of_token * (sum(lengths) / len(lengths) + NEW_TOKENS / 2))


def bandwidth_share(run: Run, result: dict[str, float], lengths: list[int]) -> float:
    """Of the bytes that Rushlight's decoding steps must read, over the whole time."""
    steps = result["tokens"] if run.is_alone else math.ceil(len(lengths) / BATCH) * NEW_TOKENS
    read = steps * weight_bytes(run) + result["tokens"] * cache_bytes(run, lengths)
    return read / result["seconds"] / H100_BYTES_PER_SECOND


def report(run: Run, result: dict[str, float], lengths: list[int]) -> None:
    if "tokens" in result:
        result["tokens_per_second"] = result["tokens"] / result["seconds"]
    if run.tool == "rushlight":
        result["share_of_h100_bandwidth"] = bandwidth_share(run, result, lengths)
    rounded = {key: round(value, 2) for key, value in result.items()}
    print(json.dumps({"job": run.job, "tool": run.tool} | rounded), flush=True)


def start_peer(run: Run, limit: float) -> "subprocess.Popen[str]":
    script = Path(__file__).resolve().with_name("race_generation_peer.py")
    prompts = run.model.with_name("one.json" if run.is_alone else "all.json")
    command = ["timeout", limit, sys.executable, script, run.tool.split("+")[0], run.model, prompts]
    command += ["--new-tokens", NEW_TOKENS, *(["--alone"] if run.is_alone else []), *run.flags]
    pipe = subprocess.PIPE
    return subprocess.Popen([str(word) for word in command], stdin=pipe, stdout=pipe, text=True)


def race(args: argparse.Namespace, work: Path) -> None:
    lengths, runs = write_prompts(args.gsm8k, args.tokenizer, work), []
    for job in args.jobs:
        name, kind, tools = job.split(":", 2)
        if name not in MODELS or kind not in ["one", "all"]:
            sys.exit(f"{job}: choose a model of {list(MODELS)}, and `one` or `all`")
        model = make_model(name, args.tokenizer, work)
        for tool in tools.split(","):
            runs.append(Run(f"{name}:{kind}", tool, model, kind == "one", tool.split("+")[1:]))
    for run in runs:
        if run.tool.startswith("rushlight"):
            report(run, time_rushlight(args.binary.resolve(), run), lengths)
    with contextlib.ExitStack() as stack:
        others = [run for run in runs if not run.tool.startswith("rushlight")]
        peers = [stack.enter_context(start_peer(run, args.limit)) for run in others]
        warmed = [peer.stdout.readline() if peer.stdout else "" for peer in peers]
        for run, peer, first in zip(others, peers, warmed, strict=True):
            timed = peer.communicate("\n")[0]
            report(run, json.loads(first) | json.loads(timed) if timed else {"failed": 1}, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--gsm8k", type=Path, required=True, help="its test set, as JSON Lines")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder, with a template")
    parser.add_argument("--work", type=Path, help="keeps the models between runs")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each peer")
    parser.add_argument("jobs", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        work.mkdir(exist_ok=True)
        race(args, work)


if __name__ == "__main__":
    main()
