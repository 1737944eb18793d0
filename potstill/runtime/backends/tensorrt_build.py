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

_BUILD_VERSION = 1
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

    It is strongly typed, so each layer has the precision that the file gives it. TensorRT 11 has no other mode.
    """
    builder = trt.Builder(LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOG)
    LOG.messages.clear()
    # A parser warning means that the engine would not compute what the file says.
    if not parser.parse_from_file(str(model)) or LOG.problems():
        raise LOG.failure(f"cannot parse {model}")
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    if signature.fixed_batch is None:
        profile = builder.create_optimization_profile()
        port = signature.input
        least, typical, most = (trt.Dims([n, *port.shape]) for n in (1, min(_TYPICAL_BATCH, max_batch), max_batch))
        profile.set_shape(port.name, least, typical, most)
        config.add_optimization_profile(profile)
    timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    config.set_timing_cache(timings, ignore_mismatch=False)
    adjust(config)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise LOG.failure(f"cannot build an engine of {model}")
    with replacing(timing_cache) as partial:
        partial.write_bytes(_as_bytes(timings.serialize()))
    return _as_bytes(plan)


def _as_bytes(host_memory: Any) -> bytes:
    return bytes(memoryview(host_memory))
