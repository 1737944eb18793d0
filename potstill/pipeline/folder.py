"""The folder that a run writes to. What it did not make is never overwritten, and a model is replaced only whole."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from potstill.artifact import Artifact
from potstill.errors import BadInput, some
from potstill.store import locked, replacing

MODEL, PREVIOUS, REPORT, SUMMARY, RECIPE = "model", "previous", "report.html", "summary.json", "recipe.yaml"
RUN_FILES = (MODEL, PREVIOUS, REPORT, SUMMARY, RECIPE)
BEST, TRIALS, JOURNAL = "best.yaml", "trials.csv", "journal.log"
TEACHERS, LOGS = "teachers", "logs"

_OWN = ".potstill"
"""Marks the folder as a run's, and holds its lock and the model being assembled."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def check(self, names: Sequence[str]) -> None:
        """`names` are what the command will write."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file. Give --out a folder.")
        taken = [name for name in names if (self.path / name).exists()]
        if taken and not (self.path / _OWN).is_dir():
            raise BadInput(f"{self.path} holds {some(taken)}, which no potstill run made. Give --out another folder.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path / _OWN / "run"):
            yield

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as partial:
            partial.write_text(text, "utf-8")

    def staging(self, name: str) -> Path:
        folder = self.path / _OWN / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def publish(self, staged: Artifact) -> None:
        model, previous, dropped = self.path / MODEL, self.path / PREVIOUS, self.path / _OWN / "dropped"
        shutil.rmtree(dropped, ignore_errors=True)
        if model.exists():
            # Repeating a run must not push out the last model that was really different.
            if previous.exists() and _same_files(model, staged):
                model.rename(dropped)
            else:
                with suppress(FileNotFoundError):
                    previous.rename(dropped)
                model.rename(previous)
        staged.folder.rename(model)
        shutil.rmtree(dropped, ignore_errors=True)


def _same_files(model: Path, staged: Artifact) -> bool:
    try:
        return Artifact.open(model).manifest.files == staged.manifest.files
    except BadInput:
        return False
