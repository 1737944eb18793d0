"""The peaks that a profile holds its layers against: one for each precision in which they compute."""

from collections.abc import Sequence
from dataclasses import replace

from potstill.benchmarks.breakdown import Work, layer_work
from potstill.benchmarks.peak import peak_flops
from potstill.benchmarks.results import Peak
from potstill.benchmarks.rounds import Side
from potstill.progress import progress
from potstill.runtime.runner import RuntimeConfig

_MOST_ATTEMPTS = 3
# A CPU's clock and its neighbours' load move a rate by about this much from one second to the next.
_DRIFT = 1.1


def measure_peaks(sides: Sequence[Side]) -> list[dict[str, Peak]]:
    """For each side, its peaks by precision. Sides with one setup are held against the same ones."""
    layers: dict[RuntimeConfig, list[Work]] = {}
    setups = []
    for side in sides:
        work = layer_work(side)
        precisions = sorted({product.precision for layer in work for product in layer.products}) or ["fp32"]
        setups.append({name: replace(side.runner.setup, precision=name) for name in precisions})
        for setup in setups[-1].values():
            layers[setup] = layers.get(setup, []) + work
    peaks = {}
    with progress("Measuring peaks", len(layers)) as advance:
        for setup, work in layers.items():
            peaks[setup] = _peak(setup, work)
            advance(1)
    return [{name: peaks[setup] for name, setup in of_side.items()} for of_side in setups]


def _peak(setup: RuntimeConfig, layers: Sequence[Work]) -> Peak:
    """The highest rate that was measured in this precision.

    A layer far above the large products is no measure of the machine: its runtime skips some of its arithmetic.
    """
    rates = [
        (1e3 * layer.needed_flops().get(setup.precision, 0) / layer.ms, layer.name) for layer in layers if layer.ms
    ]
    best = peak_flops(setup)
    # Another process may have disturbed the measurement. On a GPU that is rare, and each attempt is long.
    for _ in range(_MOST_ATTEMPTS - 1):
        if setup.device == "cpu" and any(rate > best for rate, _ in rates):
            best = max(best, peak_flops(setup))
    close = [(rate, name) for rate, name in rates if best < rate <= _DRIFT * best]
    rate, layer = max(close) if close else (best, None)
    return Peak(flops_per_second=rate, layer=layer)
