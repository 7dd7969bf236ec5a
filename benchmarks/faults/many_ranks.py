#!/usr/bin/env python3
"""Checks training on several processes: its losses, its failures, and what overlaps.

It needs only the standard library and the launcher, and everything runs on this machine.

    many_ranks.py --binary target/release/rushlight --launcher mpirun --device cpu
    many_ranks.py --binary target/release/rushlight --launcher torchrun --device cuda --one-gpu

With --one-gpu, NCCL takes each rank for another host and talks over loopback sockets.
"""

import argparse
import array
import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from small_jobs import write_llama, write_small_model

PATIENCE_SECONDS = 180
# Five rows do not split evenly over two or three ranks.
SETTINGS = (
    "--from-scratch --dtype f32 --batch 5 --accumulate 2 --seq 16 --dropout 0 --lr 0.001 "
    "--schedule constant --warmup 0 --val-fraction 0.01 --eval-every 6 --no-sample --resume"
)
LLAMA_1B: dict[str, object] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# The values that are compared at the start, the middle and the end of each tensor.
SAMPLED_VALUES = 4096
OPTIMIZER = "--shard-optimizer"
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce")
ENDLESS = "--steps 1000000 --save-every 4"
# Each rank notes its process id, and keeps its messages apart. torchrun would replace `$$`.
WRAPPER = """rank=${RANK:-$OMPI_COMM_WORLD_RANK}; sh -c 'echo $PPID' >pid$rank
[ -z "$ONE_GPU" ] || export NCCL_HOSTID=rank$rank NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
exec "$@" >>out$rank 2>>log$rank"""


def require(holds: bool, problem: object) -> None:
    if not holds:
        raise RuntimeError(str(problem))


