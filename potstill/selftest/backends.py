"""What every backend must do: give a model's answers at any batch size, to many callers, and under a profiler."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from potstill.config.recipe import DEFAULT_PARITY
from potstill.errors import CheckFailed, first_line
from potstill.machine import gpus
from potstill.predictions import Scores
from potstill.runtime.backends.table import BACKENDS, Backend
from potstill.runtime.opening import MAX_BATCH, RuntimeOptions
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.timing import latency_trial, median_throughputs
from potstill.selftest.results import SelfTestCheck

# One of them is padded on a GPU, and the last is split.
_BATCH_SIZES = (1, 2, 7, MAX_BATCH, MAX_BATCH + 6)
_CALLERS, _CONCURRENT_CALLS = 6, 24
# How far an image's scores may depend on its batch. Kernels differ by batch size, and so does their rounding.
_BATCH_TOLERANCE = {"fp32": 1e-3, "fp16": 0.03, "int8": 0.15}


@dataclass(frozen=True)
class Specimen:
    """A model to try the backends with, and its right answers for some images."""

    name: str
    pixels: np.ndarray
    expected: Scores
    has_file_for: Callable[[RuntimeConfig], bool]
    open: Callable[[RuntimeConfig], Runner]


def absence(backend: Backend) -> str | None:
    """Why this machine cannot be expected to run the backend, or None. Any other trouble with it is a failure."""
    if backend.device != "cpu" and not gpus():
        return "no GPU"
    is_built_for_cpu_only = backend.no_gpu_message and not backend.sees_gpu()
    if not find_spec(backend.libraries[0]) or is_built_for_cpu_only:
        return f"not installed; it comes with the [{backend.extra}] extra"
    return None


def check_backends(specimen: Specimen) -> Iterator[SelfTestCheck]:
    """Try the model with each backend in each of its precisions."""
    for backend in BACKENDS:
        step = f"{backend.name} on {backend.device}"
        if reason := absence(backend):
            yield SelfTestCheck(model=specimen.name, step=step, status="skipped", detail=reason)
            continue
        for precision in backend.precisions:
            check = SelfTestCheck(model=specimen.name, step=f"{step}, {precision}", status="skipped", detail="no file")
            try:
                if specimen.has_file_for(RuntimeConfig(backend.name, precision, backend.device, 1)):
                    setup = RuntimeOptions(backend.name, precision, backend.device).resolve(None)
                    _check_runner(specimen.open(setup), specimen, check)
            except Exception as error:  # A broken install fails in any way it likes, and the rest must still be tried.
                check["status"], check["detail"] = "failed", first_line(error)
            yield check


def check_contract(runner: Runner, pixels: np.ndarray, expected: Scores) -> float:
    """Raise `CheckFailed` unless the runner does all that callers rely on. Returns its largest error in a score."""
    precision = runner.setup.precision
    answers = runner.run_all(pixels)
    limit = next(limits for name, limits in DEFAULT_PARITY.items() if name == precision)["max_score_difference"]
    difference = _require_close(answers, expected, limit, "against the reference")

    def check_batch(size: int, exclusive: bool) -> None:
        rows = (size + np.arange(size)) % len(pixels)
        scores = runner.run(pixels[rows], exclusive)
        runner.run(pixels[::-1])  # What was returned must not change with later calls.
        when = f"in a batch of {size}" if exclusive else f"with {_CALLERS} callers at once"
        _require_close(scores, {name: rest[rows] for name, rest in answers.items()}, _BATCH_TOLERANCE[precision], when)

    for size in _BATCH_SIZES:
        check_batch(size, exclusive=True)
    with ThreadPoolExecutor(_CALLERS) as pool:
        list(pool.map(lambda size: check_batch(size, exclusive=False), range(1, 1 + _CONCURRENT_CALLS)))
    kernels, seconds = runner.trace(pixels[:2], 3)
    if not 0 < sum(kernel.seconds for kernel in kernels) <= seconds:
        raise CheckFailed("The profiler's kernels do not fit the time that the calls took.")
    return difference


def _check_runner(runner: Runner, specimen: Specimen, check: SelfTestCheck) -> None:
    difference = check_contract(runner, specimen.pixels, specimen.expected)
    check["latency_ms"] = 1e3 * latency_trial(runner, specimen.pixels[:1])
    check["images_per_second"] = median_throughputs({"": runner}, specimen.pixels, rounds=3)[""]
    check["status"], check["detail"] = "passed", f"scores within {difference:.1g}"


def _require_close(scores: Scores, expected: Scores, limit: float, when: str) -> float:
    if [(name, rows.shape) for name, rows in scores.items()] != [(name, rows.shape) for name, rows in expected.items()]:
        raise CheckFailed(f"The outputs have other names or shapes {when}.")
    difference = float(np.max([np.abs(scores[name] - values).max() for name, values in expected.items()]))
    if not difference <= limit:
        raise CheckFailed(f"A score is off by {difference:.2g} {when} (limit {limit:g}).")
    return difference
