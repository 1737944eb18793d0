"""What a file or folder offers when it has no path on this machine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

MAX_FILE_BYTES = 512 * 2**20
"""For one image or table. Archives may be of any size."""


class TooLarge(OSError):
    """A file is over a size limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"the file is larger than the limit of {limit // 2**20} MB")


def is_local_failure(error: BaseException) -> bool:
    """Whether this machine's system raised it, as for a full disk. That is no fault of the file that is being read."""
    return isinstance(error, OSError) and error.errno is not None


class VirtualPath(ABC):
    """A URL or a member of an archive, with the part of `pathlib.Path` that reads. Its `str` holds no credential."""

    __slots__ = ()

    @property
    @abstractmethod
    def address(self) -> str:
        """The text from which `locate` makes this location again. It may hold credentials, so it is never shown."""

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The host or archive, and then each name below it."""

    @property
    @abstractmethod
    def parent(self) -> "Location":
        """The folder that holds it."""

    @abstractmethod
    def __truediv__(self, names: str | os.PathLike[str]) -> "VirtualPath": ...

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def is_dir(self) -> bool:
        """Whether it is a folder."""

    @abstractmethod
    def is_file(self) -> bool:
        """Whether it is a file. For a URL this costs a request."""

    @abstractmethod
    def iterdir(self) -> Iterator["VirtualPath"]:
        """The files and folders directly in this folder."""

    @abstractmethod
    def files(self) -> Iterator["VirtualPath"]:
        """The files at any depth below this folder, by name, without hidden ones."""

    @abstractmethod
    def content(self, limit: int, keep: bool = True) -> bytes:
        """The file's bytes. Raises `OSError`, whose text gives the cause without the file's name.

        With `keep`, what is fetched stays in the store, and is fetched again only if it has changed.
        """

    @abstractmethod
    def local_copy(self, limit: int | None = MAX_FILE_BYTES) -> Path:
        """A file in the store with the same bytes. Raises a `PotstillError` that names this location."""

    @property
    def name(self) -> str:
        """The last part."""
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        """The name's ending, with its dot."""
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        """The name without its ending."""
        return PurePosixPath(self.name).stem

    def exists(self) -> bool:
        """Whether it is a file or a folder."""
        return self.is_dir() or self.is_file()

    def resolve(self) -> "VirtualPath":
        """The same location, in a form that does not depend on the working folder."""
        return self

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """Open its local copy for reading."""
        assert mode in ("r", "rb")
        return self.local_copy().open(mode, **options)

    def read_bytes(self) -> bytes:
        """The bytes of its local copy."""
        return self.local_copy().read_bytes()

    def read_text(self, encoding: str = "utf-8", errors: str | None = None) -> str:
        """The text of its local copy."""
        return self.local_copy().read_text(encoding, errors)

    def stat(self) -> os.stat_result:
        """That of its local copy, which has the same size."""
        return self.local_copy().stat()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.address.rstrip("/") == other.address.rstrip("/")

    def __hash__(self) -> int:
        return hash(self.address.rstrip("/"))

    def __lt__(self, other: "Location") -> bool:
        return self.parts < other.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


Location = Path | VirtualPath


def local_copy(file: Location, limit: int | None = MAX_FILE_BYTES) -> Path:
    """A path on this machine with the file's bytes, for a library that needs one. A local file is its own copy."""
    return file if isinstance(file, Path) else file.local_copy(limit)


def names_below(folder: Location, file: Location) -> tuple[str, ...]:
    """The names that lead from a folder to one of the files under it."""
    return file.parts[len(folder.parts) :]


def is_hidden(name: str) -> bool:
    """Whether a file or folder name is hidden, or is clutter that macOS or a Synology drive leaves."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def visible_by_name(names: Iterator[str]) -> list[str]:
    """Those of these paths that have no hidden part, in the order in which a walk through the folders meets them."""
    split = (name.split("/") for name in names)
    return ["/".join(parts) for parts in sorted(parts for parts in split if not any(map(is_hidden, parts)))]
