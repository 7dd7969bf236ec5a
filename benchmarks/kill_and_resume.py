#!/usr/bin/env python3
"""Checks that a run which is killed at random moments ends exactly as an unbroken one.

It trains twice, shuffled and with dropout: once unbroken, and once killed with SIGKILL and resumed
again and again. Both must end with the same weight bytes and the same metrics.jsonl. It needs only
the standard library. Flags that it does not know go to `rushlight train`.

    kill_and_resume.py --binary target/release/rushlight --device cuda --dtype bf16
"""

import argparse
import hashlib
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

POLL_SECONDS = 0.0005
PATIENCE_SECONDS = 300
STEPS_PER_KILL = 12
SAVE_EVERY = 4
# A fast device takes many steps between the decision to kill and the kill.
SPARE_STEPS = 60


def write_small_model(folder: Path) -> None:
    """The config and tokenizer of a two-layer GPT-2 over ASCII, to be trained from scratch."""
    tokens = [*map(chr, range(33, 127)), "Ġ", "Ċ", "th", "<|endoftext|>"]
    config = {
        "model_type": "gpt2",
        "vocab_size": len(tokens),
        "n_positions": 128,
        "n_embd": 128,
        "n_head": 2,
        "n_layer": 2,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("t h\n")


class Run:
    def __init__(self, command: list[str], out: Path) -> None:
        self.command, self.out = [*command, "--out", str(out)], out
        self.log = out.with_suffix(".log")

    def steps_logged(self) -> int:
        metrics = self.out / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def partial_files(self) -> set[tuple[str, int]]:
        """What is being written, or was when its writer was killed."""
        found = set()
        for path in [*self.out.glob("checkpoints/*.partial"), *self.out.glob(".model.partial")]:
            try:
                found.add((path.name, path.stat().st_mtime_ns))
            except FileNotFoundError:
                continue
        return found

    def attempt(self, kill_when: Callable[[], bool] = lambda: False) -> bool:
        """Starts the command, and returns whether it was killed before it ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self.log.open("w") as log:
            process = subprocess.Popen(self.command, stdout=log, stderr=log)
            try:
                while process.poll() is None:
                    if kill_when():
                        return True
                    if time.monotonic() > deadline:
                        sys.exit(f"the run hangs:\n{self.log.read_text()}")
                    time.sleep(POLL_SECONDS)
            finally:
                process.kill()
                process.wait()
        if process.returncode != 0:
            sys.exit(f"the run ended with status {process.returncode}:\n{self.log.read_text()}")
        return False

    def digest(self, file: str) -> str:
        return hashlib.sha256((self.out / file).read_bytes()).hexdigest()


def kill_once(run: Run, rng: random.Random, step: int, steps: int, start_up: float) -> str | None:
    """Kills the run as it starts, or at `step`, or in the save after it. Says what it was doing."""
    aim = "model" if step == steps else rng.choices(["start", "step", "save"], [1, 2, 2])[0]
    step = max(step, min(run.steps_logged() + 1, steps))
    delay, stale = rng.uniform(0, 0.002), run.partial_files()
    due = time.monotonic() + rng.uniform(0, start_up) if aim == "start" else math.inf

    def is_due() -> bool:
        nonlocal due
        logged = run.steps_logged()
        # A save can be too quick to catch, and the run must keep steps for the later kills.
        waits_for_save = aim in ("save", "model") and logged <= step + 2 * SAVE_EVERY
        if logged >= step and (not waits_for_save or run.partial_files() - stale):
            due = min(due, time.monotonic() + delay)
        return time.monotonic() >= due

    if not run.attempt(is_due):
        return None
    if run.partial_files() - stale:
        return "saving"
    return "training" if "training" in run.log.read_text() else "starting"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default="rushlight")
    parser.add_argument("--model", help="default: a small GPT-2 with random weights")
    parser.add_argument("--data", default=__file__, help="default: this script")
    parser.add_argument("--batch", default="4")
    parser.add_argument("--seq", default="128")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    args, others = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder, steps = Path(temporary), STEPS_PER_KILL * args.kills + SPARE_STEPS
        if args.model is None:
            write_small_model(folder / "small")
            args.model, others = str(folder / "small"), [*others, "--from-scratch"]
        command = [args.binary, "train", "--model", args.model, "--data", args.data, *others]
        command += ["--batch", args.batch, "--seq", args.seq, "--dropout", "0.1", "--no-sample"]
        command += ["--steps", str(steps), "--eval-every", "100"]
        unbroken = Run(command, folder / "unbroken")
        unbroken.attempt()

        # With warm caches, as every later start has them.
        probe, began = Run(command, folder / "probe"), time.monotonic()
        probe.attempt(lambda: probe.steps_logged() > 0)
        start_up = time.monotonic() - began

        broken = Run([*command, "--save-every", str(SAVE_EVERY), "--resume"], folder / "broken")
        rng = random.Random(args.seed)
        moments = sorted(rng.sample(range(1, steps - SPARE_STEPS), args.kills - 1))
        # The last kill aims at the final saves, which may be too quick for the first try.
        moments += [steps] * 5
        phases: Counter[str] = Counter()
        while moments and phases.total() < args.kills:
            phase = kill_once(broken, rng, moments.pop(0), steps, start_up)
            phases.update([phase] if phase else [])
            print(f"{phase or 'ended'} at step {broken.steps_logged()}", file=sys.stderr)
        broken.attempt()

        files = {"same_weights": "model/model.safetensors", "same_metrics": "metrics.jsonl"}
        same = {key: unbroken.digest(file) == broken.digest(file) for key, file in files.items()}
        device = unbroken.log.read_text().splitlines()[0].removeprefix("device: ")
        report = {"device": device, "steps": steps, "kills": phases.total(), "while": phases}
        print(json.dumps(report | same))
        if not all(same.values()):
            both = (
                (run.out / "metrics.jsonl").read_text().splitlines() for run in (unbroken, broken)
            )
            first = next((pair for pair in zip(*both, strict=False) if pair[0] != pair[1]), ())
            sys.exit("\n".join(["the runs differ", *first]))
        if phases.total() < args.kills:
            sys.exit("the run ended before its last kill; use a larger model or batch")


if __name__ == "__main__":
    main()
