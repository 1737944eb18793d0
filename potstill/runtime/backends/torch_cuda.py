"""PyTorch on a GPU, replaying one CUDA graph per batch size instead of launching each kernel from Python."""

from functools import partial
from types import SimpleNamespace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from potstill.artifact import Artifact
from potstill.models.devices import choose_device
from potstill.runtime.backends.cuda import Buffer, CudaRunner
from potstill.runtime.backends.torch_cpu import MatrixProducts, trace_module
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig, end_to_end
from potstill.runtime.signature import Signature

_WARM_UP_CALLS = 3


class TorchCudaRunner(CudaRunner):
    """Runs a PyTorch module on the shared buffers and stream."""

    def __init__(self, model: nn.Module, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self.device = choose_device(f"cuda:{self.device_index}")
        self.model = model.eval().requires_grad_(False).to(self.device)
        for path, layer in self.model.named_modules():
            # Converted once here, or every replay would convert them. The heads compute in FP32.
            if setup.precision == "fp16" and isinstance(layer, nn.Linear | nn.Conv2d) and ".heads." not in path:
                layer.half()
        self._stream = torch.cuda.ExternalStream(int(self.stream), self.device)
        torch.cuda.synchronize(self.device)
        # The graphs run one after another, so they can share their memory. The largest goes first to set its size.
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self.sizes):
            self.launches[size] = partial(_replay, self._capture(size, pool), self._stream)

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        # Eager calls have the same kernels, and a replay cannot say which layer each belongs to.
        batch = torch.tensor(pixels, device=self.device)
        kernels, seconds = trace_module(self.model, lambda: self._forward(batch), calls, on_gpu=True)
        # The profiler's start times are those of the launches, on the CPU.
        return end_to_end((kernel.name, kernel.operator, kernel.seconds) for kernel in kernels), seconds

    @torch.no_grad()
    def _forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        half = torch.autocast("cuda", torch.float16, enabled=self.setup.precision == "fp16", cache_enabled=False)
        with half, torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return self.model(pixels)

    def _capture(self, size: int, pool: Any) -> torch.cuda.CUDAGraph:
        pixels, outputs = self._tensor(self.input, size), [self._tensor(buffer, size) for buffer in self.outputs]
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UP_CALLS):
                self._forward(pixels)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a capture fails if another thread of the host program uses the GPU meanwhile.
        recording = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.device), recording:
            for output, scores in zip(outputs, self._forward(pixels), strict=True):
                output.copy_(scores)
        return graph

    def _tensor(self, buffer: Buffer, size: int) -> Tensor:
        """The first `size` rows of a buffer, seen as a tensor."""
        layout = {
            "shape": (size, *buffer.port.shape),
            "typestr": buffer.port.dtype.str,
            "data": (buffer.address, False),
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout | {"version": 2}), device=self.device)


def _replay(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        graph.replay()


def open_weights(artifact: Artifact, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open a model folder's weights with PyTorch on a GPU."""
    from potstill.models.classifier import load_inference_model  # Slow to import, and `doctor` does without.

    return TorchCudaRunner(load_inference_model(artifact), setup, signature, max_batch)


def open_matrix_products(products: int, setup: RuntimeConfig, signature: Signature) -> Runner:
    """Open a chain of matrix products with PyTorch on a GPU."""
    return TorchCudaRunner(MatrixProducts(signature.input.shape[-1], products), setup, signature, max_batch=1)
