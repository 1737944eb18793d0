"""`potstill label`."""

import shlex
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.errors import BadInput
from potstill.progress import say

_ROWS_SHOWN = 10


def label(
    folder: Annotated[str, Argument(metavar="DIR", help="A folder of photos, by path or URL.", show_default=False)],
    classes: Annotated[str, Option(metavar="A,B,...", help="The class names.", show_default=False)],
    out: Annotated[Path | None, Option(help="The table to write. By default DIR-labels.csv.")] = None,
    describe: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=TEXT", help="Describe what a class looks like, if its name does not say enough. Repeatable."
        ),
    ] = None,
    column: Annotated[str, Option(help="The label column's name.")] = "label",
    refine: Annotated[bool, Option(help="Improve the zero-shot labels by self-training.")] = True,
    url: Annotated[
        str | None, Option(help="Have a model at this OpenAI-compatible API label the photos, instead of a local one.")
    ] = None,
    model: Annotated[str | None, Option(help="The vision-language model at that URL.")] = None,
    preset: shared.Preset = None,
    overrides: shared.Overrides = None,
    device: shared.Device = None,
) -> None:
    """Label photos from the class names alone, and write a table that `run` can train on."""
    from potstill.report.tables import Table, percent

    descriptions = defaultdict(list)
    for text in describe or ():
        name, _, words = text.partition("=")
        if not words.strip():
            raise BadInput(f'--describe {text} has no text. Write CLASS=TEXT, as in "frontal=house exterior".')
        descriptions[name].append(words.strip())
    options: dict[str, Any] = {"column": column, "refine": refine, "url": url, "model": model}
    options |= {"preset": preset, "device": device}
    result = potstill.label(folder, classes, out, descriptions=descriptions, overrides=overrides or (), **options)
    counts = Counter(row[column] for row in result["rows"]).most_common()
    Table("Model-made labels.", ["class", "images"], [[name, f"{count:,}"] for name, count in counts]).show()
    if rows := [[row["path"], row[column], percent(row[f"{column}_confidence"])] for row in result["review"]]:
        title = f"The least certain rows. The table's `review` column ranks {len(rows):,}."
        Table(title, ["path", column, "confidence %"], rows[:_ROWS_SHOWN]).show()
    say(f"Wrote {result['out']}. To check its least certain rows, open {result['page']} in a browser.")
    say(f"Next: potstill run {shlex.quote(result['out'])}")
