"""Progress as a line that is rewritten in a terminal or a notebook, and as plain lines elsewhere."""

import shutil
import sys
import time

BAR = 16
SECONDS_BETWEEN_BARS = 0.1
SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self) -> None:
        in_notebook = type(sys.stdout).__name__ == "OutStream"
        # A notebook shows standard error as a warning.
        self.stream = sys.stdout if in_notebook else sys.stderr
        self.rewrites = in_notebook or self.stream.isatty()
        self.columns = 120 if in_notebook else shutil.get_terminal_size().columns - 1
        self.shown_at = time.monotonic()
        self.width = 0

    def show(self, text: str, share: float, is_notable: bool) -> None:
        pause = SECONDS_BETWEEN_BARS if self.rewrites else SECONDS_BETWEEN_LINES
        if not is_notable and time.monotonic() - self.shown_at < pause:
            return
        self.shown_at = time.monotonic()
        if self.rewrites:
            line = f"[{'=' * round(BAR * share):{BAR}}] {text}"[: self.columns]
            print(f"\r{line:{self.width}}", end="", file=self.stream, flush=True)
            self.width = len(line)
        else:
            self.note(text + "\n")

    def note(self, lines: str) -> None:
        self.clear()
        print(lines, end="", file=self.stream, flush=True)

    def clear(self) -> None:
        if self.width:
            print(f"\r{'':{self.width}}\r", end="", file=self.stream, flush=True)
            self.width = 0
