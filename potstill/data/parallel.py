"""Ordered parallel work on a stream, in constant memory. Threads suffice: codecs and runtimes free the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat, takewhile
from typing import cast

from potstill.machine import usable_cores

_QUEUED_PER_THREAD = 4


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
