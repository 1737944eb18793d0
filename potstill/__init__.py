"""Turn labelled photos into one small, fast, checked image classifier."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# These libraries read their switches when first imported, and report to their makers unless told not to.
for _switch in (
    "ORT_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
    "OPENVINO_TELEMETRY_OPTOUT",
):
    os.environ.setdefault(_switch, "1")

if TYPE_CHECKING:
    from potstill.benchmarks.evaluate import evaluate as evaluate
    from potstill.benchmarks.gate.gating import gate as gate
    from potstill.benchmarks.measuring import bench as bench
    from potstill.benchmarks.measuring import profile as profile
    from potstill.errors import PotstillError as PotstillError
    from potstill.export.existing_model import export_model as export_model
    from potstill.labelling.audit import audit as audit
    from potstill.labelling.label import label as label
    from potstill.pipeline.run import demo as demo
    from potstill.pipeline.run import run as run
    from potstill.pipeline.sweep import sweep as sweep
    from potstill.runtime.loading import load as load
    from potstill.server.running import serve as serve
    from potstill.tours.tour import tour as tour

_HOMES = {
    "run": "pipeline.run",
    "demo": "pipeline.run",
    "load": "runtime.loading",
    "evaluate": "benchmarks.evaluate",
    "export_model": "export.existing_model",
    "bench": "benchmarks.measuring",
    "profile": "benchmarks.measuring",
    "gate": "benchmarks.gate.gating",
    "sweep": "pipeline.sweep",
    "audit": "labelling.audit",
    "label": "labelling.label",
    "tour": "tours.tour",
    "serve": "server.running",
    "PotstillError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `predict` never pays for what only training needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'potstill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"potstill.{_HOMES[name]}"), name)
