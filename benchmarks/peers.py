"""potstill beside AutoGluon and a plain timm fine-tune: python benchmarks/peers.py [houses] [places16]

Each peer gets its own environment under runs/peers. All sides get the same training and validation images, and none
sees a test image before its model is finished. Two sides train at a time, each pinned to half of the cores. They then
serve in turns, on all cores. A side that has been trained is kept: delete its folder to repeat it.
"""

import json
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from common import CONFIGS, DATA, ROUNDS, RUNS, per_second, publish, timed
from tables import write

from potstill.config import DataSettings
from potstill.data.catalog import split_catalog
from potstill.data.labels import label_text
from potstill.evaluation.metrics import share_estimate
from potstill.report.tables import with_interval
from potstill.runtime.timing import take_turns
from potstill.store import Store

HOME, SCRIPTS, SECONDS = RUNS / "peers", Path(__file__).parent / "sides", "seconds.txt"
GROUPS = {"houses": "listing", "places16": None}
REQUIREMENTS = {"autogluon": ["autogluon.multimodal"], "timm": ["timm", "onnxscript", "onnxruntime"]}
# Each side's tool, and more arguments for its training.
SIDES = {
    "AutoGluon": ("autogluon",),
    "timm": ("timm",),
    "potstill-quick": ("potstill", CONFIGS / "quick.yaml"),
    "potstill": ("potstill",),
}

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
    catalog = split_catalog(DataSettings(source=DATA / name / "labels.csv", group=GROUPS[name]), Store())
    rows = [
        {"path": path.resolve(), "split": split, "label": label}
        for split in ("train", "val")
        for path, label in zip(catalog.split(split).photos.paths, labels_of(catalog.split(split)), strict=True)
    ]
    write("labels", rows, folder=HOME / name)
    return catalog


def train_all(names):
    """Records the seconds from the start of each side's process to its saved model."""
    cores, free = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    half = max(1, len(cores) // 2)
    for core_list in {tuple(cores[:half]), tuple(cores[-half:])}:
        free.put(",".join(map(str, core_list)))

    def train(folder, training):
        shutil.rmtree(folder, ignore_errors=True)
        core_list = free.get()
        try:
            with folder.with_suffix(".log").open("w") as log:
                print(f"Training on cores {core_list}: see {log.name}", flush=True)
                pinned = ["taskset", "--cpu-list", core_list, "env", f"OMP_NUM_THREADS={half}", *training]
                seconds = timed(partial(subprocess.run, pinned, stdout=log, stderr=log, check=True))[1]
        finally:
            free.put(core_list)
        (folder / SECONDS).write_text(str(seconds))

    jobs = {
        folder: command(tool, "train", HOME / name / "labels.csv", folder, *more)
        for side, (tool, *more) in SIDES.items()
        for name in names
        if not ((folder := HOME / name / side) / SECONDS).exists()
    }
    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(train, jobs, jobs.values()))


def ask(server, paths):
    print(json.dumps(list(map(str, paths))), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def compare(name, catalog):
    seconds = {side: float((HOME / name / side / SECONDS).read_text()) for side in SIDES}
    test, files = catalog.split("test"), catalog.photos.paths[:512]
    with ExitStack() as running:
        start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        servers = {
            side: running.enter_context(start(command(tool, "serve", HOME / name / side)))
            for side, (tool, *_) in SIDES.items()
        }
        turns = take_turns(
            {s: partial(per_second, partial(ask, server, files), len(files)) for s, server in servers.items()}
        )
        speeds = [next(turns) for _ in range(ROUNDS)]
        right = {side: np.equal(ask(server, test.photos.paths), labels_of(test)) for side, server in servers.items()}
    groups = np.unique(test.groups, return_inverse=True)[1]

    def against(side, peer):
        ratios = [turn[side] / turn[peer] for turn in speeds]
        return f"{seconds[peer] / seconds[side]:.1f}, {np.median(ratios):.1f} ({min(ratios):.1f}–{max(ratios):.1f})"

    peers = [side for side, (tool, *_) in SIDES.items() if tool in REQUIREMENTS]
    rows = [
        [
            side,
            with_interval(vars(share_estimate(np.bincount(groups, right[side]), np.bincount(groups)))),
            f"{seconds[side]:,.0f}",
            f"{np.median([turn[side] for turn in speeds]):,.0f}",
            *("" if side in peers else against(side, peer) for peer in peers),
        ]
        for side in SIDES
    ]
    header = ["", "test accuracy, %", "seconds to a model", "files/s"]
    publish(name, [*header, *(f"speed-up on {peer}: training, serving" for peer in peers)], rows)


if __name__ == "__main__":
    catalogs = {name: prepare(name) for name in sys.argv[1:] or GROUPS}
    train_all(catalogs)
    for name, catalog in catalogs.items():
        compare(name, catalog)
