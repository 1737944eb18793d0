import json
import os
import threading

import numpy as np
import pytest

from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.selftest import backends, run
from potstill.selftest.handmade import handmade_specimen


def test_the_selftest_trains_exports_and_runs_both_models_and_leaves_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = cli("doctor", "--selftest", "--json")
    result = json.loads(done.out)
    assert (done.code, result["passed"]) == (0, True), result["report"]
    passed = {(check["model"], check["step"]) for check in result["checks"] if check["status"] == "passed"}
    steps = ("train", "export", "onnxruntime on cpu, fp32", "onnxruntime on cpu, fp16", "torch on cpu, fp32")
    assert passed >= {(model, step) for model in ("ViT", "CNN") for step in steps}
    assert os.environ["POTSTILL_STORE"] == str(tmp_path / "store") and not any(tmp_path.iterdir())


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
