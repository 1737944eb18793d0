"""Files behind `http://` and `https://`, and folders that a web server lists."""

import os
import posixpath
import re
from collections.abc import Iterator
from html import unescape
from io import BytesIO
from typing import IO
from urllib.parse import quote, unquote, urljoin

from potstill.locations.remote import Url
from potstill.locations.virtual import MAX_FILE_BYTES, is_hidden

_FILE_NAME = re.compile(r"\.[a-z]\w{1,6}$", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^<>]*?href=(["'])([^<>]*?)\1""", re.IGNORECASE)
# A server that follows a link in a circle would list folders without end.
_DEEPEST_FOLDER = 16


class WebUrl(Url):
    """A file on a web server, or a folder whose index page links to its files."""

    __slots__ = ()

    @property
    def parts(self) -> tuple[str, ...]:
        """The host, and then each name below it."""
        scheme, _, host, *names = str(self).partition("?")[0].split("/")
        return (f"{scheme}//{host}", *(unquote(name) for name in names if name))

    @property
    def parent(self) -> "WebUrl":
        """The folder that holds it. As in a browser, parameters do not pass on to other files."""
        return self / ".."

    def __truediv__(self, names: str | os.PathLike[str]) -> "WebUrl":
        scheme, _, host, *path = self._place.split("/")
        joined = posixpath.normpath(posixpath.join("/", *path, quote(os.fsencode(names))))
        return WebUrl(f"{scheme}//{host}{joined}")

    def is_dir(self) -> bool:
        """Whether the server has an index page for it. A name such as `labels.csv` is taken for a file unasked."""
        if "?" in self.address or (len(self.parts) > 1 and _FILE_NAME.search(self.address)):
            return False
        return bool(self._entries())

    def is_file(self) -> bool:
        """Whether it can be fetched. Signed URLs allow no lighter question."""
        if self.is_dir():
            return False
        with self.naming_failures():
            try:
                self._stored(MAX_FILE_BYTES)
            except FileNotFoundError:
                return False
        return True

    def iterdir(self) -> Iterator["WebUrl"]:
        """What the folder's index page links to."""
        return (entry for _, entry in sorted(self._entries().items()))

    def _list_files(self) -> Iterator["WebUrl"]:
        return self._walk(_DEEPEST_FOLDER)

    def download(self, file: IO[bytes], limit: int | None, stored_version: str = "") -> str | None:
        """As for `Url.download`."""
        from potstill.locations.http import get

        return self._retrying(lambda: get(self.address, file, limit, stored_version, self._showing_progress))

    @property
    def _place(self) -> str:
        return self.address.partition("#")[0].partition("?")[0]

    def _walk(self, depth: int) -> Iterator["WebUrl"]:
        for entry in self.iterdir():
            if is_hidden(entry.name):
                continue
            if not entry.address.endswith("/"):
                yield entry
            elif depth:
                yield from entry._walk(depth - 1)

    def _entries(self) -> dict[str, "WebUrl"]:
        """The links that lead directly into this folder, by name. Those of folders end in a slash."""
        page, content = WebUrl(self._place.rstrip("/") + "/"), BytesIO()
        with self.naming_failures():
            try:
                page.download(content, MAX_FILE_BYTES)
            except (FileNotFoundError, PermissionError):
                return {}
        entries = {}
        folder = unquote(str(page))
        for _, link in _LINK.findall(content.getvalue().decode(errors="replace")):
            target = urljoin(str(page), unescape(link))
            name = unquote(target).removeprefix(folder).removesuffix("/")
            if name and "/" not in name and "?" not in target and "#" not in target:
                entries[name] = WebUrl(page.address + quote(name) + ("/" if target.endswith("/") else ""))
        return entries
