"""potstill beside a plain timm fine-tune and AutoGluon: python benchmarks/peers.py [DATA...] [--also SIDE...]

timm trains first. potstill then gets half of that time as `minutes`, and twice timm's serving speed as its speed
budget. All sides get the same training and validation images, and none sees a test image before its model is finished.
They train one after the other and serve in turns, on the cores that this script may use. Each peer gets its own
environment under runs/peers. A side that has been trained is kept: delete its folder to repeat it.
"""

import argparse
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from common import DATA, ROUNDS, RUNS, per_second, publish, timed
from tables import write

from potstill.config import DataSettings
from potstill.data.catalog import split_catalog
from potstill.data.labels import label_text
from potstill.evaluation.metrics import share_estimate
from potstill.report.tables import with_interval
from potstill.runtime.timing import take_turns
from potstill.store import Store

HOME, SCRIPTS, SECONDS = RUNS / "peers", Path(__file__).parent / "sides", "seconds.txt"
SOURCES = {
    "houses": DataSettings(source=DATA / "houses/labels.csv", group="listing"),
    "places16": DataSettings(source=DATA / "places16/labels.csv"),
    "clothing": DataSettings(source=DATA / "clothing"),
}
REQUIREMENTS = {"autogluon": ["autogluon.multimodal"], "timm": ["timm", "onnxscript", "onnxruntime"]}
TOOLS = {"timm": "timm", "autogluon": "autogluon", "potstill": "potstill", "potstill-defaults": "potstill"}
TIMED_FILES = 512

# Spares the peers a page fault for each large tensor, as potstill does for itself.
REUSING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def command(tool, *arguments):
    python = HOME / f"{tool}-env/bin/python" if tool in REQUIREMENTS else Path(sys.executable)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[tool]], check=True)
    settings = [f"{name}={value}" for name, value in REUSING_MEMORY.items() if tool in REQUIREMENTS]
    return ["env", *settings, python, SCRIPTS / f"with_{tool}.py", *arguments]


def labels_of(catalog):
    (head,) = catalog.heads
    return [label_text(head, targets) for targets in catalog.targets[head.name]]


def prepare(name):
    catalog = split_catalog(SOURCES[name], Store())
    rows = [
        {"path": path.resolve(), "split": split, "label": label}
        for split in ("train", "val")
        for path, label in zip(catalog.split(split).photos.paths, labels_of(catalog.split(split)), strict=True)
    ]
    write("labels", rows, folder=HOME / name)
    return catalog


def train(name, side, *arguments):
    """The seconds from the start of the side's process to its saved model."""
    folder = HOME / name / side
    if not (folder / SECONDS).exists():
        shutil.rmtree(folder, ignore_errors=True)
        training = command(TOOLS[side], "train", HOME / name / "labels.csv", folder, *arguments)
        with folder.with_suffix(".log").open("w") as log:
            print(f"Training {side}: see {log.name}", flush=True)
            seconds = timed(partial(subprocess.run, training, stdout=log, stderr=log, check=True))[1]
        (folder / SECONDS).write_text(str(seconds))
    return float((folder / SECONDS).read_text())


@contextmanager
def serving(name, side, files):
    """The side's server, warmed up."""
    served = command(TOOLS[side], "serve", HOME / name / side)
    with subprocess.Popen(served, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        ask(server, files)
        yield server


def ask(server, paths):
    print(json.dumps(list(map(str, paths))), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def compare(name, others):
    catalog = prepare(name)
    test, files = catalog.split("test"), catalog.photos.paths[:TIMED_FILES]
    seconds = {"timm": train(name, "timm")}
    with serving(name, "timm", files) as server:
        timm_speed = max(per_second(partial(ask, server, files), len(files)) for _ in range(2))
    dials = [f"minutes={seconds['timm'] / 120:.2f}", f"student.min_images_per_second={2 * timm_speed:.0f}"]
    seconds["potstill"] = train(name, "potstill", *dials)
    seconds |= {side: train(name, side) for side in others}
    with ExitStack() as running:
        servers = {side: running.enter_context(serving(name, side, files)) for side in seconds}
        turns = take_turns(
            {s: partial(per_second, partial(ask, server, files), len(files)) for s, server in servers.items()}
        )
        speeds = [next(turns) for _ in range(ROUNDS)]
        right = {side: np.equal(ask(server, test.photos.paths), labels_of(test)) for side, server in servers.items()}
    groups = np.unique(test.groups, return_inverse=True)[1]

    def against(side, peer):
        ratios = [turn[side] / turn[peer] for turn in speeds]
        return f"{seconds[peer] / seconds[side]:.1f}, {np.median(ratios):.1f} ({min(ratios):.1f}–{max(ratios):.1f})"

    peers = [side for side in seconds if side in REQUIREMENTS]
    rows = [
        [
            side,
            with_interval(vars(share_estimate(np.bincount(groups, right[side]), np.bincount(groups)))),
            f"{seconds[side]:,.0f}",
            f"{np.median([turn[side] for turn in speeds]):,.0f}",
            *("" if side in peers else against(side, peer) for peer in peers),
        ]
        for side in seconds
    ]
    header = ["", "test accuracy, %", "seconds to a model", "files/s"]
    publish(
        f"{name}, with {' and '.join(dials)}",
        [*header, *(f"speed-up on {peer}: training, serving" for peer in peers)],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", choices=SOURCES)
    parser.add_argument("--also", nargs="+", default=[], choices=["autogluon", "potstill-defaults"])
    arguments = parser.parse_args()
    for name in arguments.data or SOURCES:
        compare(name, arguments.also)
