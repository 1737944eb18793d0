"""Choosing and opening a runner. A GPU backend that does not work is an error, never a reason to use the CPU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from potstill.artifact import Artifact, EngineVerdict, RuntimeVerdict, onnx_file, speed_key
from potstill.errors import BadInput, CannotMeasure, CheckFailed, require_extra
from potstill.machine import cpu_name, library_versions, usable_cores
from potstill.progress import say
from potstill.runtime.backends.table import (
    Backend,
    canonical_name,
    default_backend,
    default_device,
    find_backend,
    other_cpu_backends,
)
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import PRECISIONS

MAX_BATCH = 64
MAX_THREADS = 1024
FASTER_RUNTIME = 1.05
"""By this factor another runtime must beat the default one on a CPU, to serve in its place."""


@dataclass(frozen=True)
class RuntimeOptions:
    """How the user wants a model run. What is None is chosen for them."""

    backend: str | None = None
    precision: str | None = None
    device: str | None = None
    threads: int | None = None

    def resolve(self, artifact: Artifact | None) -> RuntimeConfig:
        """Check these options, and fill in the rest.

        With an `artifact`, the precision and the runtime on a CPU are the fastest that its export checked.
        """
        device = None if self.device in (None, "", "auto") else str(self.device).lower()
        name = canonical_name(self.backend) if self.backend else default_backend(device)
        self._validate(device)
        device = device or default_device(name)
        backend = find_backend(name, device)
        require_backend(backend, device)
        setup = RuntimeConfig(name, (self.precision or "").lower(), device, self.threads or usable_cores())
        if artifact is None:
            return setup
        if not setup.precision:
            setup = replace(setup, precision=artifact.fastest(name, processor(setup), backend.usual_precision))
        if self.backend or device != "cpu":
            return setup
        return _fastest_on_cpu(artifact, setup, [setup.precision] if self.precision else PRECISIONS)

    def _validate(self, device: str | None) -> None:
        if self.precision and self.precision.lower() not in PRECISIONS:
            raise BadInput(f"There is no precision {self.precision!r}. Choose from: fp32, fp16, int8.")
        if device and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise BadInput(f"There is no device {self.device!r}. Give cpu, cuda or cuda:N.")
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise BadInput(f"--threads is {self.threads}. Give a number from 1 to {MAX_THREADS}.")


def _fastest_on_cpu(artifact: Artifact, usual: RuntimeConfig, precisions: Sequence[str]) -> RuntimeConfig:
    """`usual`, unless an export on this kind of CPU found another installed runtime faster, and passed it."""
    best, to_beat = usual, FASTER_RUNTIME * recorded_speed(artifact, usual)
    for backend in other_cpu_backends():
        for precision in precisions:
            setup = replace(usual, backend=backend.name, precision=precision)
            verdict, speed = _runtime_verdict(artifact, setup), recorded_speed(artifact, setup)
            if verdict and verdict.failures == [] and verdict.version == backend.version() and speed > to_beat:
                best, to_beat = setup, FASTER_RUNTIME * speed
    return best


def recorded_speed(artifact: Artifact, setup: RuntimeConfig) -> float:
    """The images per second that an export measured for this setup on this kind of processor, or else 0."""
    variant = artifact.manifest.variants.get(setup.variant)
    return variant.images_per_second.get(speed_key(setup.backend, processor(setup)), 0) if variant else 0


def served_on_cpu(artifact: Artifact, precision: str | None = None) -> RuntimeConfig:
    """How the model is served on this CPU when no backend is named."""
    return RuntimeOptions(precision=precision, device="cpu").resolve(artifact)


def require_backend(backend: Backend, device: str) -> None:
    """Raise, with the cause and the cure, if the backend is not installed or the device is absent."""
    backend.require_installed()
    if device != "cpu":
        require_extra("gpu", "cuda")
        from potstill.runtime.backends.cuda import select_device

        select_device(device)


def processor(setup: RuntimeConfig) -> str:
    """The name of the CPU or GPU that this setup computes on."""
    if setup.device == "cpu":
        return cpu_name()
    from potstill.runtime.backends.cuda import gpu_name

    return gpu_name(setup.device)


def model_file(artifact: Artifact, setup: RuntimeConfig) -> Path:
    """The ONNX file for this setup, if it passed parity."""
    setup.row.require_precision(setup.precision)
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
    """Open a runner for an ONNX file, without checking its answers."""
    if not setup.row.runs_onnx:
        raise BadInput(f"The {setup.backend} backend cannot run {path}. Give the model's folder, or another --backend.")
    return setup.row.onnx_module().open_file(path, setup, signature, signature.fixed_batch or max_batch)


def open_unchecked(artifact: Artifact, setup: RuntimeConfig, max_batch: int = MAX_BATCH) -> Runner:
    """Open a runner for a model folder, without checking its answers on this machine."""
    signature = Signature.of(artifact.manifest.spec)
    if setup.row.runs_onnx:
        return open_file(model_file(artifact, setup), setup, signature, max_batch)
    setup.row.require_precision(setup.precision)
    return setup.row.weights_module().open_weights(artifact, setup, signature, max_batch)


def open_runner(artifact: Artifact, setup: RuntimeConfig, max_batch: int = MAX_BATCH) -> Runner:
    """Open a runner that may serve. Unless the export checked this backend, the model's own images check it now."""
    if setup.row.checked_at_export:
        _mention_faster_runtime(artifact, setup)
        return open_unchecked(artifact, setup, max_batch)
    verdict = _runtime_verdict(artifact, setup)
    if verdict and verdict.failures is not None and verdict.version == setup.row.version():
        if verdict.failures:
            raise CheckFailed(
                f"With {setup.backend}, the {setup.precision} file failed parity at export: "
                f"{'; '.join(verdict.failures)}. Use another --backend or --precision."
            )
        return open_unchecked(artifact, setup, max_batch)
    from potstill.runtime.self_check import self_check

    engine = _engine_verdict(artifact, setup)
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
    if parity is None and not setup.row.builds_engine:
        say(
            f"The model folder holds no images to check {setup.backend} with. `potstill export {artifact.folder}` "
            "adds some."
        )
    elif parity is None and not (engine and engine.tensorrt_version == library_versions().get("tensorrt")):
        raise CannotMeasure(
            "This engine has not passed parity, and the model folder holds no images to check it with. Run: potstill "
            f"export {artifact.folder} --tensorrt --data DATA"
        )
    return runner


