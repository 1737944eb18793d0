"""What `import_model` returns."""

from typing import Any, TypedDict


class ImportResult(TypedDict):
    """An imported model."""

    model: str
    """The model's folder."""
    model_id: str
    """Its short id."""
    spec: dict[str, Any]
    """Its input and heads, as in `potstill.json`."""
    parity: dict[str, Any]
    """How its FP32 file differs from the source, on drawn images."""
