"""Zip, tar and Parquet files, read where they are as if they were folders."""

import io
import os
import posixpath
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO, Protocol
from urllib.parse import quote

from potstill.errors import BadInput, PotstillError, first_line
from potstill.locations.copies import file_version, stored_copy, temporary_copy
from potstill.locations.parquet import read_sizes, write_images
from potstill.locations.remote import Url
from potstill.locations.virtual import (
    MAX_FILE_BYTES,
    Location,
    TooLarge,
    VirtualPath,
    is_local_failure,
    local_copy,
    visible_by_name,
)
from potstill.locations.web import WebUrl
from potstill.progress import progress

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
ARCHIVE_SUFFIXES = (".zip", *TAR_SUFFIXES)

_ZIP_NAME_IS_UTF8 = 0x800


class Contents(Protocol):
    """The files in an opened archive. Any thread may read them."""

    sizes: dict[str, int]

    def read(self, name: str) -> bytes:
        """One file's bytes."""


class _ZipContents:
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)
        self._entries = {_zip_name(entry): entry for entry in self._zip.infolist() if not entry.is_dir()}
        self.sizes = {name: entry.file_size for name, entry in self._entries.items()}

    def read(self, name: str) -> bytes:
        if self._entries[name].flag_bits & 1:
            raise PermissionError("the archive needs a password; unpack it first")
        with self._zip.open(self._entries[name]) as file:
            return file.read(self.sizes[name] + 1)


class _PlacedContents:
    """Files that lie whole, one after another, in one local file."""

    def __init__(self, path: Path, starts: dict[str, int], sizes: dict[str, int]) -> None:
        self._path, self._starts, self.sizes = path, starts, sizes

    def read(self, name: str) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._starts[name])
            return file.read(self.sizes[name])


class Archive:
    """A file that holds others. It is fetched and opened on first use.

    What must be fetched or unpacked for that goes to the store, or without `keep` lasts only as long as this object.
    """

    def __init__(self, file: Location, keep: bool = True) -> None:
        self.file = file
        self._keep = keep
        self._lock = threading.RLock()
        self._path: Path | None = None
        self._contents: Contents | None = None

    def __reduce__(self) -> tuple[type["Archive"], tuple[Location, bool]]:
        return Archive, (self.file, self._keep)

    @property
    def path(self) -> Path:
        """The file on this machine."""
        with self._lock:
            if self._path is None:
                self._path = self._fetch()
            return self._path

    @property
    def contents(self) -> Contents:
        """Its files. Raises `BadInput` if it is missing or damaged."""
        with self._lock:
            if self._contents is None:
                path = self.path
                with naming_damage(self.file):
                    self._contents = self._open(path)
            return self._contents

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names in each of its folders."""
        folders: dict[str, set[str]] = {"": set()}
        for path in self.contents.sizes:
            while path:
                path, _, name = path.rpartition("/")
                folders.setdefault(path, set()).add(name)
        return folders

    def _fetch(self) -> Path:
        url = self.file
        if self._keep or not isinstance(url, Url):
            return local_copy(url, None)
        with url.naming_failures():
            return temporary_copy(self, lambda file, _: url.download(file, None))

    def _open(self, path: Path) -> Contents:
        name = self.file.name.lower()
        if name.endswith(".zip"):
            return _ZipContents(path)
        if name.endswith(".parquet"):
            unpacked = self._unpacked(lambda file: write_images(path, str(self.file), file))
            sizes = read_sizes(unpacked)
            return _PlacedContents(
                unpacked, dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)), sizes
            )
        if _is_compressed(path):
            return _tar_contents(self._unpacked(lambda file: _decompress(path, file)))
        return _tar_contents(path)

    def _unpacked(self, unpack: Callable[[IO[bytes]], None]) -> Path:
        """A form in which any one file can be read, for archives that can be read only from start to end."""
        version = file_version(self.path)

        def write(file: IO[bytes], stored_version: str) -> str | None:
            if stored_version == version:
                return None
            unpack(file)
            return version

        return stored_copy(f"{self.path.resolve()} unpacked", write) if self._keep else temporary_copy(self, write)


class Member(VirtualPath):
    """A file or folder in an archive, written as `photos.zip/cats/1.jpg`. With no `inner` path, it is the whole."""

    __slots__ = ("archive", "inner")

    def __init__(self, archive: Archive, inner: str = "") -> None:
        self.archive, self.inner = archive, inner

    @property
    def address(self) -> str:
        """The archive's, and then the path in it."""
        file = self.archive.file
        return self._below(str(file) if isinstance(file, Path) else file.address)

    @property
    def name(self) -> str:
        """The last part."""
        return self.inner.rpartition("/")[2] or self.archive.file.name

    @property
    def parts(self) -> tuple[str, ...]:
        """The archive's, and then each name in it."""
        return (*self.archive.file.parts, *filter(None, self.inner.split("/")))

    @property
    def parent(self) -> Location:
        """The folder that holds it."""
        return Member(self.archive, self.inner.rpartition("/")[0]) if self.inner else self.archive.file.parent

    def __truediv__(self, names: str | os.PathLike[str]) -> "Member":
        return Member(self.archive, member_name(posixpath.join(self.inner, names)))

    def __str__(self) -> str:
        return self._below(str(self.archive.file))

    def resolve(self) -> "Member":
        """The same member, with its archive's absolute path."""
        file = self.archive.file.resolve()
        return self if file == self.archive.file else Member(Archive(file), self.inner)

    def is_dir(self) -> bool:
        """Whether it is the archive itself, or a folder in it."""
        return not self.inner or self.inner in self.archive.folders

    def is_file(self) -> bool:
        """Whether the archive holds such a file."""
        return self.inner in self.archive.contents.sizes

    def iterdir(self) -> Iterator["Member"]:
        """The files and folders directly in this folder."""
        return (self / name for name in sorted(self.archive.folders[self.inner]))

    def files(self) -> Iterator["Member"]:
        """The files at any depth below this folder, by name, without hidden ones."""
        prefix = f"{self.inner}/" if self.inner else ""
        below = (name.removeprefix(prefix) for name in self.archive.contents.sizes if name.startswith(prefix))
        return (Member(self.archive, prefix + name) for name in visible_by_name(below))

    def content(self, limit: int, keep: bool = True) -> bytes:
        """The file's bytes, as for `VirtualPath.content`."""
        if not self.is_file():
            raise FileNotFoundError("no such file")
        if self.archive.contents.sizes[self.inner] > limit:
            raise TooLarge(limit)
        return self.archive.contents.read(self.inner)

    def local_copy(self, limit: int | None = MAX_FILE_BYTES) -> Path:
        """A file in the store with the same bytes."""
        if not self.is_file():
            raise BadInput(f"{self} does not exist. Check the path.")
        version = file_version(self.archive.path)

        def write(file: IO[bytes], stored_version: str) -> str | None:
            if stored_version == version:
                return None
            with naming_damage(self):
                content = self.content(limit or MAX_FILE_BYTES)
            file.write(content)
            return version

        return stored_copy(self.resolve().address, write)

    def _below(self, archive: str) -> str:
        if not self.inner:
            return archive
        if not isinstance(self.archive.file, WebUrl):
            return f"{archive}/{self.inner}"
        place, mark, query = archive.partition("?")
        return f"{place}/{quote(os.fsencode(self.inner))}{mark}{query}"


