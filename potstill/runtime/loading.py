"""`potstill.load`."""

from dataclasses import replace
from pathlib import Path

from potstill.artifact import Artifact, short_id
from potstill.errors import BadInput
from potstill.locations.models import local_onnx_file
from potstill.outputs import PathLike
from potstill.runtime.backends.table import DEFAULT_BACKEND
from potstill.runtime.opening import RuntimeOptions, open_file, open_runner
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import inspect_file
from potstill.store import file_sha256


def load(
    model: PathLike,
    *,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Predictor:
    """Open a model folder, or one of its ONNX files. By default it runs the fastest variant that passed parity.

    Here and wherever a model is named, it may be a path, a URL, or `models:/NAME@ALIAS` in MLflow's registry.
    """
    options = RuntimeOptions(backend, precision, device, threads)
    path = local_onnx_file(model)
    if path is None:
        artifact = Artifact.open(model)
        return Predictor(artifact.manifest.spec, open_runner(artifact, options.resolve(artifact)), artifact.id)
    signature, spec, file_precision = inspect_file(path)
    if spec is None:
        raise BadInput(
            f"{path} was not written by potstill, so its classes are unknown. Only `bench` takes such a file."
        )
    setup = lone_file_setup(path, replace(options, backend=backend or DEFAULT_BACKEND), file_precision)
    if setup.backend != DEFAULT_BACKEND:
        raise BadInput(
            f"An ONNX file without its model folder has no images to check {setup.backend} with. Give the model's "
            "folder."
        )
    return Predictor(spec, open_file(path, setup, signature), short_id(file_sha256(path)))


def lone_file_setup(path: Path, options: RuntimeOptions, file_precision: str) -> RuntimeConfig:
    """Resolve the options for an ONNX file, which runs only in the precision that it has."""
    if options.precision and options.precision.lower() != file_precision:
        raise BadInput(f"{path} is {file_precision}, not {options.precision}. Leave out --precision.")
    return replace(options, precision=file_precision).resolve(None)
