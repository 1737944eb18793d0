"""What the benchmark scripts share: the data folder, and printing a table for docs/performance.md."""

import os
import time
from pathlib import Path

from potstill import machine
from potstill.report.tables import Table

DATA = Path(os.environ.get("POTSTILL_DATA", Path(__file__).parents[2] / "shared" / "data"))


def publish(title, header, rows):
    hardware = machine.hardware()
    where = ", ".join([f"{hardware['cores']} cores of {hardware['cpu']}", *hardware["gpus"]])
    table = Table(title, header, [list(map(str, row)) for row in rows])
    print(f"\n{title} ({where})\n\n{table.markdown()}", flush=True)


def per_second(work, count):
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)
