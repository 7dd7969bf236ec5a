#!/usr/bin/env python3
"""Checks that a run which is killed at random moments ends exactly as an unbroken one.

It trains twice, shuffled and with dropout: once unbroken, and once killed with SIGKILL and resumed
again and again. Both must end with the same weight bytes and the same metrics.jsonl. It needs only
the standard library. Flags that it does not know go to `rushlight train`.

    kill_and_resume.py --binary target/release/rushlight --device cuda --dtype bf16
    kill_and_resume.py --binary target/release/rushlight --jobs all --kills 1000
"""

import argparse
import glob
import hashlib
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from small_jobs import JOBS, write_all

POLL_SECONDS = 0.0005
PATIENCE_SECONDS = 300
STEPS_PER_KILL = 12
SAVE_EVERY = 4
# A fast device takes many steps between the decision to kill and the kill.
SPARE_STEPS = 60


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
        for pattern in ("checkpoints/*.partial", "checkpoints/*/*.partial", ".model.partial"):
            for name in glob.glob(pattern, root_dir=self.out):
                with suppress(FileNotFoundError):
                    found.add((name, (self.out / name).stat().st_mtime_ns))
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


def check(command: list[str], folder: Path, kills: int, seed: int) -> dict[str, object]:
    """Exits if the run that is killed so often differs from the unbroken one."""
    folder.mkdir()
    steps = STEPS_PER_KILL * kills + SPARE_STEPS
    command = [*command, "--steps", str(steps), "--eval-every", "100"]
    unbroken = Run(command, folder / "unbroken")
    unbroken.attempt()

    # With warm caches, as every later start has them.
    probe, began = Run(command, folder / "probe"), time.monotonic()
    probe.attempt(lambda: probe.steps_logged() > 0)
    start_up = time.monotonic() - began

    broken = Run([*command, "--save-every", str(SAVE_EVERY), "--resume"], folder / "broken")
    rng = random.Random(seed)
    moments = sorted(rng.sample(range(1, steps - SPARE_STEPS), kills - 1))
    # The last kill aims at the final saves, which may be too quick for the first try.
    moments += [steps] * 5
    phases: Counter[str] = Counter()
    while moments and phases.total() < kills:
        phase = kill_once(broken, rng, moments.pop(0), steps, start_up)
        if phase:
            phases[phase] += 1
        print(f"{phase or 'ended'} at step {broken.steps_logged()}", file=sys.stderr)
    broken.attempt()

    files = {"same_weights": "model/model.safetensors", "same_metrics": "metrics.jsonl"}
    same = {key: unbroken.digest(file) == broken.digest(file) for key, file in files.items()}
    if not all(same.values()):
        both = ((run.out / "metrics.jsonl").read_text().splitlines() for run in (unbroken, broken))
        first = next((pair for pair in zip(*both, strict=False) if pair[0] != pair[1]), ())
        sys.exit("\n".join([f"the runs of {folder.name} differ: {same}", *first]))
    if phases.total() < kills:
        sys.exit(f"{folder.name} ended before its last kill; use a larger model or batch")
    device = unbroken.log.read_text().splitlines()[0].removeprefix("device: ")
    return {"device": device, "steps": steps, "kills": phases.total(), "while": phases, **same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default="rushlight")
    parser.add_argument("--jobs", nargs="+", choices=["all", *JOBS], default=["text"])
    parser.add_argument("--model", help="in place of the job's small model and its flags")
    parser.add_argument("--data", help="in place of the job's made-up rows")
    parser.add_argument("--batch", default="4")
    parser.add_argument("--seq", default="128")
    parser.add_argument("--kills", type=int, default=50, help="spread over the jobs")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    args, others = parser.parse_known_args()
    binary = str(Path(shutil.which(args.binary) or args.binary).resolve())
    names = list(JOBS) if "all" in args.jobs else args.jobs

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_all(binary, folder)
        for name in names:
            flags = [] if args.model else JOBS[name].flags.format(folder=folder).split()
            command = [binary, "train", "--model", args.model or str(folder / JOBS[name].model)]
            command += ["--data", args.data or str(folder / f"{name}.jsonl"), *flags, *others]
            command += ["--batch", args.batch, "--seq", args.seq, "--dropout", "0.1", "--no-sample"]
            kills = math.ceil(args.kills / len(names))
            report = check(command, folder / f"job-{name}", kills, args.seed)
            print(json.dumps({"job": name} | report), flush=True)


if __name__ == "__main__":
    main()
