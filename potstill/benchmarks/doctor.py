"""Which backends work on this machine: each is asked to run a tiny model."""

from potstill import machine
from potstill.benchmarks.peak import peak_model
from potstill.benchmarks.results import BackendStatus, DoctorResult
from potstill.runtime.backends import table
from potstill.runtime.opening import RuntimeOptions
from potstill.store import Store

_WIDTH = 32


def examine() -> DoctorResult:
    """Try every backend on every kind of device that it has, and describe the machine."""
    backends = [_attempt(backend) for backend in table.BACKENDS]
    return {"backends": backends, "store": str(Store().root), "machine": machine.describe()}


def _attempt(backend: table.Backend) -> BackendStatus:
    status = BackendStatus(backend=backend.name, device=backend.device, works=True, reason="")
    try:
        setup = RuntimeOptions(backend.name, backend.usual_precision, backend.device).resolve(None)
        with peak_model(setup, _WIDTH) as call:
            call()
    except Exception as error:  # A broken install fails in any way it likes, and saying how is this command's job.
        status["works"] = False
        status["reason"] = str(error).replace(" Run `potstill doctor`, or add --device cpu.", "")
    return status
