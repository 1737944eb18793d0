"""From what a user wrote to a location, and from a folder to its files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from weakref import WeakValueDictionary

from potstill.errors import BadInput
from potstill.locations.archives import ARCHIVE_SUFFIXES, Archive, Member, member_name
from potstill.locations.buckets import DRIVERS, BucketUrl
from potstill.locations.copies import file_version
from potstill.locations.secrets import without_secrets
from potstill.locations.virtual import Location, VirtualPath, is_hidden
from potstill.locations.web import WebUrl

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
# A Parquet file counts as a folder only on the way to one of its images.
_ARCHIVE_END = re.compile(rf"(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})(?=/|$)|\.parquet(?=/\d+(?:/|$))", re.I)
_OPEN_ARCHIVES: WeakValueDictionary[tuple[Location, str], Archive] = WeakValueDictionary()


def locate(place: str | os.PathLike[str] | VirtualPath) -> Location:
    """The location that a path or URL names. An archive counts as a folder. Nothing is fetched."""
    if isinstance(place, VirtualPath):
        return place
    text = os.fspath(place)
    return _through_archive(_url(text) if is_url(text) else Path(text), is_shared=False)


def locate_in(folder: Location, cell: str) -> Location:
    """The location that a table's cell names: a URL, or a path that starts from `folder`."""
    if is_url(cell):
        return _through_archive(_url(cell))
    cell = cell.replace("\\", "/")
    joined = Path(cell) if cell.startswith("/") and not isinstance(folder, Member) else folder / cell
    return _through_archive(joined) if _ARCHIVE_END.search(cell) else joined


def is_url(text: str) -> bool:
    """Whether a text starts like `https://` or `s3://`."""
    return bool(_SCHEME.match(text))


def is_plain_path(text: str) -> bool:
    """Whether a text can only be a path on this machine, which is quicker to find out than its location."""
    return not (is_url(text) or _ARCHIVE_END.search(text.replace(os.sep, "/")))


def as_text(location: Location) -> str:
    """The text from which `locate` makes the location again. It may hold credentials, so show `str` instead."""
    return str(location) if isinstance(location, Path) else location.address


def files_under(folder: Location) -> Iterator[Location]:
    """The files at any depth, by name, without hidden ones. Links are followed, but never in a circle."""
    return _walk(folder, frozenset()) if isinstance(folder, Path) else folder.files()


def _url(text: str) -> Location:
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        return WebUrl(f"{scheme}://{rest}")
    if scheme in DRIVERS:
        return BucketUrl(f"{scheme}://{rest}")
    if scheme == "file":
        return Path(unquote(rest.removeprefix("localhost")))
    raise BadInput(
        f"{without_secrets(text).partition('?')[0]} is of a kind that potstill cannot read. "
        "Give a path, or a URL that starts with https://, http://, s3://, gs:// or hf://."
    )


def _through_archive(location: Location, is_shared: bool = True) -> Location:
    """As a member, if a part of its path is an archive. With `is_shared`, a table's rows open each archive once."""
    if isinstance(location, Member):
        return location
    text = location.as_posix() if isinstance(location, Path) else location.address
    text, mark, query = text.partition("?") if isinstance(location, WebUrl) else (text, "", "")
    # A host may be named like an archive.
    start = 0 if isinstance(location, Path) else len("/".join(text.split("/", 3)[:3]))
    for match in _ARCHIVE_END.finditer(text, start):
        inner = text[match.end() :]
        file = type(location)(text[: match.end()] + mark + query) if inner else location  # type: ignore[call-arg]
        if isinstance(file, Path) and not file.is_file():
            continue
        key = (file, file_version(file) if isinstance(file, Path) else "")
        archive = _OPEN_ARCHIVES.setdefault(key, Archive(file)) if is_shared else Archive(file)
        return Member(archive, member_name(unquote(inner) if isinstance(file, WebUrl) else inner))
    return location


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_hidden(entry.name))
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, above | {real})
        else:
            yield folder / name
