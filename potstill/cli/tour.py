"""`potstill tour`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.progress import say


def tour(
    model: shared.Model,
    photos: Annotated[str, Argument(metavar="DIR", help="One listing's photos, or a table.", show_default=False)],
    out: Annotated[
        list[Path] | None, Option(help="FILE.json, FILE.csv or FILE.html. Repeatable. By default JSON is printed.")
    ] = None,
    count: Annotated[list[str] | None, Option(metavar="TYPE=N", help="A known number of rooms. Repeatable.")] = None,
    other: Annotated[list[str] | None, Option(help="A class that is no room. Repeatable.")] = None,
    head: Annotated[str | None, Option(help="The head of room types. By default `room`, or the first.")] = None,
    min_confidence: Annotated[float, Option(help="Less sure photos go to Unassigned.")] = 0.5,
    group: Annotated[str | None, Option(help="The table's column of listings. By default `listing`.")] = None,
    root: shared.Root = None,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Group a listing's photos into rooms."""
    from potstill.tours.grouping import parse_counts

    options = shared.running_options(backend, precision, device, threads)
    options |= {"counts": parse_counts(count or ()), "other": other or (), "min_confidence": min_confidence}
    options |= {"head": head, "group": group, "root": root}
    result = potstill.tour(model, photos, out or (), **options)
    for listing in result["listings"]:
        for photo in listing["photos"]:
            if photo["error"]:
                say(f"  {photo['path']}: {photo['error']}")
    if out:
        say(f"Wrote {', '.join(map(str, out))}.")
    else:
        print(json.dumps(result, indent=1))
