"""Models in MLflow's registry, named `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from potstill.errors import BadInput, CannotMeasure, PotstillError, first_line, require_extra
from potstill.host import quiet_loggers
from potstill.locations.secrets import without_secrets
from potstill.progress import say
from potstill.store import Store, make_key

PREFIX = "models:/"
_NAME = re.compile(r"(?P<name>[^/@]+)(@(?P<alias>[^/@]+)|/(?P<version>\d+))")
_REFUSALS = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "UNAUTHENTICATED")


@contextmanager
def mlflow_client(task: str) -> Iterator[Any]:
    """Yield a client of the user's MLflow. A failure becomes an error that names the `task`, such as "log the run"."""
    require_extra("mlflow", "mlflow")
    import mlflow

    # MLflow would otherwise start an empty database in the working folder.
    if not mlflow.is_tracking_uri_set():
        raise BadInput(f"To {task}, set MLFLOW_TRACKING_URI to your MLflow server or database.")
    try:
        with quiet_loggers("mlflow", "alembic"):
            yield mlflow.MlflowClient()
    except PotstillError:
        raise
    except Exception as error:  # Each kind of database and file store lets its own library's errors through.
        cause = re.sub(r"\w+://\S+", lambda url: without_secrets(url[0]), first_line(error)).rstrip(".")
        kind = BadInput if getattr(error, "error_code", None) in _REFUSALS else CannotMeasure
        raise kind(f"MLflow cannot {task}: {cause}. Check the name, MLFLOW_TRACKING_URI and your access.") from None


def registered_copy(uri: str) -> Path:
    """The store's copy of a registered version. An alias is looked up each time, and a version is fetched once."""
    named = _NAME.fullmatch(uri.removeprefix(PREFIX))
    if not named:
        raise BadInput(f"{uri} names no version. Write models:/NAME@ALIAS or models:/NAME/NUMBER.")
    with mlflow_client(f"fetch {uri}") as client:
        from mlflow.artifacts import download_artifacts

        if named["alias"]:
            version = client.get_model_version_by_alias(named["name"], named["alias"])
            say(f"{uri} is version {version.version}.")
        else:
            version = client.get_model_version(named["name"], named["version"])

        def download(folder: Path) -> None:
            download_artifacts(f"{PREFIX}{version.name}/{version.version}", dst_path=os.fspath(folder))

        key = make_key(PREFIX, version.name, str(version.version), version.source, version.creation_timestamp)
        return Store.shared_or_temporary().entry("copies", key, download)
