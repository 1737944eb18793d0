"""Copies of fetched or unpacked files in the store, each with the version that it is of."""

import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

Write = Callable[[IO[bytes], str], str | None]
"""Given a file and the version that is stored, writes the content and returns its version, or None if it is that."""


def stored_copy(identity: str, write: Write) -> Path:
    """The store's copy of a file, written anew unless it is up to date. A version of "" matches none."""
    from potstill.store import Store, make_key  # It brings NumPy, for which `--help` must not wait.

    folder = Store.shared_or_temporary().folder("copies", make_key(identity))
    folder.mkdir(parents=True, exist_ok=True)
    copy, note = folder / "content", folder / "version.json"
    # Not `replacing`, whose scratch name all threads share. This one is also readable by its owner only.
    handle, name = tempfile.mkstemp(".partial", dir=folder)
    partial = Path(name)
    try:
        with os.fdopen(handle, "w+b") as file:
            version = write(file, _stored_version(copy, note))
        if version is not None:
            stamp = _stamp(partial)
            partial.replace(copy)
            note.write_text(json.dumps({"version": version, "stamp": stamp}))
    finally:
        partial.unlink(missing_ok=True)
    return copy


def temporary_copy(owner: object, write: Write) -> Path:
    """A file that `write` fills, and that is deleted with `owner`."""
    handle, name = tempfile.mkstemp(prefix="potstill-")
    weakref.finalize(owner, Path(name).unlink, missing_ok=True)
    with os.fdopen(handle, "w+b") as file:
        write(file, "")
    return Path(name)


def file_version(path: Path) -> str:
    """A text that changes when a local file does."""
    status = path.stat()
    return f"{_stamp(path)} {status.st_ctime_ns}"


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _stored_version(copy: Path, note: Path) -> str:
    """A copy that was cut short, or that another process has replaced since the note, has none."""
    try:
        noted = json.loads(note.read_bytes())
        return str(noted["version"]) if noted["stamp"] == _stamp(copy) else ""
    except (OSError, ValueError, LookupError):
        return ""
