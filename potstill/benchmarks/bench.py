"""One runner's latency, throughput, memory and cost."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from potstill.errors import BadInput
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Runner
from potstill.runtime.timing import TURN_SECONDS, call_times, filled, quantile_interval, throughput_trial

_WARM_UP_SECONDS = 0.2
_LEAST_CALLS = 10
# Six is the fewest values whose extremes are a 95% interval for the median.
_LEAST_TRIALS = 6
_MOST_FILES = 2048
_MEMORY_POLL_SECONDS = 0.02


def estimate(values: Sequence[float] | np.ndarray, quantile: float = 0.5) -> dict[str, float]:
    return dict(zip(("value", "low", "high"), quantile_interval(np.asarray(values), quantile), strict=True))


def cost_per_million(images_per_second: float, price_per_hour: float | None) -> float | None:
    return None if price_per_hour is None else price_per_hour / 3600 / images_per_second * 1e6


def model_alone(runner: Runner, pixels: np.ndarray, batch_size: int, seconds: float) -> dict[str, Any]:
    """Copies to and from a GPU are included, and each call is finished before its time is taken."""
    batch = filled(pixels, batch_size)
    call = partial(runner.run, batch, alone=True)
    call_times(call, _WARM_UP_SECONDS, least=2)
    milliseconds = 1e3 * call_times(call, seconds, _LEAST_CALLS)
    speeds = [throughput_trial(runner, batch) for _ in range(1 + max(_LEAST_TRIALS, round(seconds / TURN_SECONDS)))][1:]
    latency = {f"p{percentile}": estimate(milliseconds, percentile / 100) for percentile in (50, 95, 99)}
    return {
        "batch_size": batch_size,
        "calls": len(milliseconds),
        "latency_ms": latency,
        "images_per_second": estimate(speeds),
    }


def files_per_second(predictor: Predictor, paths: Sequence[Path], count: int) -> float:
    started = time.perf_counter()
    for row in predictor.stream(islice(cycle(paths), count)):
        if row["error"]:
            raise BadInput(f"{row['path']} cannot be timed: {row['error']}. Remove it from the folder.")
    return count / (time.perf_counter() - started)


def from_files(predictor: Predictor, paths: Sequence[Path], seconds: float) -> dict[str, Any]:
    """Every trial labels the same files, spread evenly over the folder and already in the system's cache."""
    least = 8 * predictor.runner.batch_size * predictor.runner.callers
    count = max(least, int(files_per_second(predictor, paths, least) * seconds / 2))
    chosen = [paths[at] for at in np.linspace(0, len(paths) - 1, min(len(paths), count, _MOST_FILES)).astype(int)]
    speeds = [files_per_second(predictor, chosen, count) for _ in range(1 + _LEAST_TRIALS)][1:]
    milliseconds = [1e3 / files_per_second(predictor, [path], 1) for path in islice(cycle(chosen), least + 1)][1:]
    latency = {f"p{percentile}": estimate(milliseconds, percentile / 100) for percentile in (50, 95, 99)}
    return {"files": len(chosen), "latency_ms": latency, "images_per_second": estimate(speeds)}


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Yields a list that fills with the process's resident bytes."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(_MEMORY_POLL_SECONDS):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
