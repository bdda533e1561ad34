import os
import subprocess
import sys
from pathlib import Path

import pytest

from graphormer_fast.atomic import replacing, replacing_all


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("before", [{}, {"a": "old", "b": "older"}])
@pytest.mark.parametrize("has_links", [False, True])
def test_two_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch, before, has_links):
    def write_both():
        with replacing_all(tmp_path / "a", tmp_path / "b") as drafts:
            for draft in drafts:
                draft.write_text("new")

    def refuse(*_):
        raise PermissionError("in use")

    for name, text in before.items():
        (tmp_path / name).write_text(text)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with monkeypatch.context() as patch:
        move = Path.replace
        patch.setattr(Path, "replace", lambda a, b: refuse() if b.name == "b" else move(a, b))
        with pytest.raises(PermissionError):
            write_both()
    assert contents(tmp_path) == before
    write_both()
    assert contents(tmp_path) == {"a": "new", "b": "new"}


def test_one_file_under_two_names_is_refused(tmp_path):
    names = (tmp_path / "a", tmp_path / ".." / tmp_path.name / "a")
    with pytest.raises(ValueError, match="twice"), replacing_all(*names):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "a").chmod(0o440)
    with replacing(tmp_path / "a") as draft:
        draft.write_text("new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o440


WRITER = """
import sys
from graphormer_fast.atomic import replacing
with replacing(sys.argv[1]) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


def test_a_killed_writers_draft_is_cleared_but_not_a_live_ones(tmp_path):
    def write():
        with replacing(tmp_path / "a[1]") as draft:
            draft.write_text("whole")
        return contents(tmp_path)

    command = [sys.executable, "-c", WRITER, tmp_path / "a[1]"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert list(write().values()).count(False) == 1
        other.kill()
    assert write() == {"a[1]": "whole"}
