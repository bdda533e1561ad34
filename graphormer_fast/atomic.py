"""Files that appear whole or not at all.

Each is written in a hidden folder beside its place. The writer holds a lock there, which the
system drops when the process dies, so the next writer can tell a leftover from work in progress.
"""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# A killed run's worker processes may hold its lock for a moment longer.
_LOCK_WAIT_SECONDS = 2


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    with replacing_all(path) as (temporary,):
        yield temporary


@contextmanager
def replacing_all(*paths: str | os.PathLike[str]) -> Iterator[list[Path]]:
    """Yields a temporary path for each of `paths`. If the block succeeds, all are replaced.

    The files are complete on disk before the first moves. They move in the order given, and move
    back if a later one cannot. A replaced file keeps its mode.
    """
    targets = [_checked(path) for path in paths]
    if len(set(targets)) < len(targets):
        raise ValueError(f"cannot write one file twice: {', '.join(map(str, paths))}")
    with ExitStack() as stack:
        drafts = [stack.enter_context(_draft(target)) for target in targets]
        try:
            yield list(drafts)
            for draft in drafts:
                with draft.open("r+b") as written:  # Windows syncs only what is open for writing
                    os.fsync(written.fileno())
        except OSError as error:
            if error.errno and not error.filename:  # as for a full disk
                error.filename = str(paths[0])
            raise
        for draft, target in zip(drafts, targets, strict=True):
            with suppress(OSError):  # not every file system has modes
                shutil.copymode(target, draft)
        with ExitStack() as undo:
            for draft, target in zip(drafts, targets, strict=True):
                if target == targets[-1]:
                    draft.replace(target)
                else:
                    _replace_for_now(draft, target, undo)
            undo.pop_all()


@contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Makes the folder, and keeps other processes out. Raises ValueError(busy) if one is in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=_LOCK_WAIT_SECONDS))
        except Timeout:
            raise ValueError(busy) from None
        except NotImplementedError:  # the file system has no locks
            pass
        yield


def _checked(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    return target


def _beside(draft: Path, role: str) -> Path:
    return draft.with_name(f"{draft.name}.{role}")


@contextmanager
def _draft(target: Path) -> Iterator[Path]:
    for folder in target.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(target.name)}"):
        _clear_if_abandoned(folder / target.name)
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}") / target.name
    draft.parent.mkdir(mode=0o700)
    try:
        with ExitStack() as stack:
            # On a file system without locks the draft stays unclaimed, and nobody else clears it.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(_beside(draft, "lock"), timeout=0))
                _beside(draft, "claimed").touch()
            yield draft
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def _clear_if_abandoned(draft: Path) -> None:
    with suppress(OSError, NotImplementedError):  # a held lock raises TimeoutError
        if _beside(draft, "claimed").exists():
            with FileLock(_beside(draft, "lock"), timeout=0):
                _beside(draft, "claimed").unlink()
            shutil.rmtree(draft.parent)


def _replace_for_now(draft: Path, target: Path, undo: ExitStack) -> None:
    if not target.exists():
        draft.replace(target)
        undo.callback(target.unlink)
        return
    old = _beside(draft, "old")
    try:
        os.link(target, old)
    except OSError:
        shutil.copy2(target, old)
    draft.replace(target)
    undo.callback(old.replace, target)
