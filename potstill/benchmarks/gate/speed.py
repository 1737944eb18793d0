"""Speed checks. Baseline and candidate take turns in one run, and measuring goes on while a check is undecided."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from potstill.benchmarks.gate.checks import Check
from potstill.benchmarks.results import Status
from potstill.config.policy import SpeedLimits
from potstill.progress import say
from potstill.runtime.runner import Runner
from potstill.runtime.timing import Trial, filled, latency_trial, quantile_interval, take_turns, throughput_trial

# Each look at the data is another chance of a false alarm, so looks are few and each is strict.
_FIRST_LOOK_ROUNDS = 12
_CONFIDENCE_PER_LOOK = 0.995
# A process that gets less of its cores than this is competing with others.
_QUIET_CPU_SHARE = 0.9


@dataclass(frozen=True)
class TimedModel:
    """A runner, with images to time it on."""

    runner: Runner
    pixels: np.ndarray


def speed_checks(limits: SpeedLimits, candidate: TimedModel, baseline: TimedModel | None) -> list[Check]:
    """Hold the candidate to the limits on latency and throughput, and to the baseline if there is one."""
    compared = baseline is not None and limits.max_slowdown is not None
    sides = {"candidate": candidate}
    if baseline and compared:
        sides["baseline"] = baseline
    trials: dict[str, Trial] = {}
    if compared or limits.max_latency_ms:
        for side, timed in sides.items():
            batch = filled(timed.pixels, limits.latency_batch_size)
            trials[f"{side} latency"] = partial(latency_trial, timed.runner, batch, limits.latency_percentile)
    if compared or limits.min_images_per_second:
        for side, timed in sides.items():
            batch = filled(timed.pixels, timed.runner.batch_size)
            trials[f"{side} throughput"] = partial(throughput_trial, timed.runner, batch)
    if not trials:
        return []
    deadline = time.monotonic() + limits.max_seconds
    next_look = _FIRST_LOOK_ROUNDS
    rounds = []
    turns = take_turns(trials)
    decided: dict[str, Check] = {}
    while True:
        rounds.append(next(turns))
        out_of_time = len(rounds) >= _FIRST_LOOK_ROUNDS and time.monotonic() > deadline
        if len(rounds) < next_look and not out_of_time:
            continue
        series = {name: np.array([turn[name] for turn in rounds]) for name in trials}
        checks = [decided.get(check.name, check) for check in _checks_so_far(limits, series, compared)]
        decided = {check.name: check for check in checks if check.status != "undecided"}
        if out_of_time or len(decided) == len(checks) or any(check.status == "fail" for check in checks):
            return checks
        say(f"  Speed is undecided after {len(rounds)} rounds; at most {deadline - time.monotonic():.0f} s left")
        next_look *= 2


def recorded_speed_check(name: str, timed: TimedModel, recorded: float, max_slowdown: float, changes: str) -> Check:
    """Hold a model to the images per second that were recorded at its export.

    Taking turns cannot show a runtime that slows both models. The record can, but only on a quiet machine.
    """
    runner = timed.runner
    turns = take_turns({name: partial(throughput_trial, runner, filled(timed.pixels, runner.batch_size))})
    wall, busy = time.perf_counter(), time.process_time()
    ratios = np.array([recorded / next(turns)[name] for _ in range(_FIRST_LOOK_ROUNDS)])
    cpu_share = (time.process_time() - busy) / (time.perf_counter() - wall) / runner.callers
    check = _bounded(name, ratios, 1 + max_slowdown, "{:.2f}× its recorded time", f"; {changes}")
    if check.status == "fail" and runner.setup.device == "cpu" and cpu_share < _QUIET_CPU_SHARE:
        return Check(name, "undecided", f"{check.detail}; other processes were using the CPU", check.value, check.limit)
    return check


def _checks_so_far(limits: SpeedLimits, series: dict[str, np.ndarray], compared: bool) -> Iterator[Check]:
    if limits.max_latency_ms:
        yield _bounded("latency", 1e3 * series["candidate latency"], limits.max_latency_ms, "{:.2f} ms")
    if limits.min_images_per_second:
        yield _bounded(
            "throughput", series["candidate throughput"], limits.min_images_per_second, "{:,.0f} images/s", floor=True
        )
    if compared and limits.max_slowdown is not None:
        ratios = {
            "latency": series["candidate latency"] / series["baseline latency"],
            "throughput": series["baseline throughput"] / series["candidate throughput"],
        }
        for kind, values in ratios.items():
            yield _bounded(f"{kind} against the baseline", values, 1 + limits.max_slowdown, "{:.2f}× the time")


def _bounded(name: str, values: np.ndarray, limit: float, form: str, remark: str = "", floor: bool = False) -> Check:
    """Hold the median of the values to a ceiling, or to a floor. `form` formats one value."""
    median, low, high = quantile_interval(values, 0.5, _CONFIDENCE_PER_LOOK)
    within = [end >= limit if floor else end <= limit for end in (low, high)]
    status: Status = "undecided"
    if all(within):
        status = "pass"
    elif not any(within):
        status = "fail"
    detail = f"{form.format(median)} ({low:,.2f} to {high:,.2f}, {len(values)} rounds); "
    detail += f"the limit is {form.format(limit)}{remark}"
    if status == "undecided":
        detail += ". Raise speed.max_seconds, or use a quieter machine"
    return Check(name, status, detail, median, limit, (low, high))
