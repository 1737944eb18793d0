"""A backbone with its heads: one class for teachers and students, and one function that builds it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from potstill.artifact import WEIGHTS_FILE, Artifact
from potstill.models.backbones import Backbone, to_images
from potstill.models.early_layers import with_early_layers
from potstill.models.embedding import EmbeddingHead
from potstill.models.sources import FolderSource, Source, config_folder
from potstill.models.unfamiliar import UnfamiliarHead
from potstill.spec import EXTRA_OUTPUTS, UNFAMILIAR_NAME, Architecture, Head


def head_layer(width: int, outputs: int, hidden: int | None) -> nn.Module:
    """A linear layer, or a two-layer MLP if `hidden` gives its width."""
    if hidden is None:
        return nn.Linear(width, outputs)
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Heads(nn.Module):
    """One linear layer or small MLP per head, on the backbone's features."""

    def __init__(self, heads: Sequence[Head], width: int, hidden: int | None = None) -> None:
        super().__init__()
        self.specs = tuple(heads)
        # Fitted weights replace these, so drawing them must not shift the random numbers that training goes on with.
        with torch.random.fork_rng(devices=[]):
            self.layers = nn.ModuleList(head_layer(width, len(head.classes), hidden) for head in heads)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Logits by head."""
        # Logits stay in full precision under autocast: rounding them would cost more than the product does.
        with torch.autocast(features.device.type, enabled=False):
            return {head.name: layer(features.float()) for head, layer in zip(self.specs, self.layers, strict=True)}


class Classifier(nn.Module):
    """A backbone, its heads, and the layers of any other outputs. Build one with `build_classifier`."""

    def __init__(self, backbone: Backbone, heads: Heads, extras: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads
        # Stored weights and ONNX nodes go by the names of these outputs.
        for name, head in (extras or {}).items():
            self.add_module(name, head)

    @property
    def extras(self) -> dict[str, nn.Module]:
        """The layers of the outputs that follow the heads', by name and in order."""
        children = dict(self.named_children())
        return {name: children[name] for name in EXTRA_OUTPUTS if name in children}

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """From float images with values up to 255, logits by head."""
        return self.heads(self.backbone(pixels))

    def with_output(self, name: str, head: nn.Module) -> "Classifier":
        """A classifier that shares these weights, and has one more output."""
        return Classifier(self.backbone, self.heads, self.extras | {name: head})

    def changing_state(self) -> dict[str, Tensor]:
        """A copy on the CPU of all that training can change."""
        frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        state = {name: values for name, values in self.state_dict().items() if name not in frozen}
        return {name: values.to("cpu", copy=True).contiguous() for name, values in state.items()}


def build_classifier(source: Source, architecture: Architecture, heads: Sequence[Head]) -> Classifier:
    """The source's backbone, with untrained heads."""
    backbone = source.backbone(architecture)
    return Classifier(backbone, Heads(heads, backbone.width, architecture.hidden))


class InferenceModel(nn.Module):
    """A classifier as it ships: uint8 pixels in, and calibrated probabilities out.

    `early_layers` are those of a stored model's `SameRoom`.
    """

    def __init__(self, classifier: Classifier, heads: Sequence[Head], early_layers: Sequence[str] = ()) -> None:
        super().__init__()
        self.classifier = classifier
        self.heads = tuple(heads)
        self.early_layers = tuple(early_layers)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """One output per head, in their order. The embeddings and `unfamiliar` come last."""
        images = to_images(pixels)
        if torch.compiler.is_exporting():
            # ONNX has no strides, so a channels-last tensor would be exported as index arithmetic.
            images = images.contiguous()
        if self.early_layers:
            return self.from_features(*with_early_layers(self.classifier.backbone, self.early_layers, images))
        return self.from_features(self.classifier.backbone(images))

    def from_features(self, features: Tensor, *early: Tensor) -> tuple[Tensor, ...]:
        """The same outputs, from the backbone's features."""
        logits = self.classifier.heads(features)
        scaled = [(head, logits[head.name] / head.temperature) for head in self.heads]
        answers = [values.sigmoid() if head.multi else values.softmax(dim=1) for head, values in scaled]
        described = torch.cat([features, *early], dim=1) if early else features
        return (*answers, *(head(described) for head in self.classifier.extras.values()))


def save_weights(module: nn.Module, path: Path) -> None:
    """Write a module's state as safetensors."""
    save_tensors(module.state_dict(), path)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write named tensors as safetensors."""
    # Copied, since the format refuses tied weights. Written by Python, so that a full disk raises an OSError.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    path.write_bytes(save(copies))


def load_inference_model(artifact: Artifact) -> InferenceModel:
    """A finished model in PyTorch."""
    manifest, spec = artifact.manifest, artifact.manifest.spec
    artifact.require_network("run with PyTorch")
    source = FolderSource(str(artifact.folder), "", {}, config_folder(artifact), trained_on=spec.input)
    classifier = build_classifier(source, manifest.architecture, spec.heads)
    state = load_file(artifact.file(WEIGHTS_FILE))
    for name in spec.embeddings:
        classifier = classifier.with_output(name, EmbeddingHead.from_state(state, f"{name}."))
    if spec.unfamiliar:
        classifier = classifier.with_output(UNFAMILIAR_NAME, UnfamiliarHead.from_state(state, f"{UNFAMILIAR_NAME}."))
    classifier.load_state_dict(state)
    return InferenceModel(classifier, spec.heads, spec.same_room.layers if spec.same_room else ())
