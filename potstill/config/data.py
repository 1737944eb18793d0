"""Settings for reading the data, and for what its heads mean."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from potstill.config.base import AnyCase, OneOrMany, Place, Settings, Share


class TableSettings(Settings):
    """Where one labelled data set lies, and how its columns are read."""

    source: Place
    """A folder of class folders, a label table, an archive or shards, by path or URL."""
    root: Place | None = None
    """The folder that a table's paths start from. By default the table's own."""
    labels: Annotated[list[str], OneOrMany] = []
    """The heads: each a column, or `NAME=A,B,C` for one multi-label head of 0/1 columns. The ending `:single`,
    `:multi` or `:words` says whether the cells are classes, tags, or tags with spaces between them."""
    group: str | None = None
    """A column whose equal values stay in one split."""
    empty: Annotated[Literal["none", "unknown"] | None, AnyCase] = None
    """What an empty cell of a multi-label head means."""
    skip_missing: bool = False
    """Leave out rows whose image file does not exist, instead of stopping."""
    rooms: str | None = None
    """A column of room ids. Within a group, photos with equal ids show one room."""
    pairs: Place | None = None
    """A table of two path columns and a 0/1 column `same`, which says whether two photos show one room."""


class DataSettings(TableSettings):
    """The main data set, any further photos, and how all of them are split and decoded."""

    others: Annotated[list[TableSettings], OneOrMany] = []
    """More labelled data sets, with other images. Heads of one name are joined, and each set is split on its own."""
    unlabelled: Annotated[list[Place], OneOrMany] = []
    """Folders of more photos, which the ensemble labels for the student."""
    val_share: float = Field(0.15, gt=0, le=0.45)
    """The share of groups for validation, where the data gives none."""
    test_share: float = Field(0.15, ge=0, le=0.45)
    """The share of groups for testing, among rows without a given split."""
    pad: bool = False
    """Pad each photo to a square with grey instead of stretching it, for all teachers and the student."""
    white: Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["auto"] | None = "auto"
    """The value that counts as white in images of more than 8 bits, such as 4095. `auto` finds it from the data."""
    drop_suspects: bool = False
    """Leave out the training images that the audit takes for wrongly labelled, or for fitting no class."""


class HeadSettings(Settings):
    """What one head's classes mean, when it applies, and how sure it must be to answer."""

    parent: str | None = None
    """Another head. This one applies only to images for which that one has a class in `when`."""
    when: Annotated[list[str], OneOrMany] = []
    """Classes of the parent."""
    words: dict[str, Annotated[list[str], OneOrMany]] = {}
    """Per class, descriptions or related words. The text tower reads these in place of the class's name."""
    costs: Annotated[Literal["text", "prototypes"], AnyCase] = "prototypes"
    """What the transport loss measures the likeness of classes by: their words, or 8 training images of each."""
    cost_file: Path | None = None
    """A table of costs in place of those, with class names in its first row and first column."""
    threshold: Share | None = None
    """Pin the probability from which a class is answered. Below it, a single-label head abstains."""
    precision: Share | None = None
    """Take the lowest threshold that reaches this precision on validation data."""
    withhold_unfamiliar: bool = False
    """Give no label for a photo that the model flags as `unfamiliar`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.parent) != bool(self.when):
            raise ValueError("`parent` and `when` only work together; give both")
        if self.threshold is not None and self.precision is not None:
            raise ValueError("`threshold` and `precision` both set the threshold; keep one")
        return self
