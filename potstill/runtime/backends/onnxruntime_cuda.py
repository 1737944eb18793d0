"""ONNX Runtime on a GPU."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from typing_extensions import override

from potstill.errors import CannotMeasure
from potstill.runtime.backends.cuda import CudaRunner, InFlightSlot
from potstill.runtime.backends.onnxruntime_cpu import open_session, trace_session
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature

PROVIDER = "CUDAExecutionProvider"


class OnnxCudaRunner(CudaRunner):
    """Runs ONNX Runtime's CUDA provider on the shared buffers and stream."""

    def __init__(self, model: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self.model = model
        self.session = self._open()
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    @override
    def launch(self, slot: InFlightSlot, count: int) -> None:
        binding = self.session.io_binding()
        for buffer in (slot.input, *slot.outputs):
            bind = binding.bind_input if buffer is slot.input else binding.bind_output
            port = buffer.port
            bind(port.name, "cuda", self.device_index, port.dtype.type, [count, *port.shape], buffer.address)
        self.session.run_with_iobinding(binding, self._options)

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        kernels, seconds = trace_session(self._open, pixels, calls, "Kernel")
        if not kernels:
            raise CannotMeasure("This build of ONNX Runtime records no GPU kernels. Use --backend tensorrt or torch.")
        return kernels, seconds

    def _open(self, trace: Path | None = None) -> Any:
        options = {
            "device_id": self.device_index,
            "user_compute_stream": str(int(self.stream)),
            "use_tf32": 0,
            # The default searches all convolution algorithms again for each new batch size.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        advice = "Run `potstill doctor`, or add --device cpu."
        onnxruntime.preload_dlls()
        try:
            session = open_session(self.model, (PROVIDER, options), 1, trace)
        except Exception as error:  # Its errors share no base class.
            raise CannotMeasure(f"ONNX Runtime's CUDA provider failed: {error} {advice}") from error
        # When the provider's libraries do not load, ONNX Runtime only logs it and runs on the CPU.
        if session.get_providers()[0] != PROVIDER:
            raise CannotMeasure(f"ONNX Runtime's CUDA provider did not load; its log above gives the cause. {advice}")
        return session


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file with ONNX Runtime on a GPU."""
    return OnnxCudaRunner(path, setup, signature, max_batch)
