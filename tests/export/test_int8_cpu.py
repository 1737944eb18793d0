"""The INT8 file for CPUs: its rewrites keep the answers, and every runtime computes it alike."""

from collections import Counter

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import TensorProto, helper, numpy_helper

from potstill.export.int8_cpu import calibrate
from potstill.export.products import weight_steps
from potstill.export.tracing import export_fp32
from potstill.models.backbones import Backbone
from potstill.models.classifier import Classifier, Heads, InferenceModel
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.opening import open_file
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import inspect_file
from potstill.spec import INPUT_NAME, Head, InputSpec, ModelSpec

HEADS = (Head(name="room", kind="single", classes=tuple("abcd")),)
SPEC = ModelSpec(input=InputSpec(size=32, mean=(0.5,) * 3, std=(0.25,) * 3), heads=HEADS)
# Coloured squares, since a network gives nearly one answer for all images of fine noise.
PIXELS = np.random.default_rng(0).integers(0, 256, (64, 2, 2, 3), np.uint8).repeat(16, axis=1).repeat(16, axis=2)


def vit():
    return timm.create_model("test_vit", img_size=32, patch_size=8, depth=2, init_values=0.5, num_classes=0)


def mobile_net():
    blocks = [["ds_r1_k3_s1_e1_c16_nre"], ["ir_r2_k3_s2_e2_c16_se0.25"]]
    arguments = timm.models._efficientnet_builder.decode_arch_def(blocks)
    return timm.models.MobileNetV3(arguments, num_classes=0, num_features=32, act_layer=torch.nn.Hardswish)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For each network, its FP32 model and that model's layouts."""
    models = {}
    for build in (vit, mobile_net):
        torch.manual_seed(0)
        net = build()
        with torch.no_grad():
            for _ in range(20):
                net(torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 64 - 2)  # Gives the batch norms statistics.
        backbone = Backbone(net, SPEC.input, [], "own")
        path = tmp_path_factory.mktemp("int8") / "model.onnx"
        export_fp32(InferenceModel(Classifier(backbone, Heads(HEADS, backbone.width)), HEADS), SPEC, path)
        models[build.__name__] = (model := onnx.load(path), calibrate(model, PIXELS))
    return models


def scores(model):
    return OnnxCpuRunner(model.SerializeToString(), "fp32").run(PIXELS)["room"]


def opened(model, backend, folder):
    onnx.save(model, path := folder / "int8.onnx")
    return open_file(path, RuntimeConfig(backend, "int8", "cpu", 1), inspect_file(path)[0])


@pytest.mark.parametrize(("name", "count"), [("vit", 1), ("mobile_net", 2)])
def test_the_rewrites_change_no_answer_and_use_only_standard_operators(exported, name, count):
    model, layouts = exported[name]
    assert len(layouts) == count
    for layout in layouts:
        np.testing.assert_allclose(scores(layout.model), scores(model), atol=1e-5)
        onnx.checker.check_model(quantised := layout.quantised(), full_check=True)
        assert {node.domain for node in quantised.graph.node} == {""}
        assert quantised.metadata_props == model.metadata_props


def test_a_transformer_is_left_with_plain_attention_and_only_the_token_that_is_read(exported):
    _, (layout,) = exported["vit"]
    graph = onnx.shape_inference.infer_shapes(layout.model).graph
    in_blocks = Counter(node.op_type for node in graph.node if node.name.startswith("blocks."))
    assert (in_blocks["Shape"], in_blocks["Transpose"]) == (0, 2 * 3)
    assert not [node for node in graph.node if ".ls" in node.name]
    shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
    tokens = [shapes[node.output[0]].dim[1].dim_value for node in graph.node if node.op_type == "Gelu"]
    assert tokens == [17, 1]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["vit", "mobile_net"])
def test_each_layout_stays_close_on_each_runtime_at_any_batch_size(exported, name, backend, tmp_path):
    model, layouts = exported[name]
    exact = scores(model)
    for layout in layouts:
        runner = opened(layout.quantised(), backend, tmp_path)
        rounded = runner.run(PIXELS)["room"]
        assert 0 < np.abs(rounded - exact).mean() < 0.1 * exact.std(axis=0).mean()
        np.testing.assert_allclose(runner.run(PIXELS[:7])["room"], rounded[:7], atol=1e-3)


def test_openvino_gives_the_same_for_linear_layers_as_convolutions(exported, tmp_path, monkeypatch):
    model, answers = exported["vit"][1][0].quantised(), {}
    for as_convolutions in (False, True):
        monkeypatch.setattr(
            "potstill.runtime.backends.openvino_cpu.lacks_int8_matrix_kernel", lambda choice=as_convolutions: choice
        )
        runner = opened(model, "openvino", tmp_path)
        answers[as_convolutions] = runner.run(PIXELS)["room"]
        operators = Counter(kernel.operator for kernel in runner.trace(PIXELS[:1], 1)[0])
        assert (operators["Convolution"] > 1) == as_convolutions
    np.testing.assert_allclose(answers[True], answers[False], atol=5e-3)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("inputs", [64, 30])
def test_the_largest_activations_do_not_saturate_a_sum(backend, inputs, tmp_path):
    """This can fail only without VNNI. The rule itself is checked on every CPU."""
    weights = np.random.default_rng(0).normal(0.5, 1, (1, 16, inputs, 1)).astype(np.float32)
    whole = (weights / weight_steps(weights)).round()[0, :, :, 0]
    assert np.abs(whole[:, 0::2] + whole[:, 1::2]).max() <= 128
    assert np.abs(whole).max() > (64 if inputs == 64 else 62)

    constants = {"one": np.float32(1), "zero": np.uint8(0), "whole": whole.T.astype(np.int8)}
    nodes = [
        helper.make_node("QuantizeLinear", [INPUT_NAME, "one", "zero"], ["bytes"]),
        helper.make_node("DequantizeLinear", ["bytes", "one", "zero"], ["tokens"]),
        helper.make_node("DequantizeLinear", ["whole", "one"], ["weights"]),
        helper.make_node("MatMul", ["tokens", "weights"], ["sums"]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8, width])]
        for name, width in ((INPUT_NAME, inputs), ("sums", 16))
    ]
    graph = helper.make_graph(nodes, "", *ports, [numpy_helper.from_array(v, name) for name, v in constants.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    sums = opened(model, backend, tmp_path).run(np.full((1, 8, inputs), 255, np.float32))["sums"]
    np.testing.assert_allclose(sums[0, 0], 255 * whole.sum(axis=1), atol=0.5)
