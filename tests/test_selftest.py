import json
import os
import threading

import numpy as np
import pytest

from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.selftest import backends, run
from potstill.selftest.handmade import handmade_specimen


def test_without_pytorch_the_backends_are_checked_and_nothing_is_left(cli, tmp_path, monkeypatch):
    """The whole self-test, with training, is a cell of the notebook that `.ci/run` runs."""
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(run, "find_spec", lambda _: None)
    done = cli("doctor", "--selftest", "--json")
    result = json.loads(done.out)
    assert (done.code, result["passed"]) == (0, True), result["report"]
    speeds = {check["step"]: check.get("images_per_second") for check in result["checks"]}
    assert speeds["onnxruntime on cpu, fp32"] and speeds["onnxruntime on cpu, fp16"]
    assert os.environ["POTSTILL_STORE"] == str(tmp_path / "store") and not any(tmp_path.iterdir())


def test_a_student_that_does_not_learn_fails_and_the_backends_are_still_checked(monkeypatch):
    from potstill.selftest import trained

    monkeypatch.setattr(trained, "_IMAGES", 90)
    monkeypatch.setitem(trained._TRAINING, "learning_rate", 1e-12)
    monkeypatch.setitem(trained._TRAINING, "epochs", 1)
    result = run.selftest()
    failed = [check for check in result["checks"] if check["status"] == "failed"]
    assert [(check["step"], "did not learn" in check["detail"]) for check in failed] == [("train", True)] * 2
    assert not result["passed"] and "passed  untrained, onnxruntime on cpu" in result["report"]


def test_a_backend_that_is_installed_beside_a_gpu_and_does_not_work_fails(cli, monkeypatch):
    def refuse(*_):
        raise RuntimeError("libnvinfer.so.11: cannot open shared object file")

    only_tensorrt = [row for row in backends.BACKENDS if row.name == "tensorrt"]
    monkeypatch.setattr(run, "find_spec", lambda _: None)
    monkeypatch.setattr(backends, "BACKENDS", only_tensorrt)
    monkeypatch.setattr(backends, "gpus", lambda: [{"name": "Tesla T4"}])
    monkeypatch.setattr(backends, "find_spec", lambda _: True)
    monkeypatch.setattr(backends.RuntimeOptions, "resolve", refuse)
    done = cli("doctor", "--selftest")
    assert done.code == 1
    assert "skipped ViT and CNN, train: it needs the [train] extra" in done.out
    assert "failed  untrained, tensorrt on cuda, fp16: libnvinfer.so.11" in done.out


FAULTS = {
    "against the reference": lambda scores, _: scores[:, ::-1],
    "in a batch of 7": lambda scores, _: scores[::-1] if len(scores) == 7 else scores,
    "in a batch of 70": lambda scores, _: scores[:64],
    "in a batch of 1": lambda scores, _: scores * np.nan if len(scores) == 1 else scores,
    "callers at once": lambda scores, is_worker: scores[::-1] if is_worker and len(scores) > 8 else scores,
}


@pytest.mark.parametrize("when", FAULTS)
def test_each_kind_of_wrong_answer_is_found(when, tmp_path, monkeypatch):
    specimen, honest = handmade_specimen(tmp_path), OnnxCpuRunner.run

    def faulty(runner, pixels, exclusive=False):
        is_worker = threading.current_thread() is not threading.main_thread()
        return {"scores": FAULTS[when](honest(runner, pixels, exclusive)["scores"], is_worker)}

    monkeypatch.setattr(OnnxCpuRunner, "run", faulty)
    check = next(backends.check_backends(specimen))
    assert (check["status"], when in check["detail"]) == ("failed", True), check
