"""The same photos from each kind of source: python benchmarks/sources.py [same] [speed] [scale] --model MODEL

same   trains a tiny model from each kind, each with an empty store, and compares splits, models and predictions
speed  labels the `houses` photos from local files, URLs, shards and Parquet, in turns
scale  runs `potstill predict` on up to 100,000 images in shards, for its time and peak memory

The web server and moto's imitation of S3 are started here, on 127.0.0.1.
"""

import argparse
import asyncio
import csv
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil
from common import DATA, ROUNDS, publish

import potstill
from potstill.runtime.timing import take_turns
from potstill.store import make_key

sys.path.append(str(Path(__file__).parents[1]))

DELAY = 0.05
IMAGES_PER_SHARD = 5000


def houses(count=None):
    with (DATA / "houses/labels.csv").open() as table:
        rows = list(csv.DictReader(table))[:count]
    return [(f"{at:06}.jpg", row["room"], (DATA / "houses" / row["path"]).read_bytes()) for at, row in enumerate(rows)]


def same(_, folder):
    from tests import support
    from tests.locations.packing import every_kind
    from tests.locations.servers import s3_server, web_server

    (folder / "backbones").mkdir()
    backbones = support.write_backbones(folder / "backbones")
    overrides = {
        "teachers": [{"backbone": str(backbones / "vit"), "size": 32}],
        "student": {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 2, "control_rates": []},
        "export.precisions": ["fp32"],
    }
    rows, photos = [], houses(300)
    with web_server(folder) as web, s3_server() as s3:
        s3.mkdir("bucket")
        for at, (kind, source) in enumerate(every_kind(folder, photos, web, s3).items()):
            os.environ["POTSTILL_STORE"] = str(folder / f"store-{at}")
            plan = potstill.prepare(source, preset="fast", device="cpu", overrides=overrides)
            summary = potstill.run(source, folder / f"run-{at}", preset="fast", device="cpu", overrides=overrides)
            labelled = potstill.load(summary["model"], device="cpu").predict(source)
            answers = sorted([value for key, value in row.items() if key.startswith("label.")] for row in labelled)
            catalog = plan.data.catalog
            hashes = [make_key(catalog.photos.ids, catalog.splits.tolist()), summary["model_id"], make_key(answers)]
            written = [path for path in (folder / f"run-{at}").rglob("*") if path.is_file()]
            if leaks := [str(path) for path in written if b"hushhush" in path.read_bytes()]:
                sys.exit(f"The URLs' signature is in {', '.join(leaks)}.")
            rows.append([kind, len(catalog), *(text[:10] for text in hashes)])
    publish("Hashes of what each source gives", ["source", "images", "splits", "model", "predictions"], rows)
    if len({tuple(row[1:]) for row in rows}) > 1:
        sys.exit("The sources differ.")


def serve_late(listener, files):
    """Answer each request after `DELAY`. It shares the cores with what is measured, so it does as little as it can."""

    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                content = files[(await reader.readuntil(b"\r\n\r\n")).split()[1][1:].decode()]
                await asyncio.sleep(DELAY)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))

    async def serve():
        await (await asyncio.start_server(answer, sock=listener, backlog=256)).serve_forever()

    asyncio.run(serve())


@contextmanager
def late_server(files):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve_late, args=(listener, files), daemon=True)
        server.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.kill()


def speed(arguments, folder):
    from tests.locations import packing

    photos, predictor = houses(), potstill.load(arguments.model, device="cpu")

    def seconds(source):
        started = np.array([time.perf_counter(), time.process_time()])
        labelled = sum(not row["error"] for row in predictor.stream(source))
        assert labelled == len(photos)
        return [time.perf_counter(), time.process_time()] - started

    with late_server({name: content for name, _, content in photos}) as url:
        sources = {
            "local files": packing.write_folder(folder / "photos", photos),
            f"URLs, each {1000 * DELAY:.0f} ms late": [f"{url}/{name}" for name, _, _ in photos],
            "WebDataset shards": packing.write_shards(folder / "shards", photos, 4),
            "Parquet": packing.write_parquet(folder / "photos.parquet", photos, 100),
            "zip": packing.write_zip(folder / "photos.zip", packing.class_folders(photos)),
        }
        turns = take_turns({kind: partial(seconds, source) for kind, source in sources.items()})
        times = np.array([[turn[kind] for kind in sources] for turn in (next(turns) for _ in range(ROUNDS))])
    shares = 100 * times[:, :1, 0] / times[:, :, 0]
    rows = [
        [
            kind,
            f"{len(photos) / np.median(times[:, at, 0]):,.0f}",
            f"{np.median(shares[:, at]):.0f} ({shares[:, at].min():.0f}–{shares[:, at].max():.0f})",
            f"{1000 * np.median(times[:, at, 1]) / len(photos):.2f}",
        ]
        for at, kind in enumerate(sources)
    ]
    header = ["source", "images/s", "% of local speed (range)", "CPU ms per image"]
    publish(f"{len(photos):,} photos with {predictor.runner.setup}", header, rows)


def scale(arguments, folder):
    from tests.locations import packing

    files = sorted((DATA / "places16").glob("[iu]*/*.jpg"))[:IMAGES_PER_SHARD]
    photos = [(f"{number:06}.jpg", "scene", file.read_bytes()) for number, file in enumerate(files)]
    first = [
        packing.write_shards(folder, photos, 1) / "shard-000.tar",
        packing.write_parquet(folder / "a.parquet", photos, 1000),
    ]
    # `predict` remembers no image, so the shards may all be one file.
    for shard, file in product(range(max(arguments.images) // IMAGES_PER_SHARD), first):
        (folder / f"{shard:02}{file.suffix}").hardlink_to(file)
    rows = []
    for suffix, out in ((".tar", ".csv"), (".parquet", ".parquet")):
        for count in arguments.images:
            shards = folder / f"{{00..{count // IMAGES_PER_SHARD - 1:02}}}{suffix}"
            command = ["predict", arguments.model, shards, "--out", folder / f"out/{count}{out}", "--device", "cpu"]
            wall, cpu, peak = run_watched([sys.executable, "-m", "potstill", *command])
            figures = [f"{wall:,.1f}", f"{cpu:,.1f}", f"{1000 * cpu / count:.2f}", f"{peak / 1e6:,.0f}"]
            rows.append([f"{suffix} to {out}", f"{count:,}", *figures])
    header = ["shards", "images", "seconds", "CPU seconds", "CPU ms per image", "peak MB"]
    publish(f"`potstill predict` on shards of {IMAGES_PER_SHARD:,} images", header, rows)


def run_watched(command):
    """The wall and CPU seconds of a command, and its peak memory. `ru_maxrss` would count this process's too."""
    started, process, peak = time.perf_counter(), psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.status() != psutil.STATUS_ZOMBIE:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    wall, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2])
    assert process.wait() == 0
    return wall, cpu, peak


def main():
    parts = {part.__name__: part for part in (same, speed, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", type=Path, help="for speed and scale")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000], help="for scale")
    arguments = parser.parse_args()
    if not arguments.model and arguments.parts != ["same"]:
        parser.error("speed and scale need --model")
    logging.getLogger("potstill").setLevel(logging.WARNING)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
