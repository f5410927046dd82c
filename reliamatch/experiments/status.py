"""One line of live progress, which reads well in a terminal, in Jupyter and in a log file."""

import os
import shutil
import sys
import time

from tqdm import tqdm

PLAIN = "RELIAMATCH_PLAIN_PROGRESS"  # set for a kernel whose output goes to a log
WIDTH = max(40, shutil.get_terminal_size((101, 24)).columns - 1)  # a line that wraps cannot be rewritten


class StatusLine:
    def __init__(self) -> None:
        self.live = PLAIN not in os.environ and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self.started = time.monotonic()
        self.shown_at = -float("inf") if self.live else self.started

    @property
    def due(self) -> bool:
        """The line is rewritten in place every second. A log gets a new one every 15."""
        return time.monotonic() - self.shown_at >= (1 if self.live else 15)

    def show(self, done: int, total: int, text: str) -> None:
        self.shown_at = time.monotonic()
        layout = "{percentage:3.0f}% |{bar:10}| {elapsed}, {remaining} left"
        line = f"{tqdm.format_meter(done, total, self.shown_at - self.started, bar_format=layout)}  {text}"
        print(f"\r{line[:WIDTH]:{WIDTH}}" if self.live else line, end="" if self.live else "\n", flush=True)

    def say(self, text: str) -> None:
        """A line that stays."""
        self.clear()
        print(text, flush=True)

    def clear(self) -> None:
        if self.live:
            print(f"\r{'':{WIDTH}}\r", end="", flush=True)
