"""The one interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from potstill.artifact import TENSORRT_INT8
from potstill.data.parallel import parallel_map
from potstill.predictions import Scores, join_scores
from potstill.store import Rows


@dataclass(frozen=True)
class RuntimeConfig:
    backend: str
    precision: str
    device: str
    threads: int

    @property
    def variant(self) -> str:
        """The name of the exported file that this setup runs."""
        return TENSORRT_INT8 if (self.backend, self.precision) == ("tensorrt", "int8") else self.precision

    def __str__(self) -> str:
        return f"{self.backend}, {self.precision}, {self.device}, {self.threads} thread{'s' * (self.threads != 1)}"


@dataclass(frozen=True)
class Kernel:
    """One execution of an operator or GPU kernel, under the name that its runtime gives it."""

    name: str
    operator: str
    start: float
    seconds: float


def end_to_end(durations: Iterable[tuple[str, str, float]]) -> list[Kernel]:
    """Kernels from names, operators and seconds, for runtimes that do not say when each started."""
    kernels, start = [], 0.0
    for name, operator, seconds in durations:
        kernels.append(Kernel(name, operator, start, seconds))
        start += seconds
    return kernels


class Runner(ABC):
    setup: RuntimeConfig
    batch_size = 4
    """What a pipeline should hand over at once. On a CPU, small batches keep activations in the cache."""

    @property
    def callers(self) -> int:
        """How many threads should call `run` at once."""
        return self.setup.threads

    @abstractmethod
    def run(self, pixels: np.ndarray, alone: bool = False) -> Scores:
        """uint8 (batch, size, size, 3) in, probabilities by head out, finished when it returns.

        Any number of threads may call this. `alone` says that no other does, so the call may take every core.
        """

    @abstractmethod
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        """The kernels of `calls` calls by the runtime's own profiler, and the seconds that all took under it."""

    def transfer(self, pixels: np.ndarray) -> None:  # noqa: B027
        """Only the copies of `run`, to and from the device. On a CPU there are none."""

    def run_all(self, pixels: Rows | np.ndarray) -> Scores:
        starts = range(0, len(pixels), self.batch_size)
        return join_scores(parallel_map(lambda at: self.run(pixels[at : at + self.batch_size]), starts, self.callers))
