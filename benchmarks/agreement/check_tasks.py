#!/usr/bin/env python3
"""Checks each task's losses, saved folders and measures against other tools, on the CPU in f32.

cargo build --release
check_tasks.py target/release/rushlight --real
check_tasks.py target/release/rushlight --only 'tag/*' '*/modernbert*'

It needs torch, transformers, peft, sentence-transformers, scikit-learn and seqeval. Each line gives
a case's largest differences: in the steps' losses, in the predictions of `model/` and `adapter/`,
in the loss and the measures of `eval`, and in the figures of `summary.json`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import task_references as references
from task_cases import CASES, LABELS, SENTENCES, Case, Row, make_rows, save_tiny, tf, write_rows
from task_references import Embedder, Labeller

LOSS_LIMIT, PREDICTION_LIMIT, MEASURE_LIMIT = 1e-3, 1e-4, 1e-6
STEPS, STEP_ROWS, TEST_ROWS = 6, 8, 40
OPTIMIZER: Row = {"lr": 3e-3, "schedule": "linear", "warmup": 1, "weight_decay": 0.1, "clip": 1.0}
TAGGER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
BACKBONES = ["answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"]


class Check:
    """Runs the command for one case, and collects how its results differ."""

    def __init__(self, binary: Path, scratch: Path) -> None:
        self.binary, self.scratch, self.run = binary, scratch, scratch / "run"
        self.notes: list[str] = []
        self.failed = False

    def close(self, what: str, difference: float, limit: float) -> None:
        self.notes.append(f"{what} {difference:.0e}")
        self.require(difference <= limit, f"(over {limit:.0e})")

    def require(self, passed: bool, problem: str) -> None:
        if not passed:
            self.failed = True
            self.notes.append(problem)

    def command(self, name: str, model: str | Path, data: Path, **flags: Any) -> str:
        words: list[str | Path] = [self.binary, name, "--model", model, "--data", data]
        for flag, value in (flags | {"device": "cpu", "dtype": "f32"}).items():
            words += [f"--{flag.replace('_', '-')}", *([] if value is True else [str(value)])]
        done = subprocess.run(words, capture_output=True, encoding="utf-8", check=False)
        if done.returncode:
            message = " ".join(done.stderr.partition("stack backtrace")[0].split())
            raise RuntimeError(f"{name}: {message[-300:]}")
        return done.stdout

    def file(self, name: str, rows: list[Row], form: str = "") -> Path:
        return write_rows(self.scratch / f"{name}.{'conll' if form == 'conll' else 'jsonl'}", rows)

    def train(self, model: str | Path, data: Path, **flags: Any) -> list[float]:
        self.command("train", model, data, out=self.run, no_shuffle=True, dropout=0, **flags)
        lines = (self.run / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def predict(self, model: str | Path, task: str, rows: list[Row], form: str = "") -> list[Row]:
        flags = {"top_k": len(LABELS[task])} if task in ["classify", "multi-label"] else {}
        printed = self.command("predict", model, self.file("inputs", rows, form), **flags)
        found = [json.loads(line) for line in printed.splitlines()]
        is_whole = [line["row"] for line in found] == list(range(1, len(rows) + 1))
        self.require(is_whole, "rows are missing or out of order")
        return found


def reference(task: str, folder: str | Path, merged: Path | None = None) -> Embedder | Labeller:
    return Embedder(folder) if task == "embed" else Labeller(task, folder, merged)


def inputs_of(task: str, rows: list[Row]) -> list[Row]:
    """What `predict` takes, which for an embedder is each distinct text."""
    if task != "embed":
        return rows
    return [{"text": text} for text in sorted({text for row in rows for text in row.values()})]


def largest(found: Row, expected: Row) -> float:
    return float(np.max([abs(found[name] - value) for name, value in expected.items()]))


def compare_losses(
    check: Check, task: str, start: str | Path, rows: list[Row], found: list[float], flags: Row
) -> None:
    theirs = reference(task, start)
    if isinstance(theirs, Labeller):
        theirs.pad_with_end()
    size = len(rows) // flags["steps"]
    steps = [rows[at : at + size] for at in range(0, len(rows), size)]
    with torch.no_grad():
        untrained = [theirs.loss(step).item() for step in steps]
    expected = references.train(theirs.model, theirs.loss, steps, flags)
    check.close("losses", float(np.abs(np.subtract(found, expected)).max()), LOSS_LIMIT)
    moved = np.abs(np.subtract(untrained, expected)).max()
    check.require(moved > 10 * LOSS_LIMIT, "training moves the losses too little to tell")


def compare_saved(check: Check, task: str, rows: list[Row], form: str = "") -> None:
    """Compares `predict` and `eval` with the run's folders in other tools."""
    model, adapter, inputs = check.run / "model", check.run / "adapter", inputs_of(task, rows)
    _, problems = references.load_strictly(task, model)
    check.require(not problems, ", ".join(problems))
    found, theirs = check.predict(model, task, inputs, form), reference(task, model)
    check.close("model", theirs.difference(inputs, found), PREDICTION_LIMIT)
    if adapter.exists():
        adapted = reference(task, adapter, model)
        answers = [found, check.predict(adapter, task, inputs, form)]
        difference = np.max([adapted.difference(inputs, it) for it in answers])
        check.close("adapter", float(difference), PREDICTION_LIMIT)

    summary = json.loads((check.run / "summary.json").read_text())
    if isinstance(theirs, Labeller):
        with torch.no_grad():
            loss = theirs.loss(rows).item()
        expected, report = references.measures(task, rows, found, theirs.names)
    else:
        vectors = {row["text"]: it["embedding"] for row, it in zip(inputs, found, strict=True)}
        # The summary's figures are those of all the rows.
        if not summary["selected"]:
            count, rows = len(rows), references.without_near_ties(rows, vectors)
            check.require(len(rows) >= 0.9 * count, "too many ranks are near ties")
        expected, report = references.ranking_measures(rows, vectors), {}
        loss = expected.pop("loss")
    figures = json.loads(check.command("eval", model, check.file("test", rows, form), json=True))
    check.close("eval", abs(figures["loss"] - loss), PREDICTION_LIMIT)
    check.close("measures", largest(figures, expected), MEASURE_LIMIT)
    if summary["selected"]:
        compare_summary(check, summary, expected, report)


