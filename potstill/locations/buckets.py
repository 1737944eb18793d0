"""Files in S3, Google Cloud Storage and the Hugging Face Hub, through fsspec's drivers."""

import os
import posixpath
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from potstill.errors import require_extra
from potstill.locations.fetching import FETCHES_AT_ONCE, LEAST_BYTES_PER_SECOND, Passing, timeout
from potstill.locations.remote import Url
from potstill.locations.virtual import TooLarge, visible_by_name

DRIVERS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "hf": ("hf", "huggingface_hub")}
"""By a URL's scheme: the extra that brings its driver, and that driver's module."""

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id")
_BLOCK_BYTES = 16 * 2**20
# Listing a folder is one call, however many requests it takes.
_TIMEOUTS_PER_LISTING = 180

Info = dict[str, Any]


class BucketUrl(Url):
    """A file or folder in a cloud store. The driver finds credentials where its own tools keep them."""

    __slots__ = ("_known",)

    def __init__(self, address: str, known: Info | None = None) -> None:
        super().__init__(address.rstrip("/"))
        self._known = known

    @property
    def parts(self) -> tuple[str, ...]:
        """The bucket, and then each name below it."""
        scheme, _, bucket, *names = f"{self}/".split("/", -1)
        return (f"{scheme}//{bucket}", *filter(None, names))

    @property
    def parent(self) -> "BucketUrl":
        """The folder that holds it."""
        return self / ".."

    def __truediv__(self, names: str | os.PathLike[str]) -> "BucketUrl":
        scheme, _, bucket, *path = self.address.split("/")
        return BucketUrl(f"{scheme}//{bucket}{posixpath.normpath(posixpath.join('/', *path, names))}")

    def is_dir(self) -> bool:
        """Whether any file's name starts with it."""
        return self._type() == "directory"

    def is_file(self) -> bool:
        """Whether it is a file."""
        return self._type() == "file"

    def iterdir(self) -> Iterator["BucketUrl"]:
        """The files and folders directly in this folder."""
        return iter(self._listed("ls").values())

    def _list_files(self) -> Iterator["BucketUrl"]:
        """Each comes with its size and version, so that nothing needs to be asked about it."""
        files = {name: entry for name, entry in self._listed("find").items() if entry.is_file()}
        return (files[name] for name in visible_by_name(iter(files)))

    def download(self, file: IO[bytes], limit: int | None, stored_version: str = "") -> str | None:
        """As for `Url.download`."""
        info = self._info()
        if info["type"] != "file":
            raise IsADirectoryError("it is a folder")
        size, version = info["size"], _version(info)
        if limit and size > limit:
            raise TooLarge(limit)
        if version and version == stored_version:
            return None
        with self._showing_progress(size) as received:
            for start in range(0, size, _BLOCK_BYTES):
                count = min(_BLOCK_BYTES, size - start)
                # The last block asks for a byte more, which shows whether the file has grown.
                end = start + count + (start + count == size)
                block = self._call("cat_file", timeout() + count / LEAST_BYTES_PER_SECOND, start=start, end=end)
                if len(block) != count:
                    raise OSError("it changed while it was being fetched")
                file.write(block)
                received(start + count)
        if size > _BLOCK_BYTES and _version(self._call("info", timeout())) != version:
            raise OSError("it changed while it was being fetched")
        return version

    def _type(self) -> str | None:
        with self.naming_failures():
            try:
                return self._info()["type"]
            except FileNotFoundError:
                return None

    def _info(self) -> Info:
        if self._known is None:
            self._known = _essentials(self._call("info", timeout()))
        return self._known

    def _listed(self, method: str) -> dict[str, "BucketUrl"]:
        """What the driver's `ls` or `find` gives, by its path below this folder."""
        with self.naming_failures():
            prefix = self._info()["name"].rstrip("/") + "/"
            found = self._call(method, _TIMEOUTS_PER_LISTING * timeout(), detail=True)
        entries = {}
        for info in found.values() if isinstance(found, dict) else found:
            name = info["name"].removeprefix(prefix)
            # A console's "create folder" leaves an empty file whose name ends in a slash.
            if info["name"].startswith(prefix) and name and not name.endswith("/"):
                entries[name] = BucketUrl(f"{self.address}/{name}", _essentials(info))
        return entries

    def _call(self, method: str, seconds: float, **arguments: Any) -> Any:
        if str(self) != self.address:
            raise PermissionError("credentials belong in the environment, and not in the URL")
        scheme = self.address.partition(":")[0]
        driver = _driver(scheme, os.getpid())
        if scheme == "hf":
            arguments |= _hub_options(method, is_repository=len(self.parts) <= 3)
        if driver.async_impl:  # The others have timeouts of their own.
            arguments["timeout"] = seconds

        def attempt() -> Any:
            try:
                return getattr(driver, method)(self.address, **arguments)
            except Exception as error:  # Each driver lets its own client library's errors through.
                raise _failure(error) from None

        return self._retrying(attempt)


@lru_cache
def _driver(scheme: str, _process: int) -> Any:
    require_extra(*DRIVERS[scheme])
    import fsspec

    options: Info = {"use_listings_cache": False}
    if scheme == "s3":
        # Retries happen in `with_retries`. botocore's would multiply them.
        client = {"max_pool_connections": FETCHES_AT_ONCE, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = client | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return fsspec.filesystem(scheme, **options)


def _hub_options(method: str, is_repository: bool) -> Info:
    """Unless it is told otherwise, the Hub's driver reads ahead, trusts old listings, and gives no file's version."""
    if method == "cat_file":
        return {"cache_type": "none"}
    if method == "info":
        return {} if is_repository else {"refresh": True, "expand_info": True}
    return {"refresh": True}


def _essentials(info: Info) -> Info:
    return {key: info[key] for key in ("name", "type", "size", *_VERSION_KEYS) if key in info}


def _version(info: Info) -> str:
    return next((f"{info[key]} {info['size']}" for key in _VERSION_KEYS if info.get(key)), "")


def _failure(error: Exception) -> OSError:
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError("no such file")
    if type(error).__name__ == "NoCredentialsError":
        return PermissionError("no AWS credentials were found; for a public bucket, set FSSPEC_S3_ANON=true")
    if isinstance(error, PermissionError) or getattr(getattr(error, "response", None), "status_code", 0) in (401, 403):
        return PermissionError("access is denied")
    if isinstance(error, TimeoutError):
        return Passing("no answer in time")
    # Only the kind is told, since a store's message can repeat the key that it refused.
    return OSError("it is not a valid address") if isinstance(error, ValueError) else Passing(type(error).__name__)
