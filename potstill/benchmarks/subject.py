"""The model that `bench` or `profile` measures: a model folder, or any ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from potstill.artifact import Artifact, onnx_file
from potstill.data.images import find_images
from potstill.errors import BadInput
from potstill.locations.models import local_onnx_file
from potstill.outputs import PathLike
from potstill.progress import say
from potstill.runtime.loading import lone_file_setup
from potstill.runtime.opening import MAX_BATCH, RuntimeOptions, model_file, open_file, open_runner
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.self_check import carried_images
from potstill.runtime.signature import Signature, inspect_file
from potstill.spec import ModelSpec

_MAX_BATCH_SIZE = 4096
_RANDOM_IMAGES = 8


@dataclass(frozen=True)
class Subject:
    """A model to measure, with what it takes to run it."""

    path: Path
    artifact: Artifact | None
    """None for a lone file."""
    signature: Signature
    spec: ModelSpec | None
    """None for a file that potstill did not write."""
    file_precision: str = ""
    """The precision of a lone file."""

    @classmethod
    def open(cls, model: PathLike) -> "Subject":
        """Read a model folder or an ONNX file."""
        if path := local_onnx_file(model):
            return cls(path, None, *inspect_file(path))
        artifact = Artifact.open(model)
        return cls(artifact.folder, artifact, Signature.of(artifact.manifest.spec), artifact.manifest.spec)

    @property
    def name(self) -> str:
        """Where the model lies, as results give it."""
        return self.artifact.name if self.artifact else str(self.path)

    def setup(self, options: RuntimeOptions) -> RuntimeConfig:
        """Resolve the user's options for this model."""
        if self.artifact:
            return options.resolve(self.artifact)
        return lone_file_setup(self.path, options, self.file_precision)

    def runner(self, setup: RuntimeConfig, batch_sizes: Sequence[int]) -> Runner:
        """Open a runner, after checking that the model takes these batch sizes."""
        for size in batch_sizes:
            if not 1 <= size <= _MAX_BATCH_SIZE or self.signature.fixed_batch not in (None, size):
                allowed = self.signature.fixed_batch or f"1 to {_MAX_BATCH_SIZE}"
                raise BadInput(f"{self.path} cannot run a batch of {size}. Give --batch-size {allowed}.")
        say(f"Using {setup}")
        max_batch = max([MAX_BATCH, *batch_sizes])
        if self.artifact:
            return open_runner(self.artifact, setup, max_batch)
        return open_file(self.path, setup, self.signature, max_batch)

    def graph(self, setup: RuntimeConfig) -> Path:
        """The ONNX file whose nodes describe this setup's layers."""
        if self.artifact is None:
            return self.path
        if setup.row.runs_onnx:
            return model_file(self.artifact, setup)
        return self.artifact.file(onnx_file("fp32"))

    def pixels(self) -> np.ndarray:
        """Inputs to time the model on: the images that it carries, or else random ones."""
        if self.artifact and (carried := carried_images(self.artifact)):
            return carried[0]
        port = self.signature.input
        brightest = 255 if port.dtype == np.uint8 else 1
        return (brightest * np.random.default_rng(0).random((_RANDOM_IMAGES, *port.shape))).astype(port.dtype)

    def files(self, folder: PathLike | None) -> list[Path]:
        """The image files in the `--images` folder, or none if it was not given."""
        if folder is None:
            return []
        if self.spec is None:
            raise BadInput(f"{self.path} does not say how images become its input. Leave out --images.")
        paths = cast(list[Path], list(find_images(Path(folder)))) if Path(folder).is_dir() else []
        if not paths:
            raise BadInput(f"{folder} is not a folder with images. Check --images.")
        return paths
