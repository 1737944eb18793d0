import numpy as np
import pytest
import timm
import torch
import transformers

import potstill
from potstill.data.images import decode
from potstill.importing.description import Description
from potstill.importing.from_library import described
from potstill.models.sources import fetch
from tests.support import photo

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
PHOTOS = [photo(number, size=(61 + 3 * number, 70)) for number in range(8)]


def save_vit(folder, processor, **config):
    config = transformers.ViTConfig(**SMALL, image_size=32, **config)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_a_timm_classifier_gives_timms_own_scores_from_files(tmp_path):
    torch.manual_seed(0)
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.85, "interpolation": "bicubic"}
    net = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings, zero_init_last=False).eval()
    net.fc.weight.data *= 5
    timm.models.save_for_hf(net, tmp_path / "theirs", {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    potstill.import_model(tmp_path / "theirs", tmp_path / "model")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    expected = net(torch.stack([transform(image) for image in PHOTOS])).softmax(dim=1).detach().numpy()
    rows = potstill.load(tmp_path / "model").predict(PHOTOS)
    np.testing.assert_allclose([[row[f"label.{name}"] for name in "abc"] for row in rows], expected, atol=1e-4)
    assert expected.std(axis=0).max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": {"height": 32, "width": 32}}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_an_image_processors_resizing_is_found(tmp_path, kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    name = save_vit(tmp_path, processor, id2label={0: "a", 1: "b"}, problem_type="multi_label_classification")
    _, spec = described(fetch(name), Description())
    wanted = spec.input
    for image in PHOTOS:
        theirs = processor(images=image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
        ours = decode(image, wanted.size, resizing=wanted.resizing)
        np.testing.assert_allclose(ours, 255 * (theirs * wanted.std + wanted.mean), atol=2.1)
    assert (spec.heads[0].classes, spec.heads[0].kind) == (("a", "b"), "multi")


def test_what_a_folder_does_not_state_is_asked_for(tmp_path, backbones):
    name = save_vit(tmp_path / "bare", None)
    for source, options, message in [
        (name, {"classes": "a,b"}, "--mean and --std"),
        (name, {"mean": 0.5, "std": 0.5}, "does not name its classes"),
        (backbones / "dinov2", {}, "no weights for classifier"),
    ]:
        with pytest.raises(potstill.BadInput, match=message):
            potstill.import_model(source, tmp_path / "model", **options)
