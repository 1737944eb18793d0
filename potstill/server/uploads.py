"""The images of a request, read into memory under stated limits. Nothing is written to disk."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

MAX_IMAGES = 100
MAX_REQUEST_BYTES = 256 * 2**20
MAX_HELD_BYTES = 2 * MAX_REQUEST_BYTES
"""Of all requests together."""
UPLOAD_SECONDS = 120

_HOW = "Send one image as the body, or several as the files of a multipart form."


def busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})


@dataclass
class Upload:
    name: str | None = None
    chunks: list[bytes] = field(default_factory=list)

    def take(self) -> bytes:
        content, self.chunks = b"".join(self.chunks), []
        return content


class Intake:
    """Counts the bytes that requests hold, from their first chunk until they are answered."""

    def __init__(self) -> None:
        self.held = 0
        self._by_request: dict[int, int] = {}

    @contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        self._by_request[id(request)] = 0
        try:
            yield
        finally:
            self.held -= self._by_request.pop(id(request))

    async def read(self, request: Request) -> list[Upload]:
        """Only inside `holding`."""
        _check_size(int(request.headers.get("content-length", 0)))
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind == b"application/json":
            raise HTTPException(415, f"This server opens no URL or path. {_HOW}")
        try:
            reader = _Form(options.get(b"boundary", b"")) if kind == b"multipart/form-data" else _Body()
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    self.held += len(chunk)
                    self._by_request[id(request)] += len(chunk)
                    _check_size(self._by_request[id(request)])
                    if self.held > MAX_HELD_BYTES:
                        raise busy()
                    reader.write(chunk)
        except TimeoutError:
            raise HTTPException(408, f"The upload took more than {UPLOAD_SECONDS} seconds.") from None
        except (FormParserError, ClientDisconnect) as error:
            raise HTTPException(400, f"The upload is damaged ({error}). {_HOW}") from None
        if not (uploads := reader.finish()):
            raise HTTPException(400, f"The request holds no image. {_HOW}")
        return uploads


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MB. Send fewer images.")


class _Body:
    def __init__(self) -> None:
        self.upload = Upload()

    def write(self, chunk: bytes) -> None:
        self.upload.chunks.append(chunk)

    def finish(self) -> list[Upload]:
        return [self.upload] if any(self.upload.chunks) else []


class _Form:
    """Every part is taken for an image, whatever its field is called."""

    def __init__(self, boundary: bytes) -> None:
        self.uploads: list[Upload] = []
        self._header, self._ended = b"", False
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
        self._parser = None  # Its callbacks form a cycle, which would keep the uploads until the next collection.
        if not self._ended:
            raise HTTPException(400, f"The form is cut off. {_HOW}")
        return self.uploads

    def _begin(self) -> None:
        if len(self.uploads) == MAX_IMAGES:
            raise HTTPException(413, f"The request is over the limit of {MAX_IMAGES} images. Send fewer.")
        self.uploads.append(Upload())

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        if name := parse_options_header(self._header)[1].get(b"filename"):
            self.uploads[-1].name = name.decode(errors="replace")
        self._header = b""

    def _end(self) -> None:
        self._ended = True
