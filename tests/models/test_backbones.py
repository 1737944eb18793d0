"""What a backbone is given, which code it runs, and whether it trains and exports."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import potstill
from potstill.artifact import Artifact
from potstill.config import TeacherSettings
from potstill.errors import BadInput
from potstill.export.tracing import export_fp32
from potstill.models.backbones import Backbone, build_backbone
from potstill.models.classifier import Classifier, Heads, InferenceModel, load_inference_model
from potstill.models.sources import fetch
from potstill.models.text import class_vectors
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.spec import Architecture, Head, ModelSpec
from potstill.store import Store
from potstill.teachers.planning import plan_teacher
from tests.support import ROOT, photo, write_photos

SMALL = Architecture(size=32)
COLOUR = (90, 200, 10)
HEAD = Head(name="colour", kind="single", classes=("blue", "red"))
ONE_EPOCH = {
    "teachers.vit.mode": "frozen",
    "student": {"epochs": 1, "control_rates": [], "same_room": False},
    "export.precisions": "fp32",
    "report.learning_curve": [],
}


def network_input(backbone):
    """What the library's own model receives for a photo of one colour."""
    seen, size = [], backbone.input.size
    backbone.net.register_forward_pre_hook(lambda _, __, given: seen.append(given["pixel_values"]), with_kwargs=True)
    backbone(torch.tensor(COLOUR).float().view(1, 3, 1, 1).expand(1, 3, size, size))
    return seen[0][0, :, 9, 9].tolist()


def processed(processor):
    pixels = processor(Image.new("RGB", (50, 40), COLOUR), return_tensors="pt").pixel_values[0]
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].tolist()


@pytest.fixture
def folder(backbones, tmp_path):
    return shutil.copytree(backbones / "dinov2", tmp_path / "backbone")


