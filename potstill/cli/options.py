"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from potstill.runtime.backends.table import backend_names

_DATA = "Reading the data"
_RUNNING = "Running the model"

BACKEND_CHOICES = f"The runtime to use: {', '.join(backend_names()[:-1])} or {backend_names()[-1]}."

Model = Annotated[
    str,
    Argument(help="The path or URL of a model folder, or models:/NAME@ALIAS in MLflow's registry.", show_default=False),
]
ModelOrFile = Annotated[str, Argument(help="A model folder, or any ONNX file.", show_default=False)]
Baseline = Annotated[str | None, Option(help="The model to compare with.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Images = Annotated[Path | None, Option(help="A folder of photos. With it, reading and decoding files is timed too.")]

Preset = Annotated[
    str | None,
    Option(
        help="The set of default settings: fast, balanced or best. The default is balanced with a GPU, and fast "
        "without one."
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe key, as in student.epochs=5. Repeatable."),
]

Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        help="The column that holds the labels, or NAME=A,B,C for one 0/1 column per class. Add :single, "
        ":multi or :words to say how many classes a cell holds. Repeat it for several heads.",
        rich_help_panel=_DATA,
    ),
]
Group = Annotated[
    str | None,
    Option(
        help="Keep rows that have the same value in this column, such as a listing id, in the same split.",
        rich_help_panel=_DATA,
    ),
]
Root = Annotated[str | None, Option(help="The folder that the table's paths start from.", rich_help_panel=_DATA)]
Empty = Annotated[
    str | None,
    Option(
        help="What an empty multi-label cell means: none (no class applies) or unknown (not labelled).",
        rich_help_panel=_DATA,
    ),
]
Rooms = Annotated[
    str | None, Option(help="The column that says which room a photo shows, for tours.", rich_help_panel=_DATA)
]
SkipMissing = Annotated[
    bool,
    Option(
        "--skip-missing", help="Leave out rows whose image does not exist, instead of stopping.", rich_help_panel=_DATA
    ),
]

Backend = Annotated[str | None, Option(help=BACKEND_CHOICES, rich_help_panel=_RUNNING)]
Precision = Annotated[
    str | None, Option(help="Which of the model's files to run: fp32, fp16 or int8.", rich_help_panel=_RUNNING)
]
Device = Annotated[
    str | None,
    Option(
        help="Where to compute: cpu, cuda or cuda:N. The default is a GPU, if there is one.", rich_help_panel=_RUNNING
    ),
]
Threads = Annotated[
    int | None, Option(help="The number of CPU threads. The default is one per core.", rich_help_panel=_RUNNING)
]


def data_options(
    labels: list[str] | None, group: str | None, root: str | None, empty: str | None, skip_missing: bool
) -> dict[str, Any]:
    """The options for reading the data, as keyword arguments."""
    return {"labels": labels, "group": group, "root": root, "empty": empty, "skip_missing": skip_missing}


def running_options(backend: Any, precision: Any, device: str | None, threads: int | None) -> dict[str, Any]:
    """The options for running the model, as keyword arguments."""
    return {"backend": backend, "precision": precision, "device": device, "threads": threads}
