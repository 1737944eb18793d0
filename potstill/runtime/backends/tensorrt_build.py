"""Building TensorRT engines. An engine fits one GPU model and TensorRT version, so it is built where it will run."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorrt as trt

from potstill.errors import CannotMeasure
from potstill.progress import say
from potstill.runtime.signature import Signature
from potstill.store import Store, file_sha256, make_key, replacing

ENGINE_FILE = "model.plan"

_BUILD_VERSION = 2
_LARGEST_SMALL_BATCH = 4
_TYPICAL_BATCH = 32


class _Log(trt.ILogger):
    """Keeps recent messages for the errors that need them."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.messages: deque[tuple[trt.ILogger.Severity, str]] = deque(maxlen=50_000)

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self.messages.append((severity, msg))

    def problems(self) -> list[str]:
        return [text for severity, text in self.messages if int(severity) <= int(trt.ILogger.Severity.WARNING)]

    def failure(self, what: str) -> CannotMeasure:
        causes = "; ".join(self.problems()[-3:]) or "it gave no cause"
        return CannotMeasure(f"TensorRT {what}: {causes}. Run `potstill doctor`, or add --backend onnxruntime.")


LOG = _Log()
"""TensorRT keeps the first logger that it is given for the whole process."""


def batch_profiles(max_batch: int) -> list[tuple[int, int, int]]:
    """The least, typical and most images of each optimisation profile.

    Kernels that are quickest for a server's single photos are not those that are quickest for a folder's batches.
    """
    small = (1, 1, min(_LARGEST_SMALL_BATCH, max_batch))
    if max_batch <= _LARGEST_SMALL_BATCH:
        return [small]
    return [small, (_LARGEST_SMALL_BATCH + 1, min(_TYPICAL_BATCH, max_batch), max_batch)]


def cached_engine(model: Path, signature: Signature, max_batch: int, gpu: str, store: Store) -> Path:
    """The engine's file, built if there is none for exactly this model, card, TensorRT and batch limit."""
    timing_cache = store.root / "engines" / f"{make_key(gpu, trt.__version__)}.timings"

    def build(folder: Path) -> None:
        say(f"Building a TensorRT engine of {model.name} for the {gpu}. This happens once, and can take minutes.")
        (folder / ENGINE_FILE).write_bytes(build_engine(model, signature, max_batch, timing_cache))

    key = make_key(file_sha256(model), gpu, trt.__version__, max_batch, _BUILD_VERSION)
    return store.entry("engines", key, build) / ENGINE_FILE


def build_engine(
    model: Path,
    signature: Signature,
    max_batch: int,
    timing_cache: Path,
    adjust: Callable[[trt.IBuilderConfig], None] = lambda _: None,
) -> bytes:
    """Build an engine from an ONNX file, and return its bytes. `adjust` may change the builder's settings.

    It is strongly typed, so each layer has the precision that the file gives it.
    """
    builder = trt.Builder(LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOG)
    LOG.messages.clear()
    if not parser.parse_from_file(str(model)):
        raise LOG.failure(f"cannot parse {model}")
    # Most warnings are harmless, and the parity check finds those that are not.
    for warning in dict.fromkeys(LOG.problems()):
        say(f"  TensorRT warns: {warning}")
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    for sizes in batch_profiles(max_batch) if signature.fixed_batch is None else ():
        profile = builder.create_optimization_profile()
        least, typical, most = (trt.Dims([size, *signature.input.shape]) for size in sizes)
        profile.set_shape(signature.input.name, least, typical, most)
        config.add_optimization_profile(profile)
    timings = _use_timing_cache(config, timing_cache)
    adjust(config)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise LOG.failure(f"cannot build an engine of {model}")
    with replacing(timing_cache) as partial:
        partial.write_bytes(_as_bytes(timings.serialize()))
    return _as_bytes(plan)


def _use_timing_cache(config: trt.IBuilderConfig, path: Path) -> trt.ITimingCache:
    """Give the builder the kernel timings of earlier builds, or none if their file is absent or damaged."""
    timings = config.create_timing_cache(path.read_bytes()) if path.exists() else None
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    return timings


def _as_bytes(host_memory: Any) -> bytes:
    return bytes(memoryview(host_memory))
