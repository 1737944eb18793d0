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
    photos: Annotated[
        str,
        Argument(
            metavar="DIR",
            help="A folder with one listing's photos, or a table of several listings.",
            show_default=False,
        ),
    ],
    out: Annotated[
        list[Path] | None, Option(help="A .json, .csv or .html file to write. Repeatable. By default, JSON is printed.")
    ] = None,
    count: Annotated[
        list[str] | None,
        Option(metavar="TYPE=N", help="How many rooms of a type the listing has, as in bedroom=3. Repeatable."),
    ] = None,
    other: Annotated[
        list[str] | None, Option(help="A class that is not a room, such as a floor plan. Repeatable.")
    ] = None,
    head: Annotated[
        str | None, Option(help="The head that predicts the room type. The default is `room`, or else the first head.")
    ] = None,
    min_confidence: Annotated[float, Option(help="Photos with a lower confidence go into the group Unassigned.")] = 0.5,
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
