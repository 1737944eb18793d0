"""Which runtime serves a model on a CPU. The speeds are dictated, and everything else is real."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import potstill
from potstill.artifact import CARD_FILE, Artifact
from potstill.errors import CheckFailed
from potstill.export import cpu_timing
from potstill.runtime import opening
from potstill.runtime.backends import table as backends
from potstill.runtime.backends.openvino_cpu import OpenVinoRunner
from tests.handmade import UNTIMED


def measure_again(folder, patch, openvino_speed):
    def dictated(runners, *_):
        return {key: openvino_speed if runner.setup.backend == "openvino" else 100 for key, runner in runners.items()}

    patch.setattr(cpu_timing, "median_throughputs", dictated)
    patch.setattr(cpu_timing, "_LEAST_SECONDS_AN_IMAGE", 0)
    artifact = Artifact.open(folder)
    artifact.manifest.variants["fp32"].images_per_second.clear()  # As if it came from another machine.
    artifact.save()
    return potstill.export_model(folder)


def serving(folder, **options):
    return potstill.load(folder, device="cpu", **options).runner.setup.backend


@pytest.fixture(scope="module")
def faster_in_openvino(trained, tmp_path_factory):
    folder = shutil.copytree(trained.model, tmp_path_factory.mktemp("runtimes") / "model")
    with pytest.MonkeyPatch.context() as patch:
        assert measure_again(folder, patch, 150)["cpu_backend"] == "openvino"
    return folder


def test_every_command_and_the_card_agree_on_the_faster_runtime(faster_in_openvino, table, cli):
    model, photo = faster_in_openvino, table.parent / "images/0001.jpg"
    assert "openvino, fp32, cpu" in cli("predict", model, photo, "--device", "cpu").err
    (run,) = potstill.bench(model, device="cpu", batch_sizes=[1], seconds=0.05, threads=1)["runs"]
    assert run["setup"]["backend"] == "openvino"
    gated = potstill.gate(model, table, baseline=model, policy=UNTIMED, device="cpu")
    assert gated["setup"]["backend"] == "openvino"
    assert {check["status"] for check in gated["checks"] if "recorded scores" in check["name"]} == {"pass"}
    assert "serves `model.fp32.onnx` with OpenVINO by default" in (model / CARD_FILE).read_text()
    assert serving(model, backend="onnxruntime") == serving(model, precision="fp16") == "onnxruntime"


def test_onnx_runtime_serves_on_another_cpu(faster_in_openvino, monkeypatch):
    monkeypatch.setattr(opening, "cpu_name", lambda: "another processor")
    assert serving(faster_in_openvino) == "onnxruntime"


def test_onnx_runtime_serves_where_openvino_is_not_installed(faster_in_openvino, monkeypatch):
    rows = [replace(row, libraries=("absent",)) if row.name == "openvino" else row for row in backends.BACKENDS]
    monkeypatch.setattr(backends, "BACKENDS", tuple(rows))
    assert serving(faster_in_openvino) == "onnxruntime"


def test_an_upgraded_openvino_serves_only_after_a_new_check(faster_in_openvino, table, tmp_path, monkeypatch, cli):
    model = shutil.copytree(faster_in_openvino, tmp_path / "model")
    monkeypatch.setattr(backends.Backend, "version", lambda _: "9999.1")
    messages = cli("predict", model, table.parent / "images/0001.jpg", "--device", "cpu").err
    assert "onnxruntime, fp32" in messages
    assert "has not been checked with 9999.1" in " ".join(messages.split())
    monkeypatch.setattr("potstill.export.existing_model.run_data", lambda *_: None)  # The photos are elsewhere.
    assert measure_again(model, monkeypatch, 150)["cpu_backend"] == serving(model) == "openvino"


def test_a_runtime_that_is_no_faster_does_not_serve(model_copy, monkeypatch):
    assert measure_again(model_copy, monkeypatch, 103)["cpu_backend"] == serving(model_copy) == "onnxruntime"
    assert serving(model_copy, backend="openvino") == "openvino"


def test_a_faster_runtime_that_fails_parity_does_not_serve(model_copy, monkeypatch):
    run = OpenVinoRunner.run
    monkeypatch.setattr(OpenVinoRunner, "run", lambda *given: {name: s[:, ::-1] for name, s in run(*given).items()})
    assert measure_again(model_copy, monkeypatch, 150)["cpu_backend"] == serving(model_copy) == "onnxruntime"
    with pytest.raises(CheckFailed, match="failed parity at export"):
        serving(model_copy, backend="openvino")


def test_importing_openvino_sends_and_stores_nothing(tmp_path):
    program = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import potstill.runtime.backends.openvino_cpu
import openvino_telemetry
assert not openvino_telemetry.Telemetry().consent
"""
    # Under these variables OpenVINO would keep quiet anyway.
    quiet = ("CI", "TF_BUILD", "JENKINS_URL", "OPENVINO_TELEMETRY_OPTOUT")
    environment = {name: value for name, value in os.environ.items() if name not in quiet} | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not list(tmp_path.iterdir())
