"""PyTorch on a GPU, replaying one CUDA graph per batch size instead of launching each kernel from Python."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from potstill.artifact import Artifact
from potstill.models.devices import choose_device
from potstill.runtime.backends.cuda import Buffer, CudaRunner, InFlightSlot
from potstill.runtime.backends.torch_cpu import MatrixProducts, trace_module
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature

_WARM_UP_CALLS = 3


class TorchCudaRunner(CudaRunner):
    """Runs a PyTorch module on the shared buffers and stream, as CUDA graphs for a few batch sizes."""

    def __init__(self, model: nn.Module, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self.device = choose_device(f"cuda:{self.device_index}")
        self.model = model.eval().requires_grad_(False).to(self.device)
        for path, layer in self.model.named_modules():
            # Converted once here, or every replay would convert them. The heads compute in FP32.
            if setup.precision == "fp16" and isinstance(layer, nn.Linear | nn.Conv2d) and ".heads." not in path:
                layer.half()
        self._stream = torch.cuda.ExternalStream(int(self.stream), self.device)
        self._tensors: dict[int, Tensor] = {}
        dtype = torch.from_numpy(np.empty(0, signature.input.dtype)).dtype
        self._input = torch.zeros(max_batch, *signature.input.shape, dtype=dtype, device=self.device)
        torch.cuda.synchronize(self.device)
        # All are captured now: a capture fails if another thread uses the GPU meanwhile.
        sizes = sorted({max_batch, *(2**power for power in range(max_batch.bit_length()))})
        self._graphs = {size: self._capture(size) for size in sizes}

    @override
    def launch(self, slot: InFlightSlot, count: int) -> None:
        graph, outputs = next(captured for size, captured in self._graphs.items() if size >= count)
        with torch.cuda.stream(self._stream):
            self._input[:count].copy_(self._tensor(slot.input)[:count])
            graph.replay()
            for buffer, scores in zip(slot.outputs, outputs, strict=True):
                self._tensor(buffer)[:count].copy_(scores[:count])

    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        """Trace eager calls. Their kernels are the same, and a replay cannot say which layer each belongs to."""
        batch = torch.tensor(pixels, device=self.device)
        return trace_module(self.model, lambda: self._forward(batch), calls, on_gpu=True)

    @torch.no_grad()
    def _forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        half = torch.autocast("cuda", torch.float16, enabled=self.setup.precision == "fp16", cache_enabled=False)
        with half, torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return self.model(pixels)

    def _capture(self, size: int) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UP_CALLS):
                self._forward(self._input[:size])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=self._stream):
            outputs = self._forward(self._input[:size])
        return graph, outputs

    def _tensor(self, buffer: Buffer) -> Tensor:
        """The slot's device memory, seen as a tensor."""
        if buffer.address not in self._tensors:
            layout = {"shape": buffer.host.shape, "typestr": buffer.host.dtype.str, "data": (buffer.address, False)}
            memory = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
            self._tensors[buffer.address] = torch.as_tensor(memory, device=self.device)
        return self._tensors[buffer.address]


def open_weights(artifact: Artifact, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open a model folder's weights with PyTorch on a GPU."""
    from potstill.models.classifier import load_inference_model  # Slow to import, and `doctor` does without.

    return TorchCudaRunner(load_inference_model(artifact), setup, signature, max_batch)


def open_matrix_products(products: int, setup: RuntimeConfig, signature: Signature) -> Runner:
    """Open a chain of matrix products with PyTorch on a GPU."""
    return TorchCudaRunner(MatrixProducts(signature.input.shape[-1], products), setup, signature, max_batch=1)
