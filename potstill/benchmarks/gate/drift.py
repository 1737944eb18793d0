"""Does a model still do what it did when it was exported? A runtime upgrade can change that for both sides alike."""

from collections.abc import Iterator

import numpy as np

from potstill import machine
from potstill.artifact import Artifact, Parity, record_file, speed_key
from potstill.benchmarks.gate.checks import Check, pass_if
from potstill.benchmarks.gate.speed import TimedModel, recorded_speed_check
from potstill.config import ParityLimits
from potstill.evaluation.parity import compare
from potstill.predictions import Predictions
from potstill.runtime.backends import table
from potstill.runtime.self_check import self_check


def drift_checks(
    role: str,
    artifact: Artifact,
    fresh: Predictions,
    timed: TimedModel,
    processor: str,
    limits: ParityLimits,
    max_slowdown: float | None,
) -> Iterator[Check]:
    """Hold a model to the scores recorded at its export, and with `max_slowdown` to the recorded speed."""
    setup = timed.runner.setup
    name = setup.variant
    if name not in artifact.manifest.variants:
        return
    variant = artifact.manifest.variants[name]
    then, now = variant.machine["versions"], machine.library_versions()
    changed = {key: f"{key} {then[key]} to {now[key]}" for key in then if now.get(key, then[key]) != then[key]}
    changes = f"changed since export: {', '.join(changed.values())}" if changed else "no library version has changed"

    # A runtime that was checked without photos has no record of its own, and is held to its self-check.
    record = record_file(artifact.recorded_as(name, setup.backend))
    ids, scores = artifact.arrays(record, "ids") if artifact.has(record) else (np.array([], str), {})
    _, recorded_rows, fresh_rows = np.intersect1d(ids, fresh.ids, return_indices=True)
    if len(fresh_rows):
        recorded = Predictions(ids.tolist(), fresh.heads, scores).take(recorded_rows)
        parity: Parity | None = compare(recorded, fresh.take(fresh_rows), None, limits, setup.precision)
    else:
        parity = self_check(artifact, timed.runner, limits)
    if parity:
        finding = "; ".join(parity.failures) or f"scores within {parity.max_score_difference:.1g}"
        yield Check(
            f"{role}: recorded scores", pass_if(not parity.failures), f"{finding} on {parity.images} images; {changes}"
        )

    speed = variant.images_per_second.get(speed_key(setup.backend, processor))
    same_hardware = variant.machine["hardware"] == machine.hardware() and setup.threads == machine.usable_cores()
    # Only a runtime can change the speed. A new Pillow, say, cannot: the model is timed without decoding.
    runtime_changed = any(package in changed for backend in table.BACKENDS for package in backend.timed_packages)
    if speed and max_slowdown is not None and same_hardware and runtime_changed:
        yield recorded_speed_check(f"{role}: recorded speed", timed, speed, max_slowdown, changes)
