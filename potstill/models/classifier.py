"""A backbone with its heads: one class for teachers and students."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from potstill.artifact import BACKBONE_FOLDER, WEIGHTS_FILE, Artifact
from potstill.models.backbones import Backbone, build_backbone
from potstill.models.embedding import EmbeddingHead, with_textures
from potstill.spec import Head
from potstill.training.augmentation import apply_augmentation


def head_layer(width: int, outputs: int, hidden: int | None) -> nn.Module:
    if hidden is None:
        return nn.Linear(width, outputs)
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Heads(nn.Module):
    """One linear layer or small MLP per head, on the backbone's features."""

    def __init__(self, heads: Sequence[Head], width: int, hidden: int | None = None) -> None:
        super().__init__()
        self.specs = tuple(heads)
        self.layers = nn.ModuleList(head_layer(width, len(head.classes), hidden) for head in heads)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        # Logits stay in full precision under autocast: rounding them would cost more than the product does.
        with torch.autocast(features.device.type, enabled=False):
            return {head.name: layer(features.float()) for head, layer in zip(self.specs, self.layers, strict=True)}


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, heads: Heads, same_room: EmbeddingHead | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads
        self.same_room = same_room

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.heads(self.backbone(pixels))

    def changing_state(self) -> dict[str, Tensor]:
        """A copy on the CPU of all that training can change."""
        frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        state = {name: values for name, values in self.state_dict().items() if name not in frozen}
        return {name: values.to("cpu", copy=True).contiguous() for name, values in state.items()}


class InferenceModel(nn.Module):
    """A classifier as it ships: uint8 pixels in, calibrated probabilities out, in the order of `heads`.

    The same-room embedding, of length 1, comes last.
    """

    def __init__(self, classifier: Classifier, heads: Sequence[Head]) -> None:
        super().__init__()
        self.classifier = classifier
        self.heads = tuple(heads)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = apply_augmentation(pixels)
        # ONNX has no strides, so a channels-last tensor would be exported as index arithmetic.
        images = images.contiguous() if torch.compiler.is_exporting() else images
        same_room = self.classifier.same_room
        return self.from_parts(with_textures(self.classifier.backbone, same_room.layers if same_room else (), images))

    def from_parts(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From what `with_textures` gives."""
        logits, same_room = self.classifier.heads(parts[0]), self.classifier.same_room
        scaled = [(head, logits[head.name] / head.temperature) for head in self.heads]
        answers = tuple(values.sigmoid() if head.multi else values.softmax(dim=1) for head, values in scaled)
        return answers if same_room is None else (*answers, same_room(parts))


def save_weights(module: nn.Module, path: Path) -> None:
    save_tensors(module.state_dict(), path)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Written by Python, so that a full disk raises an OSError.
    path.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def load_inference_model(artifact: Artifact) -> InferenceModel:
    manifest, spec = artifact.manifest, artifact.manifest.spec
    configs = [artifact.file(name) for name in artifact.manifest.files if name.startswith(f"{BACKBONE_FOLDER}/")]
    folder = configs[0].parent
    backbone = build_backbone(
        folder, spec.input.size, manifest.student_blocks, manifest.student_pooling, trained_on=spec.input
    )
    state = load_file(artifact.file(WEIGHTS_FILE))
    same_room = (
        EmbeddingHead(own.layers, len(state["same_room.centre"]), own.width) if (own := spec.same_room) else None
    )
    classifier = Classifier(backbone, Heads(spec.heads, backbone.width, manifest.student_hidden), same_room)
    classifier.load_state_dict(state)
    return InferenceModel(classifier, spec.heads)
