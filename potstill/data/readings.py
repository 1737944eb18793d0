"""Data that can be read in several ways, and the command for each."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from potstill.errors import BadInput
from potstill.locations.secrets import without_secrets

_MOST_SHOWN = 8


@dataclass(frozen=True)
class Reading:
    """One way to read the data, and what a command must say to get it."""

    meaning: str
    labels: Sequence[str] = ()
    root: str | None = None
    source: str | None = None


class AmbiguousData(BadInput):
    """The data has several plausible readings. The message ends with a command for each."""

    def __init__(self, question: str, source: object, readings: Sequence[Reading]) -> None:
        super().__init__(question)
        self.question = question
        self.readings = readings
        self._source = str(source)
        self._command = ["potstill", "run", self._source]

    def __reduce__(self) -> tuple[type[BadInput], tuple[str]]:
        return BadInput, (str(self),)

    def __str__(self) -> str:
        lines = [self.question]
        for reading in self.readings[:_MOST_SHOWN]:
            lines += [
                f"  # {' '.join(reading.meaning.split())}",
                f"  {shlex.join(map(_shown, self._command_for(reading)))}",
            ]
        return "\n".join(lines)

    def offer_for(self, command: Sequence[str]) -> None:
        """Give each reading as a change to this command, if it names the data."""
        if any(map(self._is_source, command[2:])):
            self._command = list(command)

    def _is_source(self, word: str) -> bool:
        return os.path.realpath(_shown(word)) == os.path.realpath(self._source)

    def _command_for(self, reading: Reading) -> list[str]:
        words = list(self._command)
        if reading.source:
            words[next(at for at in range(2, len(words)) if self._is_source(words[at]))] = reading.source
        for option, values in (("--root", [reading.root] if reading.root else []), ("--label", reading.labels)):
            if values:
                words = _without(option, words) + [word for value in values for word in (option, value)]
        return words


def _shown(word: str) -> str:
    return without_secrets(word) if "://" in word else word


def _without(option: str, words: list[str]) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if option not in (before, word.partition("=")[0])
    ]
