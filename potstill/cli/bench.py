"""`potstill bench`."""

from typing import Annotated

from typer import Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_result


def bench(
    model: shared.ModelOrFile,
    images: shared.Images = None,
    batch_size: Annotated[
        list[int] | None, Option(help="A batch size to measure. Repeatable. The defaults are 1, 8 and 32.")
    ] = None,
    price_per_hour: Annotated[
        float | None, Option(help="The machine's price per hour, from which the cost per million images is computed.")
    ] = None,
    seconds: Annotated[float, Option(help="How long to measure each figure.")] = 1.0,
    max_latency_ms: Annotated[
        float | None,
        Option(help="Try many batch sizes, and name the fastest one whose p95 latency is within this limit."),
    ] = None,
    varying_batches: Annotated[
        bool,
        Option("--varying-batches", help="Also time calls whose batch size keeps changing, as it does in a server."),
    ] = False,
    as_json: shared.AsJson = False,
    backend: Annotated[list[str] | None, Option(help=f"{shared.BACKEND_CHOICES} Repeatable.")] = None,
    precision: Annotated[
        list[str] | None, Option(help="Which of the model's files to run: fp32, fp16 or int8. Repeatable.")
    ] = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Measure latency, throughput, memory and cost."""
    from potstill.report.measurements import bench_tables

    running = shared.running_options(backend, precision, device, threads)
    result = potstill.bench(
        model,
        images=images,
        batch_sizes=batch_size,
        price_per_hour=price_per_hour,
        seconds=seconds,
        max_latency_ms=max_latency_ms,
        varying_batches=varying_batches,
        **running,
    )
    show_result(result, as_json, bench_tables)
