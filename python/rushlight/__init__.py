"""Fine-tune a Hugging Face model on your own data.

Each keyword is a flag of the command, so `lora_alpha=16` is `--lora-alpha 16`. `rushlight train
--help` lists them. A switch takes `True`, a flag that may repeat takes a list, and `None` is unset.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from rushlight import _engine
from rushlight._data import Data, as_files
from rushlight._run import Run
from rushlight._work import Error, Flag, Grader, OutOfMemoryError, UsageError, run_command

__all__ = [
    "Data",
    "Error",
    "Flag",
    "Grader",
    "OutOfMemoryError",
    "Run",
    "UsageError",
    "evaluate",
    "export",
    "predict",
    "train",
]
__version__ = _engine.VERSION

Name = str | os.PathLike[str]

_engine.find_libraries_in(sys.prefix, [it for it in sys.path if it.endswith("-packages")])


def train(
    model: Name | None = None,
    data: Data | None = None,
    out: Name | None = None,
    *,
    val_data: Data | None = None,
    grader: str | Grader | None = None,
    **flags: Flag,
) -> Run:
    """Trains `model` on `data` in the folder `out`.

    An interrupt saves the run and is then raised. The same call with `resume=True` goes on.
    """
    if out is None and not flags.get("dry_run"):
        raise UsageError("give the run's folder as out, also beside a config")
    run = Run(_expanded(out or ""))
    with as_files(data, "data", trains=True) as files, as_files(val_data, "val_data") as validation:
        named = {"model": model, "data": files, "out": out, "val_data": validation}
        run_command("train", named | flags, grader, prints=True)
    return run


def evaluate(
    model: Name, data: Data, *, grader: str | Grader | None = None, **flags: Flag
) -> dict[str, Any]:
    """The loss and the measures of `model` on `data`, as `rushlight eval --json` gives them."""
    with as_files(data, "data") as files:
        result = run_command("eval", flags | {"model": model, "data": files, "json": True}, grader)
    return dict(json.loads(result))


def predict(model: Name, data: Data, **flags: Flag) -> list[dict[str, Any]]:
    """What `model` makes of each row of `data`, as the lines of `rushlight predict`."""
    with as_files(data, "data") as files:
        result = run_command("predict", flags | {"model": model, "data": files})
    return [json.loads(line) for line in result.split("\n") if line]


def export(model: Name, out: Name, **flags: Flag) -> Path:
    """Writes GGUF if `out` ends in `.gguf`, and else a folder with the adapter merged in."""
    path = _expanded(out)
    run_command("export", flags | {"model": model, "out": path}, prints=True)
    return path


def _expanded(path: Name) -> Path:
    return Path(path).expanduser().absolute()
