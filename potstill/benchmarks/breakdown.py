"""Where the time goes, by step, layer, operator and kernel, and how far each layer is from the machine's limits."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potstill.benchmarks.comparison import Rounds, series, typical
from potstill.benchmarks.flops import Product, bytes_moved
from potstill.benchmarks.results import LayerTime, ModelBreakdown, Peak, StepTime, TimeShare
from potstill.benchmarks.rounds import Side, Trace
from potstill.runtime.runner import Kernel

Event = dict[str, Any]
"""In the Chrome trace format, which Perfetto opens."""


@dataclass(frozen=True)
class Work:
    """What a layer or a whole model does in one call, and how long that takes."""

    name: str
    ms: float
    products: Sequence[Product]
    bytes: float
    batch_size: int

    @property
    def flops_per_image(self) -> float:
        """The operations of all its products."""
        return sum(product.flops for product in self.products)

    @property
    def precision(self) -> str | None:
        """The precision of most of its arithmetic, or None if it has no product."""
        flops = self.needed_flops()
        return max(flops, key=flops.__getitem__, default=None)

    def needed_flops(self) -> dict[str, float]:
        """By precision, the operations in one call that no runtime can skip."""
        flops: dict[str, float] = defaultdict(float)
        for product in self.products:
            flops[product.precision] += product.needed_flops * self.batch_size
        return flops

    def ms_at_peak(self, peaks: Mapping[str, Peak]) -> float:
        """The time of its arithmetic, if each product ran at the peak of its own precision."""
        return 1e3 * sum(flops / peaks[name]["flops_per_second"] for name, flops in self.needed_flops().items())

    def share_of_peak(self, peaks: Mapping[str, Peak]) -> float | None:
        """None if it is faster than its arithmetic allows, which shows that the runtime computes it in another way."""
        at_peak = self.ms_at_peak(peaks)
        if not at_peak:
            return 0.0
        share = round(at_peak / self.ms, 9) if self.ms else math.inf
        return share if share <= 1 else None


def layer_work(side: Side) -> list[Work]:
    """The layers that took time or have arithmetic, slowest first."""
    of_node = _typical_trace(side).attribution.of_node
    products: dict[str, list[Product]] = defaultdict(list)
    for node in side.nodes:
        if node.products:
            products[of_node[node]] += node.products
    moved = bytes_moved(side.nodes, of_node, len(side.batch))
    times = {row["name"]: row["ms"] for row in _ranked([trace.layer_ms() for trace in side.traces])}
    return [
        Work(name, times.get(name, 0.0), products.get(name, ()), moved.get(name, 0.0), len(side.batch))
        for name in {**times, **products}
    ]


def step_times(side: Side) -> list[StepTime]:
    """Each step's time for one image on one thread, and its throughput if it had the machine to itself."""
    runner, steps = side.runner, []
    for step, values in series(side.step_ms).items():
        at_once = runner.setup.threads
        if step == "model":
            at_once = runner.callers if runner.setup.device == "cpu" else 1
        ms = typical(values)
        steps.append(StepTime(step=step, ms_per_image=ms, images_per_second=1e3 * at_once / ms))
    return steps


def breakdown(side: Side, peaks: Mapping[str, Peak], bandwidth: float) -> ModelBreakdown:
    """Split a call's time by layer, operator and kernel. `bandwidth` is in bytes per second.

    Kernel times are as the profiler reports them. Its overhead is stated beside them, never subtracted.
    """
    layers, trace = layer_work(side), _typical_trace(side)
    kernel_ms = sum(layer.ms for layer in layers)
    products = [product for layer in layers for product in layer.products]
    model = Work("", typical(side.call_ms), products, sum(layer.bytes for layer in layers), len(side.batch))
    traced_ms = typical([each.ms for each in side.traces])
    kernels = _ranked([trace.ms_by(lambda name, _: name)])
    return {
        "batch_size": model.batch_size,
        "ms": model.ms,
        "ms_under_profiler": traced_ms,
        "profiler_overhead": traced_ms / model.ms - 1,
        "peak_flops_per_second": peaks[model.precision or "fp32"]["flops_per_second"],
        "peaks": dict(peaks),
        "memory_bytes_per_second": bandwidth,
        "flops_per_image": model.flops_per_image,
        "bytes_per_image": model.bytes / model.batch_size,
        "share_of_peak": model.share_of_peak(peaks),
        "layers": [_layer_row(layer, kernel_ms, peaks, bandwidth) for layer in layers],
        "operators": _ranked([each.operator_ms() for each in side.traces]),
        "kernels": [{**row, "layer": trace.attribution.of_kernel[row["name"]]} for row in kernels],
    }


def trace_events(side: Side) -> list[Event]:
    """The steps and the kernels, as two tracks of a trace."""
    trace = _typical_trace(side)
    steps = _events(side.step_spans, "pipeline steps", 1, str)
    return steps + _events(trace.kernels, "kernels", 2, trace.attribution.of_kernel.__getitem__)


def _layer_row(layer: Work, kernel_ms: float, peaks: Mapping[str, Peak], bandwidth: float) -> LayerTime:
    computing, moving = layer.ms_at_peak(peaks), 1e3 * layer.bytes / bandwidth
    share = layer.share_of_peak(peaks)
    return {
        "name": layer.name,
        "ms": layer.ms,
        "share": layer.ms / kernel_ms if kernel_ms else 0.0,
        "precision": layer.precision,
        "flops_per_image": layer.flops_per_image,
        "bytes_per_image": layer.bytes / layer.batch_size,
        "flops_per_second": None if share is None else 1e3 * sum(layer.needed_flops().values()) / (layer.ms or 1),
        "share_of_peak": share,
        "limited_by": "arithmetic" if computing > moving else "memory",
        "roofline_ms": max(computing, moving),
    }


def _typical_trace(side: Side) -> Trace:
    return sorted(side.traces, key=lambda trace: trace.ms)[len(side.traces) // 2]


def _ranked(rounds: Rounds) -> list[TimeShare]:
    times = sorted(((name, typical(values)) for name, values in series(rounds).items()), key=lambda item: -item[1])
    total = sum(ms for _, ms in times) or 1
    return [{"name": name, "ms": ms, "share": ms / total} for name, ms in times]


def _events(spans: Sequence[Kernel], track: str, thread: int, title: Callable[[str], str]) -> list[Event]:
    """The spans as one named track of a trace. `title` gives the label for a span's name."""
    first = min((span.start for span in spans), default=0)
    events: list[Event] = [{"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": track}}]
    for span in spans:
        times = {"ts": round(1e6 * (span.start - first), 3), "dur": round(1e6 * span.seconds, 3)}
        events.append(
            {"ph": "X", "name": title(span.name), "cat": span.operator, "tid": thread, "args": {"kernel": span.name}}
            | times
        )
    return events
