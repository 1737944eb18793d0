"""ONNX Runtime on the CPU."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np

from potstill.errors import BadInput, require_extra
from potstill.machine import usable_cores
from potstill.predictions import Scores
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature

ERRORS_ONLY = 3
"""The level of ONNX Runtime's log that leaves out warnings."""


def open_session(
    model: Path | bytes, provider: Any, threads: int, trace: Path | None = None, batch_size: int | None = None
) -> Any:
    """Open a session on exactly this execution provider. `trace` is the prefix of a profile to write.

    With `batch_size`, the graph is optimised for that size alone.
    """
    require_extra("cpu", "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = ERRORS_ONLY
    # Idle workers would otherwise spin on after a call, and take their cores from decoding or from another model.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if provider != "CPUExecutionProvider":  # A GPU's runner asks whether any node was left to the CPU.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if batch_size:
        options.add_free_dimension_override_by_name("batch", batch_size)
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = str(trace)
    try:
        return onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    except Exception as error:  # Its errors share no base class.
        if isinstance(model, bytes) or provider != "CPUExecutionProvider":
            raise
        raise BadInput(f"ONNX Runtime cannot open {model}: {error}. Check that it is a whole ONNX file.") from error


def cpu_session(model: Path | bytes, threads: int | None = None, trace: Path | None = None) -> Any:
    """Open a session on the CPU, by default with a thread for each core."""
    return open_session(model, "CPUExecutionProvider", threads or usable_cores(), trace)


def trace_session(open_traced: Callable[[Path], Any], pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
    """Do `Runner.trace` with a session that `open_traced` opens for a profile prefix."""
    with tempfile.TemporaryDirectory() as scratch:
        session = open_traced(Path(scratch) / "trace")
        feed = {session.get_inputs()[0].name: pixels}
        session.run(None, feed)
        started = time.perf_counter()
        for _ in range(calls):
            session.run(None, feed)
        seconds = time.perf_counter() - started
        events = json.loads(Path(session.end_profiling()).read_bytes())
    warm_up = next(event for event in events if event["name"] == "model_run")
    kernels = [
        Kernel(
            event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["ts"] / 1e6, event["dur"] / 1e6
        )
        for event in events
        if event["cat"] == "Node" and event["ts"] > warm_up["ts"] + warm_up["dur"]
    ]
    return kernels, seconds


class OnnxCpuRunner(Runner):
    """Runs each call on one core. For small models that beats splitting every operator across cores."""

    def __init__(self, model: Path | bytes, precision: str, threads: int | None = None) -> None:
        self.setup = RuntimeConfig("onnxruntime", precision, "cpu", threads or usable_cores())
        self.model = model
        self.session = cpu_session(model, 1)
        self._input = self.session.get_inputs()[0].name
        self._outputs = [output.name for output in self.session.get_outputs()]

    @cached_property
    def _wide_session(self) -> Any:
        return cpu_session(self.model, self.setup.threads) if self.setup.threads > 1 else self.session

    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        session = self._wide_session if exclusive else self.session
        return dict(zip(self._outputs, session.run(self._outputs, {self._input: pixels}), strict=True))

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        return trace_session(lambda prefix: cpu_session(self.model, self.setup.threads, prefix), pixels, calls)


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file with ONNX Runtime on the CPU."""
    return OnnxCpuRunner(path, setup.precision, setup.threads)


def sees_gpu() -> bool:
    """Whether the installed ONNX Runtime is the build for GPUs."""
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
