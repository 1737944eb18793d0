"""Real architectures, as PyTorch's two exporters write them for one batch size."""

import numpy as np
import onnx
import pytest
import timm
import torch
from torchvision.models import VisionTransformer

import potstill
from potstill.export.drawn_images import draw_images
from potstill.export.fp16 import fp16_attempts, rounded_like_a_gpu
from potstill.export.int8 import int8_attempts
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.signature import Signature

NETWORKS = {
    "mobilenet": lambda: timm.create_model("mobilenetv3_small_050", num_classes=3),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "vit": lambda: timm.create_model("test_vit", img_size=32, depth=2, num_classes=3),
    "torchvision-vit": lambda: VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
}
PIXELS = draw_images(7, 32)


def exported_and_imported(folder, name, batch, **options):
    """The imported graph, and PyTorch's scores."""
    torch.manual_seed(0)
    net = NETWORKS[name]().eval()
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    torch.onnx.export(net, (torch.zeros(batch, 3, 32, 32),), folder / "theirs.onnx", verbose=False, **options)
    potstill.import_model(folder / "theirs.onnx", folder / "model", classes="a,b,c", mean=0, std=1)
    expected = net(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255).softmax(dim=1).detach().numpy()
    return onnx.load(folder / "model" / "model.fp32.onnx"), expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "batch", "options"),
    [
        *((name, 1, {"dynamo": False, "opset_version": 14}) for name in NETWORKS),
        ("torchvision-vit", 4, {"dynamo": False, "opset_version": 17}),
        ("torchvision-vit", 1, {}),
        ("vit", 2, {}),
    ],
)
def test_it_takes_any_batch_in_every_precision(tmp_path, name, batch, options):
    model, expected = exported_and_imported(tmp_path, name, batch, **options)
    forms = [model, rounded_like_a_gpu(next(fp16_attempts(model, PIXELS))[0])]
    forms += [next(int8_attempts(model, PIXELS, for_tensorrt, tmp_path))[0] for for_tensorrt in (False, True)]
    assert all("QuantizeLinear" in {node.op_type for node in form.graph.node} for form in forms[2:])
    forms[3] = rounded_like_a_gpu(forms[3])
    for form, tolerance in zip(forms, (1e-4, 0.01, 0.1, 0.1), strict=True):
        scores = OnnxCpuRunner(form.SerializeToString(), "fp32").run(PIXELS)["label"]
        np.testing.assert_allclose(scores, expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_compiles_for_a_t4(tmp_path, trt):
    from potstill.runtime.backends.tensorrt_build import build_engine

    def target_t4(config):
        config.num_compute_capabilities = 1
        assert config.set_compute_capability(trt.ComputeCapability.SM75, 0)

    model, _ = exported_and_imported(tmp_path, "vit", 1, dynamo=False)
    signature = Signature.of(potstill.load(tmp_path / "model").spec)
    for attempts in (fp16_attempts(model, PIXELS), int8_attempts(model, PIXELS, True, tmp_path)):
        onnx.save(next(attempts)[0], path := tmp_path / "lower.onnx")
        assert len(build_engine(path, signature, 64, tmp_path / "timings", adjust=target_t4)) > 10_000
