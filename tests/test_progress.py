import io
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from potstill.progress import progress, say

HOST = """
import logging, sys
{before}
from potstill.progress import progress, say, show_messages
{after}
with progress("Short", 2) as advance:
    advance(1)
say("100% [red]done")
say("failed", always=True)
assert "rich" not in sys.modules
"""
SILENCE = "logging.getLogger('potstill').setLevel(logging.WARNING)"
CONFIGURE = "logging.basicConfig(format='host: %(message)s')"


@pytest.mark.parametrize(
    ("before", "after", "rank", "lines"),
    [
        ("", "", "0", ["100% [red]done", "failed"]),
        ("", "", "1", ["failed"]),
        (SILENCE, "", "0", ["failed"]),
        ("", SILENCE, "0", ["failed"]),
        ("", CONFIGURE, "0", ["host: 100% [red]done", "host: failed"]),
        (CONFIGURE, "show_messages(); show_messages()", "0", ["100% [red]done", "failed"]),
    ],
)
def test_a_program_sees_each_message_once_unless_it_silences_them(before, after, rank, lines):
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "job", "RANK": rank}
    command = [sys.executable, "-c", HOST.format(before=before, after=after)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.splitlines()) == ("", lines)


def test_a_slow_start_does_not_count_towards_the_time_left(monkeypatch, caplog):
    clock = iter([0, 600, 610, 630, 660])
    monkeypatch.setattr("potstill.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress("Pass", 40) as advance:
        for finished in (10, 5, 5, 20):
            advance(finished)
    assert caplog.messages == ["  Pass: 10 of 40", "  Pass: 20 of 40, 60 s left"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def open_terminal(monkeypatch):
    """A terminal as standard error, and a clock on which every step takes two seconds."""
    monkeypatch.setattr("potstill.progress.time", SimpleNamespace(monotonic=count(0, 2).__next__))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", Terminal())
    return sys.stderr


def test_a_terminal_gets_nested_bars_that_threads_advance(monkeypatch, caplog):
    terminal, stdout = open_terminal(monkeypatch), sys.stdout
    with progress("Outer [/bold] {x}", 9) as outer:
        outer(1)
        with progress("Inner", 10) as inner, ThreadPoolExecutor(4) as pool:
            list(pool.map(inner, [1] * 8))
            start = terminal.tell()
            say("A message")
            redrawn = terminal.getvalue()[start:]
            assert (sys.stdout, sys.stderr) == (stdout, terminal)
    assert all(text in redrawn for text in ("Outer [/bold] {x}", "1 of 9", "Inner", "8 of 10, 4 s left"))
    assert caplog.messages == ["A message"]
    shown = terminal.getvalue()
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l"), "the cursor is visible again"
    inner(1)
    assert terminal.getvalue() == shown


def test_the_loggers_level_silences_bars_too(monkeypatch, caplog):
    terminal = open_terminal(monkeypatch)
    with caplog.at_level(logging.WARNING, "potstill"), progress("Pass", 9) as advance:
        advance(1)
    assert terminal.getvalue() == ""


def test_the_command_line_prints_to_the_current_standard_error_every_time(cli, tmp_path):
    for _ in range(2):
        assert cli("evaluate", tmp_path / "absent", tmp_path).err.count("Error:") == 1
