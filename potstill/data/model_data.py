"""Reading new data as a finished model's own was read."""

from collections.abc import Mapping
from typing import Any

from potstill.artifact import Artifact
from potstill.config import DataSettings
from potstill.config.files import validate
from potstill.config.resolve import given
from potstill.data.tables import Table
from potstill.outputs import PathLike


def data_settings(artifact: Artifact, data: PathLike, options: Mapping[str, Any]) -> DataSettings:
    """The settings for reading `data` as the model needs it."""
    model_input = artifact.manifest.spec.input
    fixed = {"source": data, "pad": model_input.pad, "white": model_input.white}
    return validate(DataSettings, given(options) | fixed, "data")


def with_run_columns(settings: DataSettings, artifact: Artifact, table: Table) -> DataSettings:
    """The settings with the group and room columns of the model's run, where the table has those."""
    run = artifact.manifest.recipe["data"]
    inherited = {key: run[key] for key in ("group", "rooms") if run.get(key) and not getattr(settings, key)}
    return settings.model_copy(update={key: column for key, column in inherited.items() if table.find(column)})
