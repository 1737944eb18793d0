"""What `evaluate`, `gate`, `bench` and `profile` return. Each result is a plain dict that JSON can hold."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from potstill.evaluation.results import DetailedScore
from potstill.tours.results import TourError

if TYPE_CHECKING:
    from potstill.runtime.runner import RuntimeConfig

Status = Literal["pass", "fail", "undecided"]
Verdict = Literal["slower", "faster", "added", "removed", "negligible", "noise"]
REAL_CHANGES = ("slower", "faster", "added", "removed")


class Setup(TypedDict):
    """How a model was run."""

    backend: str
    """The runtime, such as `onnxruntime`."""
    precision: str
    """`fp32`, `fp16` or `int8`."""
    device: str
    """`cpu`, `cuda` or `cuda:N`."""
    threads: int
    """The number of CPU threads."""


def describe_setup(setup: "RuntimeConfig") -> Setup:
    """A setup as results hold it."""
    return {"backend": setup.backend, "precision": setup.precision, "device": setup.device, "threads": setup.threads}


class EvaluateResult(TypedDict):
    """What `potstill.evaluate` returns."""

    model: str
    """The model's folder."""
    model_id: str
    """The model's id."""
    setup: Setup
    """How the model was run."""
    images: int
    """The number of images that were judged."""
    left_out_as_seen: int
    """The number of images that the model has seen, or that share a group with one that it has."""
    unreadable: int
    """The number of files that are missing or cannot be decoded."""
    notes: list[str]
    """Remarks on the data and the model."""
    heads: dict[str, DetailedScore]
    """By head: the headline score, all `metrics`, their `intervals`, and the figures of the `classes`."""
    tour: TourError | None
    """The tour error with its interval, or None if the model makes no tours or the data names no rooms."""


class CheckResult(TypedDict):
    """One check of a gate."""

    name: str
    """What was checked."""
    status: Status
    """`pass`, `fail` or `undecided`."""
    detail: str
    """The finding in words."""
    value: float | None
    """The measured value, if the check has one."""
    limit: float | None
    """The limit that the value was held to."""
    interval: tuple[float, float] | None
    """The lower and upper bound of the value."""
    images_needed: int | None
    """About how many images would decide an undecided check."""


class ChangedImage(TypedDict):
    """An image for which a head's answer differs from the baseline's. Several classes are joined with `|`."""

    row: int
    """Its position among the judged images."""
    path: str
    """The image's file."""
    head: str
    """The head whose answer changed."""
    label: str
    """The label in the data."""
    baseline: str
    """The baseline's answer."""
    model: str
    """The model's answer."""


class GateResult(TypedDict):
    """What `potstill.gate` returns."""

    verdict: Status
    """`fail` if any check failed, `pass` if all passed, and otherwise `undecided`."""
    model: str
    """The model's folder."""
    model_id: str
    """The model's id."""
    setup: Setup
    """How the model was run."""
    baseline: str | None
    """The baseline's folder, if there is one."""
    baseline_id: str | None
    """The baseline's id."""
    baseline_setup: Setup | None
    """How the baseline was run."""
    images: int
    """The number of images that were judged."""
    left_out_as_seen: int
    """The number of images that either model has seen, or that share a group with one that it has."""
    unreadable: int
    """The number of files that are missing or cannot be decoded."""
    notes: list[str]
    """Remarks on the data."""
    checks: list[CheckResult]
    """Every check that was made."""
    changed_images: list[ChangedImage]
    """The answers that differ from the baseline's."""
    machine: dict[str, Any]
    """The `hardware`, `system` and library `versions`."""


class Measurement(TypedDict):
    """A measured value with its 95% interval."""

    value: float
    """The estimate."""
    low: float
    """The lower bound."""
    high: float
    """The upper bound."""