def member_name(path: str) -> str:
    """A path in an archive, in one spelling. None can lead out of the archive."""
    return posixpath.normpath("/" + path.replace("\\", "/").lstrip("/"))[1:]


@contextmanager
def naming_damage(file: Location) -> Iterator[None]:
    """Turn what a damaged archive raises into an error for the user."""
    try:
        yield
    except TooLarge as error:
        raise BadInput(f"{file} cannot be read: {error}. Split it.") from None
    except (PotstillError, MemoryError):
        raise
    except Exception as error:  # Each codec reports damage with errors of its own.
        if is_local_failure(error):
            raise
        cause = first_line(error).rstrip(":")
        raise BadInput(f"{file} is damaged or cut short ({cause}). Copy or download it again.") from error


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without marking them so."""
    name = entry.filename
    if not entry.flag_bits & _ZIP_NAME_IS_UTF8 and not name.isascii():
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = entry.filename
    return member_name(name)


def _tar_contents(path: Path) -> _PlacedContents:
    starts, sizes = dict[str, int](), dict[str, int]()
    with tarfile.open(path, "r:") as tar, progress("Listing an archive, MB", path.stat().st_size >> 20) as advance:
        listed = 0
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            name = member_name(entry.name)
            if entry.isreg():
                starts[name], sizes[name] = entry.offset_data, entry.size
            elif (entry.islnk() or entry.issym()) and (original := _linked_name(entry)) in sizes:
                starts[name], sizes[name] = starts[original], sizes[original]
            elif entry.issym():
                starts[name], sizes[name] = 0, 0  # It counts as an unreadable image, and does not go unnoticed.
            if more := (entry.offset >> 20) - listed:
                listed += more
                advance(more)
        # `tarfile` takes a damaged header, or a file that stops at one, for the end.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    return _PlacedContents(path, starts, sizes)


def _linked_name(link: tarfile.TarInfo) -> str:
    folder = posixpath.dirname(link.name) if link.issym() else ""
    return member_name(posixpath.join(folder, link.linkname))


def _is_compressed(path: Path) -> bool:
    """The name cannot say: a web server may decompress a `.tar.gz` file as it sends it."""
    with tarfile.open(path) as tar:
        return not isinstance(tar.fileobj, io.BufferedReader)


def _decompress(path: Path, file: IO[bytes]) -> None:
    with tarfile.open(path) as tar, progress("Decompressing an archive, MB", None) as advance:
        tar.fileobj.seek(0)
        while block := tar.fileobj.read(2**20):
            file.write(block)
            advance(1)
