"""Choosing and opening a runner. A GPU backend that does not work is an error, never a reason to use the CPU."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from potstill.artifact import Artifact, onnx_file
from potstill.errors import BadInput, CannotMeasure, CheckFailed, require_extra, suggest
from potstill.machine import cpu_name, library_versions, usable_cores
from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import PRECISIONS
from potstill.store import Store

if TYPE_CHECKING:
    from torch import nn

BACKENDS = {"onnxruntime": ("cpu", "cuda"), "tensorrt": ("cuda",), "openvino": ("cpu",), "torch": ("cpu", "cuda")}
MAX_BATCH = 64
MAX_THREADS = 1024

_ALIASES = {"onnx": "onnxruntime", "ort": "onnxruntime", "trt": "tensorrt", "pytorch": "torch"}


@dataclass(frozen=True)
class RuntimeOptions:
    """How the user wants a model run. What is None is chosen for them."""

    backend: str | None = None
    precision: str | None = None
    device: str | None = None
    threads: int | None = None

    def resolve(self, artifact: Artifact | None) -> RuntimeConfig:
        backend = _ALIASES.get((self.backend or "").lower(), (self.backend or "").lower())
        device = "" if self.device in (None, "auto") else str(self.device).lower()
        self._validate(backend, device)
        if not backend:
            backend = "tensorrt" if device != "cpu" and find_spec("tensorrt") else "onnxruntime"
        device = device or ("cuda" if _installed_for_gpu(backend) else "cpu")
        if device[:4] not in BACKENDS[backend]:
            raise BadInput(f"The {backend} backend does not run on {device}. Leave out --device or --backend.")
        require_backend(backend, device)
        setup = RuntimeConfig(backend, (self.precision or "").lower(), device, self.threads or usable_cores())
        if setup.precision or artifact is None:
            return setup
        return replace(
            setup, precision=artifact.fastest(backend, processor(setup), "fp32" if device == "cpu" else "fp16")
        )

    def _validate(self, backend: str, device: str) -> None:
        if backend and backend not in BACKENDS:
            raise BadInput(f"There is no backend {self.backend!r}. {suggest(backend, BACKENDS)}")
        if self.precision and self.precision.lower() not in PRECISIONS:
            raise BadInput(f"There is no precision {self.precision!r}. Choose from: fp32, fp16, int8.")
        if not re.fullmatch(r"|cpu|cuda(:\d+)?", device):
            raise BadInput(f"There is no device {self.device!r}. Give cpu, cuda or cuda:N.")
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise BadInput(f"--threads is {self.threads}. Give a number from 1 to {MAX_THREADS}.")


def _installed_for_gpu(backend: str) -> bool:
    if backend == "onnxruntime":
        require_extra("cpu", "onnxruntime")
        import onnxruntime

        return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if backend == "torch":
        require_extra("train", "torch")
        from potstill.models.devices import choose_device

        return choose_device("auto").type == "cuda"
    return "cpu" not in BACKENDS[backend]


def require_backend(backend: str, device: str) -> None:
    """Raises with the cause and the cure if this backend is not installed for this device, or the device is absent."""
    if backend == "tensorrt":
        require_extra("tensorrt", "tensorrt", "cuda")
    elif backend == "openvino":
        require_extra("openvino", "openvino")
    elif backend == "torch":
        require_extra("train", "torch", "timm")
    elif device == "cpu":
        require_extra("cpu", "onnxruntime")
    elif not (find_spec("onnxruntime") and _installed_for_gpu(backend)):
        raise CannotMeasure(
            "ONNX Runtime is not installed for a GPU. In the potstill checkout, run: "
            'pip uninstall -y onnxruntime && pip install ".[gpu]"'
        )
    if device != "cpu":
        require_extra("gpu", "cuda")
        from potstill.runtime.backends.cuda import select_device

        select_device(device)
    if backend == "torch":
        from potstill.models.devices import choose_device

        choose_device(device)


def processor(setup: RuntimeConfig) -> str:
    if setup.device == "cpu":
        return cpu_name()
    from potstill.runtime.backends.cuda import gpu_name

    return gpu_name(setup.device)


def model_file(artifact: Artifact, setup: RuntimeConfig) -> Path:
    """The ONNX file for this setup, if it passed parity."""
    if setup.precision == "int8" and setup.device != "cpu" and setup.backend != "tensorrt":
        raise BadInput("On a GPU, INT8 runs with TensorRT only. Add --backend tensorrt, or use --precision fp16.")
    name = setup.variant
    variant = artifact.manifest.variants.get(name)
    if variant is None:
        raise BadInput(
            f"The model has no {name} file. Run: potstill export {artifact.folder} --precision {setup.precision}"
        )
    if variant.undecided:
        raise CannotMeasure(
            f"The {name} file could not be checked: {variant.parity['val'].failures[0]}. "
            f"Run: potstill export {artifact.folder} --precision {setup.precision} --data DATA"
        )
    if not variant.passed:
        raise CheckFailed(
            f"The {name} file failed parity: {'; '.join(variant.parity['val'].failures)}. Use another precision."
        )
    return artifact.file(onnx_file(name))


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int = MAX_BATCH) -> Runner:
    max_batch = signature.fixed_batch or max_batch
    if setup.backend == "torch":
        raise BadInput(f"PyTorch cannot run {path}. Give the model's folder, or another --backend.")
    if setup.backend == "tensorrt":
        from potstill.runtime.backends.tensorrt_build import cached_engine
        from potstill.runtime.backends.tensorrt_cuda import TensorRtRunner

        engine = cached_engine(path, signature, max_batch, processor(setup), Store.shared_or_temporary())
        return TensorRtRunner(engine, setup, signature, max_batch)
    if setup.backend == "openvino":
        from potstill.runtime.backends.openvino_cpu import OpenVinoRunner

        return OpenVinoRunner(path, setup, signature)
    if setup.device != "cpu":
        from potstill.runtime.backends.onnxruntime_cuda import OnnxCudaRunner

        return OnnxCudaRunner(path, setup, signature, max_batch)
    return OnnxCpuRunner(path, setup.precision, setup.threads)


def open_module(module: "nn.Module", setup: RuntimeConfig, signature: Signature, max_batch: int = MAX_BATCH) -> Runner:
    if setup.precision not in (("fp32",) if setup.device == "cpu" else ("fp32", "fp16")):
        raise BadInput(f"PyTorch does not run {setup.precision} on {setup.device} here. Use --backend onnxruntime.")
    if setup.device == "cpu":
        from potstill.runtime.backends.torch_cpu import TorchCpuRunner

        return TorchCpuRunner(module, setup, signature)
    from potstill.runtime.backends.torch_cuda import TorchCudaRunner

    return TorchCudaRunner(module, setup, signature, max_batch)


def open_unchecked(artifact: Artifact, setup: RuntimeConfig, max_batch: int = MAX_BATCH) -> Runner:
    signature = Signature.of(artifact.manifest.spec)
    if setup.backend != "torch":
        return open_file(model_file(artifact, setup), setup, signature, max_batch)
    from potstill.models.classifier import load_inference_model

    return open_module(load_inference_model(artifact), setup, signature, max_batch)


def open_runner(artifact: Artifact, setup: RuntimeConfig, max_batch: int = MAX_BATCH) -> Runner:
    """ONNX Runtime on a CPU was checked at export. Anything else is checked now, on the model's own images."""
    if (setup.backend, setup.device) == ("onnxruntime", "cpu"):
        return open_unchecked(artifact, setup, max_batch)
    from potstill.runtime.self_check import self_check

    variant = artifact.manifest.variants.get(setup.variant)
    engine = variant.engines.get(processor(setup)) if variant and setup.backend == "tensorrt" else None
    if engine and engine.failures:
        raise CheckFailed(
            f"The {setup.precision} engine failed parity at export: {'; '.join(engine.failures)}. Use another "
            f"--backend or --precision, or check it again with: potstill export {artifact.folder} --tensorrt"
        )
    runner = open_unchecked(artifact, setup, max_batch)
    parity = self_check(artifact, runner, artifact.parity_limits(setup.precision))
    if parity and parity.failures:
        raise CheckFailed(
            f"With {setup}, the model fails parity on the {parity.images} images that it carries: "
            f"{'; '.join(parity.failures)}. It is not served this way. Use another --backend or --precision."
        )
    if parity is None and setup.backend != "tensorrt":
        say(
            f"The model carries no images to check {setup.backend} with. `potstill export {artifact.folder}` adds some."
        )
    elif parity is None and not (engine and engine.tensorrt_version == library_versions().get("tensorrt")):
        raise CannotMeasure(
            "This engine has not passed parity, and the model carries no images to check it with. "
            f"Run: potstill export {artifact.folder} --tensorrt --data DATA"
        )
    return runner
