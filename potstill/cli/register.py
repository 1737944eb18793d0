"""`potstill register`."""

from typing import Annotated

from typer import Argument, Option

import potstill
from potstill.cli import options as shared


def register(
    model: shared.Model,
    name: Annotated[
        str | None,
        Argument(
            help="The name to register it under, as NAME or NAME@ALIAS. Without a name, the model is only logged.",
            show_default=False,
        ),
    ] = None,
    experiment: Annotated[str, Option(help="The MLflow experiment to log to.")] = "potstill",
) -> None:
    """Log a model to MLflow, register it, or give a registered one an alias."""
    if uri := potstill.register(model, name, experiment=experiment)["uri"]:
        print(uri)
