"""Timing after warm-up, with rivals taking turns so that a slow moment of the machine hits them alike."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from scipy.special import bdtr

from potstill.data.parallel import parallel_map
from potstill.runtime.runner import Runner

Trial = Callable[[], float]
"""Takes one measurement."""

TURN_SECONDS = 0.05
_THREAD_START_SECONDS = 60


def call_times(call: Callable[[], object], seconds: float, least: int = 1) -> np.ndarray:
    """Repeat a call for this many seconds, and at least `least` times. Returns the seconds that each took."""
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds or len(times) <= least:
        call()
        times.append(time.perf_counter())
    return np.diff(times)


def latency_trial(runner: Runner, pixels: np.ndarray, percentile: float = 50) -> float:
    """The seconds for one call with the machine to itself."""
    # Enough calls that at least one lies beyond the percentile.
    least_calls = math.ceil(150 / (100 - percentile))
    times = call_times(partial(runner.run, pixels, exclusive=True), TURN_SECONDS, least_calls)
    return float(np.percentile(times, percentile))


def throughput_trial(runner: Runner, pixels: np.ndarray, seconds: float = TURN_SECONDS) -> float:
    """Images per second, with as many callers at once as the file pipeline uses.

    All their images count over one wall time, from the first call's start to the last one's end. Callers that queue
    for one device finish at different times, so the sum of their own rates would be more than the device can do.
    """
    callers = runner.callers
    all_ready = threading.Barrier(callers, timeout=_THREAD_START_SECONDS)
    counting = threading.Lock()
    starts: list[float] = []

    def may_call() -> bool:
        with counting:
            now = time.perf_counter()
            # Only whole rounds are made, or most cores would stand idle during the last calls.
            if len(starts) >= 2 * callers and len(starts) % callers == 0 and now - starts[0] >= seconds:
                return False
            starts.append(now)
            return True

    def keep_calling(_: int) -> float:
        all_ready.wait()
        finished = -math.inf
        while may_call():
            runner.run(pixels)
            finished = time.perf_counter()
        return finished

    last_end = max(parallel_map(keep_calling, range(callers), callers))
    return len(pixels) * len(starts) / (last_end - starts[0])


def take_turns(trials: Mapping[str, Trial]) -> Iterator[dict[str, float]]:
    """Endless rounds of one measurement each, after one for warming up. The order flips, which cancels drift."""
    names = list(trials)
    for name in names:
        trials[name]()
    while True:
        yield {name: trials[name]() for name in names}
        names.reverse()


def values_needed(quantile: float, confidence: float = 0.95) -> int:
    """The fewest values whose extremes bound a quantile: 6 for the median, 72 for p95 and 368 for p99."""
    return math.ceil(math.log((1 - confidence) / 2) / math.log(max(quantile, 1 - quantile)))


def quantile_interval(values: np.ndarray, quantile: float, confidence: float = 0.95) -> tuple[float, float, float]:
    """The quantile and its bounds, from order statistics, which assume nothing about outliers.

    With fewer than `values_needed`, a bound is the most extreme value seen, and falls short of the confidence.
    """
    ordered = np.sort(values)
    tail = (1 - confidence) / 2
    at_most = bdtr(np.arange(len(values)), len(values), quantile)
    ranks = np.array([np.searchsorted(at_most, tail, side="right") - 1, np.searchsorted(at_most, 1 - tail)])
    low, high = ordered[ranks.clip(0, len(values) - 1)]
    return float(np.quantile(ordered, quantile)), float(low), float(high)


def median_throughputs(
    runners: Mapping[str, Runner], pixels: np.ndarray, rounds: int = 5, batch_size: int | None = None
) -> dict[str, float]:
    """Each runner's median images per second over rounds of taking turns, by default at its own batch size."""
    batches = {name: filled(pixels, batch_size or runner.batch_size) for name, runner in runners.items()}
    turns = take_turns({name: partial(throughput_trial, runner, batches[name]) for name, runner in runners.items()})
    measured = [next(turns) for _ in range(rounds)]
    return {name: float(np.median([turn[name] for turn in measured])) for name in runners}


def filled(pixels: np.ndarray, batch_size: int) -> np.ndarray:
    """A batch of exactly this size, repeating images if there are too few."""
    return pixels[np.arange(batch_size) % len(pixels)]
