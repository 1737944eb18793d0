"""ONNX Runtime on a GPU."""

import weakref
from functools import partial
from pathlib import Path
from typing import Any, override

import numpy as np
import onnxruntime

from potstill.errors import CannotMeasure
from potstill.runtime.backends.cuda import CudaRunner, Launch
from potstill.runtime.backends.onnxruntime_cpu import ERRORS_ONLY, open_session
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature

PROVIDER = "CUDAExecutionProvider"


def provider_options(precision: str, device_index: int) -> dict[str, Any]:
    """The CUDA provider's settings for a file of this precision."""
    return {
        "device_id": device_index,
        # TF32 would round an FP32 file's products. Turning it off also takes tensor cores from FP16 convolutions.
        "use_tf32": int(precision != "fp32"),
        # The default would try every algorithm for each convolution and batch size.
        "cudnn_conv_algo_search": "HEURISTIC",
    }


def cuda_session(model: Path, options: dict[str, Any], batch_size: int, trace: Path | None = None) -> Any:
    """Open a session on the GPU for one batch size. Raises `CannotMeasure` rather than run on the CPU."""
    advice = "Run `potstill doctor`, or add --device cpu."
    onnxruntime.preload_dlls()
    # It would warn, for each session, that it has no plugin for the GPU. Errors are still logged.
    onnxruntime.set_default_logger_severity(ERRORS_ONLY)
    try:
        session = open_session(model, (PROVIDER, options), 1, trace, batch_size)
    except Exception as error:  # Its errors share no base class.
        raise CannotMeasure(f"ONNX Runtime's CUDA provider failed: {error} {advice}") from error
    # When the provider's libraries do not load, ONNX Runtime only logs it and runs on the CPU.
    if session.get_providers()[0] != PROVIDER:
        raise CannotMeasure(f"ONNX Runtime's CUDA provider did not load; its log above gives the cause. {advice}")
    return session


class OnnxCudaRunner(CudaRunner):
    """Runs ONNX Runtime's CUDA provider on the shared buffers and stream, as CUDA graphs where it can.

    Each batch size has its own session, since a session plans every convolution anew whenever the size changes.
    """

    def __init__(self, model: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self.model = model
        self.options = provider_options(setup.precision, self.device_index)
        for size in self.sizes:
            self.launches[size] = self._prepare(size)

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        from potstill.runtime.backends.onnxruntime_cuda_trace import trace_in_own_process

        return trace_in_own_process(self.model, self.options, pixels, calls)

    def _prepare(self, size: int) -> Launch:
        session = cuda_session(self.model, self.options | {"user_compute_stream": str(int(self.stream))}, size)
        binding = session.io_binding()
        for buffer in (self.input, *self.outputs):
            bind = binding.bind_input if buffer is self.input else binding.bind_output
            port = buffer.port
            bind(port.name, "cuda", self.device_index, port.dtype.type, [size, *port.shape], buffer.address)
        run_and_wait = partial(session.run_with_iobinding, binding)
        run_and_wait()  # The first call plans the convolutions.
        # A graph would not repeat what a node computes on the CPU.
        if any(part.ep_name != PROVIDER for part in session.get_provider_graph_assignment_info()):
            return run_and_wait
        without_waiting = onnxruntime.RunOptions()
        without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # A call that does not wait leaves pinned memory behind, which the graph reads. Only a call that waits frees it,
        # and a session that is closed with such memory aborts the process.
        weakref.finalize(self, run_and_wait)
        return self.record_graph(partial(run_and_wait, without_waiting)) or run_and_wait


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file with ONNX Runtime on a GPU."""
    return OnnxCudaRunner(path, setup, signature, max_batch)
