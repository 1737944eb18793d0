"""Lightning's loggers for a run's training curves."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from pytorch_lightning import loggers
from pytorch_lightning.loggers import Logger

from potstill.errors import require_extra

_MODULES = {"tensorboard": "tensorboardX", "mlflow": "mlflow", "wandb": "wandb"}


def make_loggers(kinds: Sequence[str], folder: Path) -> Callable[[str], list[Logger]]:
    """A function from a model's name to its loggers."""
    for kind in set(kinds) & _MODULES.keys():
        require_extra(kind, _MODULES[kind])

    def for_model(name: str) -> list[Logger]:
        folder_name = quote(name, safe=" ,")
        database = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / 'mlflow.db'}"
        makers: dict[str, Callable[[], Logger]] = {
            "csv": lambda: loggers.CSVLogger(folder / "csv", folder_name),
            "tensorboard": lambda: loggers.TensorBoardLogger(
                folder / "tensorboard", folder_name, default_hp_metric=False
            ),
            "mlflow": lambda: loggers.MLFlowLogger("potstill", name, database, artifact_location=str(folder)),
            "wandb": lambda: loggers.WandbLogger(name, folder, project="potstill", prefix=folder_name),
        }
        if kinds:
            folder.mkdir(parents=True, exist_ok=True)
        return [makers[kind]() for kind in kinds]

    return for_model
