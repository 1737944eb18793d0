import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import potstill
from potstill.artifact import SELF_CHECK_FILE, Artifact, speed_key
from potstill.errors import BadInput, CannotMeasure, CheckFailed
from potstill.export.graphs import tensor_types
from potstill.machine import cpu_name, gpus, usable_cores
from potstill.runtime import opening
from potstill.runtime.backends.table import BACKENDS, find_backend
from potstill.runtime.opening import RuntimeOptions, open_runner
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import Signature, inspect_file
from potstill.selftest.backends import absence, check_contract
from tests.runtime.simulated_cuda import SimulatedRunner
from tests.support import ROOT, rewrite_onnx, scramble_heads

SETUPS = [(row.name, row.device, "fp32") for row in BACKENDS]
SETUPS += [(row.name, "cuda", "fp16") for row in BACKENDS if row.device == "cuda"]
SETUPS += [("onnxruntime", "cpu", "fp16"), ("simulated", "cuda", "fp32")]

without_gpu = pytest.mark.skipif(bool(gpus()), reason="needs a machine without a GPU")


@pytest.fixture(params=SETUPS, ids="-".join)
def runner(request, trained):
    artifact, (backend, device, precision) = Artifact.open(trained.model), request.param
    if backend == "simulated":
        cuda, signature = request.getfixturevalue("simulated_cuda"), Signature.of(artifact.manifest.spec)
        return SimulatedRunner(
            cuda, trained.model / "model.fp32.onnx", RuntimeConfig(backend, precision, device, 2), signature, 64
        )
    if reason := absence(find_backend(backend, device)):
        pytest.skip(reason)
    return open_runner(artifact, RuntimeOptions(backend, precision, device).resolve(artifact))