class BatchTiming(TypedDict):
    """The speed of the model alone, without decoding, at one batch size."""

    batch_size: int
    """Images per call."""
    calls: int
    """The number of calls that the latency was measured on."""
    latency_ms: dict[str, Measurement | None]
    """The milliseconds for one call, under `p50`, `p95` and `p99`. The last two are None below 72 and 368 calls."""
    images_per_second: Measurement
    """The median throughput on all threads."""
    cost_per_million: NotRequired[float | None]
    """The price of a million images. `bench` always sets it, to None without `price_per_hour`."""


class FileTiming(TypedDict):
    """The speed from image files to labels."""

    files: int
    """The number of different files that were used."""
    calls: int
    """The number of calls that the latency was measured on."""
    latency_ms: dict[str, Measurement | None]
    """The milliseconds for one file, under `p50`, `p95` and `p99`. The last two are None below 72 and 368 calls."""
    images_per_second: Measurement
    """The median throughput on all threads."""
    cost_per_million: NotRequired[float | None]
    """The price of a million images. `bench` always sets it, to None without `price_per_hour`."""


class VaryingTiming(TypedDict):
    """The speed of calls that each have another batch size than the one before."""

    batch_sizes: list[int]
    """The sizes that took turns."""
    calls: int
    """The number of calls that the latency was measured on."""
    latency_ms: dict[str, Measurement | None]
    """The milliseconds for one call, under `p50`, `p95` and `p99`. The last two are None below 72 and 368 calls."""
    slowdown: Measurement
    """Their time over that of calls which repeat the size before them. It is 1 if a change of size costs nothing."""


class PeakMemory(TypedDict):
    """The most memory that was in use while a model was timed."""

    host_mb: float
    """The process's resident memory, in megabytes."""
    gpu_mb: float | None
    """What the GPU's used memory grew by, in megabytes, or None on a CPU."""


class BenchRun(TypedDict):
    """The measurements of one backend in one precision."""

    setup: Setup
    """How the model was run."""
    model_alone: list[BatchTiming]
    """One entry for each batch size."""
    best_batch_size: int | None
    """The size with the highest throughput whose p95 latency is within `max_latency_ms`. None if none is."""
    varying_batches: VaryingTiming | None
    """None unless it was asked for."""
    from_files: FileTiming | None
    """None without `images`."""
    peak_memory: PeakMemory
    """The memory that it took."""


class BenchResult(TypedDict):
    """What `potstill.bench` returns."""

    model: str
    """The model's folder or file."""
    price_per_hour: float | None
    """The machine's price, as it was given."""
    max_latency_ms: float | None
    """The latency limit, as it was given."""
    runs: list[BenchRun]
    """One entry for each combination of backend and precision."""
    machine: dict[str, Any]
    """The `hardware`, `system` and library `versions`."""


class StepTime(TypedDict):
    """One step on the way from a file to its scores."""

    step: str
    """`read`, `decode`, `resize`, `copy` or `model`."""
    ms_per_image: float
    """The milliseconds for one image on one thread."""
    images_per_second: float
    """The throughput that the step would reach with the machine to itself."""


class TimeShare(TypedDict):
    """The time of one operator, layer or kernel under the profiler."""

    name: str
    """Its name."""
    ms: float
    """Its milliseconds in one call of the model."""
    share: float
    """Its share of the time of all kernels."""


class LayerTime(TimeShare):
    """The time, the arithmetic and the memory traffic of one layer."""

    precision: str | None
    """The precision of its convolutions and matrix products, or None if it has none."""
    flops_per_image: float
    """Their operations for one image."""
    bytes_per_image: float
    """The bytes of its inputs, outputs and weights in one call, divided by the batch size."""
    flops_per_second: float | None
    """Its operations per second, without those on a convolution's padding."""
    share_of_peak: float | None
    """That rate as a share of the peak in its precision. Both are None if the runtime computes it more cheaply."""
    limited_by: Literal["arithmetic", "memory"]
    """Which takes longer at the machine's peak and bandwidth."""
    roofline_ms: float
    """The milliseconds in one call that this limit allows. A layer whose data is in a cache can be faster."""


