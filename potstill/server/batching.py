"""A bounded queue of images, from which each thread takes as many as are waiting, up to a batch."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from potstill.runtime.predictor import Predictor, Row

Job = tuple[bytes, "asyncio.Future[Row]"]


class Batcher:
    """Labels images on worker threads, in batches that never wait to fill. Call it only from the event loop."""

    def __init__(self, predictor: Predictor, capacity: int, on_batch: Callable[[int], None]) -> None:
        self.predictor = predictor
        self.capacity = capacity
        self.on_batch = on_batch
        self.pending = 0
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(predictor.runner.callers)]

    def start(self) -> None:
        """Start the worker threads."""
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Finish all images that were accepted, and end the threads."""
        self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def has_room(self, images: int) -> bool:
        """Whether this many more images may be queued. An empty queue takes any number."""
        return not self.pending or self.pending + images <= self.capacity

    async def label(self, images: Sequence[bytes]) -> list[Row]:
        """Queue the images, and return their rows in order."""
        jobs = [(image, asyncio.get_running_loop().create_future()) for image in images]
        self.pending += len(jobs)
        for job in jobs:
            self._jobs.put(job)
        return [await future for _, future in jobs]

    def _work(self) -> None:
        while jobs := self._take():
            rows: Sequence[Row | Exception]
            try:
                rows = self.predictor.label_batch([image for image, _ in jobs], embeddings=True)
            except Exception as error:  # Whatever goes wrong, the requests must get an answer and the thread go on.
                rows = [error] * len(jobs)
            futures = [future for _, future in jobs]
            futures[0].get_loop().call_soon_threadsafe(self._finish, futures, rows)
            del jobs  # Or an idle thread would hold on to its last uploads.

    def _take(self) -> list[Job]:
        taken = [self._jobs.get()]
        # A fair share, so that a few images are spread over all threads.
        share = min(self.predictor.runner.batch_size, 1 + self._jobs.qsize() // len(self._threads))
        with suppress(queue.Empty):
            while len(taken) < share:
                taken.append(self._jobs.get_nowait())
        if None in taken:
            self._jobs.put(None)
        return [job for job in taken if job]

    def _finish(self, futures: Sequence["asyncio.Future[Row]"], rows: Sequence[Row | Exception]) -> None:
        self.pending -= len(futures)
        self.on_batch(len(futures))
        for future, row in zip(futures, rows, strict=True):
            if future.cancelled():
                continue
            if isinstance(row, Exception):
                future.set_exception(row)
            else:
                future.set_result(row)
