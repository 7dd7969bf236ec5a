"""Runs one command in the engine, and attends to its output, its grader and interrupts."""

import difflib
import json
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rushlight import _engine
from rushlight._progress import Progress

Flag = bool | int | float | str | os.PathLike[str] | Sequence[str] | None
Grader = Callable[[Any, str, dict[str, Any]], float]
"""Scores an answer from the prompt, the answer's text and all the row's columns."""


class Error(Exception):
    """Has the message that the command would print."""


class UsageError(Error, ValueError):
    """An argument is unknown, or has a wrong value."""


class OutOfMemoryError(Error, MemoryError):
    """The work does not fit the device."""


ERRORS = {"usage": UsageError, "memory": OutOfMemoryError, "error": Error}
# The flags that take a path, each with whether that need not exist.
PATHS = {"out": True, "profile": True, "model": False, "data": False, "val-data": False}
_abandoned: list[_engine.Work] = []


def run_command(
    command: str,
    flags: Mapping[str, Flag],
    grader: str | Grader | None = None,
    prints: bool = False,
) -> str:
    """Returns the command's standard output, unless it `prints` that."""
    named = {"grader": grader, **flags} if isinstance(grader, str) else flags
    known = _engine.flags_of(command)
    words = [word for name, value in named.items() for word in _words(name, value, known)]
    _wait_for_abandoned()
    call = _Call(["rushlight", command, *words], grader if callable(grader) else None, prints)
    try:
        with _interrupts_to(call.interrupt):
            kind, text = call.attend()
    except BaseException:
        # Nobody will listen any more, so the work saves and ends by itself.
        call.work.interrupt()
        call.work.refuse_grade("is gone")
        _abandoned.append(call.work)
        raise
    finally:
        call.progress.clear()
    if kind in ERRORS and not (call.is_interrupted and call.cause):
        raise ERRORS[kind](text.removeprefix("error: ").split("\n\nUsage:")[0]) from call.cause
    if call.is_interrupted:
        raise KeyboardInterrupt
    return "".join(call.results)


def _wait_for_abandoned() -> None:
    while _abandoned:
        message = _abandoned[-1].next()
        if message and message[0] in [*ERRORS, "ended"]:
            _abandoned.pop()


def _words(name: str, value: Any, known: list[str]) -> list[str]:
    flag = name.replace("_", "-")
    if flag not in known:
        similar = difflib.get_close_matches(flag, known, 1)
        if similar:
            advice = f"did you mean {similar[0].replace('-', '_')}?"
        else:
            advice = f"the keywords are {', '.join(sorted(known)).replace('-', '_')}"
        raise UsageError(f"there is no keyword {name}; {advice}")
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is False:
        return [f"--no-{flag}"] if f"no-{flag}" in known else []
    if value is None or value is True:
        return [f"--{flag}"] if value else []
    items = value if isinstance(value, list | tuple) else [value]
    texts = [os.fspath(it) if isinstance(it, os.PathLike) else str(it) for it in items]
    if flag in PATHS:
        # The working directory may change while the work goes on.
        texts = [os.path.expanduser(it) for it in texts]
        texts = [os.path.abspath(it) if PATHS[flag] or os.path.exists(it) else it for it in texts]
    return [f"--{flag}={text}" for text in texts]


@contextmanager
def _interrupts_to(handler: Callable[[], None]) -> Iterator[None]:
    """An exception at any moment could lose a message, so an interrupt only calls `handler`."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _number, _frame: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Call:
    def __init__(self, arguments: list[str], grader: Grader | None, prints: bool) -> None:
        self.grader, self.prints, self.progress = grader, prints, Progress()
        self.results: list[str] = []
        self.cause: BaseException | None = None
        self.is_interrupted = self.is_grading = False
        self.work = _engine.Work(arguments, grader is not None)

    def interrupt(self) -> None:
        """A second one stops the waiting, and a grader is never waited for."""
        is_repeated, self.is_interrupted = self.is_interrupted, True
        self.work.interrupt()
        if is_repeated or self.is_grading:
            raise KeyboardInterrupt

    def attend(self) -> tuple[str, str]:
        """Returns the last message."""
        has_told = False
        while True:
            if self.is_interrupted and not has_told:
                self.progress.note(
                    "interrupted: stopping, and saving any run; again to stop waiting\n"
                )
                has_told = True
            match self.work.next():
                case None:
                    pass
                case "result", text, _ if self.prints:
                    self.progress.clear()
                    print(text, end="", flush=True)
                case "result", text, _:
                    self.results.append(text)
                case "note", text, _:
                    self.progress.note(text)
                case ("progress" | "milestone") as kind, text, share:
                    self.progress.show(text, share, kind == "milestone")
                case "question", text, _:
                    self.grade(json.loads(text))
                case kind, text, _:
                    return kind, text

    def grade(self, question: dict[str, Any]) -> None:
        assert self.grader
        try:
            self.is_grading = True
            grade = float(self.grader(question["prompt"], question["completion"], question["row"]))
            self.is_grading = False
            if not math.isfinite(grade):
                raise ValueError(f"{grade} is no grade")
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001, raised once the work ends
            self.is_grading, self.cause = False, error
            self.work.refuse_grade(f"raised {error!r}")
        else:
            self.work.grade(grade)
