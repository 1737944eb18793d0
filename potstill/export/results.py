"""What `export_model` and `register` return."""

from typing import Any, TypedDict


class EngineResult(TypedDict):
    """One TensorRT engine."""

    gpu: str
    """The GPU that it was built for."""
    parity: dict[str, Any]
    """How its answers differ from the FP32 file's. `failures` is empty if it passed."""
    images_per_second: float | None
    """Its speed, if it passed."""


class ExportResult(TypedDict):
    """A model's files after an export."""

    model: str
    """The model's folder."""
    model_id: str
    """Its short id."""
    serves_on_cpu: str
    """The precision that now serves by default on this kind of CPU."""
    cpu_backend: str
    """The backend that serves it."""
    variants: dict[str, dict[str, Any]]
    """Each ONNX file with its size, parity and speed, as in `potstill.json`."""
    engines: dict[str, EngineResult]
    """With `tensorrt`, each engine by its file's precision."""
    triton: str | None
    """With `triton`, the model repository that was written."""


class RegisterResult(TypedDict):
    """Where a model is in MLflow."""

    model_id: str
    """Its short id."""
    run_id: str
    """The MLflow run that holds its files."""
    uri: str | None
    """Its version in the registry, as `models:/NAME/NUMBER`. None if it was only logged."""
