"""Runs in processes of their own: several at once under torchrun, two on one store, and killed ones."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import potstill
from potstill.artifact import Artifact
from potstill.errors import BadInput

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    """From an empty store, since features that other tests stored from other batches differ in their last bits."""
    out = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POTSTILL_STORE", str(tmp_path_factory.mktemp("empty-store")))
        return SimpleNamespace(out=out, model=out / "model", summary=potstill.run(recipe, out))


def start(recipe, folder, out="run", launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "potstill", "run", recipe, "--out", folder / out]
    environment = os.environ | {"POTSTILL_STORE": str(folder / "store")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def test_two_processes_give_the_metrics_of_one_and_count_each_image_once(trained, recipe, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone", "--local-addr", "127.0.0.1"]
    assert finish(start(recipe, tmp_path, launcher=torchrun)).count("Results on") == 1
    together = json.loads((tmp_path / "run/summary.json").read_text())
    for row, single in zip(together["results"], trained.summary["results"], strict=True):
        for head, score in single["heads"].items():
            assert row["heads"][head]["images"] == score["images"]
            assert row["heads"][head]["value"] == pytest.approx(score["value"], abs=0.05)
        if single["history"]:
            assert row["history"]["val_loss"] == pytest.approx(single["history"]["val_loss"], rel=0.15, abs=0.02)
    for folder in (tmp_path / "store/features").iterdir():
        ids = [image for listing in folder.glob("*.ids") for image in listing.read_text().split()]
        assert len(ids) == len(set(ids))
        assert {path.name for path in folder.glob("*.lock")} <= {"part-0-of-2.lock", "part-1-of-2.lock"}


def test_runs_killed_in_each_stage_end_in_the_unbroken_runs_model(trained, recipe, tmp_path):
    """Also Ctrl-C, and at the end two runs at once on the one store."""
    unfinished = "run/.potstill/outputs/.potstill/outputs"
    stops = [
        ("store/features/*/*.ids", signal.SIGKILL),
        ("store/teachers/*.partial/last.ckpt", signal.SIGKILL),
        ("store/students/*.partial/last.ckpt", signal.SIGINT),
        (f"{unfinished}/model/model.fp32.onnx", signal.SIGKILL),
    ]
    for sign, how in stops:
        process = start(recipe, tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
        while not any(tmp_path.glob(sign)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == (130 if how == signal.SIGINT else -how)
        for folder in (tmp_path / "run", tmp_path / unfinished):
            with pytest.raises(BadInput, match="not a potstill model"):
                Artifact.open(folder)
    for process in [start(recipe, tmp_path, out) for out in ("run", "other")]:
        finish(process)
    for out in ("run", "other"):
        assert Artifact.open(tmp_path / out).manifest.files == Artifact.open(trained.model).manifest.files


def test_a_full_disk_stops_with_a_message_keeps_the_earlier_model_and_a_rerun_goes_on(
    trained, recipe, tmp_path, cli, monkeypatch
):
    """A limit on the size of files makes writes fail as a full disk does, at ever later points of the run."""
    out = shutil.copytree(trained.out, tmp_path / "run")
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    assert cli("run", recipe, "--out", tmp_path / "data", "--until", "data").code == 0
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for most in (100_000, 1_000_000, 2_500_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, unlimited[1]))
        try:
            result = cli("run", recipe, "--out", out)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        assert (result.code, "free disk space" in result.err) == (3, True)
        assert Artifact.open(out).manifest == Artifact.open(trained.model).manifest
    assert cli("run", recipe, "--out", out).code == 0
    assert Artifact.open(out).manifest.files == Artifact.open(trained.model).manifest.files