def _mention_faster_runtime(artifact: Artifact, setup: RuntimeConfig) -> None:
    """Say so if an upgrade is what keeps another runtime from serving."""
    for backend in other_cpu_backends():
        verdicts = (_runtime_verdict(artifact, replace(setup, backend=backend.name, precision=p)) for p in PRECISIONS)
        passed = [verdict.version for verdict in verdicts if verdict and verdict.failures == []]
        if passed and backend.version() not in passed:
            say(
                f"The model was faster with {backend.name} {passed[0]}, but has not been checked with "
                f"{backend.version()}. To check it, run: potstill export {artifact.folder}"
            )


def _runtime_verdict(artifact: Artifact, setup: RuntimeConfig) -> RuntimeVerdict | None:
    """What an export found for this setup's runtime on this kind of CPU, if it tried it."""
    variant = artifact.manifest.variants.get(setup.variant)
    if variant is None or not setup.row.serves_if_faster:
        return None
    return variant.runtimes.get(speed_key(setup.backend, processor(setup)))


def _engine_verdict(artifact: Artifact, setup: RuntimeConfig) -> EngineVerdict | None:
    """What an export found for this setup's engine on this kind of GPU, if it checked one."""
    variant = artifact.manifest.variants.get(setup.variant)
    if variant is None or not setup.row.builds_engine:
        return None
    return variant.engines.get(processor(setup))
