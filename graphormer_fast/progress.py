"""One line of progress on standard error."""

import sys

from tqdm import tqdm


class Progress:
    """Redraws a bar on a terminal, and prints an occasional line to a log."""

    def __init__(self, enabled: bool = True) -> None:
        self._live = sys.stderr.isatty()
        self._enabled = enabled
        self._bar: tqdm | None = None

    def show(self, fraction: float, text: str) -> None:
        fraction = min(max(fraction, 0.0), 1.0)
        if self._bar is None:
            self._bar = (_Bar if self._live else _Lines)(
                total=1,
                initial=fraction,  # a resumed run's time left follows from its own pace
                desc=text,
                file=sys.stderr,
                disable=not self._enabled,
                leave=False,
                position=0,
                dynamic_ncols=self._live,
                mininterval=0.1 if self._live else 10,
                miniters=0,
                smoothing=0,
                bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}",
            )
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(fraction - self._bar.n)

    def clear(self) -> None:
        """Erases the bar, so that other output can be printed. The next `show` draws it again."""
        if self._bar is not None and self._live:
            self._bar.clear()


class _Bar(tqdm):
    monitor_interval = 0  # no background thread, which would make a later fork unsafe


class _Lines(_Bar):
    """A log gets whole lines, and nothing that erases one."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            print(self, file=self.fp, flush=True)
        return False
