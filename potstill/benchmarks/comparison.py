"""What differs between a model and its baseline, from rounds in which they took turns."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from potstill.benchmarks.results import REAL_CHANGES, Change, Measurement, Verdict

Rounds = Sequence[Mapping[str, float]]
"""The milliseconds by name, in each round."""

# A round in which another process took the core is an outlier, so this share of the rounds is dropped at each end.
_TRIMMED = 0.2
_CONFIDENCE = 0.95
# Two sessions of one file differ by about this much, through where their memory happens to lie.
_LEAST_RATIO = 1.03
_LEAST_SHARE_OF_ALL = 0.002
# Profilers count in microseconds.
_RESOLUTION_MS = 0.001


def typical(values: Sequence[float] | np.ndarray) -> float:
    """The mean without the highest and the lowest fifth."""
    cut = int(_TRIMMED * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def series(rounds: Rounds) -> dict[str, np.ndarray]:
    """By name, its value in each round. A round that lacks a name counts as zero."""
    names = dict.fromkeys(name for measured in rounds for name in measured)
    return {name: np.array([measured.get(name, 0.0) for measured in rounds]) for name in names}


def changes(model: Rounds, baseline: Rounds, in_both: Collection[str] = ()) -> list[Change]:
    """One row for each name on either side: the real changes, largest first, and then the rest.

    The intervals hold for all rows together. Among 200 layers, plain 95% intervals would call ten changed by chance.
    `in_both` names what both models have, even if one of them spends no time on it.
    """
    new, old = series(model), series(baseline)
    names = list(new | old)
    confidence = 1 - (1 - _CONFIDENCE) / max(1, len(names))
    least_ms = _LEAST_SHARE_OF_ALL * sum(map(typical, old.values()))
    rows: list[Change] = []
    for name in names:
        after, before = (side.get(name, np.zeros(len(model))) for side in (new, old))
        difference = _trimmed_interval(after - before, confidence)
        ratio = None
        if name in new and name in old:
            logarithm = _trimmed_interval(np.log(after.clip(_RESOLUTION_MS) / before.clip(_RESOLUTION_MS)), confidence)
            value, low, high = np.exp([logarithm["value"], logarithm["low"], logarithm["high"]]).tolist()
            ratio = Measurement(value=value, low=low, high=high)
        if ratio is None and name not in in_both:
            verdict: Verdict = "added" if name in new else "removed"
        else:
            verdict = _verdict(difference, ratio, least_ms)
        rows.append(
            {
                "name": name,
                "ms": typical(after) if name in new else None,
                "baseline_ms": typical(before) if name in old else None,
                "difference_ms": difference,
                "ratio": ratio,
                "verdict": verdict,
            }
        )
    return sorted(rows, key=lambda row: (row["verdict"] not in REAL_CHANGES, -abs(row["difference_ms"]["value"])))


def _verdict(difference: Measurement, ratio: Measurement | None, least_ms: float) -> Verdict:
    is_slower = difference["low"] > _RESOLUTION_MS and (ratio is None or ratio["low"] > _LEAST_RATIO)
    is_faster = difference["high"] < -_RESOLUTION_MS and (ratio is None or ratio["high"] < 1 / _LEAST_RATIO)
    if not (is_slower or is_faster):
        return "noise"
    if abs(difference["value"]) < least_ms:
        return "negligible"
    return "slower" if is_slower else "faster"


def _trimmed_interval(values: np.ndarray, confidence: float) -> Measurement:
    """The trimmed mean, with an interval from Yuen's standard error."""
    count, cut = len(values), int(_TRIMMED * len(values))
    ordered = np.sort(values)
    winsorised = ordered.clip(ordered[cut], ordered[count - 1 - cut])
    kept = count - 2 * cut
    error = np.sqrt(winsorised.var() * count / (kept * (kept - 1)))
    margin, value = float(stdtrit(kept - 1, (1 + confidence) / 2) * error), typical(values)
    return {"value": value, "low": value - margin, "high": value + margin}
