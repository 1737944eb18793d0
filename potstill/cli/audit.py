"""`potstill audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.progress import say


def audit(
    data: Annotated[
        str,
        Argument(
            help="The path or URL of class folders, a label table or shards, or the path of a recipe in YAML.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The folder for suspects.csv and audit.html. The default is runs/NAME-audit.")
    ] = None,
    preset: shared.Preset = None,
    overrides: shared.Overrides = None,
    device: shared.Device = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
) -> None:
    """Find wrong labels, copies, leaks and unreadable files."""
    from potstill.labelling.findings import KINDS
    from potstill.report.tables import Table, printable

    options = shared.data_options(labels, group, root, empty, skip_missing)
    result = potstill.audit(data, out, preset=preset, overrides=overrides or (), device=device, **options)
    rows = [[kind, f"{count:,}", KINDS[kind]] for kind, count in result["counts"].items()]
    Table(f"{len(result['suspects']):,} findings among {result['images']:,} images.", ["kind", "rows", ""], rows).show()
    for note in result["notes"]:
        print(printable(note))
    say(f"Wrote suspects.csv and audit.html to {result['out']}. Open audit.html in a browser to correct the labels.")
