"""A teacher that PyTorch cannot rebuild, such as an imported model. Its FP32 file runs in the network's place."""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from potstill.artifact import Artifact, onnx_file
from potstill.data.photos import Photos
from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import sees_gpu
from potstill.runtime.opening import RuntimeOptions, open_runner
from potstill.runtime.runner import Runner
from potstill.spec import Head, Resizing
from potstill.store import Rows, make_key
from potstill.training.augmentation import WHOLE_PHOTO
from potstill.training.context import RunContext
from potstill.training.features import Embedder

_FLOAT = np.finfo(np.float32)


@dataclass(frozen=True)
class FileEmbedder(Embedder):
    """Its features are the logits of all heads, side by side."""

    resizing: Resizing | None = None

    @classmethod
    def of(cls, name: str, artifact: Artifact) -> "FileEmbedder":
        """The embedder for this model's FP32 file."""
        spec, fp32 = artifact.manifest.spec, onnx_file("fp32")
        key, width = make_key(artifact.manifest.files[fp32]), sum(len(head.classes) for head in spec.heads)
        size_on_disk = artifact.manifest.variants["fp32"].bytes
        return cls(
            name, key, spec.input.size, width, size_on_disk, lambda: _FileLogits(artifact), resizing=spec.input.resizing
        )

    @override
    def inputs(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        # An augmented view must show the teacher just what it shows the student, so only a whole photo is cropped.
        if view == WHOLE_PHOTO:
            return photos.pixels(self.size, context.store, self.resizing)
        return super().inputs(photos, context, view)


class _FileLogits(nn.Module):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self.artifact = artifact
        self.runner: Runner | None = None

    def forward(self, images: Tensor) -> Tensor:
        self.runner = self.runner or self._open(images.device)
        pixels = images.permute(0, 2, 3, 1).round().to("cpu", torch.uint8).contiguous().numpy()
        scores = self.runner.run_all(pixels)
        logits = [_logits(head, scores[head.name]) for head in self.artifact.manifest.spec.heads]
        return torch.from_numpy(np.hstack(logits)).to(images.device)

    def _open(self, device: torch.device) -> Runner:
        on_gpu = device.type == "cuda" and sees_gpu()
        if device.type == "cuda" and not on_gpu:
            say(f"  {self.artifact.folder} teaches on the CPU. For the GPU, install the [gpu] extra in place of [cpu].")
        options = RuntimeOptions("onnxruntime", "fp32", str(device) if on_gpu else "cpu")
        return open_runner(self.artifact, options.resolve(self.artifact))


def _logits(head: Head, probabilities: np.ndarray) -> np.ndarray:
    if head.multi:
        return logit(probabilities.clip(_FLOAT.eps, 1 - _FLOAT.eps))
    logarithms = np.log(probabilities.clip(_FLOAT.tiny))
    return logarithms - logarithms.mean(axis=1, keepdims=True)
