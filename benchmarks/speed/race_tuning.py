#!/usr/bin/env python3
"""Races DPO and GRPO with LoRA 16 on one GPU, and prints a JSON line for each run.

A job is MODEL:TASK:STEPS:TOOL[,TOOL...], from random weights. A TOOL is rushlight, unsloth or trl,
with any flags after plus signs, as in `trl+--no-recompute`.

dpo   Steps of 8 pairs. A prompt is up to three solved problems of GSM8K and one more, and the
      answers are its solution and that of another problem.
grpo  Steps of 8 questions with 8 answers each, of 256 tokens, since random weights do not stop.
      An answer's reward is the number of its vowels.

Runs are timed from outside as in race.py, from their first step to their last. Rushlight scores
its reference before the first step, and that time is added.
"""

import argparse
import json
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

from race import count_tokens, main, make_model, watch

BATCH, GENERATIONS, MAX_TOKENS = 8, 8, 256
GRADER = """
import json, sys
for line in sys.stdin:
    print(sum(letter in "aeiou" for letter in json.loads(line)["completion"]), flush=True)
"""

Turns = list[dict[str, str]]


def row(task: str, problems: list[dict[str, str]], rng: random.Random) -> dict[str, Turns]:
    def turn(role: str, content: str) -> Turns:
        return [{"role": role, "content": content}]

    asked, other, *solved = rng.sample(problems, 2 + rng.randrange(4))
    if task == "grpo":
        return {"prompt": turn("user", asked["question"])}
    turns = [turn("user", it["question"]) + turn("assistant", it["answer"]) for it in solved]
    return {
        "prompt": [*(it for pair in turns for it in pair), *turn("user", asked["question"])],
        "chosen": turn("assistant", asked["answer"]),
        "rejected": turn("assistant", other["answer"]),
    }


def race(job: str, args: argparse.Namespace, work: Path) -> None:
    model, task, steps, tools = job.split(":")
    folder, data, out = make_model(model, args.tokenizer, work), work / "rows.jsonl", work / "out"
    problems, rng = list(map(json.loads, args.gsm8k.read_text().splitlines())), random.Random(0)
    rows = [row(task, problems, rng) for _ in range(BATCH * int(steps))]
    data.write_text("".join(json.dumps(it) + "\n" for it in rows))
    shared = ["--model", folder, "--data", data, "--out", out, "--task", task]
    shared += ["--batch", BATCH, "--lora", 16]
    if task == "grpo":
        shared += ["--generations", GENERATIONS, "--max-tokens", MAX_TOKENS]
        tokens = len(rows) * GENERATIONS * MAX_TOKENS
    else:
        chats = [it["prompt"] + it[side] for it in rows for side in ["chosen", "rejected"]]
        tokens = count_tokens(chats, args.tokenizer, sys.maxsize)
    for tool in tools.split(","):
        name, *flags = tool.split("+")
        head = [sys.executable, Path(__file__).resolve().with_name("race_tuning_peer.py"), name]
        if name == "rushlight":
            head = [args.binary, "train", "--device", "cuda", "--val-fraction", "0", "--no-sample"]
            if task == "grpo":
                head += ["--grader-command", shlex.join([sys.executable, "-c", GRADER])]
        shutil.rmtree(out, ignore_errors=True)
        result = watch([str(word) for word in [*head, *shared, *flags]], out, tokens, args.limit)
        if name == "rushlight" and "failed" not in result:
            result |= own_figures(out, tokens, float(str(result["tokens_per_s"])))
        named = {"job": job.rsplit(":", 1)[0], "tool": tool, "tokens": tokens}
        print(json.dumps(named | result), flush=True)


def own_figures(out: Path, tokens: int, speed: float) -> dict[str, object]:
    if found := re.search(r"reference scored .* in (\S+) s", out.with_name("log").read_text()):
        seconds = float(found[1])
        with_reference = round(tokens / (tokens / speed + seconds))
        return {"reference_s": seconds, "with_reference_tokens_per_s": with_reference}
    steady = json.loads((out / "summary.json").read_text())["speed"]
    return {"writing_share": round(steady["writing_ms"] / steady["step_ms"], 2)}


if __name__ == "__main__":
    main(race, __doc__)
