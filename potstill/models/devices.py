"""Where, and in which precision, PyTorch computes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from potstill.errors import CannotMeasure
from potstill.machine import gpus, old_driver_message, usable_cores

GPU_TYPE = "cuda"
"""PyTorch's name for the kind of GPU. Training asks only whether a device is the CPU, so tests can put another here."""

_LARGEST_SIZE_FOR_PLAIN_ATTENTION = 256
# As many as the widest vector register holds.
_CHANNEL_BLOCK = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc raises both thresholds up to these by itself, but no longer does once any option has been set.
_GLIBC_USUAL = {_M_TRIM_THRESHOLD: 64 * 2**20, _M_MMAP_THRESHOLD: 32 * 2**20, _M_MMAP_MAX: 65536}


def choose_device(wanted: str, local_rank: int = 0) -> torch.device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. A GPU that is there but does not work is an error."""
    gpu_module = torch.get_device_module(GPU_TYPE)
    if wanted == "cpu" or (wanted == "auto" and not gpu_module.is_available() and not (torch.version.cuda and gpus())):
        return torch.device("cpu")
    device = torch.device(GPU_TYPE, int(wanted.partition(":")[2] or local_rank))
    # `device_count` alone also counts a card that CUDA cannot start.
    usable = gpu_module.device_count() if gpu_module.is_available() else 0
    if not usable and torch.version.cuda and (message := old_driver_message(int(torch.version.cuda.split(".")[0]))):
        raise CannotMeasure(message)
    if device.index >= usable:
        raise CannotMeasure(
            f"PyTorch {torch.__version__} cannot use {device}: it finds {usable} usable GPUs. "
            "Run `potstill doctor` for the cause, or add --device cpu."
        )
    gpu_module.set_device(device)
    return device


def fast_dtype(model: nn.Module, device: torch.device) -> torch.dtype:
    """The precision in which this model computes fastest on this device."""
    if device.type != "cpu":
        has_bfloat16 = torch.get_device_module(device).get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    # On a CPU, bfloat16 pays only with hardware support, and not for depthwise convolutions.
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") and not depthwise else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Mixed precision in `dtype`, or nothing for FP32."""
    return torch.autocast(device.type, dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32)


def move_for_training(model: nn.Module, device: torch.device) -> None:
    """Put the model on `device` with channels last, which trains faster, except for layers that crash in that layout.

    On a CPU, PyTorch's backward pass of a strided 1×1 convolution corrupts memory if the layer has less than a block
    of input channels, and either its weight or its input has channels last. The stems of RepVGG, MobileOne and FastViT
    hold such a layer.
    """
    nn.Module.to(model, device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in model.modules():
        if device.type == "cpu" and isinstance(layer, nn.Conv2d) and _needs_channels_first(layer):
            # `contiguous()` would keep the strides, since a 1×1 weight counts as contiguous in both layouts.
            layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(), *inputs[1:]))


def _needs_channels_first(layer: nn.Conv2d) -> bool:
    return max(layer.kernel_size) == 1 and max(layer.stride) > 1 and layer.in_channels < _CHANNEL_BLOCK


@contextmanager
def quick_backward_pass(size: int, checkpointing: bool) -> Iterator[None]:
    """In bfloat16 on a CPU, plain products train four times as fast as fused attention. They keep all its maps."""
    if checkpointing or size > _LARGEST_SIZE_FOR_PLAIN_ATTENTION or not torch.is_autocast_enabled("cpu"):
        yield
        return
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # Despite its home, this also holds for CPUs.
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


@contextmanager
def using_torch() -> Iterator[None]:
    """Around each public call that computes with PyTorch.

    It keeps to the cores that the process may use, and turns a lack of memory into advice. Afterwards the host program
    has its thread count, its random numbers and its current GPU as before.
    """
    threads = torch.get_num_threads()
    host_uses_gpu = torch.cuda.is_initialized()
    host_gpu = torch.cuda.current_device() if host_uses_gpu else None
    torch.set_num_threads(min(threads, usable_cores()))
    try:
        with torch.random.fork_rng(devices=[] if host_gpu is None else [host_gpu]), _explaining_lack_of_memory():
            yield
    finally:
        torch.set_num_threads(threads)
        if host_gpu is not None:
            torch.cuda.set_device(host_gpu)


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only a GPU's allocator has an error type of its own.
        if not (on_gpu := isinstance(error, torch.OutOfMemoryError)) and "DefaultCPUAllocator" not in str(error):
            raise
        raise CannotMeasure(
            f"{'The GPU' if on_gpu else 'This machine'} ran out of memory. Lower `batch_size` or `size` for the model "
            "named last, as in --set student.batch_size=16, and run again: finished work is kept."
        ) from error


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed blocks. It otherwise maps each large tensor anew, and page faults can take half a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        for option, usual in _GLIBC_USUAL.items():
            libc.mallopt(option, usual)
        libc.malloc_trim(0)