@pytest.mark.parametrize(
    "stated",
    [
        {"image_processor_type": "MobileViTImageProcessor"},
        {"feature_extractor_type": "MobileViTFeatureExtractor", "do_flip_channel_order": False},
        {"image_processor_type": "PPLCNetImageProcessor"},
        {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "rescale_factor": 1 / 127.5},
        {"image_processor_type": "CLIPImageProcessor"},
        {"image_processor_type": "ViTImageProcessor", "do_rescale": False, "do_normalize": False},
        {"image_processor_type": "ViTImageProcessor", "image_mean": 0.3, "image_std": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_backbone_gets_what_its_own_processor_gives(folder, stated, nested):
    name = "processor_config.json" if nested else "preprocessor_config.json"
    before = fetch(str(folder)).key
    (folder / name).write_text(json.dumps({"image_processor": stated} if nested else stated))
    expected = processed(transformers.AutoImageProcessor.from_pretrained(folder))
    assert network_input(build_backbone(folder, SMALL)) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert fetch(str(folder)).key != before


def test_a_processor_that_no_model_can_hold_is_refused(folder):
    stated = {"image_processor_type": "ViTImageProcessor", "image_std": [0.5, 0.5, -0.5]}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    with pytest.raises(BadInput, match="image processor"):
        build_backbone(folder, SMALL)


def test_a_processors_own_code_is_never_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('this file was run')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "dinov2_with_registers"}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
    stated = {"auto_map": {"AutoImageProcessor": "custom.Processor"}, "image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    assert network_input(build_backbone(folder, SMALL)) == pytest.approx((np.array(COLOUR) / 255 - 0.1) / 0.2)


def test_reversed_colours_reach_the_onnx_file_the_stored_model_and_the_saved_teacher(folder, recipe, tmp_path):
    processor = transformers.MobileViTImageProcessor()
    processor.save_pretrained(folder)
    changes = {"teachers.siglip": {"backbone": folder, "save": True}, "student.backbone": folder}
    potstill.run(recipe, tmp_path / "run", overrides=ONE_EPOCH | changes)
    assert potstill.load(tmp_path / "run").predict([photo(1, "red")])[0]["colour"] == "red"
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path / "run/teachers/siglip/colour")
    assert processed(saved) == pytest.approx(processed(processor))
    assert saved(photo(1), return_tensors="pt").pixel_values.shape == (1, 3, 32, 32)

    artifact = Artifact.open(tmp_path / "run/model")
    transformers.ViTImageProcessor().save_pretrained(artifact.folder / "backbone")
    artifact.register("backbone/preprocessor_config.json")
    assert network_input(load_inference_model(artifact).classifier.backbone) == pytest.approx(processed(processor))


def test_a_teacher_is_not_saved_with_a_processor_that_does_not_match(folder):
    transformers.PPLCNetImageProcessor().save_pretrained(folder)
    with pytest.raises(BadInput, match=r"no image processor.*Turn off `save`"):
        plan_teacher(TeacherSettings(backbone=str(folder), save=True), (HEAD,), Store())


def test_no_model_takes_kernels_from_the_hub(backbones, tmp_path, monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("transformers looked for kernels")

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", forbidden, raising=False)
    build_backbone(backbones / "dinov2", SMALL).train()
    build_backbone(backbones / "classifier", SMALL, keep_classifier=True).train()
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path))
    assert class_vectors(fetch(str(backbones / "whole-siglip")), HEAD, {}, Store()).shape == (2, 32)


def test_a_changed_tokenizer_gives_new_class_vectors(backbones, tmp_path):
    folder = shutil.copytree(backbones / "whole-siglip", tmp_path / "siglip")
    before = class_vectors(fetch(str(folder)), HEAD, {}, Store())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["blue"], words["red"] = words["red"], words["blue"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert class_vectors(fetch(str(folder)), HEAD, {}, Store()) == pytest.approx(before[::-1], abs=1e-5)


@pytest.mark.parametrize("name", ["dinov2", "whole-siglip"])
def test_a_config_cannot_name_attention_code_on_the_hub(backbones, name, tmp_path, monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("transformers looked for attention code")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", forbidden)
    folder = shutil.copytree(backbones / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config.get("vision_config", {})):
        part["attn_implementation"] = "someone/attention"
    (folder / "config.json").write_text(json.dumps(config))
    assert build_backbone(folder, SMALL).net.config._attn_implementation == "sdpa"


TRAIN_AND_TIME = """
import json, sys, potstill.student.candidates
potstill.student.candidates.trial_export = lambda *_: None  # It would take most of this test's time.
for options in ({"dry_run": True}, {"until": "student"}):
    potstill.run(sys.argv[1], sys.argv[2], overrides=json.loads(sys.argv[3]), **options)
"""


@pytest.mark.slow
def test_a_strided_pointwise_stem_trains_as_teacher_and_student_and_is_timed(recipe, tmp_path):
    small = {"layers": [1, 1, 1, 1], "embed_dims": [16, 16, 16, 16]}
    net = timm.create_model("fastvit_t8", **small)
    timm.models.save_for_hf(net, tmp_path / "fastvit", model_args=small, safe_serialization=True)
    fastvit = {"backbone": str(tmp_path / "fastvit"), "size": 144, "epochs": 1}
    overrides = {"teachers": [fastvit | {"mode": "full"}], "student": fastvit | {"control_rates": []}}
    overrides |= {"report.learning_curve": [], "data.source": str(write_photos(tmp_path / "photos", 60))}
    command = [sys.executable, "-c", TRAIN_AND_TIME, recipe, tmp_path / "run", json.dumps(overrides)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr


def test_a_transformers_swin_exports(tmp_path):
    config = transformers.SwinConfig(image_size=32, embed_dim=16, depths=[1], num_heads=[2], window_size=4)
    transformers.SwinModel(config).save_pretrained(tmp_path)
    backbone, pixels = build_backbone(tmp_path, SMALL), torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    served = InferenceModel(Classifier(backbone, Heads([HEAD], backbone.width)), [HEAD])
    export_fp32(served, ModelSpec(input=backbone.input, heads=(HEAD,)), tmp_path / "swin.onnx")
    scores = OnnxCpuRunner(tmp_path / "swin.onnx", "fp32").run(pixels.numpy())["colour"]
    assert scores == pytest.approx(served(pixels)[0].detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_a_student_that_cannot_be_exported_is_refused_before_training(
    recipe, backbones, options, cli, tmp_path, monkeypatch
):
    def fixing_the_batch_size(backbone, normalised):
        return torch.cat([backbone.net(image[None]) for image in normalised])

    monkeypatch.setattr(Backbone, "embed", fixing_the_batch_size)
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    changes = ["--set", f"teachers=[{backbones / 'siglip'}]", "--set", "student={size: 24, same_room: false}"]
    result = cli("run", recipe, "--out", tmp_path / "run", *changes, *options)
    assert (result.code, "cnn at 24 px cannot ship" in result.err) == (2, True)
    assert not list(Store().root.glob("probes/*"))


def test_quick_recipe_takes_convolutional_candidates(backbones, table):
    candidates = [{"backbone": backbones / name, "size": 32} for name in ("cnn", "dinov2")]
    overrides = {
        "device": "cpu",
        "data": {"source": table, "labels": ["colour", "tags"], "group": "listing"},
        "teachers.dinov2": {"backbone": backbones / "dinov2", "size": 32},
        "student": {"min_images_per_second": 1e-6, "candidates": candidates},
    }
    plan = potstill.prepare(ROOT / "configs/quick.yaml", overrides=overrides)
    cheapest_first = [student.settings for student in plan.students]
    assert [(one.tuned_blocks, one.store_activations) for one in cheapest_first] == [(2, True), (None, False)]


@pytest.mark.parametrize("swiglu", [False, True])
def test_weights_that_were_stored_under_an_earlier_transformers_names_load(tmp_path, swiglu):
    """DINOv2's attention layers were renamed after transformers 5.17, and its SwiGLU layer was split in two."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
    net = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, use_swiglu_ffn=swiglu))
    net.save_pretrained(tmp_path)  # Its files keep the earlier names.
    trained = build_backbone(tmp_path, Architecture(size=28))
    stored = {f"net.{name}": weight for name, weight in load_file(tmp_path / "model.safetensors").items()}
    stored["net.embeddings.position_embeddings"] = trained.net.embeddings.position_embeddings
    query = "net.encoder.layer.0.attention.attention.query.weight"
    assert query in stored and query not in trained.state_dict()

    opened, pixels = build_backbone(tmp_path, Architecture(size=28), trained_on=trained.input), torch.rand(2, 3, 28, 28)
    opened.load_state_dict(stored)
    assert torch.equal(opened(255 * pixels), trained(255 * pixels))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*layer\.1\."):
        opened.load_state_dict(stored | {query.replace("layer.0", "layer.1"): stored[query]})
    del stored[query]
    with pytest.raises(RuntimeError, match="Missing key"):
        opened.load_state_dict(stored)
