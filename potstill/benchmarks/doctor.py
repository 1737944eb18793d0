"""Which backends work on this machine: each is asked to run a tiny model."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from potstill import machine
from potstill.benchmarks.measuring import open_peak_model
from potstill.runtime.opening import BACKENDS, RuntimeOptions
from potstill.store import Store

_WIDTH = 32


def examine() -> dict[str, Any]:
    backends = [
        {"backend": name, "device": device} | _attempt(name, device) for name in BACKENDS for device in BACKENDS[name]
    ]
    return {"backends": backends, "store": str(Store().root), "machine": machine.describe()}


def _attempt(backend: str, device: str) -> dict[str, Any]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            setup = RuntimeOptions(backend, "fp32" if device == "cpu" else "fp16", device).resolve(None)
            open_peak_model(setup, _WIDTH, Path(scratch)).run(np.zeros((1, 1, _WIDTH), np.float32))
    except Exception as error:  # A broken install fails in any way it likes, and saying how is this command's job.
        return {"works": False, "reason": str(error).replace(" Run `potstill doctor`, or add --device cpu.", "")}
    return {"works": True, "reason": ""}