def wait_until(is_met: Callable[[], bool], what: str) -> float:
    """Returns the seconds that it took."""
    start = time.monotonic()
    while not is_met():
        require(time.monotonic() < start + PATIENCE_SECONDS, f"gave up waiting for {what}")
        time.sleep(0.005)
    return time.monotonic() - start


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Job:
    """A folder in which one command after another is launched."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        folder.mkdir()

    def launcher(self, ranks: int, restarts: int) -> list[str]:
        if ranks == 1:
            return ["env", "RANK=0"]
        if self.args.launcher == "mpirun":
            flags = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader"
            return f"mpirun {flags} --mca pml ob1 -n {ranks}".split()
        flags = f"--master-addr 127.0.0.1 --master-port {free_port()} --max-restarts {restarts}"
        return f"torchrun {flags} --nproc-per-node {ranks} --no-python".split()

    @contextmanager
    def start(self, ranks: int, flags: str, restarts: int = 0) -> Iterator[subprocess.Popen[bytes]]:
        device = "cuda:0" if self.args.one_gpu else self.args.device
        command = [self.args.binary.resolve(), *flags.split(), "--device", device]
        # The ids of an earlier launch may belong to other processes by now.
        for stale in self.folder.glob("pid*"):
            stale.unlink()
        environment = os.environ | {"ONE_GPU": "1" if self.args.one_gpu else ""}
        with (self.folder / "launcher").open("ab") as log:
            process = subprocess.Popen(
                [*self.launcher(ranks, restarts), "sh", "-c", WRAPPER, "sh", *command],
                cwd=self.folder,
                env=environment | {"RUSHLIGHT_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield process
        finally:
            if process.poll() is None:
                for rank in range(ranks):
                    with suppress(OSError, ValueError):
                        os.kill(self.pid(rank), signal.SIGKILL)
                process.terminate()
                process.wait(PATIENCE_SECONDS)

    def run(self, ranks: int, flags: str) -> None:
        with self.start(ranks, flags) as process:
            require(process.wait(PATIENCE_SECONDS) == 0, f"{flags} failed")

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def pid(self, rank: int) -> int:
        return int(self.read(f"pid{rank}"))

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.read("run/metrics.jsonl").split("\n")[:-1]]

    def await_steps(self, process: subprocess.Popen[bytes], steps: int) -> None:
        wait_until(lambda: len(self.metrics()) >= steps or process.poll() is not None, "steps")
        require(process.poll() is None, "the job ended early")


def train(flags: str) -> str:
    return f"train --model ../model --data ../data.txt --out run {SETTINGS} {flags}"


def sampled_weights(run: Path) -> list[float]:
    values = array.array("f")
    with (run / "model/model.safetensors").open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        for name in sorted(header.keys() - {"__metadata__"}):
            start, end = (offset // 4 for offset in header[name]["data_offsets"])
            count = min(SAMPLED_VALUES, end - start)
            for first in (start, (start + end - count) // 2, end - count):
                file.seek(8 + length + 4 * first)
                values.fromfile(file, count)
    return list(values)


Result = tuple[list[dict[str, Any]], list[float]]


def result_of(job: Job, *stages: tuple[int, str]) -> Result:
    for ranks, command in stages:
        job.run(ranks, command)
    result = job.metrics(), sampled_weights(job.folder / "run")
    shutil.rmtree(job.folder / "run")
    return result


def difference(found: Result, expected: Result, lr: float) -> str:
    """Adam scales a gradient that is only rounding up to a whole step, so weights go by a mean."""
    loss = max(
        abs(ours.get(key, 0) - theirs.get(key, 0))
        for ours, theirs in zip(found[0], expected[0], strict=True)
        for key in ("loss", "val_loss")
    )
    weights = math.dist(found[1], expected[1]) / math.sqrt(len(found[1]))
    report = f"losses within {loss:.1e}, weights {weights:.1e} apart in the root mean square"
    require(loss < 1e-4 and weights < lr / 50, report)
    return report


def losses(job: Job) -> str:
    """Several ranks, whole and sharded, and checkpoints under another number of ranks."""
    half, whole = train("--steps 6"), train("--steps 12")
    expected = result_of(job, (1, whole))
    runs = {
        "two ranks": [(2, whole)],
        "three with the optimizer sharded, then two": [
            (3, f"{half} --shard-optimizer"),
            (2, whole),
        ],
        "three with the weights sharded, then two": [(3, f"{half} --shard-weights"), (2, whole)],
        "four with the weights sharded, then one": [(4, f"{half} --shard-weights"), (1, whole)],
    }
    return "".join(
        f"\n  {name}: {difference(result_of(job, *stages), expected, 0.001)}"
        for name, stages in runs.items()
    )


def large(job: Job) -> str:
    """All weights of a Llama of 1.2B parameters, sharded over two ranks."""
    if job.args.device != "cuda":
        return "skipped, since it needs CUDA"
    write_llama(job.folder / "llama", LLAMA_1B)
    command = train("--steps 4").replace("../model", "llama").replace("--seq 16", "--seq 128")
    command = command.replace("--lr 0.001", "--lr 0.0001").replace(" --accumulate 2", "")
    expected = result_of(job, (1, command))
    report = difference(result_of(job, (2, f"{command} --shard-weights")), expected, 0.0001)
    speeds = [line for line in job.read("out0").splitlines() if line.startswith("Steady speed")]
    plans = [line for line in job.read("log0").splitlines() if line.startswith("memory")]
    return "\n  ".join([report, *plans, *speeds])


def lose_rank(job: Job, how: signal.Signals, interrupts: bool = False) -> str:
    """Rank 0 must end in time, name what it waited for, and leave a checkpoint that resumes."""
    timeout = 600 if interrupts else job.args.timeout
    with job.start(2, train(f"{ENDLESS} --timeout {timeout} {job.args.sharding}")) as process:
        job.await_steps(process, 10)
        survivor = job.pid(0)
        os.kill(job.pid(1), how)
        if interrupts:
            time.sleep(0.5)
            os.kill(survivor, signal.SIGTERM)
        seconds = wait_until(lambda: not is_running(survivor), "rank 0 to exit")
        # torchrun would give a frozen rank half a minute.
        with suppress(ProcessLookupError):
            os.kill(job.pid(1), signal.SIGKILL)
        require(process.wait(PATIENCE_SECONDS) != 0, "the launcher reported success")
    # mpirun may kill the survivor of a dead rank between its warning and its error.
    is_hurried = how == signal.SIGKILL and job.args.launcher == "mpirun"
    starts = ("error: rank 0", "warning: rank 0") if is_hurried else "error: rank 0"
    errors = [line for line in job.read("log0").splitlines() if line.startswith(starts)]
    require(bool(errors) and "rank 1" in errors[-1], "rank 0 did not name rank 1")
    require(seconds < job.args.timeout, f"rank 0 took {seconds:.1f} s")
    require("saved step" not in job.read("log0"), "rank 0 saved without rank 1")
    job.run(1, train(f"--steps {len(job.metrics()) + 2}"))
    require("resuming after step" in job.read("log0"), "no checkpoint was resumed from")
    return f"rank 0 exited after {seconds:.1f} s with `{errors[-1]}`"


def require_unbroken_bytes(job: Job) -> None:
    for name in ("model/model.safetensors", "metrics.jsonl"):
        ours, theirs = ((job.folder / run / name).read_bytes() for run in ("run", "unbroken"))
        require(ours == theirs, f"{name} differs")


def kills(job: Job) -> str:
    """Each of several sharded jobs loses a random rank, every other one during a save."""
    steps, rng, during_saves = job.args.steps, random.Random(0), 0
    flags = train(f"--steps {steps} --save-every 2 --keep 1 --shard-weights")
    flags = flags.replace("--dropout 0", "--dropout 0.1")
    job.run(3, flags)
    (job.folder / "run").rename(job.folder / "unbroken")

    def is_saving() -> bool:
        """Whether there are shares that do not count yet."""
        folders = job.folder.glob("run/checkpoints/*.shares-*")
        return any(not folder.with_suffix(".safetensors").exists() for folder in folders)

    for number in range(job.args.kills):
        with job.start(3, flags) as process:
            job.await_steps(process, rng.randint(1, steps // 2))
            victim = job.pid(rng.randrange(3))
            while number % 2 == 0 and not is_saving() and process.poll() is None:
                pass
            time.sleep(rng.random() * (0.002 if number % 2 == 0 else 0.02))
            os.kill(victim, signal.SIGKILL)
            require(process.wait(PATIENCE_SECONDS) != 0, "the launcher reported success")
        during_saves += is_saving()
        job.run(3, flags)
        require_unbroken_bytes(job)
        shutil.rmtree(job.folder / "run")
    require(during_saves > 0, "no kill fell into a save")
    return f"{job.args.kills} gave the same bytes, and {during_saves} of them cut a save short"


def restart(job: Job) -> str:
    """A job that loses a rank must end with the bytes of one that does not."""
    flags = train(f"--steps {job.args.steps} --save-every 4 {job.args.sharding or OPTIMIZER}")
    flags = flags.replace("--dropout 0", "--dropout 0.1")
    job.run(2, flags)
    (job.folder / "run").rename(job.folder / "unbroken")
    with job.start(2, flags, restarts=1) as process:
        job.await_steps(process, 10)
        os.kill(job.pid(1), signal.SIGKILL)
        status = process.wait(PATIENCE_SECONDS)
    if job.args.launcher == "mpirun":
        job.run(2, flags)
    else:
        require(status == 0, "torchrun did not finish the job")
    resumed = [line for line in job.read("log0").splitlines() if line.startswith("resuming")]
    require(len(resumed) == 1, "the job did not resume")
    require_unbroken_bytes(job)
    return f"the same weights and metrics, {resumed[0]} of {job.args.steps}"


def pipeline(job: Job) -> str:
    sizes = [(1024, 16, 2.0), (128, 512, 1.0)]
    for tensors, kib, _ in sizes:
        job.run(2, f"bench pipeline --tensors {tensors} --kib {kib} --json")
    reports = [json.loads(line) for line in job.read("out0").splitlines() if line.startswith("{")]
    for report, (_, _, least) in zip(reports, sizes, strict=True):
        require(report["transport"] != "NCCL" or report["speedup"] >= least, reports)
    return "; ".join(map(json.dumps, reports))


def trace(job: Job) -> str:
    """Only NCCL can overlap. The model is large, so that the GPU is slower than the host."""
    if job.args.device != "cuda":
        return "skipped, since it needs CUDA"
    write_llama(job.folder / "llama", LLAMA_1B | {"num_hidden_layers": 4, "vocab_size": 8192})
    (job.folder / "long.txt").write_text((job.folder / "../data.txt").read_text() * 2)
    flags = f"--from-scratch --batch 32 --seq 512 --steps 5 --val-fraction 0 {job.args.sharding}"
    job.run(2, f"train --model llama --data long.txt --out run {flags} --no-sample --profile t")
    if job.args.trace:
        job.args.trace.write_text(job.read("t"))
    events = [event for event in json.loads(job.read("t"))["traceEvents"] if event["ph"] == "X"]
    steps = [event for event in events if event["args"].get("pass") in ("forward", "backward")]
    kernels = [event for event in steps if not event["name"].startswith(COLLECTIVES)]
    reports = []
    for kind in COLLECTIVES[:2] if job.args.sharding else COLLECTIVES[2:]:
        traffic = [event for event in events if event["name"].startswith(f"{kind} [")]
        shared = [
            sum(
                max(0, min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]))
                for b in kernels
            )
            for a in traffic
        ]
        count = sum(microseconds > 0 for microseconds in shared)
        covered = sum(shared) / sum(event["dur"] for event in kernels)
        reports.append(f"{count} of {len(traffic)} {kind}s overlap {covered:.0%} of the kernels")
        require(2 * count > len(traffic), reports)
    return "; ".join(reports)


CHECKS: dict[str, Callable[[Job], str]] = {
    "losses": losses,
    "kill": lambda job: lose_rank(job, signal.SIGKILL),
    "freeze": lambda job: lose_rank(job, signal.SIGSTOP),
    "interrupt": lambda job: lose_rank(job, signal.SIGSTOP, interrupts=True),
    "restart": restart,
    "kills": kills,
    "large": large,
    "pipeline": pipeline,
    "trace": trace,
}
MEASUREMENTS = ("large", "pipeline", "trace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--launcher", choices=["mpirun", "torchrun"], required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--one-gpu", action="store_true", help="let all ranks share cuda:0")
    parser.add_argument("--timeout", type=int, default=10, help="the ranks' --timeout")
    parser.add_argument("--steps", type=int, default=40, help="the length of the restarted job")
    parser.add_argument("--kills", type=int, default=30, help="how many jobs `kills` breaks")
    parser.add_argument(
        "--shard-weights",
        dest="sharding",
        action="store_const",
        const="--shard-weights",
        default="",
        help="also in the checks of lost ranks and in the trace",
    )
    parser.add_argument("--jobs", type=int, default=1, help="checks at a time, but measurements")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--trace", type=Path, help="where to keep the trace")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_small_model(folder / "model")
        (folder / "data.txt").write_text(" ".join(str(n * n) for n in range(8000)))

        def passes(name: str) -> bool:
            job, start = Job(args, folder / name), time.monotonic()
            try:
                report = CHECKS[name](job)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                logs = "\n".join(job.read(log)[-1200:] for log in ("log0", "log1", "launcher"))
                print(f"{name} FAILED: {error}\n{logs}", flush=True)
                return False
            print(f"{name} ({time.monotonic() - start:.0f} s): {report}", flush=True)
            return True

        with ThreadPoolExecutor(args.jobs) as pool:
            passed = list(pool.map(passes, (n for n in args.checks if n not in MEASUREMENTS)))
        passed += [passes(name) for name in args.checks if name in MEASUREMENTS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
