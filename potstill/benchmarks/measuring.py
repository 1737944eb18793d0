"""`potstill.bench` and `potstill.profile`, for a model folder or any ONNX file."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from potstill import machine
from potstill.artifact import Artifact, onnx_file
from potstill.benchmarks.bench import cost_per_million, from_files, model_alone, watching_memory
from potstill.benchmarks.flops import PEAK_PRODUCTS, read_nodes, write_peak_model
from potstill.benchmarks.profiling import Event, profile_model, profile_steps
from potstill.data.images import find_images
from potstill.errors import BadInput
from potstill.outputs import Output, PathLike
from potstill.progress import progress, say
from potstill.runtime.loading import is_lone_file, lone_file_setup
from potstill.runtime.opening import MAX_BATCH, RuntimeOptions, model_file, open_file, open_module, open_runner
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.self_check import carried_images
from potstill.runtime.signature import Port, Signature, inspect_file
from potstill.runtime.timing import call_times, filled
from potstill.spec import ModelSpec

_MAX_BATCH_SIZE = 4096
_FILES_PROFILED = 128


@dataclass(frozen=True)
class _Subject:
    path: Path
    artifact: Artifact | None
    signature: Signature
    spec: ModelSpec | None
    own_precision: str = ""

    @classmethod
    def open(cls, model: PathLike) -> "_Subject":
        if is_lone_file(path := Path(model)):
            return cls(path, None, *inspect_file(path))
        artifact = Artifact.open(path)
        return cls(artifact.folder, artifact, Signature.of(artifact.manifest.spec), artifact.manifest.spec)

    def setup(self, request: RuntimeOptions) -> RuntimeConfig:
        return (
            request.resolve(self.artifact) if self.artifact else lone_file_setup(self.path, request, self.own_precision)
        )

    def runner(self, setup: RuntimeConfig, batch_sizes: Sequence[int]) -> Runner:
        for size in batch_sizes:
            if not 1 <= size <= _MAX_BATCH_SIZE or self.signature.fixed_batch not in (None, size):
                allowed = self.signature.fixed_batch or f"1 to {_MAX_BATCH_SIZE}"
                raise BadInput(f"{self.path} cannot run a batch of {size}. Give --batch-size {allowed}.")
        say(f"Using {setup}")
        most = max([MAX_BATCH, *batch_sizes])
        return (
            open_runner(self.artifact, setup, most)
            if self.artifact
            else open_file(self.path, setup, self.signature, most)
        )

    def graph(self, setup: RuntimeConfig) -> Path:
        if self.artifact is None:
            return self.path
        return self.artifact.file(onnx_file("fp32")) if setup.backend == "torch" else model_file(self.artifact, setup)

    def pixels(self) -> np.ndarray:
        if self.artifact and (carried := carried_images(self.artifact)):
            return carried[0]
        port = self.signature.input
        return (np.random.default_rng(0).random((8, *port.shape)) * (255 if port.dtype == np.uint8 else 1)).astype(
            port.dtype
        )

    def files(self, folder: PathLike | None) -> list[Path]:
        if folder is None:
            return []
        if self.spec is None:
            raise BadInput(f"{self.path} does not say how images become its input. Leave out --images.")
        if not (paths := list(find_images(Path(folder))) if Path(folder).is_dir() else []):
            raise BadInput(f"{folder} is not a folder with images. Check --images.")
        return paths


def bench(
    model: PathLike,
    *,
    images: PathLike | None = None,
    batch_sizes: Sequence[int] | None = None,
    price_per_hour: float | None = None,
    seconds: float = 1.0,
    backend: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Time each combination of the given backends and precisions; by default the one that `load` would use."""
    if not 0 < seconds <= 3600 or not (price_per_hour or 0) >= 0:
        raise BadInput("--seconds must be above 0 and at most 3600, and --price-per-hour not negative.")
    subject = _Subject.open(model)
    paths, fixed = subject.files(images), subject.signature.fixed_batch
    sizes = list(batch_sizes or ([fixed] if fixed else (1, 8, 32)))
    setups = [
        subject.setup(RuntimeOptions(b, p, device, threads)) for b in _listed(backend) for p in _listed(precision)
    ]
    runs = [_bench_one(subject, setup, sizes, paths, seconds) for setup in dict.fromkeys(setups)]
    for row in (row for run in runs for row in (*run["model_alone"], run["from_files"]) if row):
        row["cost_per_million"] = cost_per_million(row["images_per_second"]["value"], price_per_hour)
    return {"model": str(subject.path), "price_per_hour": price_per_hour, "runs": runs, "machine": machine.describe()}


