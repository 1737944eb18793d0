"""Importing a timm or transformers classifier."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import override

import numpy as np
import onnx
import timm.data
import torch
from PIL import Image
from torch import Tensor

from potstill.errors import BadInput
from potstill.export.tracing import export_fp32
from potstill.host import quiet_transformers
from potstill.importing.converted import Converted, comparison_images
from potstill.importing.description import Description, Stated, real_names
from potstill.importing.transforms import measured_resizing
from potstill.models.backbones import Backbone, is_timm
from potstill.models.classifier import Classifier, Heads, InferenceModel
from potstill.models.devices import using_torch
from potstill.models.preprocessing import image_processor
from potstill.models.sources import PROCESSOR_FILES, FolderSource, fetch
from potstill.progress import say
from potstill.spec import Architecture, Head, InputSpec, ModelSpec


class _OwnLogits(Heads):
    """For a backbone that has kept its classifier."""

    def __init__(self, head: Head) -> None:
        super().__init__([], 0)
        self.specs = (head,)

    @override
    def forward(self, features: Tensor) -> dict[str, Tensor]:
        (head,) = self.specs
        if len(head.classes) > features.shape[1]:
            features = torch.cat([torch.zeros_like(features), features], dim=1)
        return {head.name: features}


@using_torch()
def from_library(name: str, given: Description) -> Converted:
    """The classifier in this folder or of this name, traced with the preprocessing that its library gives it."""
    if given.output or given.scores:
        raise BadInput("--output and --scores describe an ONNX file. Leave them out.")
    source = fetch(name)
    backbone, spec = described(source, given)
    (head,) = spec.heads
    module = InferenceModel(Classifier(backbone, _OwnLogits(head)), [head])
    say("  Tracing it to ONNX")
    with tempfile.TemporaryDirectory() as scratch:
        export_fp32(module, spec, traced := Path(scratch) / "model.onnx")
        model = onnx.load(traced)
    with torch.no_grad():
        (expected,) = module(torch.tensor(comparison_images(spec.input.size)))
    return Converted(model, spec, {head.name: expected.numpy()}, source.licence, source.weights_sha256)


def described(source: FolderSource, given: Description) -> tuple[Backbone, ModelSpec]:
    """The whole classifier with its normalisation, and what it takes and gives."""
    name, backbone = source.name, source.backbone(Architecture(size=given.size), keep_classifier=True)
    stated = _stated_by_timm(backbone, name) if is_timm(source.folder) else _stated_by_transformers(backbone, source)
    if stated.mean and stated.resizing is None and not given.resize:
        raise BadInput(
            f"{name} makes a photo square in a way that potstill does not support. Choose the nearest with --resize: "
            "stretch, crop or pad."
        )
    size = given.size or stated.size or backbone.input.size
    if size != backbone.input.size:
        backbone = source.backbone(Architecture(size=size), keep_classifier=True)
    wanted = given.input_for(size, stated, name)
    head = given.head_for(backbone.width, stated, name, multi=stated.multi_label or bool(given.multi_label))
    backbone = type(backbone)(backbone.net, wanted, backbone.class_names, backbone.pooling)
    return backbone, ModelSpec(input=wanted, heads=(head,))


def _stated_by_timm(backbone: Backbone, name: str) -> Stated:
    net, classes = backbone.net, tuple(backbone.class_names)
    if not net.num_classes:
        raise BadInput(f"{name} is a backbone without a classifier. Train one on it with `potstill run`.")
    # timm's models for ImageNet carry no names. Their tag says what they were trained on.
    subset = timm.data.infer_imagenet_subset(net)
    if not classes and subset and subset.replace("imagenet-", "in")[:4] in str(net.pretrained_cfg.get("tag")):
        names = timm.data.ImageNetInfo(subset)
        classes = tuple(names.index_to_description(index) for index in range(net.num_classes))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    return _stated_by_transform(transform, backbone.input).model_copy(update={"classes": classes})


@quiet_transformers()
def _stated_by_transformers(backbone: Backbone, source: FolderSource) -> Stated:
    config, stated = backbone.net.config, Stated()
    if any((source.folder / name).exists() for name in PROCESSOR_FILES):
        processor = image_processor(source.folder, config.model_type)
        stated = _stated_by_transform(
            lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0], backbone.input
        )
    is_multi = config.problem_type == "multi_label_classification"
    return stated.model_copy(update={"classes": real_names(backbone.class_names), "multi_label": is_multi})


def _stated_by_transform(transform: Callable[[Image.Image], Tensor], colours: InputSpec) -> Stated:
    is_bgr = colours.channels == "bgr"

    def pixels(image: Image.Image) -> np.ndarray:
        values = 255 * (transform(image).permute(1, 2, 0).numpy() * colours.std + colours.mean)
        return values[..., ::-1] if is_bgr else values

    size = len(pixels(Image.new("RGB", (colours.size, colours.size))))
    return Stated(size=size, mean=colours.mean, std=colours.std, bgr=is_bgr, resizing=measured_resizing(pixels, size))
