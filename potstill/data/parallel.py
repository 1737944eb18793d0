"""Ordered parallel work on a stream, in constant memory. Threads suffice: codecs and runtimes free the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat, takewhile
from queue import SimpleQueue
from threading import Thread
from typing import Any, cast

from potstill.locations.fetching import FETCHES_AT_ONCE
from potstill.machine import usable_cores

_QUEUED_PER_THREAD = 4
_FETCHED_BYTES_HELD = 128 * 2**20
_FEWEST_FETCHES = 8


def prefetched[Item](items: Iterable[Item]) -> Iterator[Item]:
    """The same items, none of which may be None, drawn a few ahead by one other thread."""
    stream = iter(items)
    ahead = parallel_map(lambda _: next(stream, None), repeat(None), threads=1)
    return cast(Iterator[Item], takewhile(lambda item: item is not None, ahead))


def parallel_map[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(item)` for each item in order, on one thread per core by default, and only a few items ahead."""
    threads = threads or usable_cores()
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= threads * _QUEUED_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def fetched_ahead[Item, Result](
    fetch: Callable[[Item], tuple[Result, int]],
    items: Iterable[Item],
    is_remote: Callable[[Item], bool] = lambda _: True,
    most_ahead: int = 4 * FETCHES_AT_ONCE,
) -> Iterator[Item | Result]:
    """The items in order, each remote one replaced by what `fetch` gives, which also says how many bytes that holds.

    Many are fetched at once if they are small. A stream without remote items starts no thread.
    """
    pool = _DaemonPool()
    pending: deque[Future[tuple[Result, int]] | Item] = deque()
    usual_bytes = 2 * _FETCHED_BYTES_HELD / FETCHES_AT_ONCE

    def take() -> Item | Result:
        nonlocal usual_bytes
        oldest = pending.popleft()
        if not isinstance(oldest, Future):
            return oldest
        result, size = oldest.result()
        usual_bytes = max(1, 0.9 * usual_bytes + 0.1 * size)
        return result

    try:
        for item in items:
            if is_remote(item):
                pending.append(pool.submit(fetch, item))
            elif pending:
                pending.append(item)
            else:
                yield item
            while len(pending) >= min(max(_FETCHED_BYTES_HELD / usual_bytes, _FEWEST_FETCHES), most_ahead):
                yield take()
        while pending:
            yield take()
    finally:
        for waiting in pending:
            if isinstance(waiting, Future):
                waiting.cancel()
        pool.close()


class _DaemonPool:
    """Python waits at its exit for the threads of a `ThreadPoolExecutor`, so Ctrl-C would wait for a silent server."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None] = SimpleQueue()
        self._threads = 0

    def submit[Item, Result](self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, work, item))
        if self._threads < FETCHES_AT_ONCE:
            self._threads += 1
            Thread(target=self._serve, daemon=True).start()
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while self._run(self._jobs.get()):
            pass

    def _run(self, job: tuple[Future[Any], Callable[[Any], Any], Any] | None) -> bool:
        """A method of its own, so that a waiting thread does not hold on to its last result."""
        if job is None:
            return False
        future, work, item = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(item))
            except BaseException as error:
                future.set_exception(error)
        return True
