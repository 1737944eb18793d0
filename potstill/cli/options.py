"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from potstill.runtime.backends.table import backend_names

_DATA = "Reading the data"
_RUNNING = "Running the model"

BACKEND_CHOICES = f"{', '.join(backend_names()[:-1])} or {backend_names()[-1]}."

Model = Annotated[str, Argument(help="A model folder by path or URL, or models:/NAME@ALIAS.", show_default=False)]
ModelOrFile = Annotated[str, Argument(help="A model folder, or any ONNX file.", show_default=False)]
Baseline = Annotated[str | None, Option(help="The model to compare with.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Images = Annotated[Path | None, Option(help="A folder of photos, to time the path from files as well.")]

Preset = Annotated[str | None, Option(help="fast (default without a GPU), balanced (with one) or best.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key. Repeatable.")]

Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        help="A head: COLUMN, or NAME=A,B,C for 0/1 columns. May end in :single, :multi or :words. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
Group = Annotated[str | None, Option(help="A column whose equal values stay in one split.", rich_help_panel=_DATA)]
Root = Annotated[str | None, Option(help="The folder that the table's paths start from.", rich_help_panel=_DATA)]
Empty = Annotated[str | None, Option(help="An empty multi-label cell means: none or unknown.", rich_help_panel=_DATA)]
Rooms = Annotated[str | None, Option(help="A column of room ids, for tours.", rich_help_panel=_DATA)]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Leave out rows without a file.", rich_help_panel=_DATA)]

Backend = Annotated[str | None, Option(help=BACKEND_CHOICES, rich_help_panel=_RUNNING)]
Precision = Annotated[str | None, Option(help="fp32, fp16 or int8.", rich_help_panel=_RUNNING)]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", rich_help_panel=_RUNNING)]
Threads = Annotated[int | None, Option(help="CPU threads. By default one per core.", rich_help_panel=_RUNNING)]


def data_options(
    labels: list[str] | None, group: str | None, root: str | None, empty: str | None, skip_missing: bool
) -> dict[str, Any]:
    """The options for reading the data, as keyword arguments."""
    return {"labels": labels, "group": group, "root": root, "empty": empty, "skip_missing": skip_missing}


def running_options(backend: Any, precision: Any, device: str | None, threads: int | None) -> dict[str, Any]:
    """The options for running the model, as keyword arguments."""
    return {"backend": backend, "precision": precision, "device": device, "threads": threads}
