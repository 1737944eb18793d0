"""Zip and tar files, read where they are as if they were folders."""

import os
import posixpath
import shutil
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol

from potstill.errors import BadInput, first_line
from potstill.locations.copies import file_version, stored_copy
from potstill.locations.virtual import MAX_FILE_BYTES, Location, TooLarge, VirtualPath, local_copy, visible_by_name

COMPRESSED_TAR_SUFFIXES = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
TAR_SUFFIXES = (".tar", *COMPRESSED_TAR_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", *TAR_SUFFIXES)

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, ValueError, RuntimeError)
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


class PlacedContents:
    """Files that lie whole, one after another, in one local file."""

    def __init__(self, path: Path, starts: dict[str, int], sizes: dict[str, int]) -> None:
        self._path, self._starts, self.sizes = path, starts, sizes

    def read(self, name: str) -> bytes:
        """One file's bytes."""
        with self._path.open("rb") as file:
            file.seek(self._starts[name])
            return file.read(self.sizes[name])


class Archive:
    """A file that holds others. It is fetched and opened on first use."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self._lock = threading.Lock()
        self._contents: Contents | None = None

    @property
    def contents(self) -> Contents:
        """Its files. Raises `BadInput` if it is missing or damaged."""
        with self._lock:
            if self._contents is None:
                path = local_copy(self.file, None)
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

    def _open(self, path: Path) -> Contents:
        name = self.file.name.lower()
        if name.endswith(".zip"):
            return _ZipContents(path)
        return _tar_contents(_decompressed(path) if name.endswith(COMPRESSED_TAR_SUFFIXES) else path)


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
        return self if file == self.archive.file else Member(type(self.archive)(file), self.inner)

    def is_dir(self) -> bool:
        """Whether it is the archive itself, or a folder in it."""
        return self._has_archive() and (not self.inner or self.inner in self.archive.folders)

    def is_file(self) -> bool:
        """Whether the archive holds such a file."""
        return self._has_archive() and self.inner in self.archive.contents.sizes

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
        version = file_version(local_copy(self.archive.file, None))

        def write(file: IO[bytes], stored_version: str) -> str | None:
            if stored_version == version:
                return None
            with naming_damage(self):
                content = self.content(limit or MAX_FILE_BYTES)
            file.write(content)
            return version

        return stored_copy(self.resolve().address, write)

    def _has_archive(self) -> bool:
        file = self.archive.file
        return self.archive._contents is not None or not isinstance(file, Path) or file.is_file()

    def _below(self, archive: str) -> str:
        if not self.inner:
            return archive
        place, mark, query = archive.partition("?") if archive.startswith("http") else (archive, "", "")
        return f"{place}/{self.inner}{mark}{query}"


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
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # The disk's own failure, and not the archive's.
            raise
        cause = first_line(error).rstrip(":")
        raise BadInput(f"{file} is damaged or cut short ({cause}). Copy or download it again.") from error


def tar_entries(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """A tar file's entries. `tarfile` alone takes a damaged header, or a file that stops at one, for the end."""
    while entry := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]
        yield entry
    if not tar.has_end_mark:  # type: ignore[attr-defined]
        raise tarfile.ReadError("it has no end mark")


def open_tar(path: Path, stream: bool = False) -> tarfile.TarFile:
    """Open a tar file for `tar_entries`. As a `stream` it may be compressed, and can be read only from start to end."""
    return (
        tarfile.open(path, "r|*", tarinfo=_Entry, bufsize=2**16)
        if stream
        else tarfile.open(path, "r:*", tarinfo=_Entry)
    )


class _Entry(tarfile.TarInfo):
    __slots__ = ()

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "_Entry":
        """Notes on the tar file whether the last header was the block of zeros that ends it."""
        tar.has_end_mark = False  # type: ignore[attr-defined]
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            tar.has_end_mark = True  # type: ignore[attr-defined]
            raise


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without marking them so."""
    name = entry.filename
    if not entry.flag_bits & _ZIP_NAME_IS_UTF8 and not name.isascii():
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = entry.filename
    return member_name(name)


def _tar_contents(path: Path) -> PlacedContents:
    starts, sizes = dict[str, int](), dict[str, int]()
    with open_tar(path) as tar:
        for entry in tar_entries(tar):
            name = member_name(entry.name)
            if entry.isreg():
                starts[name], sizes[name] = entry.offset_data, entry.size
            elif entry.islnk() and (original := member_name(entry.linkname)) in sizes:
                starts[name], sizes[name] = starts[original], sizes[original]
    return PlacedContents(path, starts, sizes)


def _decompressed(path: Path) -> Path:
    """A compressed tar file can be read only from its start, so the store keeps it without the compression."""
    version = file_version(path)

    def write(file: IO[bytes], stored_version: str) -> str | None:
        if stored_version == version:
            return None
        with tarfile.open(path) as tar:
            tar.fileobj.seek(0)
            shutil.copyfileobj(tar.fileobj, file)
        return version

    return stored_copy(f"{path.resolve()} decompressed", write)
