"""A run's folder, as `train` returns it."""

import html
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Run:
    """Stands for its result wherever a model is wanted, and shows its report in a notebook."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def summary(self) -> dict[str, Any]:
        """`summary.json`: the validation figures before and after, the speed and the settings."""
        return dict(json.loads(Path(self, "summary.json").read_bytes()))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """`metrics.jsonl`: a row for each step."""
        return [json.loads(line) for line in Path(self, "metrics.jsonl").read_bytes().splitlines()]

    def _repr_html_(self) -> str | None:
        report = Path(self, "report.html")
        if not report.is_file():
            return None
        # In a frame, the page's styles stay its own.
        page = html.escape(report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:48em;border:0"></iframe>'
