"""`potstill profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_result


def profile(
    model: shared.ModelOrFile,
    images: shared.Images = None,
    baseline: shared.Baseline = None,
    out: Annotated[
        Path | None, Option(help="A folder for profile.html, profile.json, and trace.json for Perfetto.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="The batch size to profile. The default is the one that `predict` uses.")
    ] = None,
    as_json: shared.AsJson = False,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Show where the time goes: per step, per layer and per operator, and what changed against a baseline."""
    from potstill.report.profile_tables import profile_tables

    running = shared.running_options(backend, precision, device, threads)
    result = potstill.profile(model, images=images, baseline=baseline, out=out, batch_size=batch_size, **running)
    show_result(result, as_json, profile_tables)
