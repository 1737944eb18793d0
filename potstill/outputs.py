"""The one writer of users' files. It replaces only what the same command wrote, and nobody has edited since.

What was written is recorded in a hidden folder beside the file, and not in the store: the record then moves with the
folder, and a CI job that starts with an empty store can still repeat a command.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from potstill.errors import BadInput
from potstill.store import file_sha256, folder_hashes, make_key, replacing

PathLike = str | os.PathLike[str]
HIDDEN_FOLDER = ".potstill"
# Appended text is written out at either limit, which bounds what an interruption loses.
_FLUSH_BYTES = 2**15
_FLUSH_SECONDS = 0.5


class Record(BaseModel):
    """What a command last wrote to one path."""

    command: str
    digests: list[str]
    """The content before and after the last write. Both count, since a process can die between the two."""
    model_id: str | None = None
    """The model whose answers the file holds."""


def content_digest(path: Path) -> str:
    """A hash of a file's bytes, or of all files in a folder. Hidden ones count, unless macOS made them."""
    if not path.is_dir():
        return file_sha256(path)
    hashes = folder_hashes(path, "*")
    return make_key({name: digest for name, digest in hashes.items() if Path(name).name != ".DS_Store"})


def require_local(path: Path, option: str) -> None:
    """Raise `BadInput` for a URL, which would otherwise become a folder named `s3:`."""
    if path.parts[:1] in (("s3:",), ("gs:",), ("hf:",), ("http:",), ("https:",)):
        raise BadInput(f"{option} is a URL, and potstill writes only to this machine. Give a path, and upload from it.")


@dataclass(frozen=True)
class Output:
    """A file or folder that a command writes for the user."""

    path: Path
    command: str
    option: str = "--out"
    """The option that names the path, for messages."""
    signature: bytes | None = None
    """For a file that only programs read: bytes near its start by which it is known when it has no record."""

    @property
    def record(self) -> Record | None:
        """What potstill last wrote here, if that is known."""
        try:
            return Record.model_validate_json(self._record_file.read_bytes())
        except (OSError, ValueError):
            return None

    @property
    def is_stream(self) -> bool:
        """Whether the path is a pipe or a device, such as /dev/stdout, which is written to and never replaced."""
        return self.path.is_fifo() or self.path.is_char_device() or self.path.parent in (Path("/dev"), Path("/dev/fd"))

    def is_replaceable(self) -> bool:
        """Whether writing here would destroy nothing but this command's own, unedited output."""
        if self.is_stream or not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size):
            return True
        if record := self.record:
            return record.command == self.command and content_digest(self.path) in record.digests
        if self.signature and self.path.is_file():
            with self.path.open("rb") as file:
                return self.signature in file.read(256)
        return False

    def check(self) -> None:
        """Raise `BadInput` unless the path may be written. Commands call this before they start their work."""
        require_local(self.path, self.option)
        if self.is_replaceable():
            return
        record = self.record
        if record is None:
            cause = f"exists, and there is no record that `potstill {self.command}` wrote it"
        elif record.command != self.command:
            cause = f"was written by `potstill {record.command}`"
        else:
            cause = f"has been edited since `potstill {self.command}` wrote it"
        raise BadInput(f"{self.path} {cause}, so it is kept. Move or delete it, or give {self.option} another path.")

    def record_coming(self, staged: Path) -> None:
        """Record that the content of `staged` is about to take this path, which must have been checked."""
        before = [content_digest(self.path)] if self.path.exists() else []
        self._save_record([*before, content_digest(staged)])

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a scratch file, which takes this path once it is whole."""
        self.check()
        if self.is_stream:
            with tempfile.TemporaryDirectory() as scratch:
                partial = Path(scratch) / "output"
                yield partial
                with partial.open("rb") as source, self.path.open("ab") as stream:
                    shutil.copyfileobj(source, stream)
            return
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._target) as partial:
            yield partial
            self.check()
            self.record_coming(partial)
            if self._target.is_file():
                shutil.copymode(self._target, partial)  # A file that the user made private stays so.

    def check_folder(self) -> None:
        """As `check`, for a folder. An empty one may always be written."""
        require_local(self.path, self.option)
        if self.is_stream or self.path.is_file():
            raise BadInput(f"{self.path} is a file, and {self.option} must name a folder. Give another path.")
        if self.path.is_dir() and any(self.path.iterdir()):
            self.check()

    @contextmanager
    def replacing_folder(self) -> Iterator[Path]:
        """Yield the path for a new folder, which takes this path once it is whole."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{self._target.name}-", dir=self._target.parent) as scratch:
            staged, replaced = Path(scratch) / "new", Path(scratch) / "replaced"
            yield staged
            self.check_folder()
            self.record_coming(staged)
            earlier = [(self._target, replaced)] if self._target.exists() else []
            move_together([*earlier, (staged, self._target)])

    def write_text(self, text: str) -> None:
        """Replace the file by this text, as UTF-8."""
        with self.replacing() as partial:
            partial.write_text(text, "utf-8")

    def discard(self) -> None:
        """Delete the file, if it is this command's own."""
        if self.path.is_file() and not self.is_stream and self.path.stat().st_size and self.is_replaceable():
            self._target.unlink()

    @contextmanager
    def appending(self, model_id: str | None, kept_bytes: int = 0) -> Iterator[Callable[[str], object]]:
        """Yield a function that adds text after the file's first `kept_bytes`. What it added outlives a crash."""
        if self.is_stream:
            # Never truncated or recorded: the shell may have pointed /dev/stdout at a file of the user's, with `>>`.
            with self.path.open("a", encoding="utf-8", errors="surrogateescape", newline="") as stream:
                yield stream.write
            return
        if not kept_bytes:
            self.check()
        # A file that someone has edited can be added to, but must not become replaceable by that.
        is_edited = not self.is_replaceable()
        self._target.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        if self.path.is_file():
            os.truncate(self.path, kept_bytes)
            with self.path.open("rb") as kept:
                digest = hashlib.file_digest(kept, "sha256")
        pending = bytearray()
        due = time.monotonic() + _FLUSH_SECONDS

        def flush() -> None:
            nonlocal due
            before = digest.hexdigest()
            digest.update(pending)
            self._save_record([] if is_edited else [before, digest.hexdigest()], model_id)
            file.write(pending)
            file.flush()
            pending.clear()
            due = time.monotonic() + _FLUSH_SECONDS

        def append(text: str) -> None:
            pending.extend(text.encode("utf-8", "surrogateescape"))
            if len(pending) >= _FLUSH_BYTES or time.monotonic() >= due:
                flush()

        with self.path.open("ab") as file:
            flush()
            try:
                yield append
            finally:
                flush()

    @property
    def _target(self) -> Path:
        """A link is written through, as by any other program."""
        return self.path.resolve()

    @property
    def _record_file(self) -> Path:
        return self._target.parent / HIDDEN_FOLDER / "written" / self._target.name

    def _save_record(self, digests: list[str], model_id: str | None = None) -> None:
        self._record_file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._record_file) as partial:
            partial.write_text(Record(command=self.command, digests=digests, model_id=model_id).model_dump_json())


def move_together(moves: list[tuple[Path, Path]]) -> None:
    """Rename each first path to the second, in order. If one fails or is interrupted, all are undone."""
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
