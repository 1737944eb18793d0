"""A finished classifier as a teacher: its logits are its features, and its heads pick classes from them by name."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from potstill.artifact import WEIGHTS_FILE, Artifact, is_model_folder, onnx_file
from potstill.config import TeacherSettings
from potstill.errors import BadInput, first_few
from potstill.models.classifier import Classifier, Heads, load_inference_model
from potstill.models.sources import FolderSource, Source, fetch, licences_of
from potstill.spec import Architecture, Head, name_key
from potstill.store import make_key
from potstill.teachers.from_file import FileEmbedder
from potstill.training.features import Embedder, pretrained_embedder, weight_bytes
from potstill.training.plan import TeacherPlan

ClassesByOutput = dict[str, tuple[str, ...]]


def plan_ready_teacher(
    settings: TeacherSettings, heads: Sequence[Head], pad: bool, source: Source | None = None
) -> TeacherPlan:
    """The teacher of each of these heads whose classes it has."""
    if source is None and is_model_folder(settings.backbone):
        source, embedder, outputs = _potstill_model(settings, pad)
    else:
        source = source or fetch(settings.backbone)
        embedder = pretrained_embedder(settings.name, source, Architecture(size=settings.size), keep_classifier=True)
        outputs = {"": tuple(embedder.load_backbone().class_names)}
    names = [name for classes in outputs.values() for name in classes]
    columns_by_head = {head: columns for head in heads if (columns := _columns(head, outputs))}
    if not columns_by_head:
        raise BadInput(
            f"Teacher {settings.name!r} cannot teach any head, since it does not know all the classes of any of them. "
            f"{heads[0].name!r} has {first_few(heads[0].classes)}, and the teacher has "
            f"{first_few(names) or 'no class names'}. Give its classes the data's names. If classes were added, use "
            "`mode: frozen` or --start-from. If the photos have no labels, name their folder with --unlabelled alone."
        )
    picking = Heads(list(columns_by_head), len(names))
    for layer, columns in zip(picking.layers, columns_by_head.values(), strict=True):
        layer.load_state_dict({"weight": torch.eye(len(names))[columns], "bias": torch.zeros(len(columns))})
    return TeacherPlan(settings, source, embedder, embedder, picking.specs, ready_heads=picking)


class _JoinedLogits(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat(list(self.classifier(pixels).values()), dim=1)


def own_heads(settings: TeacherSettings) -> tuple[Head, ...]:
    """The heads of a teacher that is a model folder, for the logits of its embedder."""
    artifact = Artifact.open(settings.backbone)
    heads = artifact.manifest.spec.heads
    # An exported file has divided its logits by the temperature already.
    return heads if artifact.has_network else tuple(head.model_copy(update={"temperature": 1.0}) for head in heads)


def _potstill_model(settings: TeacherSettings, pad: bool) -> tuple[Source, Embedder, ClassesByOutput]:
    artifact = Artifact.open(settings.backbone)
    manifest, spec = artifact.manifest, artifact.manifest.spec
    if spec.input.pad != pad and not spec.input.resizing:
        raise BadInput(f"Teacher {settings.name!r} was trained with `data.pad: {spec.input.pad}`. Use the same value.")
    weights = WEIGHTS_FILE if artifact.has_network else onnx_file("fp32")
    source = FolderSource(settings.backbone, licences_of(artifact), {weights: manifest.files[weights]}, artifact.folder)
    outputs = {head.name: head.classes for head in spec.heads}
    if not artifact.has_network:
        return source, FileEmbedder.of(settings.name, artifact), outputs

    def load() -> nn.Module:
        return _JoinedLogits(load_inference_model(artifact).classifier)

    key, width = make_key(source.key, manifest.architecture, spec.input), sum(map(len, outputs.values()))
    return source, Embedder(settings.name, key, spec.input.size, width, weight_bytes(load()), load), outputs


def _columns(head: Head, outputs: ClassesByOutput) -> list[int] | None:
    """Where the head's classes are among the teacher's outputs. A teacher's head of the same name goes first."""
    matches, start = {}, 0
    for name, classes in outputs.items():
        positions = {name_key(label): start + offset for offset, label in enumerate(classes)}
        if head.positions().keys() <= positions.keys():
            matches[name_key(name)] = [positions[key] for key in head.positions()]
        start += len(classes)
    return matches.get(name_key(head.name)) or next(iter(matches.values()), None)