def compare_summary(check: Check, summary: Row, measures: Row, report: Row) -> None:
    differences = [largest(summary["selected"], measures)]
    labels = {label for label, it in report.items() if label != "accuracy" and "avg" not in label}
    check.require({it["label"] for it in summary["labels"]} == labels, "other labels")
    for found in summary["labels"]:
        differences.append(largest(found | {"f1-score": found["f1"]}, report[found["label"]]))
    check.close("summary", float(np.max(differences)), MEASURE_LIMIT)
    is_telling = all(value not in [0, 1] for value in measures.values())
    check.require(is_telling, "all answers are right, or none")


def save_start(check: Check, case: Case) -> Path:
    start = check.scratch / "start"
    save_tiny(case, start)
    if case.task == "embed" and case.start == "headed":
        references.add_pooling(start, case.pooling)
    return start


def check_tiny(case: Case, check: Check) -> None:
    start, rows = save_start(check, case), make_rows(case, STEPS * STEP_ROWS, seed=0)
    flags = OPTIMIZER | {"steps": STEPS, "val_fraction": 0} | ({"lora": 4} if case.lora else {})
    flags |= {"batch": STEP_ROWS // case.accumulate, "accumulate": case.accumulate}
    losses = check.train(start, check.file("train", rows, case.form), **flags)
    # New heads and adapters start from random numbers that PyTorch does not draw.
    if not case.lora and (case.start == "headed" or case.task == "embed"):
        compare_losses(check, case.task, start, rows, losses, flags)
    check.require((check.run / "adapter").exists() == case.lora, "adapter/ is missing or spare")
    compare_saved(check, case.task, make_rows(case, TEST_ROWS, seed=1), case.form)


def check_summary(case: Case, check: Check) -> None:
    """Trains for long enough that some answers are right and some are wrong."""
    rows, test = make_rows(case, 240, seed=0), make_rows(case, 2 * TEST_ROWS, seed=1)
    flags = OPTIMIZER | {"steps": 30, "batch": STEP_ROWS, "eval_every": 5}
    validation = check.file("validation", test)
    check.train(save_start(check, case), check.file("train", rows), val_data=validation, **flags)
    summary = json.loads((check.run / "summary.json").read_text())
    check.require(bool(summary["selected"]), "the summary has no figures")
    compare_saved(check, case.task, test)


def check_tagger(check: Check) -> None:
    theirs, rows = Labeller("tag", TAGGER), [{"tokens": text.split()} for text in SENTENCES]
    check.close("tags", theirs.difference(rows, check.predict(TAGGER, "tag", rows)), 0)
    pipeline = tf.pipeline("ner", TAGGER, aggregation_strategy="first", device="cpu")
    found, differences = check.predict(TAGGER, "tag", [{"text": it} for it in SENTENCES]), []
    for line, expected in zip(found, pipeline(SENTENCES), strict=True):
        for span, other in zip(line["spans"], expected, strict=True):
            check.require(span["label"] == other["entity_group"], f"{span} is not {other}")
            differences.append(largest(span, {it: other[it] for it in ["start", "end", "score"]}))
    check.close(f"{len(differences)} spans", float(np.max(differences)), PREDICTION_LIMIT)


def check_reranker(check: Check) -> None:
    questions = ["Who wrote about rushlights?", "Where did Merkel go?"]
    rows = [{"text": one, "text_pair": other} for one in questions for other in SENTENCES]
    found = check.predict(RERANKER, "regress", rows)
    check.close("values", Labeller("regress", RERANKER).difference(rows, found), PREDICTION_LIMIT)


def check_backbone(name: str, task: str, check: Check) -> None:
    # The last is longer than the 128 tokens that ModernBERT's local layers span.
    texts, labels = [*SENTENCES, " ".join(3 * SENTENCES[:3] + SENTENCES)], 9 * LABELS[task]
    assert len(tf.AutoTokenizer.from_pretrained(name)(texts[-1]).input_ids) > 128
    rows: list[Row] = [{"text": it, "label": labels[at]} for at, it in enumerate(texts)]
    if task == "tag":
        words = [text.split() for text in texts]
        rows = [{"tokens": it, "ner_tags": (3 * labels)[: len(it)]} for it in words]
    check.train(name, check.file("train", rows), steps=3, batch=2, lr=2e-5, val_fraction=0)
    compare_saved(check, task, rows)


def check_embedder(check: Check) -> None:
    inputs = [{"text": text} for text in SENTENCES]
    found = check.predict(EMBEDDER, "embed", inputs)
    check.close("as it is", Embedder(EMBEDDER).difference(inputs, found), PREDICTION_LIMIT)
    rows = make_rows(Case("mpnet", "embed"), 2 * STEP_ROWS, seed=0)
    flags = OPTIMIZER | {"steps": 2, "batch": STEP_ROWS, "lr": 2e-5, "warmup": 0, "val_fraction": 0}
    losses = check.train(EMBEDDER, check.file("train", rows), **flags)
    compare_losses(check, "embed", EMBEDDER, rows, losses, flags)
    compare_saved(check, "embed", rows)


def all_cases(with_real: bool) -> dict[str, Callable[[Check], None]]:
    cases: dict[str, Callable[[Check], None]] = {str(it): partial(check_tiny, it) for it in CASES}
    for task in [*LABELS, "embed"]:
        case = Case("bert", task, "triplets" if task == "embed" else "")
        cases[f"summary/{task}"] = partial(check_summary, case)
    if with_real:
        cases[f"real/{TAGGER}"], cases[f"real/{RERANKER}"] = check_tagger, check_reranker
        cases[f"real/{EMBEDDER}"] = check_embedder
        for name in BACKBONES:
            for task in ["classify", "tag"]:
                cases[f"real/{name}/{task}"] = partial(check_backbone, name, task)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of names")
    parser.add_argument("--real", action="store_true", help="also five models from the hub")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the files of failed cases")
    args = parser.parse_args()
    cases = all_cases(args.real)
    names = [name for name in cases if any(fnmatch(name, it) for it in args.only)]
    if not names:
        parser.error(f"no case matches; there are {', '.join(cases)}")

    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    failures = 0
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            check = Check(args.binary.resolve(), Path(scratch))
            try:
                cases[name](check)
            except Exception as error:  # noqa: BLE001 - other tools refuse a folder in many ways.
                check.require(False, f"{type(error).__name__}: {error}")
            if check.failed and args.keep:
                shutil.copytree(scratch, args.keep / name.replace("/", "-"), dirs_exist_ok=True)
        failures += check.failed
        verdict = "FAILED" if check.failed else "ok"
        print(f"{verdict:6} {name:44} {'  '.join(check.notes)}", flush=True)
    sys.exit(f"{failures} of {len(names)} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
