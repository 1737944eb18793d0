"""A user's own PyTorch network, as a teacher or as the student."""

import hashlib
import uuid
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, override

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from potstill.errors import BadInput, first_line
from potstill.host import quiet_loggers
from potstill.models.backbones import Backbone, lacks_batch_statistics
from potstill.models.sources import PYTHON_PREFIX, Source
from potstill.spec import Architecture, InputSpec
from potstill.store import make_key

_USUAL_SIZE = 224


class Network:
    """Your own `nn.Module`, with what potstill cannot know about it.

    The module takes a float batch shaped (images, 3, size, size): RGB from 0 to 1, less `mean` and divided by `std`.
    It returns features, shaped (images, width) or (images, width, rows, columns), on which potstill puts the heads.
    With `classes` it is a finished teacher instead, and returns one logit for each of them.

    `settings` are the recipe's keys for a teacher or the student, such as `size=96`, `mode="full"` or `epochs=5`.
    potstill works on a copy, and never changes your module.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        classes: Sequence[str] | None = None,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
        **settings: Any,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise BadInput(f"A Network needs a torch.nn.Module, and got {type(module).__name__}.")
        if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
            raise BadInput("A Network's `mean` and `std` are three numbers each, and `std` is above 0.")
        self.module, self.mean, self.std = module, mean, std
        self.classes = None if classes is None else [str(name) for name in classes]
        self.settings = settings

    def teacher_settings(self) -> dict[str, Any]:
        """Its entry under a recipe's `teachers`."""
        usual: dict[str, Any] = {"name": type(self.module).__name__.lower(), "backbone": self._backbone_name}
        if self.classes is not None:
            usual["mode"] = "ready"
        return usual | self.settings

    def student_settings(self) -> dict[str, Any]:
        """Its keys under a recipe's `student`."""
        if self.classes is not None:
            raise BadInput("A student gets its heads from potstill, so its Network takes no `classes`. Leave them out.")
        usual: dict[str, Any] = {"backbone": self._backbone_name}
        # Batch statistics are kept as they are by default, which suits only a network that has some.
        if lacks_batch_statistics(self.module):
            usual["update_batch_norm"] = True
        return usual | self.settings

    def source(self) -> "ModuleSource":
        """The module as it is now. Later changes to it do not reach the source."""
        module = deepcopy(self.module).float().cpu().eval()
        digest = _digest(dict(module.named_parameters()) | dict(module.named_buffers()))
        return ModuleSource(self._backbone_name, "not stated", {"state_dict": digest}, module, self)

    @property
    def _backbone_name(self) -> str:
        return PYTHON_PREFIX + type(self.module).__name__


class ModuleBackbone(Backbone):
    """A user's module, whose output is checked and, if it is a feature map, averaged."""

    @override
    def embed(self, normalised: Tensor) -> Tensor:
        output = self.net(normalised)
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            returned = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(f"it returns {returned}, not a tensor shaped (images, width)")
        return output.mean(dim=(2, 3)) if output.ndim == 4 else output


@dataclass(frozen=True)
class ModuleSource(Source):
    """A `Network`, with a private copy of its module."""

    module: nn.Module
    network: Network

    is_user_code: ClassVar[bool] = True

    @property
    @override
    def config_files(self) -> list[Path]:
        return []

    @override
    def backbone(self, architecture: Architecture, keep_classifier: bool = False) -> Backbone:
        if architecture.blocks or architecture.pooling != "own":
            raise BadInput(f"`blocks` and `pooling` do not apply to {self.name}. Change the module itself.")
        if keep_classifier != (self.network.classes is not None):
            raise BadInput(f"{self.name}: `classes` and `mode: ready` only work together. Give both, or neither.")
        size = architecture.size or _USUAL_SIZE
        contract = InputSpec.model_validate({"size": size, "mean": self.network.mean, "std": self.network.std})
        try:
            backbone = ModuleBackbone(deepcopy(self.module), contract, self.network.classes or [], "own")
        except Exception as error:  # A user's code can fail in any way.
            raise BadInput(
                f"{self.name} does not work on a batch shaped (1, 3, {size}, {size}): {first_line(error)}. "
                "Correct the module, or give its Network another `size`."
            ) from error
        if keep_classifier and backbone.width != len(backbone.class_names):
            raise BadInput(f"{self.name} gives {backbone.width} logits for {len(backbone.class_names)} `classes`.")
        return backbone

    @override
    def key_of(self, backbone: Backbone) -> str:
        """Stands for all that the backbone computes outside training. It is new each time if that cannot be known.

        Source text would miss a changed global, closure or helper. The traced graph holds each operation with its
        constants, and the output on a fixed image also covers operators that the graph only names.
        """
        pixels = torch.rand(2, 3, *[backbone.input.size] * 2, generator=torch.Generator().manual_seed(0)) * 255
        try:
            with torch.no_grad(), quiet_loggers("torch"), warnings.catch_warnings(action="ignore"):
                output = backbone(pixels)
                program = torch.export.export(backbone, (pixels,))
        except Exception:  # Such as control flow that depends on the pixels.
            return self._unique_key
        graphs = [str(part.graph) for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
        constants = {name: value for name, value in program.constants.items() if isinstance(value, Tensor)}
        return make_key(self.weights_sha256, backbone.input, graphs, _digest(constants | {"output": output.half()}))

    @cached_property
    def _unique_key(self) -> str:
        return uuid.uuid4().hex


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
