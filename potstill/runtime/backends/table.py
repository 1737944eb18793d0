"""The table of backends, from which loading, `bench`, `profile`, `gate`, `doctor` and `--help` learn what exists.

To add a backend, write a module with a `Runner` and an `open_file` function, and give it a row in `BACKENDS`.
`potstill --help` imports this file, so it must import no heavy library.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from potstill.errors import BadInput, CannotMeasure, require_extra, suggest

if TYPE_CHECKING:
    from potstill.artifact import Artifact
    from potstill.runtime.runner import Runner, RuntimeConfig
    from potstill.runtime.signature import Signature
    from potstill.spec import Precision


class OnnxModule(Protocol):
    """What the module of a backend that runs ONNX files defines."""

    def open_file(self, path: Path, setup: "RuntimeConfig", signature: "Signature", max_batch: int) -> "Runner":
        """Open a runner for an ONNX file. A GPU's buffers need room for `max_batch` images."""


class WeightsModule(Protocol):
    """What the module of a backend that builds the network from a model folder's weights defines."""

    def open_weights(
        self, artifact: "Artifact", setup: "RuntimeConfig", signature: "Signature", max_batch: int
    ) -> "Runner":
        """Open a runner for the folder's weights."""

    def open_matrix_products(self, products: int, setup: "RuntimeConfig", signature: "Signature") -> "Runner":
        """Open a runner for a chain of square matrix products, which `doctor` tries and `profile` times."""


@dataclass(frozen=True)
class Backend:
    """One row of the table: one runtime on one kind of device."""

    name: str
    """As `--backend` takes it."""
    device: Literal["cpu", "cuda"]
    module: str
    """Imported only on use, so that no backend needs another's libraries."""
    extra: str
    """The extra of potstill that installs it."""
    libraries: tuple[str, ...]
    """The import names that must be installed, the runtime's own first."""
    precisions: tuple["Precision", ...]
    runs_onnx: bool = True
    """Whether it runs the exported ONNX files, as an `OnnxModule`, or else the weights, as a `WeightsModule`."""
    int8_variant: str = "int8"
    """The exported file that it runs in INT8."""
    checked_at_export: bool = False
    """Whether every export checks parity with it. Others are checked on loading, unless an export passed them."""
    builds_engine: bool = False
    """Whether it runs an engine that is built for one GPU, which must pass parity before it may serve."""
    is_preferred: bool = False
    """Whether it takes the default backend's place where it is installed."""
    serves_if_faster: bool = False
    """Whether each export times it on the CPU, and lets it serve by default if it is faster and passes parity."""
    timed_packages: tuple[str, ...] = ()
    """The packages after whose upgrade the gate holds a model to the speed that was recorded at export."""
    aliases: tuple[str, ...] = ()
    gpu_probe: str | None = None
    """On a GPU row, a `module:function` that says whether the installed runtime can use a GPU."""
    no_gpu_message: str | None = None
    """The error for when the probe says no. Without one, the cause is left for CUDA or the runtime to name."""

    @property
    def title(self) -> str:
        """Its name in a sentence."""
        return _TITLES.get(self.name, self.name)

    @property
    def usual_precision(self) -> "Precision":
        """The precision to use when none is asked for and INT8 has not measured faster."""
        return "fp16" if self.device == "cuda" and "fp16" in self.precisions else "fp32"

    def onnx_module(self) -> OnnxModule:
        """Import the module of a backend that runs ONNX files."""
        return cast(OnnxModule, importlib.import_module(self.module))

    def weights_module(self) -> WeightsModule:
        """Import the module of a backend that runs the weights."""
        return cast(WeightsModule, importlib.import_module(self.module))

    def version(self) -> str | None:
        """The installed version of the runtime, if its package has the name under which it is imported."""
        from importlib import metadata

        try:
            return metadata.version(self.libraries[0])
        except metadata.PackageNotFoundError:
            return None

    def sees_gpu(self) -> bool:
        """Whether this row's probe finds that the installed runtime can use a GPU."""
        if self.gpu_probe is None or not find_spec(self.libraries[0]):
            return False
        return bool(pkgutil.resolve_name(self.gpu_probe)())

    def require_installed(self) -> None:
        """Raise `CannotMeasure`, with the command to run, if this backend is not installed for its device."""
        if self.no_gpu_message and not self.sees_gpu():
            raise CannotMeasure(self.no_gpu_message)
        require_extra(self.extra, *self.libraries)

    def require_precision(self, precision: str) -> None:
        """Raise `BadInput`, with the ways out, if this backend does not run the precision."""
        if precision in self.precisions:
            return
        advice = f"Use --precision {' or '.join(self.precisions)}"
        if others := [row.name for row in BACKENDS if row.device == self.device and precision in row.precisions]:
            advice += f", or --backend {' or '.join(others)}"
        if any(row.name == self.name and row.device == "cpu" and precision in row.precisions for row in BACKENDS):
            advice += ", or --device cpu"
        raise BadInput(f"The {self.name} backend does not run {precision} on {self.device}. {advice}.")


