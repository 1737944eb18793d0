"""`potstill sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.progress import say


def sweep(
    recipe: Annotated[Path, Argument(help="A recipe with ranges under `sweep.search`.", show_default=False)],
    out: Annotated[Path | None, Option(help="The sweep's folder. By default runs/NAME-sweep.")] = None,
    trials: Annotated[
        int | None, Option(help="The total number of trials, including those that an earlier call finished.")
    ] = None,
    overrides: shared.Overrides = None,
    device: shared.Device = None,
) -> None:
    """Search a recipe's settings on validation data, and write the best recipe."""
    from potstill.report.tables import Table

    result = potstill.sweep(recipe, out, trials=trials, overrides=overrides or (), device=device)
    rows = [
        [
            str(row["trial"]),
            *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row["values"].values()),
            "" if row["val_loss"] is None else f"{row['val_loss']:.4f}",
            "best" if row is result["best"] else row["state"],
        ]
        for row in result["trials"]
    ]
    Table("Trials", ["trial", *result["best"]["values"], "validation loss", ""], rows).show()
    say(f"Next: potstill run {result['recipe']}")