class Peak(TypedDict):
    """The most that the machine was measured to compute in one precision."""

    flops_per_second: float
    """Its operations per second."""
    layer: str | None
    """None if potstill's own large products reached it, and else the model's layer that was slightly faster."""


class KernelTime(TimeShare):
    """The time of one kernel."""

    layer: str
    """The layer that it is counted to."""


class ModelBreakdown(TypedDict):
    """Where the time goes within one call of a model."""

    batch_size: int
    """Images per call."""
    ms: float
    """The milliseconds for one call without the profiler."""
    ms_under_profiler: float
    """The milliseconds for one call with it."""
    profiler_overhead: float
    """The share by which the profiler lengthens a call."""
    peak_flops_per_second: float
    """The peak in the precision of most of the model's arithmetic."""
    peaks: dict[str, Peak]
    """The peak in each precision that the model computes in, measured with large products on the same backend."""
    memory_bytes_per_second: float
    """The bytes that the device read and wrote per second in a large copy."""
    flops_per_image: float
    """The model's floating-point operations for one image."""
    bytes_per_image: float
    """The sum of the layers' bytes."""
    share_of_peak: float | None
    """The share of a call that its arithmetic would take, with each product at the peak of its own precision."""
    layers: list[LayerTime]
    """The layers, slowest first."""
    operators: list[TimeShare]
    """The kinds of operator, slowest first."""
    kernels: list[KernelTime]
    """The kernels, slowest first."""


class ModelProfile(ModelBreakdown):
    """The profile of one model."""

    path: str
    """The model's folder or file."""
    setup: Setup
    """How the model was run."""
    steps: list[StepTime]
    """The steps in order. Those that handle files need `images`."""
    limiting_step: str | None
    """The slowest step, or None without `images`."""


class Change(TypedDict):
    """How the time of a call, step, layer or operator differs from the baseline's."""

    name: str
    """Its name."""
    ms: float | None
    """The model's milliseconds, or None if it spends none on this."""
    baseline_ms: float | None
    """The baseline's milliseconds, or None if it spends none on this."""
    difference_ms: Measurement
    """The model's time less the baseline's."""
    ratio: Measurement | None
    """The model's time over the baseline's, if both have one."""
    verdict: Verdict
    """The change: `slower`, `faster`, `added`, `removed`, `negligible` (under 0.2% of the whole) or `noise`."""


class Comparison(TypedDict):
    """What changed against the baseline. Each list has the changes first, from the largest, and then the noise."""

    rounds: int
    """The number of turns that each model had under the profiler."""
    call: Change
    """One call without the profiler. A baseline with another fixed batch size is scaled to the model's."""
    steps: list[Change]
    """The steps, for one image."""
    layers: list[Change]
    """The layers of both models, for one call. The intervals of a list hold for all its rows together."""
    operators: list[Change]
    """The kinds of operator of both models, for one call."""


class ProfileResult(TypedDict):
    """What `potstill.profile` returns."""

    baseline: ModelProfile | None
    """The baseline's profile, if there is one."""
    comparison: Comparison | None
    """What changed against the baseline, if there is one."""
    machine: dict[str, Any]
    """The `hardware`, `system` and library `versions`."""
    model: ModelProfile
    """The model's profile."""


class BackendStatus(TypedDict):
    """Whether one backend works on one kind of device."""

    backend: str
    """The backend's name."""
    device: str
    """`cpu` or `cuda`."""
    works: bool
    """Whether it ran a tiny model."""
    reason: str
    """Why it did not, or an empty text."""


class DoctorResult(TypedDict):
    """What `potstill doctor --json` prints."""

    backends: list[BackendStatus]
    """One entry for each backend and kind of device."""
    store: str
    """The store's folder."""
    machine: dict[str, Any]
    """The `hardware`, `system` and library `versions`."""