DEFAULT_BACKEND = "onnxruntime"
_TITLES = {"onnxruntime": "ONNX Runtime", "tensorrt": "TensorRT", "openvino": "OpenVINO", "torch": "PyTorch"}

BACKENDS = (
    Backend(
        name="onnxruntime",
        device="cpu",
        module="potstill.runtime.backends.onnxruntime_cpu",
        extra="cpu",
        libraries=("onnxruntime",),
        precisions=("fp32", "fp16", "int8"),
        checked_at_export=True,
        timed_packages=("onnxruntime", "onnxruntime-gpu"),
        aliases=("onnx", "ort"),
    ),
    Backend(
        name="onnxruntime",
        device="cuda",
        module="potstill.runtime.backends.onnxruntime_cuda",
        extra="gpu",
        libraries=("onnxruntime",),
        precisions=("fp32", "fp16"),
        timed_packages=("onnxruntime-gpu", "nvidia-driver"),
        gpu_probe="potstill.runtime.backends.onnxruntime_cpu:sees_gpu",
        no_gpu_message=(
            "ONNX Runtime is not installed for a GPU. In the potstill checkout, run: "
            'pip uninstall -y onnxruntime && pip install ".[gpu]"'
        ),
    ),
    Backend(
        name="tensorrt",
        device="cuda",
        module="potstill.runtime.backends.tensorrt_cuda",
        extra="tensorrt",
        libraries=("tensorrt", "cuda"),
        precisions=("fp32", "fp16", "int8"),
        int8_variant="int8-tensorrt",
        builds_engine=True,
        is_preferred=True,
        timed_packages=("tensorrt", "nvidia-driver"),
        aliases=("trt",),
    ),
    Backend(
        name="openvino",
        device="cpu",
        module="potstill.runtime.backends.openvino_cpu",
        extra="openvino",
        libraries=("openvino",),
        precisions=("fp32", "fp16", "int8"),
        serves_if_faster=True,
        timed_packages=("openvino",),
    ),
    Backend(
        name="torch",
        device="cpu",
        module="potstill.runtime.backends.torch_cpu",
        extra="train",
        libraries=("torch", "timm"),
        precisions=("fp32",),
        runs_onnx=False,
        aliases=("pytorch",),
    ),
    Backend(
        name="torch",
        device="cuda",
        module="potstill.runtime.backends.torch_cuda",
        extra="train",
        libraries=("torch", "timm"),
        precisions=("fp32", "fp16"),
        runs_onnx=False,
        gpu_probe="potstill.runtime.backends.torch_cpu:sees_gpu",
    ),
)


def backend_names() -> list[str]:
    """The name of each backend, in the table's order."""
    return list(dict.fromkeys(row.name for row in BACKENDS))


def canonical_name(given: str) -> str:
    """The name of the backend that a user means by this name or alias. Raises `BadInput` if there is none."""
    name = given.lower()
    for row in BACKENDS:
        if name == row.name or name in row.aliases:
            return row.name
    raise BadInput(f"There is no backend {name!r}. {suggest(name, backend_names())}")


def find_backend(name: str, device: str) -> Backend:
    """The row of a backend for a device such as `cpu` or `cuda:1`. Raises `BadInput` if there is none."""
    name = canonical_name(name)
    for row in BACKENDS:
        if row.name == name and row.device == _kind_of(device):
            return row
    raise BadInput(f"The {name} backend does not run on {device}. Leave out --device or --backend.")


def other_cpu_backends() -> list[Backend]:
    """The installed runtimes that may serve in the default one's place on a CPU, where an export finds them faster."""
    return [row for row in BACKENDS if row.serves_if_faster and find_spec(row.libraries[0])]


def default_backend(device: str | None) -> str:
    """The backend to use when none is named: a preferred one that is installed and fits the device, if any."""
    for row in BACKENDS:
        fits = device is None or row.device == _kind_of(device)
        if row.is_preferred and fits and find_spec(row.libraries[0]):
            return row.name
    return DEFAULT_BACKEND


def default_device(name: str) -> str:
    """The device to use when none is named: a GPU if the backend runs nowhere else, or is installed for one."""
    rows = [row for row in BACKENDS if row.name == name]
    if len(rows) == 1:
        return rows[0].device
    return "cuda" if any(row.sees_gpu() for row in rows) else "cpu"


def has_gpu_runtime() -> bool:
    """Whether a runtime is installed that serves ONNX files on a GPU, as it then does by default."""
    return default_device(default_backend(None)) != "cpu"


def _kind_of(device: str) -> str:
    return device.partition(":")[0]
