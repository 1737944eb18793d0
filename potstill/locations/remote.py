"""What all URLs share: fetching with retries, and the copy in the store."""

import copy
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from potstill.errors import BadInput, CannotMeasure, PotstillError
from potstill.locations.copies import stored_copy
from potstill.locations.fetching import Passing, with_retries
from potstill.locations.secrets import without_secrets, without_signature
from potstill.locations.virtual import MAX_FILE_BYTES, TooLarge, VirtualPath, is_local_failure
from potstill.progress import progress

Advance = Callable[[int], None]


class Url(VirtualPath):
    """A file or folder on another machine."""

    __slots__ = ("_address", "_copy", "_failure", "_files")

    def __init__(self, address: str) -> None:
        self._address = address
        self._copy: Path | None = None
        self._failure: OSError | None = None
        self._files: list[Url] | None = None

    @abstractmethod
    def download(self, file: IO[bytes], limit: int | None, stored_version: str = "") -> str | None:
        """Write the content to `file` and return its version, or return None if that is `stored_version`."""

    @abstractmethod
    def _list_files(self) -> Iterator["Url"]: ...

    def files(self) -> Iterator["Url"]:
        """The files at any depth, as for `VirtualPath.files`. They are listed once in this object's life."""
        if self._files is None:
            self._files = list(self._list_files())
        return iter(self._files)

    @property
    def address(self) -> str:
        """The URL as it was given."""
        return self._address

    def __str__(self) -> str:
        return without_secrets(self._address)

    def content(self, limit: int, keep: bool = True) -> bytes:
        """The file's bytes, as for `VirtualPath.content`."""
        if keep or self._copy:
            return self._stored(limit).read_bytes()
        file = io.BytesIO()
        self.download(file, limit)
        return file.getvalue()

    def local_copy(self, limit: int | None = MAX_FILE_BYTES) -> Path:
        """The store's copy. The server is asked once in this object's life whether it is up to date."""
        with self.naming_failures():
            return self._stored(limit)

    def fetch(self) -> None:
        """Put the file into the store. A failure is remembered, and met again at once by whoever reads the file."""
        try:
            self._stored(MAX_FILE_BYTES)
        except OSError as error:
            if is_local_failure(error):
                raise

    @property
    def was_tried(self) -> bool:
        """Whether it has been fetched, or has failed."""
        return bool(self._copy or self._failure)

    @property
    def is_missing(self) -> bool:
        """Whether a fetch has shown that there is no such file."""
        return isinstance(self._failure, FileNotFoundError)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Turn a failure that ends a command into an error for the user."""
        try:
            yield
        except OSError as error:
            if is_local_failure(error):
                raise
            raise self._named(error) from None

    def _named(self, error: OSError) -> PotstillError:
        match error:
            case Passing():
                return CannotMeasure(f"{self} cannot be fetched: {error}. Check the address and the network.")
            case FileNotFoundError():
                return BadInput(f"{self} does not exist. Check the address.")
            case TooLarge():
                return BadInput(f"{self} cannot be read: {error}. Split it.")
        return BadInput(f"{self} cannot be fetched: {error}. Check the address and your access to it.")

    def _retrying[Result](self, attempt: Callable[[], Result]) -> Result:
        return with_retries("/".join(str(self).split("/", 3)[:3]), attempt)

    @contextmanager
    def _showing_progress(self, size: int | None) -> Iterator[Advance]:
        """Yield a function that takes the number of bytes received so far."""
        if size is not None and size < 2**23:
            yield lambda _: None
            return
        shown = 0

        def received(count: int) -> None:
            nonlocal shown
            if more := count // 2**20 - shown:
                shown += more
                advance(more)

        with progress(f"Fetching {self.name}, MB", size and size // 2**20) as advance:
            yield received

    def _stored(self, limit: int | None) -> Path:
        def write(file: IO[bytes], stored_version: str) -> str | None:
            try:
                return self.download(file, limit, stored_version)
            except OSError as error:
                if not (is_local_failure(error) or isinstance(error, TooLarge)):  # Another limit may allow it.
                    self._failure = copy.copy(error)
                raise

        if self._failure:
            raise copy.copy(self._failure)
        if self._copy is None:
            self._copy = stored_copy(without_signature(self._address), write)
        return self._copy


def is_missing(file: Path | VirtualPath) -> bool:
    """Whether there is no such file. A URL is not asked again, so it must have been fetched."""
    return file.is_missing if isinstance(file, Url) else not file.is_file()
