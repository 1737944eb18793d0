"""Progress and notes, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_START_SECONDS = 1.0
_LOG_LINE_SECONDS = 20.0
_REDRAW_SECONDS = 0.2


def speaks() -> bool:
    """Of the processes that `torchrun` starts, only the first does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def say(message: str, always: bool = False) -> None:
    if always or speaks():
        print(f"\r\x1b[K{message}" if sys.stderr.isatty() else message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished items. A terminal gets one live line, a log a line now and then."""
    live = sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_START_SECONDS if live else _LOG_LINE_SECONDS)
    done, first, first_at = 0, 0, 0.0

    def advance(count: int) -> None:
        nonlocal done, due, first, first_at
        done += count
        now = time.monotonic()
        # The first items also wait for a model to load or for an earlier pass, so they say nothing of the pace.
        if not first:
            first, first_at = done, now
        if now < due or done == total or not done or not speaks():
            return
        due = now + (_REDRAW_SECONDS if live else _LOG_LINE_SECONDS)
        left = f" of {total:,}" if total else ""
        if total and done > first:
            left += f", {duration((now - first_at) * (total - done) / (done - first))} left"
        line = f"  {label}: {done:,}{left}"
        print(f"\r\x1b[K{line}" if live else line, end="" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
