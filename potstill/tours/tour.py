"""`potstill.tour`: reads the listings, runs the model on their photos, and writes the tours."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from potstill.data.images import find_images
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.locations import Location, locate
from potstill.outputs import Output, PathLike
from potstill.progress import progress, say
from potstill.runtime.loading import load
from potstill.runtime.writing import write_csv
from potstill.spec import name_key
from potstill.tours.grouping import MIN_CONFIDENCE, RoomGrouper, check_size
from potstill.tours.report import write_tours
from potstill.tours.results import ListingTour, TourResult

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
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> TourResult:
    """Group photos into rooms: those of a folder, or of each listing in a table.

    `out` takes files that end in .json, .csv or .html. `counts` gives the known number of rooms of some types, and
    `other` names classes that are no room. `head` is the head of room types: by default `room`, or else the first.
    Photos whose type is less sure than `min_confidence` go to `Unassigned`. `group` is the table's column of listings,
    and `root` the folder that its paths start from. The last four options are as for `load`.
    """
    files = [Path(path) for path in (out if isinstance(out, Sequence) and not isinstance(out, str) else [out])]
    source = locate(photos)
    for path in files:
        if path.suffix.lower() not in _FORMATS:
            raise BadInput(f"--out {path} has no known format. End it with .json, .csv or .html.")
        if isinstance(source, Path) and source.exists() and path.exists() and path.samefile(source):
            raise BadInput(f"--out {path} is the table that is being read. Give another file.")
        Output(path, "tour").check()
    listings = _listings(source, group, locate(root) if root else None)
    check_size(max(map(len, listings.values())))
    predictor = load(model, backend=backend, precision=precision, device=device, threads=threads)
    grouper = RoomGrouper.of(predictor.spec, head, other, counts, min_confidence)
    say(f"Using {predictor.runner.setup}")
    rows = predictor.stream((path for paths in listings.values() for path in paths), embeddings=True)
    tours: list[ListingTour] = []
    with progress("Touring", sum(map(len, listings.values()))) as advance:
        for name, paths in listings.items():
            tours.append({"listing": name, **grouper.tour(list(islice(rows, len(paths))))})
            advance(len(paths))
    result = TourResult(listings=tours)
    for path in files:
        with Output(path, "tour").replacing() as partial:
            _write(partial, path.suffix.lower(), result, listings.values(), predictor.spec.input.white)
    return result


def _listings(source: Location, group: str | None, root: Location | None) -> dict[str | None, list[Location]]:
    """The photos of each listing. A folder, or a table without a column of listings, is one listing named None."""
    if source.is_dir():
        if paths := list(find_images(source)):
            return {None: paths}
        raise BadInput(f"{source} holds no images. Check the path.")
    table = read_table(source, root)
    column = table.require(group) if group else table.find(_LISTING_COLUMN)
    listings: dict[str | None, list[Location]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for row, path in enumerate(table.paths):
        if (isinstance(path, Path) and path.is_dir()) or (column and not table.columns[column][row]):
            raise BadInput(f"{table.where(row)} needs one image and its listing. Correct or delete the row.")
        name = None
        if column:
            cell = table.columns[column][row]
            name = spellings.setdefault(name_key(cell), cell)
        listings[name].append(path)
    return listings


def _write(
    path: Path, suffix: str, result: TourResult, photos: Iterable[Sequence[Location]], white: float | None
) -> None:
    tours = result["listings"]
    if suffix == ".html":
        write_tours(path, tours, photos, white)
    elif suffix == ".csv":
        rows = [{**photo, "listing": listing["listing"]} for listing in tours for photo in listing["photos"]]
        columns = list(rows[0])
        if not tours[0]["listing"]:
            columns.remove("listing")
        write_csv(path, columns, rows)
    else:
        path.write_text(json.dumps(result, indent=1))
