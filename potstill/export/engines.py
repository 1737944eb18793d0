"""Building a model's TensorRT engines, checking their parity, and trying again with more layers in FP32."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from potstill.artifact import Artifact, EngineVerdict, Parity, onnx_file, speed_key
from potstill.export.fp16 import attention_nodes, fp16_attempts
from potstill.export.graphs import Attempts
from potstill.export.int8_tensorrt import tensorrt_attempts
from potstill.export.parity_images import ExportImages, HeldOut
from potstill.export.results import EngineResult
from potstill.export.variants import replace_variant
from potstill.machine import describe, library_versions
from potstill.progress import say
from potstill.runtime import opening
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.self_check import self_check
from potstill.runtime.signature import Signature
from potstill.runtime.timing import median_throughputs
from potstill.spec import layer_of


def build_engines(
    artifact: Artifact, precisions: Sequence[str], device: str | None, images: ExportImages
) -> dict[str, EngineResult]:
    """Build, check and time the engines. FP16 is always among them, since INT8 has to beat it to serve."""
    engines: dict[str, EngineResult] = {}
    passed, variants, val = {}, artifact.manifest.variants, images.splits["val"]
    for precision in dict.fromkeys(["fp16", *precisions]):
        setup = opening.RuntimeOptions("tensorrt", precision, device).resolve(artifact)
        name, gpu = setup.variant, opening.processor(setup)
        if name not in variants or not variants[name].passed:
            continue
        runner, parity = _checked_engine(artifact, setup, val)
        if parity.failures and val.catalog and precision != "fp32":
            say(f"  The {name} engine fails parity: {'; '.join(parity.failures)}")
            if _replace_with_safer_file(artifact, setup, images):
                say(f"  {onnx_file(name)} now keeps more layers in float. Gate the model again.")
                runner, parity = _checked_engine(artifact, setup, val)
        engines[name] = {"gpu": gpu, "parity": parity.model_dump(), "images_per_second": None}
        variants[name].images_per_second.pop(speed_key("tensorrt", gpu), None)
        version = library_versions().get("tensorrt")
        variants[name].engines[gpu] = EngineVerdict(tensorrt_version=version, failures=parity.failures)
        if not parity.failures:
            passed[name] = runner
    for name, speed in median_throughputs(passed, images.calibration).items():
        engines[name]["images_per_second"] = speed
        variants[name].images_per_second[speed_key("tensorrt", engines[name]["gpu"])] = speed
        variants[name].machine = describe()
    return engines


def _checked_engine(artifact: Artifact, setup: RuntimeConfig, val: HeldOut) -> tuple[Runner, Parity]:
    runner, limits = opening.open_unchecked(artifact, setup), artifact.parity_limits(setup.precision)
    if val.catalog:
        return runner, val.check(runner, limits)[0]
    parity = self_check(artifact, runner, limits)
    assert parity is not None
    if earlier := artifact.manifest.variants[setup.variant].engines.get(opening.processor(setup)):
        parity.failures += earlier.failures  # Only photos can clear what photos have found.
    return runner, parity


def _replace_with_safer_file(artifact: Artifact, setup: RuntimeConfig, images: ExportImages) -> bool:
    """Look for a version of the file whose engine passes: first with attention in FP32, then with ever more."""
    model, signature = onnx.load(artifact.file(onnx_file("fp32"))), Signature.of(artifact.manifest.spec)
    limits = artifact.parity_limits(setup.precision)
    failed_with = set(artifact.manifest.variants[setup.variant].kept_in_float)
    in_fp32 = attention_nodes(model)
    if setup.precision == "fp16":
        in_fp32 |= {node.name for node in model.graph.node if layer_of(node.name) in failed_with}

    def whose_engine_passes(attempts: Attempts, path: Path) -> Attempts:
        for attempt, kept in attempts:
            layers = {layer_of(node) for node in kept}
            if layers <= failed_with:
                continue
            say(f"  Trying with {len(layers)} layers kept in float")
            onnx.save(attempt, path)
            if not images.splits["val"].check(opening.open_file(path, setup, signature), limits)[0].failures:
                yield attempt, kept

    with tempfile.TemporaryDirectory() as scratch:
        if setup.precision == "fp16":
            attempts = fp16_attempts(model, images.calibration, in_fp32)
        else:
            attempts = tensorrt_attempts(model, images.calibration, Path(scratch), in_fp32)
        passing = whose_engine_passes(attempts, Path(scratch) / onnx_file(setup.variant))
        return replace_variant(artifact, setup.variant, passing, images.splits, images.more)
