"""Check Rushlight's ops and their gradients against PyTorch on random shapes, strides and dtypes.

    cargo build -p rushlight --example op_runner
    python benchmarks/agreement/compare_ops.py target/debug/examples/op_runner [--device cpu] [--cases 20]

PyTorch computes each case twice: in its own dtypes for the dtypes of the results, and in f64 on the
same inputs for their values. The exit status is 1 if any case differs.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import op_cases_nn  # noqa: F401 (it adds to OPS)
from op_cases import OPS
from op_inputs import Case

# The error allowed, as a share of the size of a result's largest element or of 1.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
# Where terms cancel, a case may instead be off by this many times PyTorch's own rounding error.
ILL_CONDITIONED = 3
NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int64": "i64", "int32": "i32"}


@dataclass
class Expected:
    label: str
    tolerance: float
    values: list[Tensor]
    dtypes: list[str]
    # What PyTorch gives in the case's own dtypes.
    rounded: list[Tensor]
    is_ill_conditioned: bool = False


def evaluate(op: str, case: Case) -> list[Tensor]:
    """The results, then each float input's gradient of their sum under uneven weights."""
    result = OPS[op](case)
    results = [result] if isinstance(result, Tensor) else list(result)
    weighted = [
        (part * (torch.arange(part.numel()) * 7 % 11 / 4 - 1.25).reshape(part.shape)).sum()
        for part in results
        if part.requires_grad
    ]
    if weighted:
        torch.autograd.backward(weighted)
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in case.leaves]
    return [tensor.detach() for tensor in results + gradients]


def prepare(op: str, seed: str, prefix: Path) -> tuple[dict[str, Any], Expected]:
    """Writes a case's inputs, and returns its description and what it should give."""
    case = Case(seed, exact=True)
    values = evaluate(op, case)
    rounded = evaluate(op, Case(seed, exact=False))
    dtypes = [str(x.dtype).removeprefix("torch.") for x in rounded]
    if "loss" in op or "entropy" in op or op == "kl_div":
        dtypes[0] = "float32"
    inputs = []
    for position, (stored, view) in enumerate(case.inputs):
        path, is_bf16 = Path(f"{prefix}-input-{position}.npy"), stored.dtype == torch.bfloat16
        array = (stored.float() if is_bf16 else stored).numpy()
        np.save(path, array.copy(order="F") if case.random.random() < 0.3 else array)
        inputs.append({"file": path.name, "is_bf16": is_bf16, **view})
    label = f"{seed} of {case.dtype} {[view['shape'] for view in inputs]} with {case.settings}"
    names = [NAMES.get(dtype, dtype) for dtype in dtypes]
    expected = Expected(label, TOLERANCES.get(case.dtype, 0), values, names, rounded)
    return {"op": op, "inputs": inputs, "settings": case.settings}, expected


def difference(expected: Expected, reported: str, prefix: Path) -> str | None:
    if reported.split() != expected.dtypes:
        return f"it gave {reported}, not {' '.join(expected.dtypes)}"
    for position, wanted in enumerate(expected.values):
        actual = torch.from_numpy(np.load(f"{prefix}-result-{position}.npy")).to(wanted.dtype)
        if actual.shape != wanted.shape:
            return f"result {position} is {list(actual.shape)}, not {list(wanted.shape)}"
        allowed = 0.0
        if wanted.is_floating_point() and wanted.numel():
            allowed = expected.tolerance * max(1.0, wanted.nan_to_num(0, 0, 0).abs().max().item())
        if torch.allclose(actual, wanted, rtol=0, atol=allowed, equal_nan=True):
            continue
        error, own = (
            (found.double() - wanted.double()).abs().max().item()
            for found in (actual, expected.rounded[position])
        )
        if not (allowed and math.isfinite(own) and error <= ILL_CONDITIONED * own):
            return f"result {position} is off by {error:.3g} (PyTorch {own:.3g}), not {allowed:.3g}"
        expected.is_ill_conditioned = True
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runner", type=Path, help="the built example op_runner")
    parser.add_argument("--device", default="cpu", help="Rushlight's device")
    parser.add_argument("--cases", type=int, default=20, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS), metavar="OP")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seeds = [(op, f"{op} {args.seed}.{case}") for op in args.ops for case in range(args.cases)]
        cases = [prepare(op, seed, folder / str(at)) for at, (op, seed) in enumerate(seeds)]
        (folder / "cases.json").write_text(json.dumps([description for description, _ in cases]))
        lines = subprocess.check_output([args.runner, folder, args.device], text=True).splitlines()
        failures = 0
        for at, ((_, expected), line) in enumerate(zip(cases, lines, strict=True)):
            if found := difference(expected, line, folder / str(at)):
                failures += 1
                print(f"{expected.label}: {found}")
    loose = sum(expected.is_ill_conditioned for _, expected in cases)
    print(
        f"{len(cases)} cases of {len(args.ops)} ops on {args.device}, PyTorch {torch.__version__}: "
        f"{failures} differ, and {loose} agree only as well as PyTorch does with its own f64"
    )
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
