import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import polars
import pytest

import potstill
from potstill.artifact import Artifact
from potstill.runtime.cluster.folder import PartsFolder
from potstill.runtime.cluster.job import Workers
from potstill.runtime.cluster.parts import cut_into_parts
from potstill.runtime.cluster.worker import Job, Worker
from potstill.runtime.inputs import TableOptions
from tests.handmade import colour, handmade, tags
from tests.locations.servers import s3_server
from tests.support import COLOURS, ROOT, photo, write_table

RECORD = {"model": "12345678"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With seven photos and a broken one beside it, in the working folder."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number in range(7):
        photo(number, list(COLOURS)[number % 3], ["sky"] * (number % 2)).save(f"photos/{number}.jpg")
    Path("photos/7.jpg").write_text("no image")
    return handmade(tmp_path / "model", colour(), tags())


def job_for(model, out, **changes):
    names = [*Artifact.open(model).manifest.files, "potstill.json"]
    files = {name: (model / name).read_bytes() for name in names}
    job = Job(Artifact.open(model).id, files.copy, {"device": "cpu"}, out, str(Path.cwd()), (), (), None, True, False)
    return replace(job, **changes)


def work(job, parts):
    batch = {"name": [part.name for part in parts], "packed": [part.packed for part in parts]}
    return list(map(pickle.loads, Worker(job)(batch)["outcome"]))


def write_inputs(kind):
    if kind == "shards":
        for shard in range(2):
            with tarfile.open(f"shard-{shard}.tar", "w") as tar:
                for number in range(4 * shard, 4 * shard + 4):
                    tar.add(f"photos/{number}.jpg")
        return ["shard-{0..1}.tar"]
    if kind == "zip":
        return [Path(shutil.make_archive("packed", "zip", "photos")).name]
    if kind == "table":
        write_table(Path("list.csv"), [["path", "id"], *([f"photos/{n}.jpg", f"id-{n}"] for n in range(9))])
        return ["list.csv"]
    return ["photos", "photos/0.jpg", "absent.jpg"]


@pytest.mark.parametrize(("kind", "count"), [("files", 4), ("shards", 2), ("zip", 3), ("table", 3)])
def test_the_parts_together_hold_predicts_rows(model, cli, kind, count):
    places, keep, out = write_inputs(kind), ("id",) if kind == "table" else (), PartsFolder.at("out")
    parts = list(cut_into_parts(places, TableOptions.of(keep, None), 3))
    assert (len(parts), out.finished_parts(RECORD, [part.name for part in parts])) == (count, set())
    outcomes = work(job_for(model, out, keep=keep), parts)
    assert cli("predict", model, *places, "--scores", "--out", "one.parquet", *(f"--keep={k}" for k in keep)).code == 0
    rows = polars.read_parquet("out/*.parquet")
    assert rows.equals(polars.read_parquet("one.parquet"))
    assert sum(outcome.counts["labelled",] for outcome in outcomes) == rows["error"].null_count() >= 7


def test_a_folder_is_continued_only_by_the_same_job(model):
    out, parts = PartsFolder.at("out"), list(cut_into_parts(["photos"], TableOptions(), 3))
    out.finished_parts(RECORD, [])
    work(job_for(model, out), parts[:2])
    assert out.finished_parts(RECORD, [part.name for part in parts]) == {parts[0].name, parts[1].name}
    with pytest.raises(potstill.BadInput, match="written with model 12345678, not other"):
        out.finished_parts({"model": "other"}, [])
    shutil.copy("photos/0.jpg", "photos/4b.jpg")
    with pytest.raises(potstill.BadInput, match=f"inputs have changed.*{parts[1].name}"):
        out.finished_parts(RECORD, [part.name for part in cut_into_parts(["photos"], TableOptions(), 3)])
    with pytest.raises(potstill.BadInput, match="did not write"):
        PartsFolder.at("photos").finished_parts(RECORD, [])


def test_parts_can_go_to_a_bucket(model):
    parts = list(cut_into_parts(["photos"], TableOptions(), 5))
    with s3_server() as s3:
        s3.mkdir("jobs")
        out = PartsFolder.at("s3://jobs/today")
        out.finished_parts(RECORD, [])
        work(job_for(model, out), parts[:1])
        assert out.finished_parts(RECORD, [part.name for part in parts]) == {parts[0].name}
        assert len(polars.read_parquet(s3.cat_file(f"jobs/today/{parts[0].name}"))) == 5


@pytest.mark.parametrize("unseen", ["out", "elsewhere"])
def test_a_worker_that_cannot_see_the_files_writes_no_rows_of_errors(model, unseen):
    out, parts = PartsFolder.at("out"), list(cut_into_parts(["photos"], TableOptions(), 9))
    if unseen != "out":
        out.finished_parts(RECORD, [])
    (outcome,) = work(job_for(model, out, local_inputs=() if unseen == "out" else (unseen,)), parts)
    assert f"{unseen}. Use a bucket" in str(outcome)
    assert not list(Path().glob("out/*.parquet"))


@pytest.mark.parametrize(
    ("device", "threads", "expected"),
    [(None, None, (5, 4, 1)), ("cpu", None, (60, 1, 0)), ("cpu", 8, (7, 8, 0)), ("cuda", 16, (3, 16, 1))],
)
def test_workers_take_the_gpus_where_there_are_any(device, threads, expected):
    nodes = [{"CPU": 8}, {"CPU": 4, "GPU": 1}, {"CPU": 48, "GPU": 4}]
    assert Workers.on(nodes, device, threads) == Workers(*expected)
    with pytest.raises(potstill.CannotMeasure, match="no GPU"):
        Workers.on(nodes[:1], "cuda", threads)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photos"], "--out FOLDER"),
        (["absent", "--out", "out"], "does not exist"),
        (["model", "--out", "o"], "no images"),
    ],
)
def test_bad_input_is_refused_before_ray_is_asked(model, cli, monkeypatch, arguments, cause):
    monkeypatch.setattr("potstill.runtime.cluster.job._connected", None)
    result = cli("predict", model, *arguments, "--ray", "127.0.0.1:1")
    assert (result.code, cause in result.err) == (2, True)


def test_no_cluster_is_ever_started(model, cli, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    result = cli("predict", model, "photos", "--out", "out", "--ray", "local")
    assert (result.code, "names no running cluster" in result.err) == (2, True)


@pytest.mark.slow
def test_two_ray_nodes_lose_and_double_no_row_when_a_worker_is_killed(model, cli):
    probe = "unshare --map-root-user --net ip link set lo up"
    if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, which needs `unshare` and `ip`")
    for number in range(8, 3000):
        Path(f"photos/{number}.jpg").symlink_to(f"{number % 8}.jpg")
    command = [sys.executable, Path(__file__).with_name("ray_scenario.py"), model, "photos", "out"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=900)
    killed, first, second = json.loads(Path("results.json").read_text())
    assert (killed, first["parts"], first["labelled"] + first["failed"]) == (1, 30, 3000)
    assert (second["skipped_parts"], second["labelled"] + second["failed"]) == (29, 100)
    assert cli("predict", model, "photos", "--scores", "--out", "one.parquet").code == 0
    assert polars.read_parquet("out/*.parquet").equals(polars.read_parquet("one.parquet"))
