"""One line of progress on standard error."""

import shutil
import sys
import time


class Progress:
    """Redraws a bar on a terminal, and prints an occasional line to a log."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._live = sys.stderr.isatty()
        self._started = time.monotonic()
        self._shown = float("-inf")

    def show(self, fraction: float, text: str) -> None:
        now = time.monotonic()
        if not self._enabled or now - self._shown < (0.1 if self._live else 10):
            return
        self._shown = now
        line = f"[{'#' * int(20 * fraction):<20}] {fraction:4.0%} {now - self._started:.0f}s {text}"
        if self._live:
            line = f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}"
        print(line, end="" if self._live else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._enabled and self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
