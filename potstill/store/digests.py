"""Hashes of settings, files and folders."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python


def make_key(*parts: Any) -> str:
    """A hash of values that pydantic can write as JSON, in 32 hexadecimal digits."""
    text = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_hashes(folder: Path, pattern: str = "[!.]*") -> dict[str, str]:
    """The SHA-256 of each file below a folder, by its path in it. The default `pattern` leaves hidden files out."""
    files = (path for path in sorted(folder.rglob(pattern)) if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}
