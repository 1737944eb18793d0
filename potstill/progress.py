"""Messages and progress, through the logger `potstill`.

A host program silences both with `logging.getLogger("potstill").setLevel(logging.WARNING)`. If it has set up no
logging, they go to standard error.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_START_SECONDS = 1.0
_LOG_LINE_SECONDS = 20.0
_REDRAW_SECONDS = 0.2


class _StandardErrorHandler(logging.Handler):
    """Prints to whatever `sys.stderr` is now, unless a handler of the host program gets the message too."""

    always_prints = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.always_prints or not self._host_has_handler():
            print(self.format(record), file=sys.stderr, flush=True)

    def _host_has_handler(self) -> bool:
        handlers = list(_LOGGER.handlers)
        if _LOGGER.propagate:
            handlers += logging.getLogger().handlers
        return any(handler is not self for handler in handlers)


_LOGGER = logging.getLogger("potstill")
_HANDLER = _StandardErrorHandler()
_LOGGER.addHandler(_HANDLER)
# The host may have chosen a level before this module was imported.
if _LOGGER.level == logging.NOTSET:
    _LOGGER.setLevel(logging.INFO)


def show_messages() -> None:
    """From now on, print each message once to standard error, however logging is set up. For the command line."""
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.disabled = False
    _LOGGER.propagate = False
    _LOGGER.addHandler(_HANDLER)
    _HANDLER.always_prints = True


def speaks() -> bool:
    """Whether this process addresses the user. Of the processes that `torchrun` starts, only the first does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def say(message: str, always: bool = False) -> None:
    """Log a message for the user. With `always` it is an error, which every `torchrun` process reports."""
    level = logging.ERROR if always else logging.INFO
    if (always or speaks()) and _LOGGER.isEnabledFor(level):
        with _BARS.cleared():
            _LOGGER.log(level, message, stacklevel=2)


def duration(seconds: float) -> str:
    """A length of time in the unit that suits it, such as `45 s`, `12 min` or `2.5 h`."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished items, which any thread may call.

    A terminal gets a live bar, and a log gets a line now and then. Short work shows nothing.
    """
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    task = _Task(label, total)
    due = time.monotonic() + (_QUIET_START_SECONDS if on_terminal else _LOG_LINE_SECONDS)
    counting = threading.Lock()

    def advance(count: int) -> None:
        nonlocal due
        with counting:
            now = time.monotonic()
            task.add(count, now)
            if now < due or task.done in (0, total) or not speaks() or not _LOGGER.isEnabledFor(logging.INFO):
                return
            due = now + (_REDRAW_SECONDS if on_terminal else _LOG_LINE_SECONDS)
            if on_terminal:
                _BARS.show(task)
            else:
                say(f"  {label}: {task.status()}")

    try:
        yield advance
    finally:
        _BARS.remove(task)


@dataclass(eq=False)
class _Task:
    """How far one piece of work has come."""

    label: str
    total: int | None
    done: int = 0
    seconds_left: float | None = None
    is_over: bool = False
    first_count: int = 0
    first_time: float = 0.0

    def add(self, count: int, now: float) -> None:
        self.done += count
        # The first items also wait for a model to load or for an earlier pass, so they say nothing of the pace.
        if not self.first_count:
            self.first_count = self.done
            self.first_time = now
        if self.total and self.done > self.first_count:
            seconds_per_item = (now - self.first_time) / (self.done - self.first_count)
            self.seconds_left = seconds_per_item * max(self.total - self.done, 0)

    def status(self) -> str:
        status = f"{self.done:,}"
        if self.total:
            status += f" of {self.total:,}"
        if self.seconds_left is not None:
            status += f", {duration(self.seconds_left)} left"
        return status


class _Bars:
    """The bars at the foot of the terminal. Callers draw them, so no background thread disturbs a timing."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tasks: list[_Task] = []
        self._display: Progress | None = None

    def show(self, task: _Task) -> None:
        with self._lock:
            if task in self._tasks:
                self._draw()
            elif not task.is_over:  # A worker thread can outlive the work that it was counting for.
                with self.cleared():
                    self._tasks.append(task)

    def remove(self, task: _Task) -> None:
        with self._lock:
            task.is_over = True
            if task in self._tasks:
                with self.cleared():
                    self._tasks.remove(task)

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Take the bars off the screen, and draw them again below whatever any log handler has printed meanwhile."""
        with self._lock:
            if self._display:
                self._display.stop()
                self._display = None
            try:
                yield
            finally:
                self._draw()

    def _draw(self) -> None:
        if not self._tasks:
            return
        if self._display is None:
            self._display = _new_display(self._tasks)
        for task_id, task in zip(self._display.task_ids, self._tasks, strict=True):
            self._display.update(task_id, completed=task.done, status=task.status())
        self._display.live.start()
        self._display.refresh()


def _new_display(tasks: list[_Task]) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    display = Progress(
        TextColumn("  {task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, force_jupyter=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    for task in tasks:
        display.add_task(task.label, total=task.total or None, status="")
    return display


_BARS = _Bars()
