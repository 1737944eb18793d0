import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, strategies

from potstill.store import PAID_KIND, Store, make_key


def squares(store, numbers, computed, fail_at=None):
    def compute(missing):
        for position in missing:
            if numbers[position] == fail_at:
                raise KeyboardInterrupt
            computed.append(numbers[position])
            yield np.array([[numbers[position] ** 2]])

    return store.rows("features", "key", [str(number) for number in numbers], compute, "Squaring")


@given(requests=strategies.lists(strategies.lists(strategies.integers(0, 20), min_size=1), min_size=1, max_size=4))
def test_each_row_is_computed_once_and_comes_back_in_the_order_asked(requests, tmp_path_factory):
    store, computed = Store(tmp_path_factory.mktemp("rows")), []
    for numbers in requests:
        assert squares(store, numbers, computed)[:].ravel().tolist() == [number**2 for number in numbers]
    assert sorted(computed) == sorted({number for numbers in requests for number in numbers})


def test_interrupted_rows_are_kept_and_damaged_ones_redone(tmp_path):
    store, computed = Store(tmp_path), []
    with pytest.raises(KeyboardInterrupt):
        squares(store, [1, 2, 3], computed, fail_at=3)
    (shard,) = tmp_path.rglob("*.npy")
    squares(store, [1, 2, 3], computed)
    assert computed == [1, 2, 3]
    shard.write_bytes(shard.read_bytes()[:-4])
    assert squares(store, [1, 2, 3], computed)[:].ravel().tolist() == [1, 4, 9]
    assert computed == [1, 2, 3, 1, 2]


def test_an_entry_counts_only_when_whole_and_undamaged(tmp_path):
    store, builds = Store(tmp_path), []

    def build(folder):
        builds.append((folder / "result").write_text("whole"))
        if len(builds) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.entry("students", "key", build)
    store.entry("students", "key", build)
    (store.entry("students", "key", build) / "result").write_text("wrong")
    assert len(builds) == 2
    assert (store.entry("students", "key", build) / "result").read_text() == "whole"


def test_pruning_frees_old_work_and_nothing_else(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path))
    kinds = ("students", "teachers", PAID_KIND)
    old, used, paid = (
        Store().entry(kind, make_key(), lambda folder: (folder / "f").write_bytes(bytes(10**6))) for kind in kinds
    )
    (foreign := tmp_path / "students/class-of-2020").mkdir()
    for entry in (old, used, paid, foreign):
        os.utime(entry, (0, 0))
    Store().entry("teachers", make_key(), None)
    assert json.loads(cli("store", "--json").out)["bytes"] == pytest.approx(3e6, rel=0.01)
    assert "Freed 1.0 MB" in cli("store", "--prune", "--keep-days", 7).err
    assert [entry.exists() for entry in (old, used, paid, foreign)] == [False, True, True, True]

    user = "from potstill.store import *; Store().entry('teachers', make_key(), None); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", user], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert (cli("store", "--prune").code, used.exists()) == (3, True)
        process.kill()
    assert (cli("store", "--prune").code, used.exists(), paid.exists()) == (0, False, True)


def test_a_changed_byte_in_a_shard_is_found(tmp_path):
    store, computed = Store(tmp_path), []
    squares(store, [1, 2, 3], computed)
    (shard,) = tmp_path.glob("features/key/*.npy")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    os.utime(shard, (0, 0))
    assert squares(store, [1, 2, 3], computed)[:].ravel().tolist() == [1, 4, 9]


def test_a_shard_whose_name_has_no_checksum_is_not_trusted(tmp_path):
    store, computed = Store(tmp_path), []
    squares(store, [1, 2], computed)
    for path in [*tmp_path.rglob("*.npy"), *tmp_path.rglob("*.ids")]:
        path.rename(path.with_stem("unchecked"))
    assert squares(store, [1, 2], computed)[:].ravel().tolist() == [1, 4]
    assert computed == [1, 2, 1, 2]
