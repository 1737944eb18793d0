"""Timing ONNX files side by side on each runtime that is installed for the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from potstill.errors import CannotMeasure, first_line
from potstill.machine import usable_cores
from potstill.runtime.backends.table import DEFAULT_BACKEND, Backend, other_cpu_backends
from potstill.runtime.opening import open_file
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.runtime.timing import call_times, filled, median_throughputs

# Below this, decoding a photo takes longer than the model, and no runtime would repay its slower start.
_LEAST_SECONDS_AN_IMAGE = 2e-4


@dataclass(frozen=True)
class Timing:
    """One file on one runtime."""

    file: Path
    runner: Runner
    images_per_second: float


def time_files(
    precisions: Mapping[Path, str], signature: Signature, pixels: np.ndarray, rounds: int = 5
) -> tuple[list[Timing], dict[tuple[Path, str], str]]:
    """Time each file, given with its precision. Also returns why a file and runtime could not be timed.

    The default runtime comes first, and must work. The others are not tried on FP16, which a CPU only widens.
    """

    def opened(file: Path, backend: str) -> Runner:
        runner = open_file(file, RuntimeConfig(backend, precisions[file], "cpu", usable_cores()), signature)
        runner.run(filled(pixels, runner.batch_size))
        return runner

    runners = {(file, DEFAULT_BACKEND): opened(file, DEFAULT_BACKEND) for file in precisions}
    refusals = {}
    for backend in rivals_of(next(iter(runners.values())), pixels):
        for file in (file for file, precision in precisions.items() if precision in {*backend.precisions} - {"fp16"}):
            try:
                runners[file, backend.name] = opened(file, backend.name)
            except (CannotMeasure, ImportError) as error:
                refusals[file, backend.name] = first_line(error)
    speeds = median_throughputs({str(key): runner for key, runner in runners.items()}, pixels, rounds)
    return [Timing(key[0], runner, speeds[str(key)]) for key, runner in runners.items()], refusals


def rivals_of(runner: Runner, pixels: np.ndarray) -> list[Backend]:
    """The other runtimes that are worth timing beside this runner of the default one."""
    times = call_times(partial(runner.run, filled(pixels, runner.batch_size)), seconds=0.01, least=2)
    return other_cpu_backends() if times.min() / runner.batch_size > _LEAST_SECONDS_AN_IMAGE else []
