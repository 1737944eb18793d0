"""A user's own loss, transform and Lightning callbacks."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from pytorch_lightning import Callback
from torch import Tensor

from potstill.config import StudentSettings, TeacherSettings
from potstill.data.decoding import resize
from potstill.errors import BadInput, first_line
from potstill.models.sources import Source
from potstill.store import make_key
from potstill.training.augmentation import crop_source_size


@dataclass(frozen=True)
class TrainingStep:
    """What a custom loss is given for one batch. The dicts are by head, and their tensors are (images, classes)."""

    logits: dict[str, Tensor]
    """Of the model that is being trained."""
    targets: dict[str, Tensor]
    """1 where a class applies, 0 where it does not, and -1 where nobody said, as for an unlabelled photo."""
    features: Tensor
    """The backbone's output, shaped (images, width)."""
    label_loss: Tensor
    """Cross-entropy with the labels, over all heads."""
    default_loss: Tensor
    """What potstill would minimise: the weighted sum of the other losses."""
    teacher_logits: dict[str, Tensor] = field(default_factory=dict)
    """The ensemble's. Empty when a teacher is trained."""
    teacher_features: list[Tensor] = field(default_factory=list)
    """One tensor for each of the teachers' backbones. Empty when a teacher is trained."""
    soft_label_loss: Tensor | float = 0
    """T² times the KL divergence from the ensemble, over all heads."""
    embedding_loss: Tensor | float = 0
    """The mean cosine distance between the student's projected features and each teacher's."""


Loss = Callable[[TrainingStep], Tensor]
"""Returns one number to minimise. If it is an `nn.Module`, a copy of its weights is trained along."""
Transform = Callable[[Image.Image], Any]
"""Takes a square RGB PIL image, and returns a PIL image or a uint8 tensor shaped (3, height, width)."""


@dataclass(frozen=True)
class Customisation:
    """The user's code that takes part in one training."""

    loss: Loss | None = None
    transform: Transform | None = None
    callbacks: Sequence[Callback] = ()

    @property
    def has_code(self) -> bool:
        """Whether the user gave any of the three."""
        return self.loss is not None or self.transform is not None or bool(self.callbacks)

    def check_teachers(self, teachers: Sequence[TeacherSettings]) -> None:
        """Raise `BadInput` if this cannot work for these teachers, or would have no effect on any."""
        tuned = [teacher for teacher in teachers if teacher.tuned]
        if self.has_code and not tuned:
            raise BadInput("`loss`, `transform` and `callbacks` need a teacher whose `mode` is lora or full. Add one.")
        for teacher in tuned:
            self._check(teacher, f"teachers.{teacher.name}")

    def check_student(self, student: StudentSettings) -> None:
        """Raise `BadInput` if this cannot work for this student."""
        if self.transform is not None and student.online:
            raise BadInput("A `transform` cannot be used with `online`. Set student.online to false.")
        self._check(student, "student")

    def _check(self, settings: TeacherSettings | StudentSettings, key: str) -> None:
        if self.loss is not None and not callable(self.loss):
            raise BadInput(f"`loss` must be a function of one TrainingStep, and is a {type(self.loss).__name__}.")
        if not isinstance(self.callbacks, list | tuple) or not all(
            isinstance(item, Callback) for item in self.callbacks
        ):
            raise BadInput("`callbacks` must be a list of callbacks from the package pytorch_lightning.")
        if self.transform is not None:
            if settings.store_activations:
                raise BadInput(f"A `transform` needs fresh views. Set {key}.store_activations to false.")
            assert settings.size is not None
            side = crop_source_size(settings.size)
            apply_transform(self.transform, np.zeros((1, side, side, 3), np.uint8), settings.size)

    def training_key(self, source: Source, *parts: Any) -> str:
        """The store key of what is trained from `source` with these settings and data.

        Nothing can tell whether a user's code has changed, since it may call other code or read globals and files. So
        training with any gets a key that was never used, and is done anew.
        """
        return uuid.uuid4().hex if source.is_user_code or self.has_code else make_key(*parts)


def apply_transform(transform: Transform, pixels: np.ndarray, size: int) -> Tensor:
    """Each image through the transform and resized, as uint8 (images, size, size, 3)."""
    try:
        results = [transform(Image.fromarray(image)) for image in pixels]
    except Exception as error:  # A user's code can fail in any way.
        raise BadInput(f"The `transform` fails on a PIL image: {first_line(error)}") from error
    return torch.from_numpy(np.stack([resize(_as_image(result), size) for result in results]))


def _as_image(result: Any) -> Image.Image:
    if isinstance(result, Tensor) and result.dtype == torch.uint8 and result.ndim == 3:
        result = Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
    if not isinstance(result, Image.Image):
        returned = f"a {result.dtype} tensor" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise BadInput(
            f"The `transform` returns {returned}, and must return a PIL image or a uint8 tensor. "
            "Leave out ToTensor, ToDtype and Normalize: the model scales its input itself."
        )
    return result.convert("RGB")
