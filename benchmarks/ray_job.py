"""`predict --ray` on two nodes beside `predict`, on the same cores: python benchmarks/ray_job.py runs/houses/model

The images are links to the photos of `places16`, each many times. Each side is timed as a whole command, with its
start. The cluster runs in a network namespace that has only loopback.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import polars
import psutil
from common import DATA, publish, timed
from loopback import stay_on_loopback
from two_nodes import killing_a_worker, two_nodes

from potstill.data.images import find_images


def cpu_seconds():
    """Of this process and all below it. Those that have ended count with their parents."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def predict(*arguments):
    """The command's seconds, and the CPU seconds that it and the cluster took meanwhile."""
    before = cpu_seconds()
    seconds = timed(lambda: subprocess.run([sys.executable, "-m", "potstill", "predict", *arguments], check=True))[1]
    return seconds, cpu_seconds() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--kill", action="store_true", help="kill a worker once a fifth of the parts are written")
    arguments = parser.parse_args()
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as scratch:
        images, single, parts = (Path(scratch) / name for name in ("images", "single.parquet", "parts"))
        images.mkdir()
        for number, photo in enumerate(islice(cycle(find_images(DATA / "places16/images")), arguments.images)):
            (images / f"{number:08}.jpg").symlink_to(str(photo))
        common = [arguments.model, images, "--scores", "--out"]
        times = {"predict": predict(*common, single)}
        with two_nodes() as address:
            if arguments.kill:
                with killing_a_worker(parts, max(1, arguments.images // 10_000)) as killed:
                    times["--ray, with a worker killed"] = predict(*common, parts, "--ray", address)
                assert killed
            else:
                times["--ray"] = predict(*common, parts, "--ray", address)
        expected, rows = polars.read_parquet(single), polars.read_parquet(parts / "*.parquet")
    first = times["predict"]
    table = [
        [side, f"{arguments.images / seconds:,.0f}", f"{100 * first[0] / seconds:.0f}", f"{seconds:.0f}", f"{cpu:.0f}"]
        for side, (seconds, cpu) in times.items()
    ]
    publish(f"{arguments.images:,} images", ["", "images/s", "% of predict's", "seconds", "CPU seconds"], table)
    print(f"\nRay wrote {len(rows):,} rows. Equal to predict's, in order and to the bit: {rows.equals(expected)}")


if __name__ == "__main__":
    main()
