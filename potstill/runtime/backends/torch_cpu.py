"""PyTorch on the CPU, and what both PyTorch runners share."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import override

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from potstill.artifact import Artifact
from potstill.models.devices import choose_device
from potstill.predictions import Scores
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import layer_name

_LAYER_MARK = "layer:"
_THREAD_COUNT_LOCK = threading.Lock()


class TorchCpuRunner(Runner):
    """Runs a PyTorch module on the CPU, one call at a time."""

    batch_size = 16

    def __init__(self, model: nn.Module, setup: RuntimeConfig, signature: Signature) -> None:
        self.model = model.eval()
        self.setup = setup
        self.signature = signature

    @property
    def callers(self) -> int:
        """One thread, since PyTorch spreads each call over the cores itself."""
        return 1

    @torch.no_grad()
    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        with _thread_count(self.setup.threads):
            outputs = self.model(torch.from_numpy(pixels.copy()))
        return {port.name: scores.numpy() for port, scores in zip(self.signature.outputs, outputs, strict=True)}

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        return trace_module(self.model, lambda: self.run(pixels), calls, on_gpu=False)


def open_weights(artifact: Artifact, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open a model folder's weights with PyTorch on the CPU."""
    from potstill.models.classifier import load_inference_model  # Slow to import, and `doctor` does without.

    return TorchCpuRunner(load_inference_model(artifact), setup, signature)


def open_matrix_products(products: int, setup: RuntimeConfig, signature: Signature) -> Runner:
    """Open a chain of matrix products with PyTorch on the CPU."""
    return TorchCpuRunner(MatrixProducts(signature.input.shape[-1], products), setup, signature)


def sees_gpu() -> bool:
    """Whether PyTorch would compute on a GPU by default."""
    with _thread_count():  # Choosing the CPU may lower it.
        return choose_device("auto").type == "cuda"


@contextmanager
def _thread_count(threads: int | None = None) -> Iterator[None]:
    """Set PyTorch's thread count for the block, if one is given, and afterwards put back the host program's."""
    # The count belongs to the process, so a second caller would take the first one's for the host's.
    with _THREAD_COUNT_LOCK:
        host_threads = torch.get_num_threads()
        if threads and threads != host_threads:
            torch.set_num_threads(threads)
        try:
            yield
        finally:
            if torch.get_num_threads() != host_threads:
                torch.set_num_threads(host_threads)


def trace_module(model: nn.Module, call: Callable[[], object], calls: int, on_gpu: bool) -> tuple[list[Kernel], float]:
    """Do `Runner.trace` with PyTorch's profiler, naming each kernel after the layer of `model` that ran it."""
    activities = [ProfilerActivity.CPU]
    if on_gpu:
        activities.append(ProfilerActivity.CUDA)
    call()
    with _layers_marked(model), torch.profiler.profile(activities=activities) as profiler:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    kernels = []
    for event in profiler.events() or ():
        if not event.name.startswith("aten::"):
            continue
        owner = event
        while owner is not None and not owner.name.startswith(_LAYER_MARK):
            owner = owner.cpu_parent
        name = f"{owner.name.removeprefix(_LAYER_MARK) if owner else 'model'}/{event.name}"
        if on_gpu:
            spent = [(kernel.name, kernel.duration) for kernel in event.kernels]
        else:
            spent = [(event.name, event.self_cpu_time_total)]
        kernels += [Kernel(name, operator, event.time_range.start / 1e6, micros / 1e6) for operator, micros in spent]
    return kernels, seconds


def _layers_marked(model: nn.Module) -> ExitStack:
    """Mark each module's forward pass for the profiler, until the returned context ends."""
    hooks = ExitStack()
    marks = []

    def enter(path: str) -> Callable[..., None]:
        return lambda *_: marks.append(record_function(_LAYER_MARK + layer_name(path)).__enter__())

    for path, module in model.named_modules():
        hooks.enter_context(module.register_forward_pre_hook(enter(path)))
        hooks.enter_context(module.register_forward_hook(lambda *_: marks.pop().__exit__(None, None, None)))
    return hooks


class MatrixProducts(nn.Module):
    """Nothing but arithmetic, for finding the machine's peak."""

    def __init__(self, width: int, products: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, width, bias=False)
        self.products = products

    @override
    def forward(self, rows: torch.Tensor) -> tuple[torch.Tensor]:
        values = rows + self.layer.weight
        for _ in range(self.products):
            values = self.layer(values).relu()
        return (values.amax(dim=1, keepdim=True).float(),)
