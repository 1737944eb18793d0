"""`potstill.audit`: gathers the doubtful labels, copies and unreadable files, and writes them out."""

from collections import Counter
from typing import Any

from potstill.config.resolve import Overrides, likely_recipe, recipe_options
from potstill.data.catalog import check_classes, read_catalog
from potstill.data.labels import read_source
from potstill.data.stored_frames import Frame, stored
from potstill.labelling.editable import read_editable
from potstill.labelling.findings import Findings
from potstill.labelling.results import AuditResult, SuspectRow
from potstill.labelling.review import write_review
from potstill.locations import locate
from potstill.outputs import PathLike
from potstill.run_folder import RunFolder
from potstill.runtime.writing import write_csv
from potstill.store import Store
from potstill.training.recipes import training_recipe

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
    """Find doubtful labels, copies, leaks and unreadable files. Writes a table of them, and a page to correct them on.

    `data` may be a recipe, whose teachers then judge. `options` are the data keys that `run` takes.
    """
    data = stored(data, options)
    options = recipe_options(options, device)
    folder = RunFolder.choose(out, "audit", locate(data))
    store = Store()
    for name in (SUSPECTS, PAGE):
        folder.output(name).check()
    recipe = likely_recipe(data, preset, options, overrides)
    settings = recipe.data.model_copy(update={"skip_missing": True})
    source = read_source(settings)
    catalog, _, unreadable = read_catalog(settings, store, rules=recipe.heads, pad=settings.pad, table=source)
    check_classes(catalog, settings.source)
    editable = read_editable(source, recipe.data, recipe.heads)
    recipe = training_recipe(data, preset, options, overrides)
    # Imported only now, so that faulty data is reported without waiting for PyTorch.
    from potstill.labelling.copies import find_copies
    from potstill.labelling.judges import untuned_teachers
    from potstill.labelling.suspects import find_suspects
    from potstill.models.devices import using_torch

    catalog = catalog.in_content_order()
    with using_torch():
        teachers, context = untuned_teachers(recipe, catalog.heads, store)
        suspects = [*find_suspects(catalog, teachers, context), *find_copies(catalog)]
    findings = Findings(catalog, editable, suspects, unreadable)
    rows = findings.rows()
    result = AuditResult(
        out=str(folder.path),
        images=len(catalog) + len(unreadable),
        notes=catalog.notes,
        counts=dict(Counter(row["kind"] for row in rows)),
        suspects=rows,
    )
    notes = [f"{len(rows):,} findings among the {result['images']:,} images of {settings.source}.", *catalog.notes]
    with folder.claimed(), folder.output(SUSPECTS).replacing() as table, folder.output(PAGE).replacing() as page:
        write_csv(table, COLUMNS, (dict(row) for row in rows))
        write_review(
            page, "Label audit", notes, findings.doubts(), editable, editable.table.paths, catalog.photos.white
        )
    return result
