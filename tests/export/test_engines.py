"""What can be checked of TensorRT without a GPU: that our files parse and compile for the T4's architecture."""

import re
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import torch

from potstill.data.images import decode
from potstill.errors import CannotMeasure
from potstill.export.fp16 import fp16_attempts
from potstill.export.int8 import int8_attempts
from potstill.export.tracing import export_fp32
from potstill.models.backbones import build_backbone
from potstill.models.classifier import Classifier, Heads, InferenceModel
from potstill.models.embedding import EmbeddingHead
from potstill.runtime.signature import Signature, inspect_file
from potstill.spec import Architecture, Embedding, Head, ModelSpec, Unfamiliar
from potstill.store import Store
from potstill.training.unfamiliar import fit_unfamiliar
from tests.support import photo, pretrained


@pytest.fixture
def build_for_t4(trt):
    from potstill.runtime.backends.tensorrt_build import build_engine

    def target_t4(config):
        config.num_compute_capabilities = 1
        assert config.set_compute_capability(trt.ComputeCapability.SM75, 0)

    return partial(build_engine, adjust=target_t4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "blocks", "attentions"),
    [
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 128, None, 12),
        ("google/siglip-base-patch16-224", 224, 2, 2),
        ("facebook/dinov2-small", 112, 2, 2),
        ("mobilenetv3_large_100.ra_in1k", 144, None, 0),
    ],
)
def test_pretrained_models_compile_in_fp16_and_int8_with_fused_attention(
    build_for_t4, tmp_path, name, size, blocks, attentions
):
    from potstill.runtime.backends.tensorrt_cuda import LOG

    backbone, heads = (
        build_backbone(pretrained(name).folder, Architecture(size=size, blocks=blocks)),
        (Head(name="room", kind="single", classes=tuple("abcd")),),
    )
    width = backbone.width
    embeddings = {"embedding": EmbeddingHead(torch.ones(width), torch.randn(32, width), torch.ones(32))}
    embeddings["unfamiliar"] = fit_unfamiliar(torch.randn(128, width), torch.randn(64, width), 0.02)
    meanings = {"embedding": Embedding(width=32, close_from=0.5), "unfamiliar": Unfamiliar(share=0.02)}
    spec = ModelSpec(input=backbone.input, heads=heads, **meanings)
    export_fp32(
        InferenceModel(Classifier(backbone, Heads(heads, backbone.width), embeddings), heads),
        spec,
        path := tmp_path / "model.onnx",
    )
    model, pixels = onnx.load(path), np.stack([decode(photo(seed), size) for seed in range(4)])
    sizes = []
    for attempts in (fp16_attempts(model, pixels), int8_attempts(model, pixels, for_tensorrt=True, scratch=tmp_path)):
        onnx.save(next(attempts)[0], path)
        onnx.checker.check_model(path, full_check=True)
        assert len(build_for_t4(path, Signature.of(spec), 64, tmp_path / "timings")) > 100_000
        fused = {match for _, text in LOG.messages for match in re.findall(r"Name: (_gemm_mha_v2\w*)", text)}
        assert len(fused) >= attentions
        sizes.append(path.stat().st_size)
    assert sizes[1] < 0.8 * sizes[0]


def test_an_engine_is_rebuilt_when_model_gpu_or_tensorrt_change(trt, build_for_t4, trained, tmp_path, monkeypatch):
    from potstill.runtime.backends import tensorrt_build as engines

    builds, model = [], shutil.copy(trained.model / "model.fp16.onnx", tmp_path / "model.onnx")
    monkeypatch.setattr(engines, "build_engine", lambda *arguments: builds.append(1) or build_for_t4(*arguments))

    def builds_after(gpu="Tesla T4", max_batch=64):
        assert engines.cached_engine(model, inspect_file(model)[0], max_batch, gpu, Store(tmp_path)).stat().st_size
        return len(builds)

    assert [builds_after(), builds_after(), builds_after(gpu="NVIDIA L4"), builds_after(max_batch=8)] == [1, 1, 2, 3]
    monkeypatch.setattr(trt, "__version__", "99.0")
    assert builds_after() == 4
    (changed := onnx.load(model)).doc_string = "retrained"
    onnx.save(changed, model)
    assert builds_after() == 5


def test_a_file_that_does_not_parse_gives_tensorrts_cause(build_for_t4, trained, tmp_path):
    model = onnx.load(trained.model / "model.fp16.onnx")
    model.graph.node[3].op_type = "Unheard"
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(CannotMeasure, match="cannot parse"):
        build_for_t4(path, inspect_file(path)[0], 64, tmp_path / "timings")


def test_an_engine_has_profiles_for_small_and_large_batches_despite_a_warning_and_a_damaged_timing_cache(
    trt, build_for_t4, trained, tmp_path, capsys, monkeypatch
):
    from potstill.runtime.backends.tensorrt_build import LOG

    parse, profiles = trt.OnnxParser.parse_from_file, []

    def parse_with_warning(parser, path):
        LOG.log(trt.ILogger.Severity.WARNING, "INT64 weights were cast down")
        return parse(parser, path)

    def record(profile, name, *shapes):
        profiles.append([shape[0] for shape in shapes])
        return set_shape(profile, name, *shapes)

    set_shape, model = trt.IOptimizationProfile.set_shape, trained.model / "model.fp16.onnx"
    monkeypatch.setattr(trt.OnnxParser, "parse_from_file", parse_with_warning)
    monkeypatch.setattr(trt.IOptimizationProfile, "set_shape", record)
    (timings := tmp_path / "timings").write_bytes(b"cut off")
    assert build_for_t4(model, inspect_file(model)[0], 64, timings)
    assert profiles == [[1, 1, 4], [5, 32, 64]]
    assert "TensorRT warns: INT64 weights" in capsys.readouterr().err
    assert timings.read_bytes() != b"cut off"
