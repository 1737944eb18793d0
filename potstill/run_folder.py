"""The folder that a run, an audit or a sweep writes to: its name, its lock, and its scratch space."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from potstill.config.resolve import is_recipe
from potstill.errors import BadInput
from potstill.locations import Location, is_url
from potstill.outputs import HIDDEN_FOLDER, Output, PathLike, require_local
from potstill.store import locked

MODEL = "model"
PREVIOUS = "previous"
HISTORY = "history"
TEACHERS = "teachers"
LOGS = "logs"
REPORT = "report.html"
SUMMARY = "summary.json"
RECIPE = "recipe.yaml"
BEST = "best.yaml"
TRIALS = "trials.csv"
JOURNAL = "journal.log"

_DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    """Where `command` writes what it makes of `source`, which is data or a recipe."""

    path: Path
    command: str
    source: Location

    @classmethod
    def choose(cls, out: PathLike | None, command: str, source: Location) -> "RunFolder":
        """The folder `out`, or else one below `runs/` that no other source has taken."""
        if out:
            require_local(Path(out), "--out")
            if Path(out).exists() and not Path(out).is_dir():
                raise BadInput(f"{out} is a file. Give --out a folder.")
            return cls(Path(out), command, source)
        suffix = "" if command == "run" else f"-{command}"
        folders = (
            cls(_DEFAULT_PARENT / f"{name}{suffix}", command, source)
            for name in map(plain_name, _default_names(source))
        )
        return next(folder for folder in folders if folder._is_free())

    def output(self, name: str) -> Output:
        """One of the command's files in this folder."""
        return Output(self.path / name, self.command)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out, and note whose folder this is."""
        with locked(self.path / HIDDEN_FOLDER / "run"):
            if not self._holds_source():
                self._source_file.write_bytes(os.fsencode(self._source_name))
            yield

    def staging(self, name: str) -> Path:
        """An empty hidden folder on the same file system, from which finished files can be renamed into place."""
        folder = self.path / HIDDEN_FOLDER / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    @property
    def _source_file(self) -> Path:
        """The file that names this folder's source. The path in it is relative, so that a project can move."""
        return self.path / HIDDEN_FOLDER / f"{self.command}-source"

    @property
    def _source_name(self) -> str:
        """A URL without its credentials, or a path from this folder."""
        source = str(self.source.resolve())
        return source if is_url(source) else os.path.relpath(source, self.path.resolve())

    def _holds_source(self) -> bool:
        """Whether the source is the resolved recipe that an earlier run wrote to this folder."""
        return self.source.resolve() == (self.path / RECIPE).resolve()

    def _is_free(self) -> bool:
        if not self._source_file.is_file():
            return not self.path.is_file()
        earlier = os.fsdecode(self._source_file.read_bytes())
        if not is_url(earlier):
            earlier = str((self.path / earlier).resolve())
        return self._holds_source() or earlier == str(self.source.resolve())


def plain_name(name: str) -> str:
    """Without an archive's ending, and without the marks of a URL or a pattern."""
    name = re.sub(r"\.(zip|tgz|tar(\.\w+)?)(?=-|$)|\w+://|\*|\{.*\}", "", name)
    return re.sub(r"[:/\\]", "-", name) if name.strip(".") else "data"


def _default_names(source: Location) -> Iterator[str]:
    """Ever more specific names, such as `photos`, `photos-rooms` and `photos-rooms-2`."""
    folder = (source if source.is_dir() else source.parent).resolve()
    if source.is_dir() or source.name == RECIPE:
        yield folder.name
        full_name = f"{folder.parent.name}-{folder.name}"
    else:
        yield source.stem if is_recipe(source) else folder.name
        full_name = f"{folder.name}-{source.stem}"
    yield full_name
    yield from (f"{full_name}-{number}" for number in count(2))
