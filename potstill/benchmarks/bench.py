"""`potstill.bench`: a model's latency, throughput, memory and cost."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from potstill import machine
from potstill.benchmarks.memory import gpu_memory, watching_memory
from potstill.benchmarks.results import (
    BatchTiming,
    BenchResult,
    BenchRun,
    FileTiming,
    Measurement,
    PeakMemory,
    VaryingTiming,
    describe_setup,
)
from potstill.benchmarks.subject import Subject
from potstill.errors import BadInput
from potstill.locations import Location
from potstill.outputs import PathLike
from potstill.progress import progress
from potstill.runtime.opening import RuntimeOptions
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.timing import TURN_SECONDS, call_times, filled, quantile_interval, throughput_trial, values_needed

_WARM_UP_SECONDS = 0.2
_LEAST_CALLS = 10
_PERCENTILES = (50, 95, 99)
_LEAST_TRIALS = values_needed(0.5)
# Few and long, since a device is not fully used while each trial's first batch arrives and its last one leaves.
_TRIALS_IN_TIME = 8
_MOST_FILES = 2048
_USUAL_BATCH_SIZES = (1, 8, 32)
_SWEPT_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_VARIED_SIZES = 8


@dataclass(frozen=True)
class _Plan:
    """What to measure with each setup."""

    sizes: list[int]
    may_stop_early: bool
    """Whether the sizes after the first that breaks the limit are left out."""
    paths: list[Path]
    seconds: float
    max_latency_ms: float | None
    varying_batches: bool


def bench(
    model: PathLike,
    *,
    images: PathLike | None = None,
    batch_sizes: Sequence[int] | None = None,
    price_per_hour: float | None = None,
    seconds: float = 1.0,
    max_latency_ms: float | None = None,
    varying_batches: bool = False,
    backend: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> BenchResult:
    """Measure a model folder or ONNX file with each combination of the given backends and precisions.

    By default it runs as `load` would run it. `images` is a folder of photos, to time the path from files as well.
    `seconds` is how long each figure is measured. With `max_latency_ms`, it names the batch size with the highest
    throughput whose p95 latency is within that, among `batch_sizes` or else the powers of two up to 256.
    `varying_batches` also times calls whose size changes each time, as a server's do.
    """
    if not 0 < seconds <= 3600 or not (price_per_hour or 0) >= 0:
        raise BadInput("--seconds must be above 0 and at most 3600, and --price-per-hour not negative.")
    if max_latency_ms is not None and not 0 < max_latency_ms < math.inf:
        raise BadInput(f"--max-latency-ms is {max_latency_ms}. Give a number of milliseconds above 0.")
    subject = Subject.open(model)
    paths = subject.files(images)
    fixed_batch = subject.signature.fixed_batch
    default_sizes = _SWEPT_BATCH_SIZES if max_latency_ms else _USUAL_BATCH_SIZES
    sizes = list(batch_sizes or ([fixed_batch] if fixed_batch else default_sizes))
    if varying_batches and (fixed_batch or max(sizes) < 2):
        cause = f"{subject.path} takes only batches of {fixed_batch}" if fixed_batch else "No --batch-size is above 1"
        raise BadInput(f"{cause}, so there is nothing to vary. Leave out --varying-batches.")
    plan = _Plan(sizes, not batch_sizes, paths, seconds, max_latency_ms, varying_batches)
    choices = product(_listed(backend), _listed(precision))
    setups = [subject.setup(RuntimeOptions(*choice, device, threads)) for choice in choices]
    runs = [_bench_setup(subject, setup, plan) for setup in dict.fromkeys(setups)]
    for run in runs:
        for timing in run["model_alone"]:
            timing["cost_per_million"] = _cost_per_million(timing["images_per_second"], price_per_hour)
        if files := run["from_files"]:
            files["cost_per_million"] = _cost_per_million(files["images_per_second"], price_per_hour)
    return {
        "model": subject.name,
        "price_per_hour": price_per_hour,
        "max_latency_ms": max_latency_ms,
        "runs": runs,
        "machine": machine.describe(),
    }


def model_alone(
    runner: Runner, pixels: np.ndarray, batch_size: int, seconds: float, max_latency_ms: float | None = None
) -> BatchTiming:
    """Time the model at one batch size, without decoding but with the copies to and from a GPU.

    A size that may be within `max_latency_ms` gets enough calls for a p95, however long they take.
    """
    batch = filled(pixels, batch_size)
    call = partial(runner.run, batch, exclusive=True)
    call_times(call, _WARM_UP_SECONDS, least=2)
    milliseconds = _latencies(call, seconds)
    if max_latency_ms and np.median(milliseconds) <= max_latency_ms:
        milliseconds = np.append(milliseconds, 1e3 * call_times(call, 0, values_needed(0.95) - len(milliseconds)))
    throughput_trial(runner, batch)  # To warm up.
    speeds: list[float] = []
    trial_seconds = max(TURN_SECONDS, seconds / _TRIALS_IN_TIME)
    call_times(lambda: speeds.append(throughput_trial(runner, batch, trial_seconds)), seconds, _LEAST_TRIALS)
    return {
        "batch_size": batch_size,
        "calls": len(milliseconds),
        "latency_ms": _percentiles(milliseconds),
        "images_per_second": _quantile(speeds, 0.5),
    }


def best_batch_size(timings: Sequence[BatchTiming], max_latency_ms: float) -> int | None:
    """The size with the highest throughput among those whose p95 latency is within the limit, if any is."""
    within = [each for each in timings if (p95 := each["latency_ms"]["p95"]) and p95["value"] <= max_latency_ms]
    return max(within, key=lambda each: each["images_per_second"]["value"])["batch_size"] if within else None


def with_varying_batches(runner: Runner, pixels: np.ndarray, largest: int, seconds: float) -> VaryingTiming:
    """Time calls that each have another size than the one before, beside calls that repeat that size."""
    sizes = np.unique(np.linspace(1, largest, _VARIED_SIZES).round().astype(int)).tolist()
    calls = [partial(runner.run, filled(pixels, size), exclusive=True) for size in sizes]
    passes: list[list[np.ndarray]] = []
    call_times(lambda: passes.append([call_times(call, 0, least=2) for call in calls]), seconds, 1 + _LEAST_TRIALS)
    changed, repeated = np.moveaxis(np.array(passes[1:]), -1, 0)  # The first pass is for warming up.
    return {
        "batch_sizes": sizes,
        "calls": changed.size,
        "latency_ms": _percentiles(1e3 * changed.ravel()),
        "slowdown": _quantile(changed.sum(axis=1) / repeated.sum(axis=1), 0.5),
    }


def files_per_second(predictor: Predictor, paths: Sequence[Location], count: int) -> float:
    """The throughput of labelling `count` files, going round `paths` as often as that takes."""
    started = time.perf_counter()
    for row in predictor.stream(islice(cycle(paths), count)):
        if row["error"]:
            raise BadInput(f"{row['path']} cannot be timed: {row['error']}. Remove it from the folder.")
    return count / (time.perf_counter() - started)


def from_files(predictor: Predictor, paths: Sequence[Path], seconds: float) -> FileTiming:
    """Time the path from files to labels.

    Every trial labels the same files, spread evenly over the folder and already in the system's cache.
    """
    least = 8 * predictor.runner.batch_size * predictor.runner.callers
    count = max(least, int(files_per_second(predictor, paths, least) * seconds / 2))
    chosen = [paths[at] for at in np.linspace(0, len(paths) - 1, min(len(paths), count, _MOST_FILES)).astype(int)]
    files_per_second(predictor, chosen, count)  # To warm up.
    speeds = [files_per_second(predictor, chosen, count) for _ in range(_LEAST_TRIALS)]
    files_per_second(predictor, chosen, 1)  # A call for a single file may open a session of its own.
    in_turn = cycle(chosen)
    milliseconds = _latencies(lambda: files_per_second(predictor, [next(in_turn)], 1), seconds)
    return {
        "files": len(chosen),
        "calls": len(milliseconds),
        "latency_ms": _percentiles(milliseconds),
        "images_per_second": _quantile(speeds, 0.5),
    }


def _bench_setup(subject: Subject, setup: RuntimeConfig, plan: _Plan) -> BenchRun:
    gpu_before = gpu_memory(setup.device)
    timings = []
    varying = files = None
    limit = plan.max_latency_ms
    with watching_memory() as resident_bytes:
        runner = subject.runner(setup, plan.sizes)
        pixels = subject.pixels()
        with progress("Timing", len(plan.sizes) + plan.varying_batches + bool(plan.paths)) as advance:
            for size in plan.sizes:
                timings.append(model_alone(runner, pixels, size, plan.seconds, limit))
                advance(1)
                median = timings[-1]["latency_ms"]["p50"]
                if plan.may_stop_early and limit and median and median["value"] > limit:
                    break
            if plan.varying_batches:
                largest = max(2, *(timing["batch_size"] for timing in timings))
                varying = with_varying_batches(runner, pixels, largest, plan.seconds)
                advance(1)
            if plan.paths and subject.spec:
                files = from_files(Predictor(subject.spec, runner), plan.paths, plan.seconds)
    # The runtimes keep what they allocate, so what is in use at the end is their peak.
    gpu_mb = (gpu_memory(setup.device) - gpu_before) / 1e6 if gpu_before else None
    return {
        "setup": describe_setup(setup),
        "model_alone": timings,
        "best_batch_size": best_batch_size(timings, limit) if limit else None,
        "varying_batches": varying,
        "from_files": files,
        "peak_memory": PeakMemory(host_mb=max(resident_bytes) / 1e6, gpu_mb=gpu_mb),
    }


def _listed(choice: str | Sequence[str] | None) -> Sequence[str | None]:
    if isinstance(choice, str):
        return [choice]
    return choice or [None]


def _quantile(values: Sequence[float] | np.ndarray, quantile: float) -> Measurement:
    value, low, high = quantile_interval(np.asarray(values), quantile)
    return {"value": value, "low": low, "high": high}


def _latencies(call: Callable[[], object], seconds: float) -> np.ndarray:
    """The milliseconds of each call. Calls go on for a little longer where that supports another percentile."""
    times = call_times(call, seconds, _LEAST_CALLS)
    affordable = max(2 * seconds, 0.5) / float(np.median(times))
    missing = [values_needed(percentile / 100) - len(times) for percentile in _PERCENTILES]
    more = max((count for count in missing if 0 < count <= affordable), default=0)
    return 1e3 * np.concatenate([times, call_times(call, 0, more)])


def _percentiles(values: np.ndarray) -> dict[str, Measurement | None]:
    """Each percentile, or None for one that so few values cannot bound."""
    quantiles = {f"p{percentile}": percentile / 100 for percentile in _PERCENTILES}
    return {
        name: _quantile(values, quantile) if len(values) >= values_needed(quantile) else None
        for name, quantile in quantiles.items()
    }


def _cost_per_million(images_per_second: Measurement, price_per_hour: float | None) -> float | None:
    if price_per_hour is None:
        return None
    return price_per_hour / 3600 / images_per_second["value"] * 1e6
