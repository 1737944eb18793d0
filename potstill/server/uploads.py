"""The images of a request, read into memory under stated limits. Nothing is written to disk."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

MAX_IMAGES = 100
MAX_REQUEST_BYTES = 256 * 2**20
MAX_HELD_BYTES = 2 * MAX_REQUEST_BYTES
"""Of all requests together."""
STALL_SECONDS = 10
SLOW_UPLOAD_SECONDS = 120
"""How far an upload may fall behind `MIN_BYTES_PER_SECOND`."""
MIN_BYTES_PER_SECOND = 2**10
SHUTDOWN_STALL_SECONDS = 2
SHUTDOWN_UPLOAD_SECONDS = 8

# When memory is short, uploads below this pace keep only a share of it.
_BRISK_BYTES_PER_SECOND = 2**20
_SLOW_SHARE = 0.25

_HOW = "Send one image as the body, or several as the files of a multipart form."


def busy() -> HTTPException:
    """The answer for a request that the server has no room for."""
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})


@dataclass
class Upload:
    """One image's file name and bytes, as they arrived."""

    name: str | None = None
    chunks: list[bytes] = field(default_factory=list)

    def take(self) -> bytes:
        """Return the bytes, and let go of them."""
        content = b"".join(self.chunks)
        self.chunks = []
        return content


class _Transfer:
    """The bytes that one request holds, and the pace at which they come."""

    def __init__(self) -> None:
        self.size = 0
        self.is_evicted = False
        self.timeout: asyncio.Timeout | None = None
        """Set while the body is being read."""
        self._brisk_until = time.monotonic() + 1
        self._allowed_until = time.monotonic() + SLOW_UPLOAD_SECONDS

    def add(self, size: int) -> None:
        # Bytes earn time, but only so much, or a fast start would pay for a long trickle.
        now = time.monotonic()
        self.size += size
        self._brisk_until = min(max(self._brisk_until, now - 1) + size / _BRISK_BYTES_PER_SECOND, now + 1)
        self._allowed_until = min(self._allowed_until + size / MIN_BYTES_PER_SECOND, now + SLOW_UPLOAD_SECONDS)
        self._end_in(min(STALL_SECONDS, self._allowed_until - now))

    def is_slow(self) -> bool:
        return self.timeout is not None and self._brisk_until < time.monotonic()

    def evict(self) -> None:
        self.size = 0
        self.is_evicted = True
        self._end_in(0)

    def _end_in(self, seconds: float) -> None:
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + seconds)


class Intake:
    """Counts the bytes that requests hold, from their first chunk until they are answered."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._transfers: dict[int, _Transfer] = {}

    @contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """Count the request's bytes until the block ends."""
        self._transfers[id(request)] = _Transfer()
        try:
            yield
        finally:
            self.held_bytes -= self._transfers.pop(id(request)).size

    async def read(self, request: Request) -> list[Upload]:
        """The request's images. Call it only inside `holding`."""
        _check_size(int(request.headers.get("content-length", 0)))
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind == b"application/json":
            raise HTTPException(415, f"This server opens no URL or path. {_HOW}")
        try:
            reader = _Form(options.get(b"boundary", b"")) if kind == b"multipart/form-data" else _Body()
            with closing(reader):
                await self._receive(request, reader.write)
                uploads = reader.finish()
        except (FormParserError, ClientDisconnect) as error:
            raise HTTPException(400, f"The upload is damaged ({error}). {_HOW}") from None
        if not uploads:
            raise HTTPException(400, f"The request holds no image. {_HOW}")
        return uploads

    async def _receive(self, request: Request, write: Callable[[bytes], None]) -> None:
        transfer = self._transfers[id(request)]
        try:
            async with asyncio.timeout(STALL_SECONDS) as transfer.timeout:
                async for chunk in request.stream():
                    if transfer.is_evicted:
                        break
                    self.held_bytes += len(chunk)
                    transfer.add(len(chunk))
                    _check_size(transfer.size)
                    if self.held_bytes > MAX_HELD_BYTES:
                        self._make_room()
                    write(chunk)
        except TimeoutError:
            if not transfer.is_evicted:
                reason = f"The upload stopped for {STALL_SECONDS} seconds, or was too slow. Send it again."
                raise HTTPException(408, reason, {"Connection": "close"}) from None
        finally:
            transfer.timeout = None
        if transfer.is_evicted:
            raise busy()

    def _make_room(self) -> None:
        """Evict the largest of the slow uploads, or refuse the request that asks if they are not the cause."""
        slow = sorted(filter(_Transfer.is_slow, self._transfers.values()), key=lambda transfer: transfer.size)
        while self.held_bytes > MAX_HELD_BYTES:
            if sum(transfer.size for transfer in slow) <= _SLOW_SHARE * MAX_HELD_BYTES:
                raise busy()
            self.held_bytes -= slow[-1].size
            slow.pop().evict()


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MB. Send fewer images.")


def _file_name(disposition: bytes) -> str:
    """A part's file name. `filename*` comes first, because a `filename` beside it is only its ASCII stand-in."""
    if b"*" in disposition:
        # The form parser skips such parameters. The mail parser gives them as tuples, and raises on bad numbering.
        message = Message()
        message["Content-Disposition"] = disposition.decode("latin-1")
        with suppress(TypeError, ValueError):
            for key, value in message.get_params([], "Content-Disposition"):
                if key == "filename" and isinstance(value, tuple) and value[2]:
                    charset, _, name = value
                    if str(charset).lower() == "iso-8859-1":
                        return name
                    return name.encode("latin-1").decode(errors="replace")
    return parse_options_header(disposition)[1].get(b"filename", b"").decode(errors="replace")


class _Body:
    """Reads a request whose whole body is one image."""

    def __init__(self) -> None:
        self.upload = Upload()

    def write(self, chunk: bytes) -> None:
        self.upload.chunks.append(chunk)

    def finish(self) -> list[Upload]:
        return [self.upload] if any(self.upload.chunks) else []

    def close(self) -> None:
        self.upload = Upload()


class _Form:
    """Reads a multipart form. Every part is taken for an image, whatever its field is called."""

    def __init__(self, boundary: bytes) -> None:
        self.uploads: list[Upload] = []
        self._header = b""
        self._ended = False
        self._parser: MultipartParser | None = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self.uploads[-1].chunks.append(data[start:end]),
                "on_end": self._end,
            },
        )

    def write(self, chunk: bytes) -> None:
        assert self._parser is not None
        self._parser.write(chunk)

    def finish(self) -> list[Upload]:
        if not self._ended:
            raise HTTPException(400, f"The form is cut off. {_HOW}")
        return self.uploads

    def close(self) -> None:
        # The parser's callbacks form a cycle, which would keep the uploads until the next collection.
        self._parser = None
        self.uploads = []

    def _begin(self) -> None:
        if len(self.uploads) == MAX_IMAGES:
            raise HTTPException(413, f"The request is over the limit of {MAX_IMAGES} images. Send fewer.")
        self.uploads.append(Upload())

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        if name := _file_name(self._header):
            self.uploads[-1].name = name
        self._header = b""

    def _end(self) -> None:
        self._ended = True
