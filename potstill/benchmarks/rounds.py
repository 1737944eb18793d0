"""The timings behind a profile. Models take turns at each of them, so that a slow moment hits them alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from potstill.benchmarks.attribution import Attribution
from potstill.benchmarks.flops import Node
from potstill.data import decoding, images
from potstill.data.resizing import unpacked_size
from potstill.errors import BadInput, UnreadableImage
from potstill.progress import progress
from potstill.runtime.ranges import marked
from potstill.runtime.runner import Kernel, Runner
from potstill.runtime.timing import call_times, throughput_trial
from potstill.spec import ModelSpec

_FILES_PER_ROUND = 10
_TURN_SECONDS = 0.02
_TRACE_SECONDS = 0.5
_LEAST_TRACED_CALLS = 3
_MOST_TRACED_CALLS = 50


@dataclass(frozen=True)
class Effort:
    """How many rounds a kind of timing gets: `most`, or as few as `least` once it has taken `seconds`."""

    least: int
    most: int
    seconds: float


_ALONE = {"steps": Effort(3, 12, 1), "calls": Effort(3, 20, 0.5), "layers": Effort(1, 1, 0)}
# A runtime opens the model anew for each trace, which can take seconds.
_IN_TURNS = {"steps": Effort(9, 12, 3), "calls": Effort(14, 29, 3), "layers": Effort(9, 14, 40)}


@dataclass(frozen=True)
class Trace:
    """Some calls under the runtime's profiler."""

    kernels: list[Kernel]
    calls: int
    ms: float
    """For one call, by the clock."""
    attribution: Attribution

    def ms_by(self, key: Callable[[str, str], str]) -> dict[str, float]:
        """The milliseconds in one call, summed by the `key` of each kernel's name and operator.

        A kernel counts with its median over the calls, so that an interruption is not charged to it.
        """
        runs = defaultdict(list)
        for kernel in self.kernels:
            runs[kernel.name, kernel.operator].append(1e3 * kernel.seconds)
        totals: dict[str, float] = defaultdict(float)
        for (name, operator), times in runs.items():
            if len(times) % self.calls:
                totals[key(name, operator)] += sum(times) / self.calls
            else:
                totals[key(name, operator)] += float(np.median(np.reshape(times, (self.calls, -1)).sum(axis=1)))
        return totals

    def layer_ms(self) -> dict[str, float]:
        """The milliseconds of each layer in one call."""
        return self.ms_by(lambda name, _: self.attribution.of_kernel[name])

    def operator_ms(self) -> dict[str, float]:
        """The milliseconds of each kind of operator in one call."""
        return self.ms_by(lambda _, operator: operator)


@dataclass
class Side:
    """A model or its baseline, and what each round has measured of it."""

    runner: Runner
    batch: np.ndarray
    nodes: list[Node]
    spec: ModelSpec | None = None
    paths: Sequence[Path] = ()
    call_ms: list[float] = field(default_factory=list)
    step_ms: list[dict[str, float]] = field(default_factory=list)
    """For one image on one thread."""
    step_spans: list[Kernel] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)

    def time_calls(self) -> None:
        """Add a round of calls without the profiler."""
        times = call_times(partial(self.runner.run, self.batch, exclusive=True), _TURN_SECONDS, least=2)
        self.call_ms.append(1e3 * float(np.median(times)))

    def time_steps(self) -> None:
        """Add a round of the steps from a file to its scores."""
        first = _FILES_PER_ROUND * len(self.step_ms)
        spans = self._file_steps(list(islice(cycle(self.paths), first, first + _FILES_PER_ROUND)))
        self.step_spans += spans
        seconds: dict[str, float] = defaultdict(float)
        for span in spans:
            seconds[span.name] += span.seconds / _FILES_PER_ROUND
        on_cpu = self.runner.setup.device == "cpu"
        if not on_cpu:
            transfers = call_times(partial(self.runner.transfer, self.batch), _TURN_SECONDS / 2)
            seconds["copy"] += float(np.median(transfers)) / len(self.batch)
        seconds["model"] = (self.runner.callers if on_cpu else 1) / throughput_trial(self.runner, self.batch)
        self.step_ms.append({step: 1e3 * each for step, each in seconds.items()})

    def trace(self, calls: int) -> None:
        """Add a round under the profiler."""
        with marked("model"):
            kernels, seconds = self.runner.trace(self.batch, calls)
        self.traces.append(Trace(kernels, calls, 1e3 * seconds / calls, Attribution(kernels, self.nodes)))

    def _file_steps(self, paths: Sequence[Path]) -> list[Kernel]:
        spans: list[Kernel] = []

        def timed(step: str, work: Callable[..., Any], *arguments: Any) -> Any:
            with marked(step):
                started = time.perf_counter()
                result = work(*arguments)
                spans.append(Kernel(step, step, started, time.perf_counter() - started))
            return result

        staged = self.batch.copy()
        for at, path in enumerate(paths):
            assert self.spec is not None
            wanted = self.spec.input
            try:
                images.decode(path, wanted.size)  # Once untimed, so that the file is in the system's cache.
                content, size = timed("read", images.read, path), unpacked_size(wanted.size, wanted.resizing)
                image = timed("decode", decoding.unpack, content, size, wanted.white)
                pixels = timed("resize", decoding.resize, image, wanted.size, wanted.pad, wanted.resizing)
            except UnreadableImage as error:
                raise BadInput(f"{path} cannot be profiled: {error}. Remove it from the folder.") from error
            timed("copy", staged.__setitem__, at % len(staged), pixels)
        return spans


def measure(sides: Sequence[Side]) -> None:
    """Time the steps, whole calls and kernels of one model, or of several in turns."""
    for side in sides:  # To warm up.
        throughput_trial(side.runner, side.batch, 0)
        side.runner.run(side.batch, exclusive=True)
    efforts = _IN_TURNS if len(sides) > 1 else _ALONE
    _take_rounds("Timing steps", sides, Side.time_steps, efforts["steps"])
    _take_rounds("Timing calls", sides, Side.time_calls, efforts["calls"])
    # All sides get as many calls, in case a profiler's first ones are slower.
    in_all = min(_MOST_TRACED_CALLS, 1e3 * _TRACE_SECONDS / max(float(np.median(side.call_ms)) for side in sides))
    calls = max(_LEAST_TRACED_CALLS, round(in_all / efforts["layers"].most ** 0.5))
    _take_rounds("Timing layers", sides, partial(Side.trace, calls=calls), efforts["layers"])


def _take_rounds(label: str, sides: Sequence[Side], turn: Callable[[Side], None], effort: Effort) -> None:
    """The order flips with each round, which cancels drift."""
    deadline = time.monotonic() + effort.seconds
    with progress(label, effort.most) as advance:
        for number in range(effort.most):
            if number >= effort.least and time.monotonic() > deadline:
                return
            for side in reversed(sides) if number % 2 else sides:
                turn(side)
            advance(1)
