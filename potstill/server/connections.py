"""Drops clients that stall where no endpoint sees it: around the headers, while being answered, and at shutdown."""

import asyncio
import math

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from potstill.server import uploads

_CHECK_SECONDS = 0.25


class WatchedConnection(HttpToolsProtocol):
    """Uvicorn's connection, which by itself waits for a client without limit."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start to watch the client."""
        super().connection_made(transport)
        self._active_at = self._answered_at = self.loop.time()
        self._shutdown_at = math.inf
        self._unsent_bytes = 0
        self._next_check = self.loop.call_later(_CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop watching."""
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Note that the client is active."""
        self._active_at = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        """Start the client's time for its next request."""
        self._active_at = self._answered_at = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        """Shorten the client's time."""
        self._shutdown_at = self.loop.time()
        super().shutdown()

    def _check(self) -> None:
        if (unsent_bytes := self.transport.get_write_buffer_size()) != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            self._active_at = self.loop.time()
        if self.loop.time() >= self._deadline():
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(_CHECK_SECONDS, self._check)

    def _deadline(self) -> float:
        has_request = self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused
        if has_request and (self.pipeline or not self.cycle.more_body):
            return math.inf  # It is the client that waits.
        if self._shutdown_at < math.inf:
            last_chance = max(self._shutdown_at, self._answered_at) + uploads.SHUTDOWN_UPLOAD_SECONDS
            return min(self._active_at + uploads.SHUTDOWN_STALL_SECONDS, last_chance)
        if has_request:
            return math.inf  # The endpoint times the body, and can say why it gives up.
        return min(self._active_at + uploads.STALL_SECONDS, self._answered_at + uploads.SLOW_UPLOAD_SECONDS)
