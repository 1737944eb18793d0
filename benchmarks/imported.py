"""Imported classifiers against their own libraries on `houses`, and through export and the gate.

answers  Import each model, and compare its answers with its library's.
files    Export FP16 and INT8 files, and gate the INT8 file against the FP32 one. Needs `answers` first.

The transformers model has the weights of timm's ViT-Tiny, since ViT-Base takes 14 times as long.
vit_base does `answers` for google/vit-base-patch16-224, on every tenth photo.

No ImageNet labels exist for these photos, so each model's gate reads a table that the other model labelled.
"""

import csv
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from common import DATA, RUNS, publish, run_parts
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import potstill
from potstill.models.sources import fetch

MODELS = {"resnet18": "timm/resnet18.a1_in1k", "vit": str(RUNS / "imported" / "transformers-vit-tiny")}
PHOTOS = sorted((DATA / "houses").rglob("*.jpg"))
SAME_PIXELS_EVERY = 8
EXPORTED_WITH, GATED_ON = PHOTOS[:360], PHOTOS[-320:]
# The photos show a few dozen of ImageNet's classes.
POLICY = {"every_head": {"max_unjudged_classes": 1}}
VIT_BASE = "google/vit-base-patch16-224"
TENSOR_NAMES = {
    "^cls_token": "vit.embeddings.cls_token",
    "^pos_embed": "vit.embeddings.position_embeddings",
    "^patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "^blocks": "vit.encoder.layer",
    "^norm": "vit.layernorm",
    "^head": "classifier",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.qkv": "attention.attention.QKV",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def library(name):
    """The library's own functions from a photo to a tensor, and from a batch to logits."""
    folder = fetch(name).folder
    if name.startswith("timm/"):
        net = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(net)), net
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    net = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0], lambda batch: net(batch).logits


def write_vit_tiny(folder):
    """timm's weights, with the configuration, image processor and tensor names of transformers' ViT-Base."""
    weights = load_file(fetch("vit_tiny_patch16_224.augreg_in21k_ft_in1k").folder / "model.safetensors")
    state = {}
    for key, values in weights.items():
        for theirs, ours in TENSOR_NAMES.items():
            key = re.sub(theirs, ours, key)
        parts = zip(("query", "key", "value"), values.chunk(3), strict=True) if "QKV" in key else [("", values)]
        state |= {key.replace("QKV", part): tensor.clone() for part, tensor in parts}
    config = transformers.AutoConfig.from_pretrained(VIT_BASE)
    config.update({"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "layer_norm_eps": 1e-6})
    config.save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained(VIT_BASE).save_pretrained(folder)
    save_file(state, Path(folder) / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def compare(short, name, photos):
    folder = RUNS / "imported" / short
    shutil.rmtree(folder, ignore_errors=True)
    started = time.process_time()
    potstill.import_model(name, folder)
    seconds = time.process_time() - started
    model, (transform, net) = potstill.load(folder), library(name)
    wanted, classes = model.spec.input, model.spec.heads[0].classes
    theirs, differences = [], []
    for number, path in enumerate(photos):
        tensor = transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        scores = net(tensor[None]).softmax(dim=1).numpy()
        theirs.append(scores.argmax())
        if number % SAME_PIXELS_EVERY == 0:
            pixels = (255 * (tensor.permute(1, 2, 0).numpy() * wanted.std + wanted.mean)).round().astype(np.uint8)
            differences.append(np.abs(model.runner.run(pixels[None])["label"] - scores).max())
    np.save(folder.with_suffix(".npy"), theirs)
    same = sum(row["label"] == classes[at] for row, at in zip(model.stream(photos), theirs, strict=True))
    header = ["model", "CPU seconds to import", "same top answer", "largest score difference on the same pixels"]
    row = [short, f"{seconds:.0f}", f"{same:,} of {len(photos):,}", f"{max(differences):.1e} in {len(differences)}"]
    publish("An imported model against its library", header, [row])


def answers():
    write_vit_tiny(MODELS["vit"])
    for short, name in MODELS.items():
        compare(short, name, PHOTOS)


def vit_base():
    compare("vit-base", VIT_BASE, PHOTOS[::10])


def files():
    rows = []
    for short, other in zip(MODELS, reversed(MODELS), strict=True):
        folder = RUNS / "imported" / short
        classes = potstill.load(folder).spec.heads[0].classes
        labels = dict(zip(PHOTOS, np.load(folder.with_name(f"{other}.npy")), strict=True))
        with tempfile.TemporaryDirectory() as scratch:
            for path in EXPORTED_WITH:
                shutil.copy(path, scratch)
            try:
                exported = potstill.export_model(folder, ["fp16", "int8"], unlabelled=[scratch])
            except potstill.CheckFailed as failure:
                exported = failure.result
            with (table := Path(scratch) / "labels.csv").open("w", newline="") as file:
                cells = [[path, classes[labels[path]], "model"] for path in GATED_ON]
                csv.writer(file).writerows([["path", "label", "labelled_by"], *cells])
            gated = potstill.gate(folder, table, baseline=folder, precision="int8", policy=POLICY)
        for name, variant in exported["variants"].items():
            parity, speeds = variant["parity"]["val"], variant["images_per_second"].values()
            changed = f"{parity['changed_beyond_ties']:.1%} of {parity['images']}"
            outcome = "; ".join(parity["failures"]) or "passed"
            verdict = gated["verdict"] if name == "int8" else ""
            rows.append([short, name, outcome, changed, f"{max(speeds):.1f}" if speeds else "", verdict])
        for check in gated["checks"]:
            print(short, check["status"], check["name"], check["detail"], sep=": ", flush=True)
    publish("Their files", ["model", "file", "parity", "changed, near-ties aside", "images/s", "gate"], rows)


if __name__ == "__main__":
    run_parts(__doc__, answers, files, vit_base)
