"""`potstill.tour`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from potstill.data.images import find_images
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.outputs import Output, PathLike
from potstill.progress import progress, say
from potstill.report.galleries import write_tours
from potstill.runtime.loading import load
from potstill.runtime.writing import write_csv
from potstill.spec import name_key
from potstill.tours.grouping import MIN_CONFIDENCE, RoomGrouper, check_size

_LISTING_COLUMN = "listing"
_FORMATS = (".json", ".csv", ".html")


def tour(
    model: PathLike,
    photos: PathLike,
    out: PathLike | Sequence[PathLike] = (),
    *,
    counts: Mapping[str, int] | None = None,
    other: Sequence[str] = (),
    head: str | None = None,
    min_confidence: float = MIN_CONFIDENCE,
    group: str | None = None,
    root: PathLike | None = None,
    **running: Any,
) -> dict[str, Any]:
    """Group photos into rooms: those of a folder, or of each listing in a table. `running` is as for `load`.

    `out` takes files that end in .json, .csv or .html.
    """
    files = [Path(path) for path in (out if isinstance(out, Sequence) and not isinstance(out, str) else [out])]
    for path in files:
        if path.suffix.lower() not in _FORMATS:
            raise BadInput(f"--out {path} has no known format. End it with .json, .csv or .html.")
        if path.exists() and path.samefile(photos):
            raise BadInput(f"--out {path} is the table that is being read. Give another file.")
        Output(path, "tour").check()
    listings = _listings(Path(photos), group, Path(root) if root else None)
    check_size(max(map(len, listings.values())))
    predictor = load(model, **running)
    guide = RoomGrouper.of(predictor.spec, head, other, counts, min_confidence)
    say(f"Using {predictor.runner.setup}")
    rows, tours = predictor.stream((path for paths in listings.values() for path in paths), embeddings=True), []
    with progress("Touring", sum(map(len, listings.values()))) as advance:
        for name, paths in listings.items():
            tours.append({"listing": name} | guide.tour(list(islice(rows, len(paths)))))
            advance(len(paths))
    result = {"listings": tours}
    for path in files:
        with Output(path, "tour").replacing() as partial:
            _write(partial, path.suffix.lower(), result, predictor.spec.input.white)
    return result


def _listings(source: Path, group: str | None, root: Path | None) -> dict[str | None, list[Path]]:
    if source.is_dir():
        if paths := list(find_images(source)):
            return {None: paths}
        raise BadInput(f"{source} holds no images. Check the path.")
    table = read_table(source, root)
    column = table.require(group) if group else table.find(_LISTING_COLUMN)
    listings: dict[str | None, list[Path]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for row, path in enumerate(table.paths):
        if path.is_dir() or (column and not table.columns[column][row]):
            raise BadInput(f"{table.where(row)} needs one image and its listing. Correct or delete the row.")
        cell = table.columns[column][row] if column else None
        listings[cell and spellings.setdefault(name_key(cell), cell)].append(path)
    return listings


def _write(path: Path, suffix: str, result: dict[str, Any], white: float | None) -> None:
    tours = result["listings"]
    if suffix == ".html":
        write_tours(path, tours, white)
    elif suffix == ".csv":
        rows = [photo | {"listing": own["listing"]} for own in tours for photo in own["photos"]]
        write_csv(path, [name for name in rows[0] if name != "listing" or rows[0]["listing"]], rows)
    else:
        path.write_text(json.dumps(result, indent=1))