def test_the_contract_of_every_runner(runner, trained):
    pixels, expected = Artifact.open(trained.model).arrays(SELF_CHECK_FILE, "pixels")
    assert check_contract(runner, pixels, expected) < (1e-4 if runner.setup.precision == "fp32" else 0.03)
    assert {values.dtype for values in runner.run(pixels).values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("waits_for_device", [False, True])
def test_a_gpu_pads_batches_to_a_few_sizes_and_replays_graphs_where_it_can(trained, simulated_cuda, waits_for_device):
    artifact, setup = Artifact.open(trained.model), RuntimeConfig("s", "fp32", "cuda", 1)
    pixels, expected = artifact.arrays(SELF_CHECK_FILE, "pixels")
    signature = Signature.of(artifact.manifest.spec)
    runner = SimulatedRunner(simulated_cuda, trained.model / "model.fp32.onnx", setup, signature, 12, waits_for_device)
    sizes, run = [], runner.model.run
    runner.model.run = lambda batch: sizes.append(len(batch)) or run(batch)
    for count in (1, 3, 9, 13):
        assert runner.run(pixels[:count])["colour"] == pytest.approx(expected["colour"][:count], abs=1e-4)
    assert sizes == [1, 4, 12, 12, 1]
    assert simulated_cuda.replays == (0 if waits_for_device else 5)


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_is_profiled_for_a_gpu_from_its_operators_in_a_process_of_its_own(trained, monkeypatch):
    from potstill.runtime.backends import onnxruntime_cuda_trace as tracing

    model, pixels = trained.model / "model.fp32.onnx", np.zeros((2, 32, 32, 3), np.uint8)
    with pytest.raises(CannotMeasure, match=r"could not profile .* CUDA provider did not load"):
        tracing.trace_in_own_process(model, {}, pixels, 3)

    def run_here_on_the_cpu(command, env, **_):
        assert env["CUDA_LAUNCH_BLOCKING"] == "1"
        monkeypatch.setattr("potstill.runtime.backends.onnxruntime_cuda.PROVIDER", "CPUExecutionProvider")
        tracing._trace(Path(command[-1]))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(tracing, "subprocess", SimpleNamespace(run=run_here_on_the_cpu))
    kernels, seconds = tracing.trace_in_own_process(model, {}, pixels, 3)
    assert "Conv" in {kernel.operator for kernel in kernels}
    assert 0 < sum(kernel.seconds for kernel in kernels) <= seconds


def test_onnx_runtime_on_a_gpu_replays_graphs_and_closes_without_a_word():
    if reason := absence(find_backend("onnxruntime", "cuda")):
        pytest.skip(reason)
    # This model's operators take pinned memory in each call. One predictor is closed at once, and one at the exit.
    code = """
import numpy, potstill
for _ in range(2):
    predictor = potstill.load("tests/stored/model-v3-unfamiliar", backend="onnxruntime", device="cuda")
    assert not predictor.predict(numpy.zeros((40, 40, 3), numpy.uint8))[0]["error"]
    assert {launch.func.__name__ for launch in predictor.runner.launches.values()} == {"_replay"}
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("operator", ["NonZero", "Det"], ids=["waits for the device", "has no GPU kernel"])
def test_onnx_runtime_on_a_gpu_runs_a_file_that_no_graph_can_hold(operator, tmp_path):
    if reason := absence(find_backend("onnxruntime", "cuda")):
        pytest.skip(reason)
    steps = {
        "NonZero": "r = Relu(x) n = NonZero(r) f = Cast<to=1>(n) s = ReduceSum<keepdims=0>(f) m = Mul(x, s)",
        "Det": "d = Det(x) e = Constant<value_ints=[1, 2]>() s = Unsqueeze(d, e) m = Mul(x, s)",
    }
    graph = f"g (float[batch, 2, 2] x) => (float[batch, 4] y) {{ {steps[operator]} y = Flatten(m) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}'), path := tmp_path / "m.onnx")
    runners = [
        opening.open_file(path, RuntimeConfig("onnxruntime", "fp32", device, 1), inspect_file(path)[0])
        for device in ("cuda", "cpu")
    ]
    for values in np.random.default_rng(0).normal(size=(3, 4, 2, 2)).astype(np.float32):
        on_gpu, on_cpu = (runner.run(values)["y"] for runner in runners)
        assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def test_an_unknown_device_is_refused_with_the_choices():
    with pytest.raises(BadInput, match=r"^There is no device 'tpu'\. Give cpu, cuda or cuda:N\.$"):
        RuntimeOptions(device="tpu").resolve(None)


def test_only_fp32_files_go_without_tensor_cores():
    from potstill.runtime.backends.onnxruntime_cuda import provider_options

    assert [provider_options(precision, 0)["use_tf32"] for precision in ("fp32", "fp16")] == [0, 1]


@pytest.mark.parametrize("device", ["cpu", None])
def test_pytorch_leaves_the_thread_count_as_it_found_it(trained, table, device):
    before, host_threads, during = torch.get_num_threads(), usable_cores() + 1, set()
    torch.set_num_threads(host_threads)
    try:
        predictor = potstill.load(trained.model, backend="torch", device=device, threads=1)
        predictor.runner.model.register_forward_pre_hook(lambda *_: during.add(torch.get_num_threads()))
        paths = [table.parent / f"images/{number:04}.jpg" for number in range(8)]
        predictor.predict(paths[0])
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(predictor.predict, paths))
        assert torch.get_num_threads() == host_threads
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == host_threads
        assert during == {1} or predictor.runner.setup.device != "cpu"
    finally:
        torch.set_num_threads(before)


def test_gpu_buffers_are_freed_with_their_runner(trained, simulated_cuda):
    signature = Signature.of(Artifact.open(trained.model).manifest.spec)
    runner = SimulatedRunner(
        simulated_cuda, trained.model / "model.fp32.onnx", RuntimeConfig("s", "fp32", "cuda", 1), signature, 4
    )
    assert simulated_cuda.memory
    del runner
    gc.collect()
    assert not simulated_cuda.memory


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_provider_that_falls_back_to_the_cpu_is_an_error(trained, simulated_cuda, monkeypatch, cli):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    result = cli("bench", trained.model)
    assert (result.code, result.out) == (3, "")
    assert "CUDA provider did not load" in result.err


@without_gpu
@pytest.mark.parametrize(
    "options", [("--backend", "tensorrt"), ("--device", "cuda"), ("--backend", "torch", "--device", "cuda")]
)
def test_a_gpu_that_is_asked_for_and_absent_is_an_error(trained, table, cli, options):
    result = cli("predict", trained.model, table.parent / "images", *options)
    assert (result.code, result.out) == (3, "")


@pytest.fixture
def engines(simulated_cuda, monkeypatch, tmp_path):
    """Each ONNX file stands in for its own engine."""

    def open_file(path, setup, signature, max_batch=64):
        return SimulatedRunner(simulated_cuda, path, setup, signature, max_batch)

    monkeypatch.setattr(opening, "require_backend", lambda *_: None)
    monkeypatch.setattr(opening, "open_file", open_file)


def test_no_engine_serves_before_it_has_passed_parity(model_copy, engines):
    assert potstill.load(model_copy, backend="tensorrt").runner.setup.precision == "fp16"
    rewrite_onnx(model_copy, scramble_heads, "fp16")
    with pytest.raises(CheckFailed, match="fails parity on the 32 images that it carries"):
        potstill.load(model_copy, backend="tensorrt")


def test_without_sample_images_an_engine_is_checked_on_the_users_data(model_copy, table, engines):
    artifact = Artifact.open(model_copy)
    del artifact.manifest.files[SELF_CHECK_FILE]
    artifact.save()
    with pytest.raises(CannotMeasure, match="--tensorrt --data"):
        potstill.load(model_copy, backend="tensorrt")
    assert potstill.export_model(model_copy, tensorrt=True, data=table)["engines"]["fp16"]["images_per_second"] > 0
    assert (
        potstill.load(model_copy, backend="tensorrt").predict(table.parent / "images/0001.jpg")[0]["colour"] == "green"
    )


def test_an_engines_failed_parity_outlives_the_store(model_copy, table, engines, tmp_path, monkeypatch):
    run = SimulatedRunner.run

    def faulty(self, pixels, exclusive=False):
        return {name: np.roll(scores, 1, axis=1) for name, scores in run(self, pixels, exclusive).items()}

    with monkeypatch.context() as patch, pytest.raises(CheckFailed, match="the fp16 engine"):
        patch.setattr(SimulatedRunner, "run", faulty)
        potstill.export_model(model_copy, tensorrt=True, data=table)
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "empty"))
    with pytest.raises(CheckFailed, match="failed parity at export"):
        potstill.load(model_copy, backend="tensorrt")
    with pytest.raises(CheckFailed, match="the fp16 engine"):
        potstill.export_model(model_copy, tensorrt=True)
    potstill.export_model(model_copy, tensorrt=True, data=table)
    assert potstill.load(model_copy, backend="tensorrt")


@pytest.mark.slow
def test_an_engine_that_fails_parity_is_built_again_with_attention_in_fp32(
    recipe, backbones, table, engines, tmp_path, monkeypatch
):
    student = {"backbone": str(backbones / "vit"), "epochs": 0, "control_rates": []}
    model = potstill.run(recipe, tmp_path / "run", overrides={"student": student})["model"]
    open_file, run = opening.open_file, SimulatedRunner.run

    def open_with_faulty_fusion(path, *arguments):
        graph, runner = onnx.load(path), open_file(path, *arguments)
        types = tensor_types(graph)
        softmaxes = [node for node in graph.graph.node if node.op_type == "Softmax" and "attn" in node.name]
        if any(types[node.input[0]] == onnx.TensorProto.FLOAT16 for node in softmaxes):
            runner.run = lambda pixels, _=False: {name: rows[:, ::-1] for name, rows in run(runner, pixels).items()}
        return runner

    monkeypatch.setattr(opening, "open_file", open_with_faulty_fusion)
    with pytest.raises(CheckFailed, match="fails parity"):
        potstill.load(model, backend="tensorrt")
    result = potstill.export_model(model, tensorrt=True, data=table)
    assert not result["engines"]["fp16"]["parity"]["failures"]
    kept = result["variants"]["fp16"]["kept_in_float"]
    assert kept and all(layer.endswith("attn") for layer in kept), kept
    assert potstill.load(model, backend="tensorrt").predict(table.parent / "images/0001.jpg")[0]["colour"] == "green"


def test_int8_is_the_default_only_where_it_measured_faster(model_copy):
    measured = potstill.export_model(model_copy, "int8")["variants"]
    key, artifact = speed_key("onnxruntime", cpu_name()), Artifact.open(model_copy)
    for where, factor, default in ((key, 0.8, "fp32"), (key, 1.5, "int8"), ("onnxruntime on another CPU", 1.5, "fp32")):
        artifact.manifest.variants["int8"].images_per_second = {
            where: factor * measured["fp32"]["images_per_second"][key]
        }
        artifact.save()
        assert potstill.load(model_copy, device="cpu").runner.setup.precision == default
    assert measured["int8"]["images_per_second"][key] > 0
