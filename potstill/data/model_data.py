"""Reading new data as a finished model's own was read."""

from collections.abc import Mapping
from typing import Any

from potstill.artifact import Artifact
from potstill.config import DataSettings
from potstill.config.files import validate
from potstill.config.resolve import given
from potstill.data.tables import read_table
from potstill.outputs import PathLike


def data_settings(artifact: Artifact, data: PathLike, options: Mapping[str, Any]) -> DataSettings:
    """The settings for reading `data` as the model needs it.

    The group and room columns of the model's run apply again if the table has them.
    """
    model_input = artifact.manifest.spec.input
    fixed = {"source": data, "pad": model_input.pad, "white": model_input.white}
    settings = validate(DataSettings, given(options) | fixed, "data")
    run = artifact.manifest.recipe["data"]
    inherited = {key: run[key] for key in ("group", "rooms") if run.get(key) and not getattr(settings, key)}
    if inherited:
        table = read_table(settings.source, settings.root)
        return settings.model_copy(update={key: column for key, column in inherited.items() if table.find(column)})
    return settings
