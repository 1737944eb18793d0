"""A backbone with its heads: one class for teachers and students."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from potstill.artifact import BACKBONE_FOLDER, WEIGHTS_FILE, Artifact
from potstill.modeling.backbones import Backbone, build_backbone
from potstill.modeling.views import render
from potstill.spec import Head


class Heads(nn.Module):
    """One linear layer per head, on the backbone's features."""

    def __init__(self, heads: Sequence[Head], width: int) -> None:
        super().__init__()
        self.specs = tuple(heads)
        self.layers = nn.ModuleList(nn.Linear(width, len(head.classes)) for head in heads)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        # Logits stay in full precision under autocast: rounding them would cost more than the product does.
        with torch.autocast(features.device.type, enabled=False):
            return {head.name: layer(features.float()) for head, layer in zip(self.specs, self.layers, strict=True)}


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, heads: Heads) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.heads(self.backbone(pixels))


class Served(nn.Module):
    """A classifier as it ships: uint8 pixels in, calibrated probabilities out, in the order of `heads`."""

    def __init__(self, classifier: Classifier, heads: Sequence[Head]) -> None:
        super().__init__()
        self.classifier = classifier
        self.heads = tuple(heads)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = render(pixels)
        # ONNX has no strides, so a channels-last tensor would be exported as index arithmetic.
        logits = self.classifier(images.contiguous() if torch.compiler.is_exporting() else images)
        scaled = [(head, logits[head.name] / head.temperature) for head in self.heads]
        return tuple(values.sigmoid() if head.multi else values.softmax(dim=1) for head, values in scaled)


def save_weights(module: nn.Module, path: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in module.state_dict().items()}, path)


def load_served(artifact: Artifact) -> Served:
    spec = artifact.manifest.spec
    configs = [artifact.file(name) for name in artifact.manifest.files if name.startswith(f"{BACKBONE_FOLDER}/")]
    folder = configs[0].parent
    backbone = build_backbone(folder, spec.input.size, artifact.manifest.student_blocks, pretrained=False)
    classifier = Classifier(backbone, Heads(spec.heads, backbone.width))
    classifier.load_state_dict(load_file(artifact.file(WEIGHTS_FILE)))
    return Served(classifier, spec.heads)
