import json
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

import potstill
from potstill.artifact import Artifact
from potstill.export.triton import configs
from potstill.runtime.runner import RuntimeConfig
from potstill.spec import ModelSpec
from potstill.store import folder_hashes
from tests.handmade import colour, handmade
from tests.support import photo

# The part of Triton's Python API that the decoder uses. benchmarks/triton_server.py runs it in a real Triton.
DRIVER = """
import json, sys
from pathlib import Path
from types import SimpleNamespace

class TritonError(SimpleNamespace):
    INVALID_ARG = "invalid"
    def __init__(self, text, code):
        super().__init__(text=text, code=code)

sys.modules["triton_python_backend_utils"] = SimpleNamespace(
    get_input_tensor_by_name=lambda request, name: SimpleNamespace(as_numpy=lambda: request[name]),
    Tensor=lambda name, values: {name: values.tolist()},
    InferenceResponse=lambda outputs=None, error=None: outputs or vars(error),
    TritonError=TritonError,
)
sys.path.insert(0, sys.argv[1])
import model, numpy, potstill

assert potstill.__file__.startswith(sys.argv[1])
decoder = model.TritonPythonModel()
decoder.initialize({"model_config": sys.argv[2]})
requests = [{"image": numpy.array([[Path(path).read_bytes()]], object)} for path in sys.argv[3:]]
print(json.dumps(decoder.execute(requests)))
"""


@pytest.fixture(scope="session")
def parse():
    """Reads a config with Triton's own schema."""
    package = find_spec("tritonclient")
    if not (package or os.environ.get("CI")):
        pytest.skip("pip install --no-deps tritonclient")
    # By its path, since its package imports gRPC.
    schema = runpy.run_path(str(Path(package.origin).parent / "grpc/model_config_pb2.py"))
    return lambda text: text_format.Parse(text, schema["ModelConfig"]())


def read_configs(parse, repository):
    return {path.parent.name: parse(path.read_text("utf-8")) for path in repository.glob("*/config.pbtxt")}


def ports(tensors):
    return {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in tensors}


def test_the_configs_fit_tritons_schema_each_other_and_the_file(trained, tmp_path, cli, parse):
    before = folder_hashes(trained.model)
    assert cli("export", trained.model, "--triton", tmp_path, "--triton-name", "rooms").code == 0
    assert folder_hashes(trained.model) == before
    found = read_configs(parse, tmp_path)
    assert {name: config.name for name, config in found.items()} == {name: name for name in found}
    ensemble = found["rooms"]
    available = ports(ensemble.input)
    for step in ensemble.ensemble_scheduling.step:
        member = found[step.model_name]
        assert {name: available[tensor] for name, tensor in step.input_map.items()} == ports(member.input)
        available |= {tensor: ports(member.output)[name] for name, tensor in step.output_map.items()}
    assert ports(ensemble.output).items() <= available.items()

    network, session = found["rooms_network"], onnxruntime.InferenceSession(tmp_path / "rooms_network/1/model.onnx")
    for listed, real in ((network.input, session.get_inputs()), (network.output, session.get_outputs())):
        assert [(port.name, list(port.dims)) for port in listed] == [(port.name, port.shape[1:]) for port in real]
    assert (network.backend, network.HasField("dynamic_batching")) == ("onnxruntime", True)
    assert (tmp_path / "rooms_network" / network.output[0].label_filename).read_text() == "blue\ngreen\nred\n"
    spec = ModelSpec.model_validate_json(ensemble.parameters["potstill.spec"].string_value)
    assert spec == Artifact.open(trained.model).manifest.spec


def test_an_engine_runs_on_a_gpu_with_all_its_profiles_and_any_name_stays_text(trained, parse):
    name = 'Räum" } name: "\\x\n'
    spec = Artifact.open(trained.model).manifest.spec.model_copy(update={"heads": (colour(name=name),)})
    config = configs.network_config("rooms", spec, RuntimeConfig("tensorrt", "int8", "cuda", 1), profiles=2)
    network = parse(configs.as_pbtxt(config))
    (group,) = network.instance_group
    assert (network.backend, group.kind, group.profile) == ("tensorrt", group.KIND_GPU, ["0", "1"])
    assert network.output[0].name == name


def test_the_decoder_gives_potstills_pixels_from_its_own_files(tmp_path, parse):
    model, files = handmade(tmp_path / "model"), [tmp_path / "photo.jpg", tmp_path / "broken.jpg"]
    photo(1, size=(640, 480)).save(files[0])
    files[1].write_text(str(files[0]))
    potstill.export_model(model, triton=tmp_path / "triton")
    config = read_configs(parse, tmp_path / "triton")["classifier_decoder"]
    given = {
        "input": [{"name": config.input[0].name}],
        "parameters": {"input": {"string_value": config.parameters["input"].string_value}},
    }
    command = [sys.executable, "-I", "-c", DRIVER, tmp_path / "triton/classifier_decoder/1", json.dumps(given), *files]
    good, bad = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert np.array_equal(good[0]["pixels"], [potstill.load(model).pixels(files[0])])
    assert bad == {"text": "image 0: not an image, or its header is damaged", "code": "invalid"}
    assert list(tmp_path.glob("triton/*/1/__pycache__"))
    assert potstill.export_model(model, triton=tmp_path / "triton")["triton"] == str(tmp_path / "triton")


def test_a_repository_is_replaced_only_if_nobody_has_edited_it(tmp_path, cli):
    model, repository = handmade(tmp_path / "model", int8_acts_as={}), tmp_path / "triton"
    assert cli("export", model, "--triton", repository).code == 0
    assert cli("export", model, "--triton", repository, "--precision", "int8").code == 0
    assert (repository / "classifier_network/1/model.onnx").read_bytes() == (model / "model.int8.onnx").read_bytes()
    config = repository / "classifier_network/config.pbtxt"
    assert "KIND_CPU" in config.read_text()
    config.write_text("tuned")
    for folder, cause in ((repository, "has been edited"), (model, "no record")):
        result = cli("export", model, "--triton", folder)
        assert (result.code, cause in result.err) == (2, True)
    assert config.read_text() == "tuned"
    assert cli("export", model, "--triton", tmp_path / "other", "--triton-name", "../rooms").code == 2
