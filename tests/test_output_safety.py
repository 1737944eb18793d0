"""Ways to lose a user's file that reach past the record of what potstill wrote."""

import os
import stat
from pathlib import Path

import pytest

from potstill.errors import BadInput
from potstill.outputs import Output


def test_a_stream_that_leads_to_a_file_is_added_to(tmp_path):
    """As in `potstill predict --out /dev/stdout >> all.csv`."""
    (collected := tmp_path / "all.csv").write_text("earlier\n")
    with collected.open("a") as file, Output(Path(f"/dev/fd/{file.fileno()}"), "predict").appending("id") as append:
        append("later\n")
    assert (collected.read_text(), list(tmp_path.iterdir())) == ("earlier\nlater\n", [collected])


def test_a_pipe_gets_appended_text():
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w"):  # noqa: PTH123
        with Output(Path(f"/dev/fd/{writing}"), "predict").appending("id") as append:
            append("row\n")
        assert reader.readline() == "row\n"


def test_a_hidden_file_in_a_written_folder_counts_as_an_edit(tmp_path):
    (staged := tmp_path / "staged").mkdir()
    (staged / "weights").write_text("ours")
    output = Output(tmp_path / "teacher", "run")
    output.record_coming(staged)
    staged.rename(output.path)
    (output.path / ".DS_Store").write_text("clutter")
    output.check()
    (output.path / ".notes").write_text("the user's")
    with pytest.raises(BadInput, match="has been edited"):
        output.check()


def test_going_on_with_another_commands_file_does_not_make_it_replaceable(tmp_path):
    Output(tmp_path / "table.csv", "label").write_text("paid for\n")
    output = Output(tmp_path / "table.csv", "predict")
    with output.appending("id", kept_bytes=9):
        pass
    assert not output.is_replaceable()


def test_a_replaced_file_stays_private(tmp_path):
    output = Output(tmp_path / "report.html", "evaluate")
    output.write_text("first")
    output.path.chmod(0o600)
    output.write_text("second")
    assert (output.path.read_text(), stat.S_IMODE(output.path.stat().st_mode)) == ("second", 0o600)
