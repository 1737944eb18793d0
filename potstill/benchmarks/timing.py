"""Timing after warm-up, with rivals taking turns so that a slow moment of the machine hits them alike."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from potstill.data.parallel import parallel_map
from potstill.runtime.runner import Runner

Trial = Callable[[], float]
"""Takes one measurement."""

TURN_SECONDS = 0.1


def call_times(call: Callable[[], object], seconds: float, least: int = 1) -> np.ndarray:
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds or len(times) <= least:
        call()
        times.append(time.perf_counter())
    return np.diff(times)


def latency_trial(runner: Runner, pixels: np.ndarray) -> float:
    """The median seconds for one call with the machine to itself."""
    return float(np.median(call_times(partial(runner.run, pixels, alone=True), TURN_SECONDS, least=3)))


def throughput_trial(runner: Runner, pixels: np.ndarray) -> float:
    """Images per second, with as many callers at once as the file pipeline uses."""

    def one_caller(_: int) -> float:
        times = call_times(partial(runner.run, pixels), TURN_SECONDS, least=2)
        return len(pixels) * len(times) / times.sum()

    return sum(parallel_map(one_caller, range(runner.callers), runner.callers))


def take_turns(trials: Mapping[str, Trial]) -> Iterator[dict[str, float]]:
    """Endless rounds of one measurement each, after one for warming up. The order flips, which cancels drift."""
    names = list(trials)
    for name in names:
        trials[name]()
    while True:
        yield {name: trials[name]() for name in names}
        names.reverse()


def median_interval(values: np.ndarray, confidence: float = 0.95) -> tuple[float, float, float]:
    """The median with its bounds, from order statistics: timings have outliers, and this assumes nothing about them."""
    ordered, count = np.sort(values), len(values)
    tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count // 2)])
    rank = max(0, int(np.searchsorted(tails, (1 - confidence) / 2, side="right")) - 1)
    return float(np.median(ordered)), float(ordered[rank]), float(ordered[-1 - rank])


def median_throughputs(runners: Mapping[str, Runner], pixels: np.ndarray, rounds: int = 5) -> dict[str, float]:
    turns = take_turns({n: partial(throughput_trial, r, filled(pixels, r.batch_size)) for n, r in runners.items()})
    measured = [next(turns) for _ in range(rounds)]
    return {name: float(np.median([turn[name] for turn in measured])) for name in runners}


def filled(pixels: np.ndarray, batch_size: int) -> np.ndarray:
    """A batch of exactly this size, repeating images if there are too few."""
    return pixels[np.arange(batch_size) % len(pixels)]
