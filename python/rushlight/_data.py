"""Turns rows in memory into the files that the engine reads."""

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from rushlight._work import UsageError

Data = str | os.PathLike[str] | Iterable[Any]
"""A path or `hf:OWNER/NAME`, rows as dicts, a pandas frame, a data set of `datasets`, or a list
of such sources."""
VALIDATION = ["validation", "valid", "val", "dev"]


@contextmanager
def as_files(data: Data | None, name: str, trains: bool = False) -> Iterator[list[str]]:
    """The paths of the sources in `data`, which is the argument `name`."""
    with tempfile.TemporaryDirectory(prefix="rushlight-") as folder:
        if data is None:
            yield []
        elif isinstance(data, list | tuple) and data and all(map(_is_source, data)):
            yield [_file(it, Path(folder, f"{name}-{at}"), trains) for at, it in enumerate(data, 1)]
        else:
            yield [_file(data, Path(folder, name), trains)]


def _is_of(value: object, module: str, *names: str) -> bool:
    """Imports nothing, since whoever has such a value has imported its module."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_source(value: Any) -> bool:
    has_splits = _is_of(value, "datasets", "DatasetDict", "IterableDatasetDict")
    return has_splits or not (isinstance(value, Mapping) or _is_chat(value))


def _is_chat(value: Any) -> bool:
    def is_turn(turn: object) -> bool:
        pairs = [{"role", "content"}, {"role", "tool_calls"}, {"from", "value"}]
        return isinstance(turn, Mapping) and any(pair <= turn.keys() for pair in pairs)

    is_list = isinstance(value, list | tuple) or _is_of(value, "numpy", "ndarray")
    return is_list and all(map(is_turn, value))


def _splits(splits: Mapping[str, Any], stem: Path, trains: bool) -> str:
    """Chooses among them as for a data set on the hub."""
    held_out = [*VALIDATION, "test"] if stem.name == "val_data" else ["test", *VALIDATION]
    names = [name for name in (["train"] if trains else held_out) if name in splits]
    if not names and len(splits) == 1 and not (trains and splits.keys() & held_out):
        names = list(splits)
    if not names:
        raise UsageError(f"{stem.name} has the splits {', '.join(map(str, splits))}; give one")
    if not trains:
        return _file(splits[names[0]], stem, trains)
    stem.mkdir()
    _file(splits[names[0]], stem / "train", trains)
    for name in [name for name in VALIDATION if name in splits][:1]:
        _file(splits[name], stem / "validation", trains)
    return str(stem)


def _file(source: Any, stem: Path, trains: bool) -> str:
    if isinstance(source, str | os.PathLike):
        path = str(os.fspath(source))
        if " " in path and not os.path.lexists(os.path.expanduser(path)):
            advice = 'for texts, give rows such as [{"prompt": "…"}] or [{"text": "…"}]'
            raise UsageError(f"there is no file {path[:80]!r}; {advice}")
        return path
    if _is_of(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        return _splits(source, stem, trains)
    # Parquet keeps the names of classes, but would miss a transform.
    if _is_of(source, "datasets", "Dataset") and source.format["type"] != "custom":
        source.to_parquet(f"{stem}.parquet")
        return f"{stem}.parquet"
    if _is_of(source, "pandas", "DataFrame"):
        if not source.columns.is_unique:
            raise UsageError(f"{stem.name} has two columns of one name")
        # Widened, 0.1 would become 0.10000000149011612.
        narrow = [name for name, kind in source.dtypes.items() if kind in ("float32", "float16")]
        source = source.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        source = source.to_dict("records")
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        kind = type(source).__name__
        raise UsageError(
            f"{stem.name} has the type {kind}; give a path, or a list with a dict for each row"
        )
    with open(f"{stem}.jsonl", "w", encoding="ascii") as file:
        for number, row in enumerate(source, 1):
            is_chat = _is_chat(row)
            try:
                if not is_chat and not isinstance(row, Mapping):
                    raise TypeError(f"its type is {type(row).__name__}; give a dict of columns")
                print(json.dumps(_plain({"messages": row} if is_chat else row)), file=file)
            except TypeError as error:
                raise UsageError(f"{stem.name}, row {number}: {error}") from None
    return file.name


def _plain(value: Any) -> Any:
    """`value` in the types of JSON. What pandas has for an empty cell becomes a null."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, date | time | timedelta | Decimal | UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is neither text nor a number")
