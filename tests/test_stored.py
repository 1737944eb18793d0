"""A model folder as format version 1 wrote it. It is never regenerated: every later release must open it."""

import shutil

import pytest

import potstill
from tests.support import COLOURS, ROOT, photo, write_photos

MODEL = ROOT / "tests/stored/model-v1"


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_predicts(backend):
    rows = potstill.load(MODEL, backend=backend, device="cpu").predict(photo(9000, colour) for colour in COLOURS)
    assert [row["colour"] for row in rows] == list(COLOURS)


def test_it_serves_as_a_baseline_and_takes_new_exports(tmp_path):
    copy, table = shutil.copytree(MODEL, tmp_path / "copy"), write_photos(tmp_path, 60, first=9000)
    assert (
        potstill.gate(copy, table, baseline=MODEL, policy={"speed": {"max_slowdown": None}}, device="cpu")["verdict"]
        == "pass"
    )
    assert not potstill.export_model(copy, "fp16", data=table)["variants"]["fp16"]["parity"]["val"]["failures"]
