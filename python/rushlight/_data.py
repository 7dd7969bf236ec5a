"""Turns rows in memory into the files that the engine reads."""

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from rushlight._work import UsageError

Data = str | os.PathLike[str] | Iterable[Any]
"""A path or `hf:OWNER/NAME`, rows as dicts, a pandas frame, a data set of `datasets`, or a list
of such sources."""


@contextmanager
def as_files(data: Data | None, name: str) -> Iterator[list[str]]:
    """The paths of the sources in `data`, which is the argument `name`."""
    with tempfile.TemporaryDirectory(prefix="rushlight-") as folder:
        if data is None:
            yield []
        elif isinstance(data, list | tuple) and data and all(map(_is_source, data)):
            yield [_file(it, Path(folder, f"{name}-{at}")) for at, it in enumerate(data, 1)]
        else:
            yield [_file(data, Path(folder, name))]


def _is_of(value: object, module: str, *names: str) -> bool:
    """Imports nothing, since whoever has such a value has imported its module."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_source(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not _is_chat(value)
    return not isinstance(value, Mapping) or _is_of(value, "datasets", "DatasetDict")


def _is_chat(value: list[Any] | tuple[Any, ...]) -> bool:
    return all(isinstance(turn, Mapping) and "role" in turn for turn in value)


def _file(source: Any, stem: Path) -> str:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source))
    if _is_of(source, "datasets", "DatasetDict"):
        stem.mkdir()
        for split, rows in source.items():
            _file(rows, stem / str(split))
        return str(stem)
    if _is_of(source, "datasets", "Dataset"):
        # Parquet keeps the names of its classes.
        source.to_parquet(f"{stem}.parquet")
        return f"{stem}.parquet"
    if _is_of(source, "pandas", "DataFrame"):
        if not source.columns.is_unique:
            raise UsageError(f"{stem.name} has two columns of one name")
        source = source.to_dict("records")
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        kind = type(source).__name__
        raise UsageError(
            f"{stem.name} is a {kind}; give a path, or a list with a dict for each row"
        )
    with open(f"{stem}.jsonl", "w", encoding="ascii") as file:
        for number, row in enumerate(source, 1):
            is_chat = isinstance(row, list | tuple) and _is_chat(row)
            try:
                if not is_chat and not isinstance(row, Mapping):
                    raise TypeError(f"it is a {type(row).__name__}, and not a dict of columns")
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
    if isinstance(value, date | time | Decimal | UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is neither text nor a number")
