#!/usr/bin/env python3
"""Races whole fine-tuning jobs on one GPU, and prints a JSON line for each run.

A job is MODEL:DATA:BATCH:RANK:TOOL[,TOOL...]: one epoch on chats made of GSM8K's problems, from
random weights. RANK 0 trains all weights. A TOOL is rushlight, unsloth, trl or liger, with any
flags after plus signs, as in `unsloth+--no-recompute`.

Each tool is a process of its own, timed from outside by the lines of its metrics.jsonl. Tokens
exclude padding, and memory is what the driver counts.
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pynvml  # type: ignore[import-not-found]
from tokenizers import Tokenizer

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
GEMMA = {
    "vocab_size": 262144,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
MODELS: dict[str, dict[str, object]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "head_dim": 128,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "llama-1b": LLAMA
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "llama-8b": LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
    },
    "gemma3-1b": GEMMA
    | {
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
    },
    "gemma4-e2b": GEMMA
    | {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_attention_heads": 8,
        "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]),
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b-12": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
}
# It runs apart, so that this process holds none of the GPU's memory.
DRAW_WEIGHTS = """
import json, sys, torch, transformers as tf
config = tf.AutoConfig.for_model(
    **json.loads(sys.argv[1]), max_position_embeddings=32768, bos_token_id=1, eos_token_id=2)
torch.set_default_device("cuda")
tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[2])
"""
POLL_SECONDS = 0.02
# Asking the driver more often could hold up the job's launches.
MEMORY_POLL_SECONDS = 0.5


@dataclass
class Data:
    rows: int
    seq: int
    problems_in_a_chat: Callable[[random.Random], int]


DATA = {
    "short": Data(1280, 1024, lambda _: 1),
    "mixed": Data(480, 4096, lambda rng: min(16, math.ceil(rng.lognormvariate(1.0, 0.9)))),
    "long": Data(12, 32768, lambda rng: rng.randint(120, 160)),
}


def make_model(name: str, tokenizer: Path, work: Path) -> Path:
    folder = work / name
    if not folder.exists():
        partial = work / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-c", DRAW_WEIGHTS, json.dumps(MODELS[name]), str(partial)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        shutil.copytree(tokenizer, partial, dirs_exist_ok=True)
        partial.rename(folder)
    return folder


def write_chats(data: Data, gsm8k: Path, tokenizer: Path, path: Path) -> int:
    """Returns how many tokens they have."""
    rng = random.Random(0)
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    chats = [
        [
            {"role": role, "content": problem[field]}
            for problem in rng.sample(problems, data.problems_in_a_chat(rng))
            for role, field in [("user", "question"), ("assistant", "answer")]
        ]
        for _ in range(data.rows)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return count_tokens(chats, tokenizer, data.seq)


def count_tokens(chats: list[list[dict[str, str]]], tokenizer: Path, seq: int) -> int:
    template = jinja2.Template((tokenizer / "chat_template.jinja").read_text())
    texts = [template.render(messages=chat) for chat in chats]
    encoded = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode_batch(texts)
    return sum(min(seq, len(row.ids)) for row in encoded)


def watch(command: list[str], out: Path, tokens: int, limit: float) -> dict[str, object]:
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = peak = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    metrics, log = out / "metrics.jsonl", out.with_name("log")
    step_ends: list[float] = []
    start = asked = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=out.parent, stdout=output, stderr=output)
    while process.poll() is None:
        time.sleep(POLL_SECONDS)
        if time.monotonic() - asked >= MEMORY_POLL_SECONDS:
            peak, asked = max(peak, pynvml.nvmlDeviceGetMemoryInfo(gpu).used), time.monotonic()
        steps = metrics.read_text().count("\n") if metrics.exists() else 0
        step_ends += [time.monotonic() - start] * (steps - len(step_ends))
        if time.monotonic() - start > limit:
            process.kill()
    result: dict[str, object] = {
        "wall_s": round(time.monotonic() - start, 1),
        "peak_gb": round((peak - idle) / 1e9, 1),
        "steps": len(step_ends),
    }
    if process.returncode or len(step_ends) < 4:
        return result | {"failed": log.read_text()[-1200:]}

    def speed_after(step: int) -> int:
        share = (len(step_ends) - 1 - step) / len(step_ends)
        return round(tokens * share / (step_ends[-1] - step_ends[step]))

    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    return result | {
        "first_step_s": round(step_ends[0], 1),
        "tokens_per_s": speed_after(0),
        "second_half_tokens_per_s": speed_after(len(step_ends) // 2),
        "loss": [round(losses[0], 2), round(losses[-1], 2)],
    }


def race(job: str, args: argparse.Namespace, work: Path) -> None:
    model, data, batch, rank, tools = job.split(":")
    folder, chats, out = make_model(model, args.tokenizer, work), work / "chats.jsonl", work / "out"
    tokens = write_chats(DATA[data], args.gsm8k, args.tokenizer, chats)
    shared = ["--model", folder, "--data", chats, "--out", out, "--batch", batch]
    shared += ["--seq", str(DATA[data].seq), *(["--lora", rank] if int(rank) else [])]
    for tool in tools.split(","):
        name, *flags = tool.split("+")
        if name == "rushlight":
            head = [args.binary, "train", "--val-fraction", "0", "--no-sample"]
            if not any(flag.startswith("--device") for flag in flags):
                head += ["--device", "cuda"]
        else:
            head = [sys.executable, Path(__file__).resolve().with_name("race_peer.py"), name]
        shutil.rmtree(out, ignore_errors=True)
        result = watch([str(word) for word in [*head, *shared, *flags]], out, tokens, args.limit)
        named = {"job": job.rsplit(":", 1)[0], "tool": tool, "tokens": tokens}
        print(json.dumps(named | result), flush=True)


def main(race: Callable[[str, argparse.Namespace, Path], None], about: str | None) -> None:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--binary", type=path, required=True)
    parser.add_argument(
        "--tokenizer", type=path, required=True, help="SmolLM2-135M-Instruct's, as a folder"
    )
    parser.add_argument("--gsm8k", type=path, required=True, help="its test set, as JSON lines")
    parser.add_argument("--work", type=path, help="keeps the random models for the next race")
    parser.add_argument("--limit", type=float, default=300, help="seconds for one run")
    parser.add_argument("jobs", nargs="+")
    args = parser.parse_args()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as temporary:
        work = args.work or Path(temporary)
        work.mkdir(parents=True, exist_ok=True)
        for job in args.jobs:
            race(job, args, work)


if __name__ == "__main__":
    main(race, __doc__)
