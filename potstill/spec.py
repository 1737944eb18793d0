"""What a model takes and gives. A `ModelSpec` travels with all weights and inside each ONNX file."""

import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

INPUT_NAME = "pixels"
EMBEDDING_NAME = "embedding"
SAME_ROOM_NAME = "same_room"
EMBEDDING_NAMES = (EMBEDDING_NAME, SAME_ROOM_NAME)
"""The outputs that are vectors of length 1, and no head's probabilities."""
UNFAMILIAR_NAME = "unfamiliar"
UNFAMILIAR_ABOVE = 0.5
EXTRA_OUTPUTS = (*EMBEDDING_NAMES, UNFAMILIAR_NAME)
"""The outputs that may follow the heads', in order."""
METADATA_KEY = "potstill.spec"

Precision = Literal["fp32", "fp16", "int8"]
Pooling = Literal["own", "mean"]
Filter = Literal["bilinear", "bicubic", "nearest", "lanczos"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""From the finest to the coarsest."""

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_IDLE_ENDING = re.compile(r"^(-?\d+)(?:,0|\.0+)$|([^\W\d]{3})\.$")


def name_key(name: str) -> str:
    """The form in which class, column and group names are compared: `Kitchen` and `kitchen ` are one name.

    So are `17` and `17.0`, which is how pandas writes it once the column has a gap. Full-width letters,
    and a full stop after a word, make no other name either.
    """
    text = " ".join(unicodedata.normalize("NFC", name).translate(_FULL_WIDTH).casefold().split())
    return _IDLE_ENDING.sub(r"\1\2", text) if text.endswith(("0", ".")) else text


def layer_name(module_path: str) -> str:
    """A PyTorch module's path without potstill's wrappers. Exported nodes are named `LAYER/Operator_N` after it."""
    return re.sub(r"^(classifier\.?(backbone\.?(net\.?)?)?)", "", module_path) or "model"


def layer_of(node_name: str) -> str:
    """The layer that an exported node belongs to."""
    return node_name.rpartition("/")[0] or node_name


class Head(BaseModel):
    """One output of a model: its classes, and the rule that turns their probabilities into an answer."""

    model_config = ConfigDict(frozen=True)

    name: str
    kind: Literal["single", "multi"]
    classes: tuple[str, ...]
    temperature: float = 1.0
    """Logits are divided by this. Exported graphs already do so."""
    threshold: float = 0.5
    """A class of a multi-label head applies from this probability up."""
    abstain_below: float = 0.0
    """A single-label head gives no answer below this probability."""
    parent: str | None = None
    when: tuple[str, ...] = ()
    """With a parent head, this one applies only to images for which that one answers with one of these classes."""
    # Left out while it is off, since heads are part of the data's digest and of store keys.
    withhold_unfamiliar: bool = Field(default=False, exclude_if=operator.not_)
    """The head gives no answer for a photo that the model finds unfamiliar."""

    @property
    def multi(self) -> bool:
        """Whether any number of classes may apply to an image."""
        return self.kind == "multi"

    @property
    def cut(self) -> float:
        """The least probability of an answer."""
        return self.threshold if self.multi else self.abstain_below

    @property
    def loss_scale(self) -> float:
        """A multi-label loss is a sum over classes. Unscaled it would drown other heads; averaged, it would vanish."""
        return float(len(self.classes) ** -0.5) if self.multi else 1.0

    @property
    def main_metric(self) -> str:
        """The metric that a policy's `main` means, and that parity limits."""
        return "micro_f1" if self.multi else "accuracy"

    def positions(self) -> dict[str, int]:
        """Each class's column, by its `name_key`."""
        return {name_key(name): index for index, name in enumerate(self.classes)}

    def columns(self, names: Iterable[str]) -> list[int]:
        """The columns of these classes, in any spelling."""
        positions = self.positions()
        return [positions[name_key(name)] for name in names]


def spelled_like(heads: Sequence[Head], others: Sequence[Head]) -> tuple[Head, ...]:
    """These heads, with their names spelled as in `others` wherever `name_key` takes the two for one."""
    spellings = {name_key(head.name): head.name for head in others}

    def respelled(name: str | None) -> str | None:
        return name and spellings.get(name_key(name), name)

    return tuple(h.model_copy(update={"name": respelled(h.name), "parent": respelled(h.parent)}) for h in heads)


def room_type_head(heads: Sequence[Head]) -> Head | None:
    """The head that tours take room types from by default: the single-label one named `room`, or else the first."""
    single = [head for head in heads if not head.multi]
    return next((head for head in single if name_key(head.name) == "room"), single[0] if single else None)


class Resizing(BaseModel):
    """How an imported model's own library makes a photo square: it resizes the photo, and then crops the centre."""

    model_config = ConfigDict(frozen=True)

    side: int
    """What the photo is resized to. At least the model's size."""
    keep_aspect: bool
    """Whether only the shorter side becomes `side`, or both do."""
    filter: Filter = "bilinear"
    rounding: Literal["even", "down"] = "even"
    """How the crop's corner is rounded where it falls between pixels: as in torchvision, or as in transformers."""

    def described(self, size: int) -> str:
        """What happens to a photo, for people."""
        first = "resized until its shorter side is" if self.keep_aspect else "stretched to"
        crop = f", and cropped to the central {size} px" if self.keep_aspect or self.side > size else ""
        return f"{first} {self.side} px with a {self.filter} filter{crop}"


class InputSpec(BaseModel):
    """Upright RGB pixels as uint8, shaped (batch, size, size, 3)."""

    model_config = ConfigDict(frozen=True)

    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    """Mean and standard deviation are applied inside the model. Callers never apply them."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The order in which the backbone takes the colours. The model reorders them itself, so callers always give RGB."""
    resize: Literal["stretch-bilinear", "pad-bilinear"] | Resizing = "stretch-bilinear"
    """A model that potstill trains sees the whole photo. Only an imported one has a `Resizing`."""
    white: float | None = None
    """The value that becomes 255 in an image of more than 8 bits. None where the training data had no such image."""

    @property
    def pad(self) -> bool:
        """Whether a photo is made square by padding instead of stretching."""
        return self.resize == "pad-bilinear"

    @property
    def resizing(self) -> Resizing | None:
        """How an imported model resizes a photo, in place of potstill's stretching or padding."""
        return self.resize if isinstance(self.resize, Resizing) else None


class Architecture(BaseModel):
    """How a classifier is built from its backbone. The constructor, store keys and the manifest all take this."""

    model_config = ConfigDict(frozen=True)

    size: int | None = None
    """The side of the square input. None stands for the backbone's own."""
    blocks: int | None = None
    """How many of a vision transformer's first blocks are kept. None stands for all."""
    pooling: Pooling = "own"
    hidden: int | None = None
    """The width of each head's hidden layer. None stands for linear heads."""

    @property
    def of_backbone(self) -> "Architecture":
        """Without what concerns the heads alone, so that models with other heads share stored features."""
        return self.model_copy(update={"hidden": None})


class Embedding(BaseModel):
    """A vector of length 1 per photo. The dot product of two says how alike the teachers would find the photos."""

    model_config = ConfigDict(frozen=True)

    width: int
    close_from: float
    """The median dot product of two unrelated validation photos of one class."""


class SameRoom(BaseModel):
    """Two photos show one room with the probability sigmoid(slope × their embeddings' dot product + offset)."""

    model_config = ConfigDict(frozen=True)

    layers: tuple[str, ...] = ()
    """In a model of potstill 0.2, the early layers that the embedding reads beside the features."""
    width: int
    slope: float
    offset: float
    learned_from: Literal["room ids", "teachers"]
    """Only potstill 0.2 learned it from the teachers."""

    @property
    def close_from(self) -> float:
        """The dot product from which two photos more likely show one room than not."""
        return -self.offset / self.slope


class Unfamiliar(BaseModel):
    """A score from 0 to 1 that grows with a photo's distance from the training photos. Above 0.5, it is unfamiliar."""

    model_config = ConfigDict(frozen=True)

    share: float
    """The share of photos like the validation ones that the threshold was set to flag."""


class ModelSpec(BaseModel):
    """A model's input and outputs."""

    model_config = ConfigDict(frozen=True)

    input: InputSpec
    heads: tuple[Head, ...]
    embedding: Embedding | None = None
    same_room: SameRoom | None = None
    unfamiliar: Unfamiliar | None = None

    @property
    def embeddings(self) -> dict[str, Embedding | SameRoom]:
        """The embeddings that the model has, by the names of their outputs."""
        parts = zip(EMBEDDING_NAMES, (self.embedding, self.same_room), strict=True)
        return {name: part for name, part in parts if part}

    @property
    def outputs(self) -> dict[str, int]:
        """The name and width of each of the model's outputs, in order."""
        widths = {name: embedding.width for name, embedding in self.embeddings.items()}
        if self.unfamiliar:
            widths[UNFAMILIAR_NAME] = 1
        return {head.name: len(head.classes) for head in self.heads} | widths