def _listed(choice: str | Sequence[str] | None) -> Sequence[str | None]:
    return [choice] if isinstance(choice, str) else choice or [None]


def _gpu_memory(setup: RuntimeConfig) -> int:
    if setup.device == "cpu":
        return 0
    from potstill.runtime.backends.cuda import memory_in_use

    return memory_in_use(setup.device)


def _bench_one(
    subject: _Subject, setup: RuntimeConfig, sizes: list[int], paths: list[Path], seconds: float
) -> dict[str, Any]:
    gpu_before = _gpu_memory(setup)
    with watching_memory() as resident:
        runner, pixels, rows = subject.runner(setup, sizes), subject.pixels(), []
        with progress("Timing", len(sizes) + bool(paths)) as advance:
            for size in sizes:
                rows.append(model_alone(runner, pixels, size, seconds))
                advance(1)
            files = from_files(Predictor(subject.spec, runner), paths, seconds) if paths and subject.spec else None
    # The runtimes keep what they allocate, so what is in use at the end is their peak.
    memory = {"host_mb": max(resident) / 1e6, "gpu_mb": (_gpu_memory(setup) - gpu_before) / 1e6 if gpu_before else None}
    return {"setup": vars(setup), "model_alone": rows, "from_files": files, "peak_memory": memory}


def profile(
    model: PathLike,
    *,
    images: PathLike | None = None,
    baseline: PathLike | None = None,
    out: PathLike | None = None,
    batch_size: int | None = None,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Time each pipeline step, layer and kernel. `out` gets `profile.json`, and `trace.json` for Perfetto."""
    files = [Output(Path(out) / name, "profile") for name in ("profile.json", "trace.json")] if out else []
    for file in files:
        file.check()
    subjects = {"model": _Subject.open(model)} | ({"baseline": _Subject.open(baseline)} if baseline else {})
    result: dict[str, Any] = {"baseline": None, "machine": machine.describe()}
    events: list[Event] = []
    peaks: dict[RuntimeConfig, float] = {}
    for number, (role, subject) in enumerate(subjects.items(), 1):
        setup, paths = subject.setup(RuntimeOptions(backend, precision, device, threads)), subject.files(images)
        runner = subject.runner(setup, [] if batch_size is None else [batch_size])
        batch = filled(subject.pixels(), batch_size or subject.signature.fixed_batch or runner.batch_size)
        peaks[setup] = peaks.get(setup) or _peak_flops(setup)
        pad = subject.spec is not None and subject.spec.input.pad
        white = subject.spec.input.white if subject.spec else None
        steps, step_events = profile_steps(runner, batch, paths[:: 1 + len(paths) // _FILES_PROFILED], pad, white)
        found, kernel_events = profile_model(
            runner, batch, read_nodes(subject.graph(setup), subject.signature), peaks[setup]
        )
        limiting = min(steps, key=lambda step: step["images_per_second"])["step"] if paths else None
        result[role] = {
            "path": str(subject.path),
            "setup": vars(setup),
            "steps": steps,
            "limiting_step": limiting,
        } | found
        title = {"ph": "M", "name": "process_name", "args": {"name": f"{role}: {subject.path}"}}
        events += [event | {"pid": number} for event in (title, *step_events, *kernel_events)]
    if files:
        files[0].write_text(json.dumps(result, indent=1))
        files[1].write_text(json.dumps({"traceEvents": events}))
        say(f"Wrote profile.json and trace.json to {out}")
    return result


def _peak_flops(setup: RuntimeConfig) -> float:
    """The best rate of large matrix products on this backend: FP16 on a GPU unless FP32 is asked for, else FP32."""
    on_gpu = setup.device != "cpu"
    width, precision = (4096, setup.precision.replace("int8", "fp16")) if on_gpu else (768, "fp32")
    with tempfile.TemporaryDirectory() as scratch:
        runner = open_peak_model(replace(setup, precision=precision), width, Path(scratch))
        times = call_times(lambda: runner.run(np.zeros((1, 1, width), np.float32), alone=True), 0.5, least=4)
    return 2 * width**3 * PEAK_PRODUCTS / float(times.min())


def open_peak_model(setup: RuntimeConfig, width: int, scratch: Path) -> Runner:
    rows, largest = (Port(name, (1, width), np.dtype(np.float32)) for name in "xy")
    if setup.backend == "torch":
        from potstill.runtime.backends.torch_cpu import MatrixProducts

        return open_module(MatrixProducts(width, PEAK_PRODUCTS), setup, Signature(rows, (largest,)), max_batch=1)
    write_peak_model(scratch / "peak.onnx", width, half=setup.precision == "fp16")
    return open_file(scratch / "peak.onnx", setup, Signature(rows, (largest,)), max_batch=1)
