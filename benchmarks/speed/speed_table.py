#!/usr/bin/env python3
"""Times `rushlight bench train` and PyTorch in turn, and prints the table of their steps.

speed_table.py target/release/rushlight [--rows gpt2 cpu]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent


class Row(NamedTuple):
    model: str
    work: str
    peer_flags: str = "--mode compile"
    device: str = "cuda"


ROWS = {
    "gpt2": Row("gpt2", "--batch 32 --seq 1024 --dtype bf16", "--mode compile --graph"),
    "small": Row("gpt2", "--batch 4 --seq 256 --dtype bf16", "--mode compile --graph"),
    "smollm2": Row("smollm2-135m", "--batch 32 --seq 1024 --dtype bf16"),
    "llama": Row("llama-1b", "--batch 4 --seq 2048 --dtype bf16"),
    "fp8": Row("llama-1b", "--batch 4 --seq 2048 --dtype fp8"),
    "resnet": Row("resnet50", "--batch 256 --dtype bf16"),
    "vulkan": Row("gpt2", "--batch 4 --seq 512 --dtype f16", "--device cuda --dtype f32", "wgpu"),
    "cpu": Row(
        "gpt2",
        "--batch 4 --seq 256 --dtype f32 --warmup 1 --steps 5",
        "--mode compile --device cpu",
        "cpu",
    ),
}


def measure(command: list[str], caches: Path) -> Any:
    names = ["RUSHLIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]
    environment = os.environ | {name: str(caches / name) for name in names}
    ran = subprocess.run(command, cwd=HERE, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(ran.stdout.splitlines()[-1])


def cold_and_warm(command: list[str]) -> tuple[float, str]:
    """The milliseconds of a step, and the cell that describes both runs."""
    with tempfile.TemporaryDirectory() as caches:
        cold, warm = (measure(command, Path(caches)) for _ in range(2))
    memory = f", {warm['peak_bytes'] / 1e9:.1f} GB" if warm["peak_bytes"] else ""
    first = f"{cold['first_step_s']:.1f} s cold, {warm['first_step_s']:.1f} s warm"
    return warm["step_ms"], f"{warm['step_ms']:.1f} ms{memory}; the first after {first}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()

    print("| Work | Rushlight | PyTorch | Speed |\n|---|---|---|---|", flush=True)
    for row in map(ROWS.__getitem__, args.rows):
        ours = f"bench train --json --model {row.model} --device {row.device} {row.work}"
        their_work = row.work.replace("fp8", "bf16")
        theirs = f"{row.model.replace('gpt2', 'gpt2-tuned')} {their_work} {row.peer_flags}"
        own_ms, own = cold_and_warm([str(args.binary.resolve()), *ours.split()])
        peer_ms, peer = cold_and_warm([sys.executable, "torch_step.py", *theirs.split()])
        work = f"{row.model} on {row.device}, `{row.work}`"
        print(f"| {work} | {own} | {peer} | {peer_ms / own_ms:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
