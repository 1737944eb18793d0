"""What must be known of a classifier besides its weights. The source states some of it, and the user the rest."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from potstill.config.base import AnyCase, Settings
from potstill.data.columns import RESERVED_NAMES
from potstill.errors import BadInput, first_few
from potstill.spec import Filter, Head, InputSpec, Resizing, name_key

MOST_SIDE = 4096


def _three_numbers(value: Any) -> Any:
    """From `R,G,B`, or from one number for all three."""
    values = value.split(",") if isinstance(value, str) else value
    values = list(values) if hasattr(values, "__len__") else [values]
    return 3 * values if len(values) == 1 else values


def _class_names(value: Any) -> Any:
    """From `A,B,C`, or from a text file with one name in each line."""
    if not isinstance(value, str | Path):
        return value
    if isinstance(value, Path) or value.lower().endswith(".txt"):
        try:
            return [line.strip() for line in Path(value).read_text("utf-8-sig").strip().splitlines()]
        except UnicodeDecodeError:
            raise ValueError(f"{value} is not UTF-8 text; save it as that") from None
    return [name.strip() for name in value.split(",")]


_Number = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Number, Field(gt=0)]


class Description(Settings):
    """The options of `import_model`. None stands for what nobody has said."""

    classes: Annotated[tuple[str, ...], BeforeValidator(_class_names)] | None = None
    head: str = Field("label", min_length=1)
    multi_label: bool | None = None
    scores: Annotated[Literal["logits", "probabilities"] | None, AnyCase] = None
    output: str | None = None
    size: int | None = Field(None, ge=1, le=MOST_SIDE)
    mean: Annotated[tuple[_Number, _Number, _Number], BeforeValidator(_three_numbers)] | None = None
    std: Annotated[tuple[_Positive, _Positive, _Positive], BeforeValidator(_three_numbers)] | None = None
    scale: _Positive | None = None
    bgr: bool | None = None
    resize: Annotated[Literal["stretch", "crop", "pad"] | None, AnyCase] = None
    resize_to: int | None = Field(None, ge=1, le=MOST_SIDE)
    filter: Annotated[Filter | None, AnyCase] = None

    def head_for(self, width: int, stated: "Stated", source: str, *, multi: bool) -> Head:
        """The head of a model with this many scores. A single score may stand for the second of two classes."""
        names = self.classes or _told_apart(stated.classes or ())
        if not names:
            raise BadInput(
                f"{source} does not name its classes. Give their {width} names in the order of its scores, with "
                "--classes A,B,... or --classes FILE.txt."
            )
        is_binary = width == 1 and len(names) == 2
        if len(names) != width and not is_binary:
            raise BadInput(
                f"{source} gives {width} scores for an image, but there are {len(names)} class names "
                f"({first_few(names)}). Give one name for each score with --classes."
            )
        multi = not is_binary and (multi or width == 1)
        _check_names(names, multi)
        if name_key(self.head) in RESERVED_NAMES:
            raise BadInput(f"A head cannot be named {self.head!r}: the name is taken. Give another name with --head.")
        return Head(name=self.head, kind="multi" if multi else "single", classes=names)

    def input_for(self, size: int, stated: "Stated", source: str) -> InputSpec:
        """How a photo becomes the input of a model of this size."""
        if (self.mean is None) != (self.std is None) and stated.mean is None:
            raise BadInput("--mean and --std only work together. Give both.")
        mean, std = self._fractions(self.mean) or stated.mean, self._fractions(self.std) or stated.std
        if mean is None or std is None:
            raise BadInput(
                f"{source} does not say how its pixels are normalised, and a wrong guess would give wrong answers. "
                "Give --mean and --std as in its training code. The usual ones are:\n"
                "  --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225   for ImageNet's statistics\n"
                "  --mean 0.5 --std 0.5                               for values from -1 to 1\n"
                "  --mean 0 --std 1                                   for values from 0 to 1\n"
                "  --mean 0 --std 1 --scale 255                       for values from 0 to 255"
            )
        is_bgr = stated.bgr if self.bgr is None else self.bgr
        resize = self._resize(size, stated)
        return InputSpec(size=size, mean=mean, std=std, channels="bgr" if is_bgr else "rgb", resize=resize)

    def _fractions(self, values: tuple[float, ...] | None) -> Any:
        """A mean or standard deviation for pixels from 0 to 1. A mean above 1 can only be meant for 0 to 255."""
        if self.scale and not (self.mean and self.std):
            raise BadInput("--scale only works with --mean and --std. Give those too.")
        scale = self.scale or (255 if max(self.mean or self.std or [0]) > 1 else 1)
        return values and tuple(value / scale for value in values)

    def _resize(self, size: int, stated: "Stated") -> Any:
        if self.resize == "pad":
            if self.resize_to or self.filter:
                raise BadInput("--resize pad takes neither --resize-to nor --filter. Leave those out.")
            return "pad-bilinear"
        if self.resize_to and self.resize_to < size:
            raise BadInput(
                f"--resize-to {self.resize_to} is less than the {size} px that are cropped. Give a larger value."
            )
        usual = Resizing(side=size, keep_aspect=bool(self.resize_to))
        if stated.resizing and stated.size:
            usual = stated.resizing.model_copy(update={"side": stated.resizing.side * size // stated.size})
        if self.resize:
            usual = usual.model_copy(update={"side": size, "keep_aspect": self.resize == "crop"})
        return usual.model_copy(update={"side": self.resize_to or usual.side, "filter": self.filter or usual.filter})


class Stated(Settings):
    """What a source says of itself."""

    classes: tuple[str, ...] | None = None
    multi_label: bool = False
    size: int | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    """Both for pixels from 0 to 1."""
    bgr: bool = False
    resizing: Resizing | None = None


def real_names(names: list[str]) -> tuple[str, ...] | None:
    """None for the placeholders that transformers makes up."""
    return None if names == [f"LABEL_{number}" for number in range(len(names))] else tuple(names)


def _told_apart(names: tuple[str, ...]) -> tuple[str, ...]:
    """ImageNet has two classes called `crane`. Such names get their class's number."""
    counts = Counter(map(name_key, names))
    return tuple(name if counts[name_key(name)] == 1 else f"{name} ({number})" for number, name in enumerate(names))


def _check_names(names: tuple[str, ...], multi: bool) -> None:
    counts = Counter(map(name_key, names))
    for number, name in enumerate(names, 1):
        if not name_key(name):
            raise BadInput(f"The name of class {number} of {len(names)} is empty. Correct it with --classes.")
        if counts[name_key(name)] > 1:
            raise BadInput(f"Two classes are called {name!r}. Give each its own name with --classes.")
        if multi and "|" in name:
            raise BadInput(
                f"The class {name!r} contains a |, which potstill uses to separate an image's labels. Rename it with "
                "--classes."
            )
