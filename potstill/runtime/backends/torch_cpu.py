"""PyTorch on the CPU, and the profiler that both PyTorch runners use."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from potstill.predictions import Scores
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import layer_name

_LAYER_MARK = "layer:"


class TorchCpuRunner(Runner):
    batch_size = 16

    def __init__(self, model: nn.Module, setup: RuntimeConfig, signature: Signature) -> None:
        self.model, self.setup, self.signature = model.eval(), setup, signature

    @property
    def callers(self) -> int:
        """PyTorch spreads each call over the cores itself."""
        return 1

    @torch.no_grad()
    def run(self, pixels: np.ndarray, alone: bool = False) -> Scores:
        torch.set_num_threads(self.setup.threads)
        outputs = self.model(torch.from_numpy(pixels.copy()))
        return {port.name: scores.numpy() for port, scores in zip(self.signature.outputs, outputs, strict=True)}

    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        return trace_module(self.model, lambda: self.run(pixels), calls, on_gpu=False)


def trace_module(model: nn.Module, call: Callable[[], object], calls: int, on_gpu: bool) -> tuple[list[Kernel], float]:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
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
        spent = [(k.name, k.duration) for k in event.kernels] if on_gpu else [(event.name, event.self_cpu_time_total)]
        kernels += [Kernel(name, operator, event.time_range.start / 1e6, micros / 1e6) for operator, micros in spent]
    return kernels, seconds


def _layers_marked(model: nn.Module) -> ExitStack:
    hooks, marks = ExitStack(), []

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
        self.layer, self.products = nn.Linear(width, width, bias=False), products

    def forward(self, rows: torch.Tensor) -> tuple[torch.Tensor]:
        values = rows + self.layer.weight
        for _ in range(self.products):
            values = self.layer(values).relu()
        return (values.amax(dim=1, keepdim=True).float(),)
