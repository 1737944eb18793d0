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
    from potstill.api.auditing import audit as audit
    from potstill.api.evaluating import evaluate as evaluate
    from potstill.api.exporting import export_model as export_model
    from potstill.api.gating import gate as gate
    from potstill.api.labelling import label as label
    from potstill.api.loading import load as load
    from potstill.api.measuring import bench as bench
    from potstill.api.measuring import profile as profile
    from potstill.api.sweeping import sweep as sweep
    from potstill.api.touring import tour as tour
    from potstill.api.training import demo as demo
    from potstill.api.training import run as run
    from potstill.errors import PotstillError as PotstillError
    from potstill.server.running import serve as serve

_HOMES = {
    "run": "api.training",
    "demo": "api.training",
    "load": "api.loading",
    "evaluate": "api.evaluating",
    "export_model": "api.exporting",
    "bench": "api.measuring",
    "profile": "api.measuring",
    "gate": "api.gating",
    "sweep": "api.sweeping",
    "audit": "api.auditing",
    "label": "api.labelling",
    "tour": "api.touring",
    "serve": "server.running",
    "PotstillError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `predict` never pays for what only training needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'potstill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"potstill.{_HOMES[name]}"), name)
