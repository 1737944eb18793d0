"""One HTTP request. fsspec's HTTP driver cannot ask whether a file has changed, or stop at a size limit."""

import ipaddress
import json
import logging
import os
import ssl
import time
import urllib.request
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import lru_cache
from http.client import responses
from typing import IO, Any
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3
from urllib3 import exceptions

from potstill.locations.fetching import FETCHES_AT_ONCE, LEAST_BYTES_PER_SECOND, Passing, Throttled, timeout
from potstill.locations.remote import Advance
from potstill.locations.virtual import TooLarge

_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_ONLY_REDIRECTS = urllib3.Retry(
    total=None, connect=False, read=False, other=0, redirect=8, respect_retry_after_header=False
)
_BLOCK_BYTES = 2**20

# urllib3 logs whole URLs. The host program's own requests stay in its log.
_IS_FETCHING = ContextVar("is_fetching", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _: not _IS_FETCHING.get())


def get(
    address: str,
    file: IO[bytes],
    limit: int | None,
    stored_version: str,
    showing_progress: Callable[[int | None], AbstractContextManager[Advance]],
) -> str | None:
    """One attempt at `Url.download`. No error repeats the library's or the server's words, which may hold the URL."""
    token = _IS_FETCHING.set(True)
    try:
        response = _request(address, json.loads(stored_version or "{}"))
        try:
            if response.status == 304 and stored_version:
                response.drain_conn()
                return None
            _check_status(response)
            with showing_progress(response.length_remaining) as received:
                _receive(response, file, limit, received)
            return _version(response)
        finally:
            if not response.closed:
                response.close()
            response.release_conn()
    except (exceptions.HTTPError, ValueError) as error:
        raise _failure(error) from None
    finally:
        _IS_FETCHING.reset(token)


def _request(address: str, conditions: dict[str, str]) -> urllib3.BaseHTTPResponse:
    parts = urlsplit(address)
    headers = {"User-Agent": "potstill", **conditions, **urllib3.make_headers(basic_auth=_credentials(parts))}
    host = parts.netloc.rpartition("@")[2]
    return _pool(parts.scheme, _proxy(parts.scheme, parts.hostname or ""), os.getpid()).urlopen(
        "GET",
        address.replace(parts.netloc, host, 1),
        headers=headers,
        timeout=timeout(),
        retries=_ONLY_REDIRECTS,
        preload_content=False,
    )


def _credentials(parts: SplitResult) -> str | None:
    """urllib3 encodes them as Latin-1, which passes the URL's own bytes on."""
    if parts.username is None:
        return None
    return unquote(f"{parts.username}:{parts.password or ''}".encode(), "latin-1")


@lru_cache(maxsize=1024)
def _proxy(scheme: str, host: str) -> str | None:
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


@lru_cache
def _pool(scheme: str, proxy: str | None, _process: int) -> urllib3.PoolManager:
    """A forked process must not share its parent's connections."""
    options: dict[str, Any] = {"maxsize": FETCHES_AT_ONCE}
    if scheme == "https":  # Or each connection would load the system's certificates anew.
        options["ssl_context"] = ssl.create_default_context()
    if proxy is None:
        return urllib3.PoolManager(**options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.make_headers(proxy_basic_auth=_credentials(urlsplit(proxy)))
    return urllib3.ProxyManager(proxy, proxy_headers=login, **options)


def _check_status(response: urllib3.BaseHTTPResponse) -> None:
    if response.status in (200, 203):
        return
    cause = f"HTTP {response.status} {responses.get(response.status, '')}".strip()
    if response.status in _PASSING_STATUSES:
        asked = response.headers.get("Retry-After", "")
        raise (Throttled if response.status == 429 else Passing)(cause, float(asked) if asked.isdecimal() else 0)
    if response.status in (404, 410):
        raise FileNotFoundError(cause)
    raise PermissionError(cause) if response.status in (401, 403) else OSError(cause)


def _receive(response: urllib3.BaseHTTPResponse, file: IO[bytes], limit: int | None, received: Advance) -> None:
    if limit and (response.length_remaining or 0) > limit:
        raise TooLarge(limit)
    file.seek(0)
    file.truncate()
    count, due = 0, time.monotonic() + timeout()
    while block := response.read1(_BLOCK_BYTES):
        count += len(block)
        if limit and count > limit:
            raise TooLarge(limit)
        if time.monotonic() > due + count / LEAST_BYTES_PER_SECOND:
            raise Passing("the answer came too slowly")
        file.write(block)
        received(count)


def _version(response: urllib3.BaseHTTPResponse) -> str:
    """The header with which to ask for the file only if it has changed."""
    if tag := response.headers.get("ETag"):
        return json.dumps({"If-None-Match": tag})
    modified = response.headers.get("Last-Modified")
    # A file that was written in this very second could change again without getting another date.
    if modified and modified != response.headers.get("Date"):
        return json.dumps({"If-Modified-Since": modified})
    return ""


def _failure(error: BaseException) -> OSError:
    match error:
        case exceptions.MaxRetryError(reason=exceptions.ResponseError()):
            return OSError("it redirects too often")
        case exceptions.MaxRetryError(reason=Exception() as reason):
            return _failure(reason)
        case exceptions.NameResolutionError():
            return Passing("the host is not known")
        case exceptions.NewConnectionError():
            return Passing("the host takes no connection")
        case exceptions.TimeoutError():
            return Passing(f"no answer within {timeout():g} s")
        case exceptions.ProxyError():
            return Passing("the proxy failed")
        case exceptions.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return OSError("the server's certificate is not trusted; SSL_CERT_FILE can name a file of authorities")
        case ValueError():
            return OSError("it is not a valid address")
    return Passing("the connection was cut off")
