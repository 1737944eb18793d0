"""Where the time goes: per step of the pipeline, and per layer and operator of the model."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from potstill.benchmarks.flops import Node
from potstill.benchmarks.results import LayerTime, ModelBreakdown, StepTime, TimeShare
from potstill.data import images
from potstill.errors import BadInput, UnreadableImage
from potstill.runtime.ranges import marked
from potstill.runtime.runner import Kernel, Runner
from potstill.runtime.timing import call_times, median_throughputs
from potstill.spec import layer_of

_SECONDS = 0.5
_MOST_CALLS = 50
_NODE_NAME = re.compile(r"[\w.]+/[A-Za-z]+_\d+")
_PRODUCT = re.compile("Conv|MatMul|Gemm")
_RUNTIME_SUFFIX = re.compile(r"(_nchwc|_quant|_token_\d+|/\w+Fusion/?)+$")

Event = dict[str, Any]
"""In the Chrome trace format, which Perfetto opens."""


def profile_steps(
    runner: Runner, batch: np.ndarray, paths: Sequence[Path], pad: bool, white: float | None = None
) -> tuple[list[StepTime], list[Event]]:
    """Time each step for one image on one thread, and give its throughput if it had the machine to itself."""
    spans: list[Kernel] = []

    def timed(step: str, work: Callable[..., Any], *arguments: Any) -> Any:
        with marked(step):
            started = time.perf_counter()
            result = work(*arguments)
            spans.append(Kernel(step, step, started, time.perf_counter() - started))
        return result

    size = batch.shape[1]
    staged = batch.copy()
    for at, path in enumerate(paths):
        try:
            images.decode(path, size)  # Once untimed, so that the file is in the system's cache.
            image = timed("decode", images.unpack, timed("read", images.read, path), size, white)
            pixels = timed("resize", images.resize, image, size, pad)
        except UnreadableImage as error:
            raise BadInput(f"{path} cannot be profiled: {error}. Remove it from the folder.") from error
        timed("copy", staged.__setitem__, at % len(staged), pixels)
    seconds = {step: total / len(paths) for step, total in _totals(spans, lambda span: span.name).items()}
    if runner.setup.device != "cpu":
        transfer_seconds = float(np.median(call_times(partial(runner.transfer, batch), 0.1)))
        seconds["copy"] = seconds.get("copy", 0) + transfer_seconds / len(batch)
    throughputs = {step: runner.setup.threads / each for step, each in seconds.items()}
    throughputs["model"] = median_throughputs({"model": runner}, batch, batch_size=len(batch))["model"]
    seconds["model"] = (runner.callers if runner.setup.device == "cpu" else 1) / throughputs["model"]
    steps = [
        StepTime(step=step, ms_per_image=1e3 * seconds[step], images_per_second=throughputs[step])
        for step in throughputs
    ]
    return steps, _events(spans, "pipeline steps", 1, str)


def profile_model(
    runner: Runner, batch: np.ndarray, nodes: Mapping[str, Node], peak: float
) -> tuple[ModelBreakdown, list[Event]]:
    """Split a call's time by layer, operator and kernel. `peak` is the machine's operations per second.

    Kernel times are as the profiler reports them. Its overhead is stated beside them, never subtracted.
    """
    call = partial(runner.run, batch, exclusive=True)
    call()
    plain = call_times(call, _SECONDS, least=5)
    calls = min(len(plain), _MOST_CALLS)
    with marked("model"):
        kernels, traced_seconds = runner.trace(batch, calls)

    layer = _layers_of(kernels, nodes).__getitem__
    layer_flops: dict[str, float] = defaultdict(float)
    for node in set(nodes.values()):
        layer_flops[layer_of(node.name)] += node.flops
    total = sum(kernel.seconds for kernel in kernels)

    def ranked(key: Callable[[Kernel], str]) -> list[TimeShare]:
        totals = sorted(_totals(kernels, key).items(), key=lambda item: -item[1])
        return [{"name": name, "ms": 1e3 * seconds / calls, "share": seconds / total} for name, seconds in totals]

    def share_of_peak(flops: float, milliseconds: float) -> float:
        return flops * len(batch) / max(milliseconds / 1e3, 1e-9) / peak

    layers: list[LayerTime] = []
    for row in ranked(lambda kernel: layer(kernel.name)):
        flops = layer_flops[row["name"]]
        layers.append({**row, "flops_per_image": flops, "share_of_peak": share_of_peak(flops, row["ms"])})
    model_flops = sum(layer_flops.values())
    plain_ms = 1e3 * float(plain.mean())
    traced_ms = 1e3 * traced_seconds / calls
    breakdown: ModelBreakdown = {
        "batch_size": len(batch),
        "ms": plain_ms,
        "ms_under_profiler": traced_ms,
        "profiler_overhead": traced_ms / plain_ms - 1,
        "peak_flops_per_second": peak,
        "flops_per_image": model_flops,
        "share_of_peak": share_of_peak(model_flops, plain_ms),
        "layers": layers,
        "operators": ranked(lambda kernel: kernel.operator),
        "kernels": [{**row, "layer": layer(row["name"])} for row in ranked(lambda kernel: kernel.name)],
    }
    return breakdown, _events(kernels, "kernels", 2, layer)


def _layers_of(kernels: Sequence[Kernel], nodes: Mapping[str, Node]) -> dict[str, str]:
    """The layer of each kernel. A fused kernel goes to the layer that does most of its arithmetic."""
    operators = {kernel.name: kernel.operator for kernel in kernels}
    owners = {}
    for name in operators:
        named = [nodes[key] for key in (_RUNTIME_SUFFIX.sub("", name), *_NODE_NAME.findall(name)) if key in nodes]
        if named:
            owners[name] = max(named, key=lambda node: node.flops)
    for name, owner in owners.items():
        # ONNX Runtime names a convolution that has absorbed a sum or an activation after the last of them.
        upstream = [owner] if _PRODUCT.search(operators[name]) and not owner.flops else []
        for node in islice(upstream, 16):
            if node.flops and node not in owners.values():
                owners[name] = node
                break
            upstream += [nodes[source] for source in node.fed_by if source in nodes and not node.flops]
    return {
        name: layer_of(owners[name].name if name in owners else _RUNTIME_SUFFIX.sub("", name)) for name in operators
    }


def _totals(kernels: Sequence[Kernel], key: Callable[[Kernel], str]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        totals[key(kernel)] += kernel.seconds
    return totals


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
