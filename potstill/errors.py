"""Errors that are meant for users. Each carries the command line's exit code."""

import difflib
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any


class PotstillError(Exception):
    """A failure whose message names the cause and the next step."""

    exit_code = 2

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
        """What the call would have returned, if it got that far."""


class CheckFailed(PotstillError):
    """A required parity check failed. `result` is what the call would have returned."""

    exit_code = 1


class BadInput(PotstillError):
    """Bad usage, recipe or data."""


class UnreadableImage(BadInput):
    """One image cannot be decoded. The message gives the cause, without the image's name."""


class CannotMeasure(PotstillError):
    """The work could not be done or decided on this machine, or with this much data."""

    exit_code = 3


def require_extra(extra: str, *modules: str) -> None:
    """Raise `CannotMeasure`, with the command that installs the extra, unless all these modules are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise CannotMeasure(
            f"This needs {', '.join(missing)}, from potstill's [{extra}] extra. "
            f'In the potstill checkout, run: pip install ".[{extra}]"'
        )


def first_few(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """The first few items and a count of the rest."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def first_line(error: BaseException) -> str:
    """The start of another library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error message that offers the choice nearest to `word`, or else lists the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {first_few(choices, 24)}."
