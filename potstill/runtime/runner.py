"""The one interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from potstill.data.parallel import parallel_map
from potstill.predictions import Scores, join_scores
from potstill.runtime.backends.table import Backend, find_backend
from potstill.store import Rows


@dataclass(frozen=True)
class RuntimeConfig:
    """How a model runs, with nothing left to choose."""

    backend: str
    precision: str
    device: str
    threads: int

    @property
    def row(self) -> Backend:
        """This setup's row in the table of backends."""
        return find_backend(self.backend, self.device)

    @property
    def variant(self) -> str:
        """The name of the exported file that this setup runs."""
        return self.row.int8_variant if self.precision == "int8" else self.precision

    def __str__(self) -> str:
        unit = "thread" if self.threads == 1 else "threads"
        return f"{self.backend}, {self.precision}, {self.device}, {self.threads} {unit}"


@dataclass(frozen=True)
class Kernel:
    """One execution of an operator or GPU kernel, under the name that its runtime gives it."""

    name: str
    operator: str
    start: float
    seconds: float


def end_to_end(durations: Iterable[tuple[str, str, float]]) -> list[Kernel]:
    """Kernels from names, operators and seconds, for runtimes that do not say when each started."""
    kernels = []
    start = 0.0
    for name, operator, seconds in durations:
        kernels.append(Kernel(name, operator, start, seconds))
        start += seconds
    return kernels


class Runner(ABC):
    """One model, opened with one backend on one device."""

    setup: RuntimeConfig
    batch_size = 4
    """What a pipeline should hand over at once. On a CPU, small batches keep activations in the cache."""

    @property
    def callers(self) -> int:
        """How many threads should call `run` at once."""
        return self.setup.threads

    @abstractmethod
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        """Score a uint8 batch of (batch, size, size, 3), and return the probabilities by head once they are ready.

        Any number of threads may call this. `exclusive` says that no other does, so the call may take every core.
        """

    @abstractmethod
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        """Run a batch `calls` times under the runtime's profiler. Returns its kernels, and the seconds in all."""

    def transfer(self, pixels: np.ndarray) -> None:  # noqa: B027
        """Make only the copies of `run`, to and from the device. On a CPU there are none."""

    def run_all(self, pixels: Rows | np.ndarray) -> Scores:
        """Score any number of images, in batches that are spread over the threads."""
        starts = range(0, len(pixels), self.batch_size)

        def run_batch(start: int) -> Scores:
            return self.run(pixels[start : start + self.batch_size])

        return join_scores(parallel_map(run_batch, starts, self.callers))
