"""A finished classifier as a teacher: its logits are its features, and its heads pick classes from them by name."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from potstill.artifact import MANIFEST_FILE, WEIGHTS_FILE, Artifact
from potstill.config import TeacherSettings
from potstill.errors import BadInput, some
from potstill.models.backbones import build_backbone
from potstill.models.classifier import Classifier, Heads, load_inference_model
from potstill.models.sources import Source, fetch
from potstill.spec import Head, name_key
from potstill.store import make_key
from potstill.teachers.ensemble import Teacher
from potstill.training.features import Embedder, weight_bytes


class _JoinedLogits(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat(list(self.classifier(pixels).values()), dim=1)


def ready_teacher(settings: TeacherSettings, heads: Sequence[Head], pad: bool) -> tuple[Source, Teacher]:
    folder = Path(settings.backbone)
    load: Callable[[], nn.Module]
    built: nn.Module
    if (folder / MANIFEST_FILE).exists() or (folder / "model" / MANIFEST_FILE).exists():
        artifact = Artifact.open(folder)
        spec = artifact.manifest.spec
        if spec.input.pad != pad:
            raise BadInput(f"Teacher {settings.name!r} was trained with `data.pad: {spec.input.pad}`. Set the same.")
        licences = ", ".join(sorted({backbone["licence"] for backbone in artifact.manifest.backbones}))
        source = Source(settings.backbone, folder, licences, {WEIGHTS_FILE: artifact.manifest.files[WEIGHTS_FILE]})
        contract, outputs = spec.input, {head.name: head.classes for head in spec.heads}
        load = lambda: _JoinedLogits(load_inference_model(artifact).classifier)  # noqa: E731
        built = load()
    else:
        source = fetch(settings.backbone)
        load = lambda: build_backbone(source.folder, settings.size, None, keep_classifier=True)  # noqa: E731
        built = backbone = load()
        contract, outputs = backbone.input, {"": tuple(backbone.class_names)}
    names = [name for classes in outputs.values() for name in classes]
    picks = {head: columns for head in heads if (columns := _columns(head, outputs))}
    if not picks:
        raise BadInput(
            f"Teacher {settings.name!r} knows all classes of no head. Its classes are: {some(names) or 'not named'}; "
            f"{heads[0].name!r} needs: {some(heads[0].classes)}. Rename them in its config.json, or use `mode: frozen`."
        )
    picked = Heads(list(picks), len(names))
    for layer, columns in zip(picked.layers, picks.values(), strict=True):
        layer.load_state_dict({"weight": torch.eye(len(names))[columns], "bias": torch.zeros(len(columns))})
    key = make_key(source.key, contract, "ready")
    embedder = Embedder(settings.name, key, contract.size, len(names), weight_bytes(built), load)
    return source, Teacher(make_key(embedder.key, list(picks)), embedder, picked, out_of_fold={}, tuned=False)


def _columns(head: Head, outputs: dict[str, tuple[str, ...]]) -> list[int] | None:
    """Where the head's classes are among the teacher's outputs. A teacher's head of the same name goes first."""
    found, start = {}, 0
    for name, classes in outputs.items():
        positions = {name_key(label): start + at for at, label in enumerate(classes)}
        if head.positions().keys() <= positions.keys():
            found[name_key(name)] = [positions[key] for key in head.positions()]
        start += len(classes)
    return found.get(name_key(head.name)) or next(iter(found.values()), None)
