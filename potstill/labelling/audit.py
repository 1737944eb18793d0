"""`potstill.audit`."""

from collections import Counter
from pathlib import Path
from typing import Any

from potstill.config.resolve import Overrides
from potstill.data.catalog import check_classes, read_catalog
from potstill.outputs import PathLike
from potstill.report.galleries import KINDS, write_audit
from potstill.run_folder import RunFolder
from potstill.runtime.writing import write_csv
from potstill.store import Store
from potstill.training.recipes import likely_recipe, recipe_options, training_recipe

SUSPECTS, PAGE = "suspects.csv", "audit.html"
COLUMNS = ("path", "kind", "label", "suggestion", "score", "head", "detail", "related")


def audit(
    data: PathLike,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Find doubtful labels, copies, leaks and unreadable files. Writes a table and a page, and changes no image.

    `data` may be a recipe, whose teachers then judge. `options` are the data keys that `run` takes.
    """
    source, options = Path(data), recipe_options(options, device)
    folder, store = RunFolder.choose(out, "audit", source), Store()
    for name in (SUSPECTS, PAGE):
        folder.output(name).check()
    recipe = likely_recipe(source, preset, options, overrides)
    settings = recipe.data.model_copy(update={"skip_missing": True})
    catalog, _, unreadable = read_catalog(settings, store, rules=recipe.heads, pad=settings.pad)
    check_classes(catalog, settings.source)
    recipe = training_recipe(source, preset, options, overrides)
    from potstill.labelling.copies import find_copies
    from potstill.labelling.judges import untuned_teachers
    from potstill.labelling.suspects import find_suspects
    from potstill.models.devices import explaining_lack_of_memory

    catalog = catalog.in_content_order()
    paths = catalog.photos.paths
    with explaining_lack_of_memory():
        found = [*find_suspects(catalog, *untuned_teachers(recipe, catalog.heads, store)), *find_copies(catalog)]
    rows: list[dict[str, Any]] = [
        vars(own) | {"path": str(paths[own.row]), "related": "" if own.related is None else str(paths[own.related])}
        for own in found
    ]
    rows += [{"path": str(path), "kind": "unreadable", "score": 1.0, "detail": cause} for path, cause in unreadable]
    rows = [{column: row.get(column, "") for column in COLUMNS} for row in rows]
    # Copies all score 1, and sorting them by their first file keeps each set together.
    rows.sort(key=lambda row: (list(KINDS).index(row["kind"]), -row["score"], min(row["path"], row["related"])))
    result = {"out": str(folder.path), "images": len(catalog) + len(unreadable), "notes": catalog.notes}
    result |= {"counts": dict(Counter(row["kind"] for row in rows)), "suspects": rows}
    with folder.claimed(), folder.output(SUSPECTS).replacing() as table, folder.output(PAGE).replacing() as page:
        write_csv(table, COLUMNS, rows)
        write_audit(page, result, catalog.photos.white)
    return result
