"""What this machine is, as far as timings depend on it."""

import math
import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_LIBRARIES = ("numpy", "pillow", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt", "cuda-bindings", "torch")
_DRIVER_FOR_CUDA = {12: 525, 13: 580}


def usable_cores() -> int:
    """The number of cores that this process may use. A container's quota counts, not the host's size."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@cache
def cpu_name() -> str:
    """The processor's name, with its family and model numbers where the system gives them."""
    with suppress(OSError, KeyError), Path("/proc/cpuinfo").open() as file:
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", file.read(4096).split("\n\n")[0], re.MULTILINE))
        # Cloud hosts give whole generations one name, so the numbers are what tells them apart.
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


@cache
def gpus() -> list[dict[str, str]]:
    """The `name`, `driver` and `memory` of each NVIDIA GPU. Empty if `CUDA_VISIBLE_DEVICES` hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    return [dict(zip(("name", "driver", "memory"), line.split(", "), strict=False)) for line in lines]


def old_driver_message(cuda_major: int = 13) -> str | None:
    """What to tell the user if the NVIDIA driver is too old for this release of CUDA, and otherwise None."""
    needed = _DRIVER_FOR_CUDA.get(cuda_major)
    if not (gpus() and needed) or int(gpus()[0]["driver"].partition(".")[0]) >= needed:
        return None
    return (
        f"Driver {gpus()[0]['driver']} found; CUDA {cuda_major} needs {needed} or later. Update the NVIDIA driver, "
        "or hide the GPU to use the CPU: export CUDA_VISIBLE_DEVICES=-1"
    )


def library_versions() -> dict[str, str]:
    """The versions of Python, the GPU driver and the installed libraries that affect speed, by name."""
    from importlib import metadata

    versions = {"python": platform.python_version()}
    for name in ("potstill", *_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if gpus():
        versions["nvidia-driver"] = gpus()[0]["driver"]
    return versions


def hardware() -> dict[str, Any]:
    """The `cpu`, usable `cores` and `gpus`. Timings are comparable only where these are equal."""
    return {"cpu": cpu_name(), "cores": usable_cores(), "gpus": [gpu["name"] for gpu in gpus()]}


def describe() -> dict[str, Any]:
    """The `hardware`, operating `system` and library `versions`, as recorded beside every measurement."""
    return {
        "hardware": hardware(),
        "system": f"{platform.system()} {platform.release()}",
        "versions": library_versions(),
    }
