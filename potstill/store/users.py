"""Which processes use a store, so that pruning never deletes what one of them is reading."""

import atexit
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from potstill.store.files import locked

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK_BY_ROOT: dict[Path, "BaseFileLock"] = {}


def join_users(root: Path) -> None:
    """Count this process as a user of the store at `root`, for as long as it lives."""
    if root not in _LOCK_BY_ROOT:
        with locked(root / "users"):
            _user_lock(root)


@contextmanager
def sole_use(root: Path) -> Iterator[bool]:
    """Yield whether no other process uses the store at `root`. None can start to meanwhile."""
    from filelock import FileLock, Timeout

    with locked(root / "users"):
        others = set(root.glob("users/*.lock")) - {Path(_user_lock(root).lock_file)}
        try:
            for path in others:
                with FileLock(path, timeout=0):
                    path.unlink()
        except Timeout:
            yield False
        else:
            yield True


def _user_lock(root: Path) -> "BaseFileLock":
    from filelock import FileLock

    if root not in _LOCK_BY_ROOT:
        path = root / "users" / f"{uuid.uuid4().hex}.lock"
        lock = FileLock(path, thread_local=False)
        lock.acquire()
        _LOCK_BY_ROOT[root] = lock
        atexit.register(path.unlink, missing_ok=True)
    return _LOCK_BY_ROOT[root]
