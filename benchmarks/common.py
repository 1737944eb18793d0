"""What the benchmark scripts share: the data folder, the first stages, and printing a table for docs/performance.md."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import potstill
from potstill import machine
from potstill.report.tables import Table
from potstill.runtime.timing import take_turns
from potstill.store import Store

ROOT = Path(__file__).parents[1]
DATA, RUNS = Path(os.environ.get("POTSTILL_DATA", ROOT.parent / "shared" / "data")), ROOT / "runs"
ROUNDS = 5
STUDENT_ALONE = {"student.control_rates": [], "student.embedding": False, "student.unfamiliar_share": 0}
"""With these overrides, `distill` trains the student and nothing else."""


def publish(title, header, rows):
    hardware = machine.hardware()
    where = ", ".join([f"{hardware['cores']} cores of {hardware['cpu']}", *hardware["gpus"]])
    table = Table(title, header, [list(map(str, row)) for row in rows])
    print(f"\n{title} ({where})\n\n{table.markdown()}", flush=True)


def worked_recipe(name):
    """A recipe of configs/. Those read the repository's data/, which becomes a link to `DATA` if it is absent."""
    if not (ROOT / "data").exists():
        (ROOT / "data").symlink_to(DATA.resolve())
    return ROOT / "configs" / f"{name}.yaml"


def command_seconds(out, arguments):
    """The CPU seconds of `potstill run` with an empty store, which stays beside `out`. A finished run is kept."""
    record, store = out.with_suffix(".seconds"), out.with_suffix(".store")
    if not (record.exists() and out.exists()):
        shutil.rmtree(store, ignore_errors=True)
        before = os.times()
        command = [sys.executable, "-m", "potstill", "run", *arguments, "--out", out]
        subprocess.run(command, check=True, env=os.environ | {"POTSTILL_STORE": str(store)})
        after = os.times()
        record.write_text(
            str(after.children_user + after.children_system - before.children_user - before.children_system)
        )
    return float(record.read_text())


def run_parts(description, *functions):
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()


def timed(work):
    """The result, and the seconds that it took."""
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def per_second(work, count):
    return count / timed(work)[1]


def planned(source, overrides) -> "potstill.Plan":
    """The `fast` preset's plan for this data, with MobileNetV3-L in place of the search unless `overrides` say else."""
    student = {"student.backbone": "mobilenetv3_large_100.ra_in1k"}
    return potstill.prepare(source, preset="fast", overrides=student | overrides)


def taught(plan) -> "potstill.Ensemble":
    """The ensemble of the plan's teachers."""
    return potstill.build_ensemble(plan, potstill.train_teachers(plan))


def with_first_images(plan: "potstill.Plan", train, val=None) -> "potstill.Plan":
    """The plan with only so many training images, and validation images if `val` is given."""
    data = replace(plan.data, train=plan.data.train.take(np.arange(train)))
    if val is not None:
        data = replace(data, val=data.val.take(np.arange(val)))
    return replace(plan, data=data)


def with_store(plan: "potstill.Plan", folder) -> "potstill.Plan":
    """The plan with its store in this folder."""
    return replace(plan, context=replace(plan.context, store=Store(Path(folder))))


def compare_serving(title, predictor, paths, peers):
    """`peers` maps a name to its serving function and how many files that labels."""
    sides = {f"potstill ({predictor.runner.setup})": (partial(predictor.predict, paths), len(paths))} | peers
    turns = take_turns({name: partial(per_second, *side) for name, side in sides.items()})
    speeds = np.array([[turn[name] for name in sides] for turn in (next(turns) for _ in range(ROUNDS))])
    rows = [
        [name, f"{np.median(rates):,.1f}", f"{np.median(ratio):.2f} ({ratio.min():.2f}–{ratio.max():.2f})"]
        for name, rates, ratio in zip(sides, speeds.T, (speeds[:, :1] / speeds).T, strict=True)
    ]
    size = np.mean([path.stat().st_size for path in paths]) / 1e3
    publish(
        f"{title}: {len(paths)} files of {size:,.0f} KB", ["served by", "files/s", "potstill's ratio (range)"], rows
    )
