import numpy as np
import onnx
import timm
import torch

from potstill.export.tracing import export_fp32
from potstill.export.trial import open_as_shipped
from potstill.models.backbones import Backbone
from potstill.models.classifier import Classifier, Heads, InferenceModel
from potstill.models.folding import fold_branches
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.spec import Head, InputSpec, ModelSpec
from potstill.store import Store

HEADS = (Head(name="room", kind="single", classes=tuple("abcd")),)
SPEC = ModelSpec(input=InputSpec(size=32, mean=(0.5,) * 3, std=(0.25,) * 3), heads=HEADS)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)


def served(net):
    backbone = Backbone(net, SPEC.input, [], "own")
    return InferenceModel(Classifier(backbone, Heads(HEADS, backbone.width)), HEADS)


def with_branches():
    torch.manual_seed(0)
    blocks = [timm.models.byobnet.MobileOneBlock(channels, 8, num_conv_branches=3) for channels in (3, 8)]
    net = torch.nn.Sequential(*blocks, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    net(torch.randn(8, 3, 32, 32))  # Gives the batch norms statistics to fold.
    return served(net)


def test_training_branches_are_folded_in_the_file_and_kept_in_the_student(tmp_path):
    model = with_branches()
    weights = set(model.state_dict())
    export_fp32(model, SPEC, path := tmp_path / "model.onnx")
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert (operators.count("Conv"), operators.count("BatchNormalization")) == (2, 0)
    assert set(model.state_dict()) == weights
    expected = model(torch.from_numpy(PIXELS))[0].detach().numpy()
    np.testing.assert_allclose(OnnxCpuRunner(path, "fp32").run(PIXELS)["room"], expected, atol=1e-5)

    runner = open_as_shipped(path, SPEC, PIXELS, Store(tmp_path / "store"))
    np.testing.assert_allclose(runner.run(PIXELS, exclusive=True)["room"], expected, atol=0.02)
    assert open_as_shipped(path, SPEC, PIXELS, Store(tmp_path / "store"), int8=False).setup.precision == "fp32"


def test_a_fold_that_changes_the_answers_is_not_used():
    class Wrong(torch.nn.Flatten):
        def fuse(self):
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Sigmoid())

    model = served(torch.nn.Sequential(Wrong()))
    assert fold_branches(model, 32) is model
