"""Made-up photos and tiny backbones, on which the real pipeline runs in seconds."""

import csv
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from potstill.artifact import Artifact, onnx_file
from potstill.data.catalog import Catalog
from potstill.data.fingerprints import FINGERPRINT
from potstill.data.photos import Photos
from potstill.predictions import Predictions
from potstill.spec import Head

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}


def real_data(name):
    folder = Path(os.environ.get("POTSTILL_DATA", ROOT.parent / "shared" / "data")) / name
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; set POTSTILL_DATA")
    return folder


def pretrained(name):
    from potstill.errors import BadInput
    from potstill.models.sources import fetch

    try:
        return fetch(name)
    except BadInput as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def photo(seed, colour="red", tags=(), size=(96, 72)):
    """Blotches that make it unlike any other photo, on a colour, with a band for each tag."""
    blotches = np.random.default_rng(seed).integers(-40, 40, (9, 12, 1)) + COLOURS[colour]
    blotches[:2] = 250 if "sky" in tags else blotches[:2]
    blotches[-2:] = 5 if "floor" in tags else blotches[-2:]
    return Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_photos(folder, count, first=0):
    """A table with two photos per listing, a single-label and a multi-label column, and a few gaps."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = [["path", "listing", "colour", "tags"]]
    for number in range(first, first + count):
        colour = list(COLOURS)[number % 3]
        tags = [tag for bit, tag in enumerate(("sky", "floor")) if number // 3 >> bit & 1]
        photo(number, colour, tags).save(folder / f"images/{number:04}.jpg", quality=92)
        cells = ["" if number % 17 == 16 else colour, "?" if number % 19 == 18 else "|".join(tags) or "-"]
        rows.append([f"images/{number:04}.jpg", number // 2, *cells])
    return write_table(folder / "labels.csv", rows)


def write_backbones(folder):
    import timm
    import torch
    import transformers

    torch.manual_seed(0)
    for name, architecture in (("cnn", "test_resnet"), ("vit", "test_vit")):
        timm.models.save_for_hf(timm.create_model(architecture), folder / name, safe_serialization=True)
    eva = {"embed_dim": 32, "depth": 2, "num_heads": 2}
    model = timm.create_model("eva02_tiny_patch14_224", **eva)
    timm.models.save_for_hf(model, folder / "eva", model_args=eva, safe_serialization=True)
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    wide = small | {"intermediate_size": 64}
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**wide)).save_pretrained(folder / "siglip")
    transformers.Dinov2Model(transformers.Dinov2Config(**small)).save_pretrained(folder / "dinov2")
    names = dict(enumerate(["Red", "other", "Blue", "Green"]))
    classifier = transformers.ViTForImageClassification(transformers.ViTConfig(**wide, id2label=names))
    classifier.save_pretrained(folder / "classifier")
    transformers.IJepaModel(transformers.IJepaConfig(**wide)).save_pretrained(folder / "ijepa")
    transformers.RadioModel(transformers.RadioConfig(**small, max_img_size=64)).save_pretrained(folder / "radio")
    write_whole_siglip(folder / "whole-siglip", wide)
    return folder


def write_whole_siglip(folder, vision):
    import tokenizers
    import transformers

    words = {word: at for at, word in enumerate(["<pad>", "<unk>", *COLOURS, "sky", "floor", "grass"])}
    text = {
        "vocab_size": len(words),
        "max_position_embeddings": 8,
        "pad_token_id": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    text |= {key: value for key, value in vision.items() if key not in ("image_size", "patch_size")}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)


def read_rows(table):
    """With paths that hold from any folder."""
    with table.open(encoding="utf-8") as file:
        return [row | {"path": str(table.parent / row["path"])} for row in csv.DictReader(file)]


def write_rows(path, rows, columns=None):
    columns = columns or list(rows[0])
    return write_table(path, [columns, *([row[column] for column in columns] for row in rows)])


def downloaded(page, folder):
    """The corrected table of a review page, saved in this folder."""
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def rewrite_onnx(model_folder, change, variant="fp32"):
    """Plant a fault in an exported file, with a hash that matches, as a faulty exporter would have left it."""
    artifact = Artifact.open(model_folder)
    model = onnx.load(artifact.file(onnx_file(variant)))
    change(model)
    onnx.save(model, artifact.folder / onnx_file(variant))
    artifact.register(onnx_file(variant))
    artifact.save()


def scramble_heads(model):
    for weight in model.graph.initializer:
        if "heads.layers.0." in weight.name:
            weight.CopyFrom(
                onnx.numpy_helper.from_array(np.roll(onnx.numpy_helper.to_array(weight), 1, 0), weight.name)
            )


def made_up_catalog(head, targets, groups=None):
    count = len(targets)
    fingerprints = np.zeros(count, FINGERPRINT)
    fingerprints["id"] = [f"{row:032x}" for row in range(count)]
    photos = Photos([Path(f"{row}.jpg") for row in range(count)], fingerprints)
    groups = np.arange(count) if groups is None else groups
    zeros = np.zeros(count, int)
    return Catalog(
        photos, (head,), {head.name: np.asarray(targets, np.int8)}, groups, zeros, groups, zeros - 1, zeros > 0
    )


def answering(classes, answers):
    """A single-label model that gives these answers, by name, at 90% confidence."""
    head = Head(name="room", kind="single", classes=tuple(classes))
    scores = np.where(np.array(answers)[:, None] == np.array(head.classes), 0.9, 0.1 / (len(classes) - 1))
    return Predictions([""] * len(answers), (head,), {"room": scores})


def labelled(classes, truth, groups=None):
    model = answering(classes, truth)
    return made_up_catalog(model.heads[0], model.decisions("room"), groups)
