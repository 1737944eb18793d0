"""Parity and speed of every backend on this GPU, checked against potstill's goals. Prints the table for the docs.

python benchmarks/gpu.py DATA [--group COLUMN] [--label COLUMN] [--model MODEL]

Trains with the `balanced` preset in FP16 unless given a model. Exits 1 if a goal is missed, and 3 without a GPU.
"""

import argparse
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import compare_serving, per_second, publish
from usual_serving import fastest, half_precision_student, nvjpeg_servers, siglip_server, timm_gpu_servers

import potstill
from potstill.artifact import Artifact
from potstill.benchmarks.bench import from_files, model_alone
from potstill.data.tables import read_table
from potstill.errors import CannotMeasure, CheckFailed, PotstillError
from potstill.runtime.backends.table import BACKENDS
from potstill.runtime.opening import RuntimeOptions, open_runner
from potstill.runtime.predictor import Predictor
from potstill.runtime.self_check import carried_images, self_check
from potstill.runtime.timing import call_times

HOST_CORES = 4
T4_USABLE_GB = 15
SECONDS = 2
COMPARED_FILES = 2048
AS_ON_A_T4 = {"training_precision": "fp16"}


def train(arguments):
    """The model, and the most GPU memory that training took. An empty store, so that every teacher really trains."""
    with tempfile.TemporaryDirectory() as store, mock.patch.dict(os.environ, POTSTILL_STORE=store):
        summary = potstill.run(
            arguments.data,
            "runs/gpu",
            preset="balanced",
            overrides=AS_ON_A_T4,
            group=arguments.group,
            labels=arguments.label,
        )
    return Path(summary["model"]), torch.cuda.max_memory_reserved() / 1e9


def measure_backends(artifact, paths, device):
    pixels, rows, measured = carried_images(artifact)[0], [], {}
    for backend in (row.name for row in BACKENDS if row.device == device):
        for precision in ("fp32", "fp16", "int8") if backend == "tensorrt" else ("fp32", "fp16"):
            try:
                runner = open_runner(artifact, RuntimeOptions(backend, precision, device).resolve(artifact))
            except PotstillError as error:
                rows.append([backend, precision, f"{type(error).__name__}: {error}", "", "", ""])
                measured[backend, precision] = None if not isinstance(error, CheckFailed) else False
                continue
            figures = {
                "ms": model_alone(runner, pixels, 1, SECONDS)["latency_ms"]["p50"]["value"],
                "alone": model_alone(runner, pixels, 64, SECONDS)["images_per_second"]["value"],
                "files": from_files(Predictor(artifact.manifest.spec, runner), paths, SECONDS)["images_per_second"][
                    "value"
                ],
            }
            check = self_check(artifact, runner, artifact.parity_limits(precision))
            parity = f"passed, scores within {check.max_score_difference:.1g}"
            rows.append(
                [
                    backend,
                    precision,
                    parity,
                    f"{figures['ms']:.2f}",
                    f"{figures['alone']:,.0f}",
                    f"{figures['files']:,.0f}",
                ]
            )
            measured[backend, precision] = figures
    publish("Backends", ["backend", "precision", "parity", "ms at batch 1", "images/s at batch 64", "files/s"], rows)
    return measured


def eager_milliseconds(artifact):
    """The same student in plain FP16 PyTorch, from host pixels to host scores."""
    pixels = torch.from_numpy(carried_images(artifact)[0][:1]).permute(0, 3, 1, 2)
    call = partial(half_precision_student(artifact), pixels)
    call_times(call, 0.5)
    return 1e3 * np.median(call_times(call, SECONDS))


def siglip_files_per_second(paths):
    servers = {workers: siglip_server("cuda", torch.float16, workers, 32) for workers in (HOST_CORES - 1, HOST_CORES)}
    serve = partial(per_second, servers[fastest(servers, paths[:256])](paths[:1024]), len(paths[:1024]))
    return max(serve(), serve())


def compare_with_usual_pipelines(model, paths):
    """Each rival serves the same student, with the best of its settings."""
    artifact = Artifact.open(model)
    rivals = {"timm's transform and a DataLoader": timm_gpu_servers(artifact)}
    if all(path.suffix.lower() in (".jpg", ".jpeg") for path in paths):
        rivals["torchvision's decoder on the GPU"] = nvjpeg_servers(artifact)
    paths = list(islice(cycle(paths), COMPARED_FILES))
    best = {name: servers[fastest(servers, paths[:1024])](paths) for name, servers in rivals.items()}
    predictor = potstill.load(model, device="cuda")
    compare_serving("From files to labels", predictor, paths, {name: (way, len(paths)) for name, way in best.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--group")
    parser.add_argument("--label", action="append")
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("PyTorch finds no GPU. Run `potstill doctor`.", file=sys.stderr)
        return 3
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:HOST_CORES])
    model, gigabytes = (arguments.model, None) if arguments.model else train(arguments)
    if find_spec("tensorrt"):
        with suppress(CheckFailed, CannotMeasure):  # A rejected or undecided INT8 file shows in the table.
            potstill.export_model(model, "int8", data=arguments.data, group=arguments.group, labels=arguments.label)
    artifact, paths = Artifact.open(model), read_table(arguments.data).paths
    measured = measure_backends(artifact, paths, "cuda")
    compare_with_usual_pipelines(model, paths)
    engine, graphs = measured["tensorrt", "fp16"], measured["torch", "fp16"]
    files = max((figures["files"] for figures in measured.values() if figures), default=None)
    goals = {
        "TensorRT FP16 engine, images/s (goal for a T4)": (engine and engine["alone"], 4000),
        "files to labels, images/s (goal for a T4 with 4 vCPUs)": (files, 1200),
        "files to labels, times SigLIP-B in transformers FP16": (files and files / siglip_files_per_second(paths), 10),
        "PyTorch runner at batch 1, times eager FP16": (graphs and eager_milliseconds(artifact) / graphs["ms"], 2),
        f"GB that `balanced` leaves free of a T4's {T4_USABLE_GB}": (gigabytes and T4_USABLE_GB - gigabytes, 1),
    }
    rows = [
        [
            name,
            f"{value:,.1f}" if value else "",
            goal,
            "not measured" if not value else "met" if value >= goal else "MISSED",
        ]
        for name, (value, goal) in goals.items()
    ]
    publish("Goals", ["figure", "measured", "at least", ""], rows)
    broken = any(figures is False for (_, precision), figures in measured.items() if precision != "int8")
    return int(broken or any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
