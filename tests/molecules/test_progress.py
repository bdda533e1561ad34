import io
import sys

import pytest

from graphormer_fast.progress import Progress


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_is_redrawn_and_a_log_gets_lines(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    Progress(enabled=False).show(0.5, "silent")
    progress = Progress()
    progress.show(0.25, "{one} 5%")
    progress.clear()
    del progress
    text = stream.getvalue()
    assert " 25%" in text and "{one} 5%" in text and "silent" not in text
    assert ("\r" in text, text.count("\n")) == (terminal, not terminal)
