import ast
import csv
import io
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import potstill
from potstill.artifact import TENSORRT_INT8, Artifact
from potstill.errors import BadInput, CheckFailed
from potstill.runtime.backends import table as backends
from potstill.runtime.opening import open_file, open_runner
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import Signature
from tests.runtime.reference_backend import ReferenceRunner
from tests.support import rewrite_onnx, scramble_heads

REFERENCE = backends.Backend(
    name="reference",
    device="cpu",
    module="tests.runtime.reference_backend",
    extra="cpu",
    libraries=("onnx",),
    precisions=("fp32",),
)


@pytest.fixture
def new_row(monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", (backends.BACKENDS[0], REFERENCE))


def test_a_new_backend_is_one_file_and_one_row(new_row, trained, table, cli):
    photo = table.parent / "images/0001.jpg"
    expected = potstill.load(trained.model, device="cpu", precision="fp32").predict(photo)[0]

    predictor = potstill.load(trained.model, backend="reference")
    assert isinstance(predictor.runner, ReferenceRunner)
    assert predictor.predict(photo)[0]["colour.green"] == pytest.approx(expected["colour.green"], abs=1e-4)

    predicted = cli("predict", trained.model, photo, "--backend", "reference")
    assert "reference, fp32, cpu" in predicted.err
    assert next(csv.DictReader(io.StringIO(predicted.out)))["colour"] == expected["colour"]

    (run,) = potstill.bench(trained.model, backend="reference", batch_sizes=[1], seconds=0.05, threads=1)["runs"]
    assert run["setup"]["backend"] == "reference"
    assert run["model_alone"][0]["images_per_second"]["value"] > 0

    status = json.loads(cli("doctor", "--json").out)["backends"][-1]
    assert status == {"backend": "reference", "device": "cpu", "works": True, "reason": ""}


def test_int8_that_a_gpu_runtime_lacks_is_offered_on_the_cpu():
    with pytest.raises(BadInput, match=r"or --backend tensorrt, or --device cpu\.$"):
        backends.find_backend("onnxruntime", "cuda").require_precision("int8")


def test_a_new_backend_is_held_to_its_row_and_to_parity(new_row, model_copy):
    with pytest.raises(BadInput, match=r"does not run fp16 on cpu\. Use --precision fp32, or --backend onnxruntime"):
        potstill.load(model_copy, backend="reference", precision="fp16")
    with pytest.raises(BadInput, match="does not run on cuda"):
        potstill.load(model_copy, backend="reference", device="cuda")
    rewrite_onnx(model_copy, scramble_heads)
    with pytest.raises(CheckFailed, match="fails parity"):
        potstill.load(model_copy, backend="reference")


@pytest.mark.parametrize(("backend", "device"), [("reference", "cpu"), ("tensorrt", "cpu"), ("openvino", "cuda:0")])
def test_a_setup_without_a_row_is_an_error(trained, backend, device):
    artifact = Artifact.open(trained.model)
    setup = RuntimeConfig(backend, "fp32", device, 1)
    with pytest.raises(BadInput, match=backend):
        open_runner(artifact, setup)
    with pytest.raises(BadInput, match=backend):
        open_file(trained.model / "model.fp32.onnx", setup, Signature.of(artifact.manifest.spec))


@pytest.mark.parametrize("row", backends.BACKENDS, ids=lambda row: f"{row.name}-{row.device}")
def test_each_row_names_what_exists(row):
    def functions_of(module):
        """Read from the source, since a GPU backend's module cannot be imported without its libraries."""
        tree = ast.parse(Path(find_spec(module).origin).read_bytes())
        return {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}

    assert functions_of(row.module) >= ({"open_file"} if row.runs_onnx else {"open_weights", "open_matrix_products"})
    assert row.int8_variant == (TENSORRT_INT8 if row.name == "tensorrt" else "int8")
    if row.gpu_probe:
        module, function = row.gpu_probe.split(":")
        assert function in functions_of(module)


def test_help_lists_every_backend(cli):
    for command in ("predict", "bench"):
        assert all(row.name in cli(command, "--help").out for row in backends.BACKENDS)
