"""Faults that lower precision brings out, planted in a network small enough to know every layer of."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import potstill
from potstill.artifact import Artifact, Manifest, onnx_file
from potstill.config import ExportSettings
from potstill.export.fp16 import rounded_like_a_gpu, to_fp16
from potstill.export.parity_images import HeldOut, int8_parity
from potstill.export.tracing import export_fp32
from potstill.export.variants import add_variants
from potstill.predictions import Predictions
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.spec import Architecture, Head, InputSpec, ModelSpec
from tests.support import labelled

HEAD = Head(name="room", kind="single", classes=tuple("abcd"))
SPEC = ModelSpec(input=InputSpec(size=4, mean=(0, 0, 0), std=(1, 1, 1)), heads=(HEAD,))
PIXELS = np.random.default_rng(0).integers(0, 256, (400, 4, 4, 3), np.uint8)
LIMITS = ExportSettings().parity


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(48, 48) for _ in range(5))
        for layer in self.layers:
            torch.nn.init.orthogonal_(layer.weight)
        self.heads = torch.nn.ModuleList([torch.nn.Linear(48, 4)])
        self.eval()

    def forward(self, pixels):
        values = pixels.float().flatten(1) / 64 - 2
        for layer in self.layers:
            values = layer(values)
        return (self.heads[0](values).softmax(dim=1),)

    @torch.no_grad()
    def with_hidden_outlier(self, scale, offset):
        """The same function, with one huge channel between layers 2 and 3, as large ViTs have."""
        self.layers[2].weight[0] *= scale
        self.layers[2].bias[0] = self.layers[2].bias[0] * scale + offset
        self.layers[3].weight[:, 0] /= scale
        self.layers[3].bias -= self.layers[3].weight[:, 0] * offset
        return self


def exported(network, folder):
    manifest = Manifest(spec=SPEC, architecture=Architecture(), recipe={}, data_digest="", backbones=[], machine={})
    artifact = Artifact(folder, manifest)
    export_fp32(network, SPEC, folder / onnx_file("fp32"))
    artifact.register(onnx_file("fp32"))
    reference = Predictions(
        [""] * len(PIXELS), (HEAD,), {"room": network(torch.from_numpy(PIXELS))[0].detach().numpy()}
    )

    def add(precision, **limits):
        splits, limits = {"val": HeldOut(PIXELS, reference, None)}, LIMITS[precision].model_copy(update=limits)
        list(add_variants(artifact, precision, PIXELS[:128], splits, limits))
        artifact.save()
        return manifest.variants[precision]

    return add


def test_layers_that_overflow_fp16_are_found_and_stay_fp32(tmp_path):
    add = exported(Network().with_hidden_outlier(scale=1e5, offset=0), tmp_path)
    naive = rounded_like_a_gpu(to_fp16(onnx.load(tmp_path / onnx_file("fp32")), set()))
    assert not np.isfinite(OnnxCpuRunner(naive.SerializeToString(), "fp16").run(PIXELS)["room"]).all()
    variant = add("fp16")
    assert variant.passed
    assert variant.kept_in_float == ["layers.2", "layers.3"]


def test_layers_that_lose_their_digits_in_fp16_stay_fp32_too(tmp_path):
    variant = exported(Network().with_hidden_outlier(scale=1, offset=9000), tmp_path)("fp16")
    assert variant.passed
    assert {"layers.2", "layers.3"} <= set(variant.kept_in_float)


def test_one_wide_channel_is_evened_out_and_costs_no_layer_its_int8(tmp_path):
    variant = exported(Network().with_hidden_outlier(scale=100, offset=0), tmp_path)("int8")
    assert variant.passed
    assert variant.kept_in_float == []


def test_a_graph_that_cannot_be_quantised_is_rejected_with_the_reason(tmp_path, monkeypatch):
    def refuse(*_):
        raise ValueError("an unheard operator")

    monkeypatch.setattr("potstill.export.int8.calibrate", refuse)
    variant = exported(Network(), tmp_path)("int8")
    assert variant.parity["val"].failures == ["the graph cannot be quantised (an unheard operator)"]
    assert not (tmp_path / onnx_file("int8")).exists()


def test_a_layer_that_int8_ruins_stays_in_float(tmp_path):
    variant = exported(Network().with_hidden_outlier(scale=3000, offset=0), tmp_path)("int8")
    assert variant.passed
    assert variant.kept_in_float == ["layers.3"]
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / onnx_file("int8")).graph.node}


def test_only_a_run_on_a_cpu_exports_int8_unasked():
    assert ExportSettings().precisions_on("cpu") == ["fp32", "fp16", "int8"]
    assert ExportSettings().precisions_on("cuda") == ["fp32", "fp16"]
    assert ExportSettings(precisions="fp16").precisions_on("cpu") == ["fp32", "fp16"]


def test_a_variant_that_cannot_meet_its_budget_is_rejected_with_the_reason(tmp_path):
    variant = exported(Network(), tmp_path)("int8", max_score_difference=1e-6)
    assert "a score moved by" in variant.parity["val"].failures[0]
    assert not (tmp_path / onnx_file("int8")).exists()


@pytest.mark.parametrize(("lost", "gained", "passes"), [(5, 4, True), (13, 6, False)])
def test_int8_passes_only_when_a_loss_beyond_the_limit_is_ruled_out(lost, gained, passes):
    """Only near-ties turn, and the measured loss is within the limit of 1 point both times."""
    catalog = labelled("ab", ["a"] * 1000)
    before = np.tile([0.9, 0.1], (1000, 1))
    before[:lost], before[lost : lost + gained] = (0.51, 0.49), (0.49, 0.51)
    after = before.copy()
    after[: lost + gained] = before[: lost + gained, ::-1]
    val = HeldOut(PIXELS, Predictions(catalog.photos.ids, catalog.heads, {"room": before}), catalog)
    runner = SimpleNamespace(run_all=lambda _: {"room": after}, setup=SimpleNamespace(precision="int8"))
    parity, _ = int8_parity(val, None, runner, LIMITS["int8"])
    assert parity.heads["room"].metric_change == pytest.approx((gained - lost) / 1000)
    assert (not parity.failures) == passes


@pytest.mark.parametrize(("labels", "tagged", "turned", "passes"), [(8, 1000, 200, True), (1, 50, 8, False)])
def test_a_turned_label_counts_by_its_share_of_all_labels_given(labels, tagged, turned, passes):
    """As many near-ties turn right as wrong. That is a fifth of many-labelled photos, or a few with a rare label."""
    head = Head(name="tags", kind="multi", classes=tuple("abcdefghij"))
    targets = np.zeros((1000, 10), np.int8)
    targets[:tagged, :labels] = 1
    before = np.where(targets, 0.9, 0.1)
    before[:turned, 0] = np.resize([0.51, 0.49], turned)
    after = before.copy()
    after[:turned, 0] = 1 - before[:turned, 0]
    catalog = replace(labelled("ab", ["a"] * 1000), heads=(head,), targets={"tags": targets})
    val = HeldOut(PIXELS, Predictions(catalog.photos.ids, (head,), {"tags": before}), catalog)
    runner = SimpleNamespace(run_all=lambda _: {"tags": after}, setup=SimpleNamespace(precision="int8"))
    parity, _ = int8_parity(val, None, runner, LIMITS["int8"])
    assert parity.heads["tags"].metric_change == pytest.approx(0)
    assert ["cannot be ruled out" in failure for failure in parity.failures] == ([] if passes else [True])


@pytest.mark.parametrize(("after", "failed"), [([0.499, 0.501], False), ([np.nan, np.nan], True)])
def test_a_near_tie_may_turn_but_nan_never_passes(after, failed):
    from potstill.evaluation.parity import compare

    head = Head(name="h", kind="single", classes=("a", "b"))
    reference, candidate = (Predictions([""], (head,), {"h": np.array([row])}) for row in ([0.501, 0.499], after))
    parity = compare(reference, candidate, None, LIMITS["fp16"], "fp16")
    assert (parity.changed, bool(parity.failures)) == (1, failed)


@pytest.mark.parametrize("student", ["dinov2", "siglip", "vit"])
def test_a_transformers_embedding_is_exported(recipe, backbones, tmp_path, student):
    settings = {"backbone": str(backbones / student), "epochs": 1, "control_rates": [], "pooling": "mean"}
    usual = {"export.precisions": None} if student == "dinov2" else {}
    summary = potstill.run(recipe, tmp_path, overrides={"student": settings} | usual)
    assert summary["passed"]
    assert potstill.load(tmp_path, backend="torch", device="cpu").spec.embedding
    assert list(summary["variants"]) == ["fp32", "fp16", *(["int8"] if usual else [])]


def test_any_choice_of_nodes_can_stay_in_fp32(trained):
    model, random = onnx.load(trained.model / "model.fp32.onnx"), np.random.default_rng(0)
    names, pixels = [node.name for node in model.graph.node], random.integers(0, 255, (2, 32, 32, 3), np.uint8)
    expected = OnnxCpuRunner(model.SerializeToString(), "fp32").run(pixels)["colour"]
    for share in (0.2, 0.5, 0.8, 1):
        halved = to_fp16(model, {name for name in names if random.random() < share})
        scores = OnnxCpuRunner(halved.SerializeToString(), "fp16").run(pixels)["colour"]
        assert scores == pytest.approx(expected, abs=0.03)
