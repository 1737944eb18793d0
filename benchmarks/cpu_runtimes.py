"""ONNX Runtime beside OpenVINO on the same file, taking turns in one run.

python benchmarks/cpu_runtimes.py runs/houses/model --precision int8
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from common import DATA, publish

import potstill
from potstill.artifact import Artifact
from potstill.benchmarks.bench import files_per_second
from potstill.data.images import find_images
from potstill.runtime.self_check import carried_images
from potstill.runtime.timing import latency_trial, quantile_interval, take_turns, throughput_trial

ROUNDS = 15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--images", type=Path, default=DATA / "houses/images")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    pixels, paths = (
        carried_images(Artifact.open(arguments.model))[0],
        list(find_images(arguments.images))[::8],
    )
    models = {
        name: potstill.load(arguments.model, backend=name, precision=arguments.precision, device="cpu")
        for name in ("onnxruntime", "openvino")
    }
    figures = {
        "calls/s at batch 1": lambda model: 1 / latency_trial(model.runner, pixels[:1]),
        "images/s, model alone": lambda model: throughput_trial(model.runner, pixels[: model.runner.batch_size]),
        "files/s": lambda model: files_per_second(model, paths, len(paths)),
    }
    rows = []
    for figure, measure in figures.items():
        turns = take_turns({name: partial(measure, model) for name, model in models.items()})
        speeds = np.array([[turn[name] for name in models] for turn in (next(turns) for _ in range(ROUNDS))])
        ratio = "{:.2f} ({:.2f}–{:.2f})".format(*quantile_interval(speeds[:, 1] / speeds[:, 0], 0.5))
        rows.append([figure, *(f"{speed:,.0f}" for speed in np.median(speeds, axis=0)), ratio])
    publish(f"CPU runtimes in {arguments.precision}", ["", "ONNX Runtime", "OpenVINO", "ratio (95% interval)"], rows)


if __name__ == "__main__":
    main()
