"""`potstill.audit`: gathers the doubtful labels, copies and unreadable files, and writes them out."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from potstill.config.resolve import Overrides, likely_recipe, recipe_options
from potstill.data.catalog import check_classes, read_catalog
from potstill.data.stored_frames import Frame, stored
from potstill.labelling.results import AuditResult, SuspectRow
from potstill.locations import Location, locate
from potstill.outputs import PathLike
from potstill.report.galleries import KINDS, write_audit
from potstill.run_folder import RunFolder
from potstill.runtime.writing import write_csv
from potstill.store import Store
from potstill.training.recipes import training_recipe

if TYPE_CHECKING:
    from potstill.labelling.suspects import Suspect

SUSPECTS = "suspects.csv"
PAGE = "audit.html"
COLUMNS = tuple(SuspectRow.__annotations__)


def audit(
    data: PathLike | Frame,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    **options: Any,
) -> AuditResult:
    """Find doubtful labels, copies, leaks and unreadable files. Writes a table and a page, and changes no image.

    `data` may be a recipe, whose teachers then judge. `options` are the data keys that `run` takes.
    """
    data = stored(data, options)
    source = locate(data)
    options = recipe_options(options, device)
    folder = RunFolder.choose(out, "audit", source)
    store = Store()
    for name in (SUSPECTS, PAGE):
        folder.output(name).check()
    recipe = likely_recipe(data, preset, options, overrides)
    settings = recipe.data.model_copy(update={"skip_missing": True})
    catalog, _, unreadable = read_catalog(settings, store, rules=recipe.heads, pad=settings.pad)
    check_classes(catalog, settings.source)
    recipe = training_recipe(data, preset, options, overrides)
    # Imported only now, so that faulty data is reported without waiting for PyTorch.
    from potstill.labelling.copies import find_copies
    from potstill.labelling.judges import untuned_teachers
    from potstill.labelling.suspects import find_suspects
    from potstill.models.devices import using_torch

    catalog = catalog.in_content_order()
    paths = catalog.photos.paths
    with using_torch():
        teachers, context = untuned_teachers(recipe, catalog.heads, store)
        suspects = [*find_suspects(catalog, teachers, context), *find_copies(catalog)]
    rows = [_suspect_row(suspect, paths) for suspect in suspects]
    rows += [_unreadable_row(path, cause) for path, cause in unreadable]
    # Copies all score 1, and sorting them by their first file keeps each set together.
    rows.sort(key=lambda row: (list(KINDS).index(row["kind"]), -row["score"], min(row["path"], row["related"])))
    result = AuditResult(
        out=str(folder.path),
        images=len(catalog) + len(unreadable),
        notes=catalog.notes,
        counts=dict(Counter(row["kind"] for row in rows)),
        suspects=rows,
    )
    with folder.claimed(), folder.output(SUSPECTS).replacing() as table, folder.output(PAGE).replacing() as page:
        write_csv(table, COLUMNS, (dict(row) for row in rows))
        write_audit(page, result, catalog.photos.white, {str(path): path for path in paths})
    return result


def _suspect_row(suspect: "Suspect", paths: Sequence[Location]) -> SuspectRow:
    return SuspectRow(
        path=str(paths[suspect.row]),
        kind=suspect.kind,
        label=suspect.label,
        suggestion=suspect.suggestion,
        score=suspect.score,
        head=suspect.head,
        detail=suspect.detail,
        related="" if suspect.related is None else str(paths[suspect.related]),
    )


def _unreadable_row(path: Location, cause: str) -> SuspectRow:
    return SuspectRow(
        path=str(path), kind="unreadable", label="", suggestion="", score=1.0, head="", detail=cause, related=""
    )
