"""Logging a finished run to MLflow, and registering its model."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from potstill.artifact import CARD_FILE, MANIFEST_FILE, Artifact
from potstill.errors import BadInput
from potstill.export.results import RegisterResult
from potstill.locations.registry import PREFIX, mlflow_client
from potstill.outputs import PathLike
from potstill.progress import say
from potstill.run_folder import MODEL, RECIPE, REPORT, SUMMARY
from potstill.store import file_sha256

EXPERIMENT = "potstill"
_MANIFEST_TAG = "potstill_manifest_sha256"
_NAME = re.compile(r"(?P<name>[^/:@]+)(@(?P<alias>(?!v\d+$|latest$)[\w-]+))?", re.IGNORECASE | re.ASCII)


def register(model: PathLike, name: str | None = None, *, experiment: str = EXPERIMENT) -> RegisterResult:
    """Log a model to MLflow with its recipe and results, and with the report of its run if that lies beside it.

    With a `name`, as `NAME` or `NAME@ALIAS`, the model also becomes a version in the registry. If it already is a
    version of that name, only the alias is set. MLflow is where `MLFLOW_TRACKING_URI` says.
    """
    name, alias = _name_and_alias(name)
    artifact = Artifact.open(model)
    tags = {"potstill_model_id": artifact.id, _MANIFEST_TAG: file_sha256(artifact.folder / MANIFEST_FILE)}
    with mlflow_client("log the model") as client:
        same = client.search_model_versions(f"tags.{_MANIFEST_TAG} = '{tags[_MANIFEST_TAG]}'") if name else []
        version = next((version for version in same if version.name == name), None)
        run_id = version.run_id if version else _log_run(client, artifact, experiment, tags)
        if name and not version:
            _create_model_unless_there(client, name)
            source = f"{client.get_run(run_id).info.artifact_uri}/{MODEL}"
            version = client.create_model_version(name, source, run_id, tags)
        if version and alias:
            client.set_registered_model_alias(name, alias, version.version)
    uri = f"{PREFIX}{name}/{version.version}" if version else None
    if uri:
        aliased = f", and now also {PREFIX}{name}@{alias}" if alias else ""
        say(f"Model {artifact.id} is {uri}{aliased}.")
    return {"model_id": artifact.id, "run_id": run_id, "uri": uri}


def check_registering(name: str | None, experiment: str) -> None:
    """Raise now what `register` would raise for a bad name, or for an MLflow that is not there."""
    _name_and_alias(name)
    with mlflow_client("log the run") as client:
        client.get_experiment_by_name(experiment)


def _name_and_alias(text: str | None) -> tuple[str | None, str | None]:
    if text is None:
        return None, None
    if named := _NAME.fullmatch(text.removeprefix(PREFIX)):
        return named["name"], named["alias"]
    raise BadInput(
        f"A model cannot be registered as {text!r}. Write NAME or NAME@ALIAS, as in rooms@champion. A name holds no / "
        "or :, and an alias only letters, digits, - and _. MLflow keeps `latest` and aliases like `v1` for itself."
    )


def _log_run(client: Any, artifact: Artifact, experiment: str, tags: Mapping[str, str]) -> str:
    """Returns the id of the new MLflow run."""
    from mlflow.entities import Metric, Param

    files = {name: artifact.file(name) for name in artifact.manifest.files if artifact.has(name)}
    files |= {name: artifact.folder / name for name in (CARD_FILE, MANIFEST_FILE) if (artifact.folder / name).exists()}
    known = client.get_experiment_by_name(experiment)
    experiment_id = known.experiment_id if known else client.create_experiment(experiment)
    run_id: str = client.create_run(experiment_id, tags=dict(tags)).info.run_id
    status, now = "FAILED", round(1000 * time.time())
    try:
        metrics = [Metric(key, value, now, 0) for key, value in _metrics(artifact).items()]
        params = [Param(key, value) for key, value in dict(_settings(artifact.manifest.recipe)).items()]
        client.log_batch(run_id, metrics, params)
        for path in _run_files(artifact):
            client.log_artifact(run_id, path)
        for name, path in files.items():
            client.log_artifact(run_id, path, Path(MODEL, name).parent.as_posix())
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    say(f"Logged model {artifact.id} to MLflow, as run {run_id} of the experiment {experiment!r}.")
    return run_id


def _create_model_unless_there(client: Any, name: str) -> None:
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _run_files(artifact: Artifact) -> list[Path]:
    """The recipe, summary and report beside the model, if they are those of the run that made it."""
    folder = artifact.folder.parent
    try:
        is_its_run = json.loads((folder / SUMMARY).read_bytes())["model_id"] == artifact.id
    except (OSError, ValueError, LookupError, TypeError):
        return []
    return [folder / name for name in (RECIPE, SUMMARY, REPORT) if is_its_run and (folder / name).is_file()]


def _metrics(artifact: Artifact) -> dict[str, float]:
    """The table of results, by `MODEL/HEAD/METRIC`."""
    metrics = {}
    for row in artifact.manifest.results:
        for head, score in (*row["heads"].items(), *row.get("coverage", {}).items()):
            metrics[_key(row["name"], head, score["metric"])] = score["value"]
        metrics[_key(row["name"], "images_per_second")] = row.get("images_per_second")
    return {key: value for key, value in metrics.items() if value is not None}


def _settings(values: Any, *above: str) -> Iterator[tuple[str, str]]:
    """A recipe's values, by their keys as `--set` takes them."""
    if isinstance(values, list) and values and isinstance(values[0], dict):
        values = dict(enumerate(values))
    if isinstance(values, dict):
        for key, value in values.items():
            yield from _settings(value, *above, str(key))
    else:
        yield _key(".".join(above)), values if isinstance(values, str) else json.dumps(values)


def _key(*parts: str) -> str:
    """MLflow takes only some characters in a key, and nothing that could be read as a way out of a folder."""
    return "/".join(re.sub(r"[^\w. -]+", "_", part).strip(". ") or "_" for part in parts)[:250]
