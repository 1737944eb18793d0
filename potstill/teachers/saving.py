"""A teacher as a plain transformers or timm classifier, one for each head."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import timm
import torch
from torch import Tensor, nn

from potstill.config import TeacherSettings
from potstill.errors import BadInput
from potstill.host import quiet_transformers
from potstill.models.backbones import Backbone, TransformersBackbone
from potstill.models.classifier import Heads
from potstill.models.preprocessing import matching_processor
from potstill.models.sources import FolderSource, Source
from potstill.spec import Head
from potstill.teachers.teacher import Teacher
from potstill.training.plan import Plan

Saver = Callable[[Path], None]


def save_teachers(plan: Plan, teachers: Sequence[Teacher], folder: Path) -> None:
    """Write each teacher that has `save` to `folder/NAME/HEAD`."""
    plans = {planned.settings.name: planned for planned in plan.teachers}
    for teacher in teachers:
        planned = plans[teacher.name]
        if planned.settings.save:
            save_teacher(planned.settings, planned.source, teacher, folder, plan.recipe.data.pad)


@quiet_transformers()
def save_teacher(settings: TeacherSettings, source: Source, teacher: Teacher, folder: Path, pad: bool) -> None:
    """Write one classifier for each of the teacher's heads."""
    backbone = teacher.embedder.load_backbone()
    for index, head in enumerate(teacher.heads.specs):
        save = plain_model(settings, source, backbone, teacher.heads, index, pad)
        save(folder / quote(settings.name, safe=" ") / quote(head.name, safe=" ").replace(".", "%2E"))


@quiet_transformers()
@torch.no_grad()
def plain_model(
    settings: TeacherSettings, source: Source, backbone: Backbone, heads: Heads, index: int, pad: bool
) -> Saver:
    """What writes the library's own classifier, once that has given the teacher's logits."""
    if not isinstance(source, FolderSource):
        raise BadInput(
            f"Teacher {settings.name!r} is your own module. Turn off `save`, and save `teacher.embedder.load()`."
        )
    size, head = backbone.input.size, heads.specs[index]
    normalised = torch.linspace(-1, 1, 3 * size**2).view(1, 3, size, size)
    try:
        if isinstance(backbone, TransformersBackbone):
            classify, save = _transformers(backbone, head, heads.layers[index], pad)
        else:
            classify, save = _timm(source, backbone, head, heads.layers[index], pad)
        expected = heads(backbone.embed(normalised))[head.name]
        torch.testing.assert_close(classify(normalised), expected, rtol=1e-3, atol=1e-3)
    except BadInput as error:
        raise BadInput(f"Teacher {settings.name!r} cannot be saved: {error}. Turn off `save`.") from error
    except Exception as error:  # Each architecture would fail in its own way.
        raise BadInput(
            f"Teacher {settings.name!r} cannot be saved: its library's classifier would pool features or resize "
            "images differently. Leave out `size`, and set `pooling` to mean for SigLIP and to own for others; or "
            "turn off `save`."
        ) from error
    return save


def _timm(
    source: FolderSource, backbone: Backbone, head: Head, layer: nn.Module, pad: bool
) -> tuple[Callable[[Tensor], Tensor], Saver]:
    size, options = backbone.input.size, dict[str, Any]()
    if backbone.net.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = size
    if hasattr(backbone.net, "patch_embed") and hasattr(backbone.net, "blocks"):
        options["depth"] = len(backbone.net.blocks)
    if backbone.pooling == "mean" and hasattr(backbone.net, "num_prefix_tokens"):
        options |= {"global_pool": "avg", "fc_norm": False}
    options = json.loads((source.folder / "config.json").read_text()).get("model_args", {}) | options
    options["num_classes"] = len(head.classes)
    net = timm.create_model(f"local-dir:{source.folder}", **options).eval()
    net.load_state_dict(backbone.net.state_dict(), strict=False)
    net.get_classifier().load_state_dict(layer.state_dict())
    net.pretrained_cfg |= {"input_size": (3, size, size), "num_classes": len(head.classes), "custom_load": False}
    net.pretrained_cfg |= {"crop_pct": 1.0, "crop_mode": "border" if pad else "squash", "interpolation": "bilinear"}
    config = {"label_names": list(head.classes)}
    return net, partial(timm.models.save_for_hf, net, model_config=config, model_args=options, safe_serialization=True)


def _transformers(
    backbone: Backbone, head: Head, layer: nn.Module, pad: bool
) -> tuple[Callable[[Tensor], Tensor], Saver]:
    import transformers

    config, contract = deepcopy(backbone.net.config), backbone.input
    if config.model_type == "dinov2":
        config.image_size = contract.size  # Its position table has been resized.
    if config.model_type == "siglip_vision_model":
        config = transformers.SiglipConfig(vision_config=config.to_dict())
    config.id2label, config.label2id = dict(enumerate(head.classes)), {name: at for at, name in enumerate(head.classes)}
    config.problem_type = f"{head.kind}_label_classification"
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    getattr(model, "vision_model", model.base_model).load_state_dict(backbone.net.state_dict())
    [part for part in model.classifier.modules() if isinstance(part, nn.Linear)][-1].load_state_dict(layer.state_dict())
    # No processor of the library pads as potstill does, and a wrong one is worse than none.
    processor = None if pad else matching_processor(contract)

    def save(folder: Path) -> None:
        model.save_pretrained(folder)
        if processor:
            processor.save_pretrained(folder)

    return lambda pixels: model(pixel_values=pixels).logits, save
