"""The recipe's schema. `docs/recipe.md` is generated from these descriptions."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from potstill.spec import Precision

Preset = Literal["fast", "balanced", "best"]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def only(self, part: type["Settings"]) -> dict[str, Any]:
        """The values that `part` declares: a store key must not change with settings that it does not depend on."""
        return self.model_dump(include=set(part.model_fields))


class DataSettings(Settings):
    source: Path
    """A folder of class folders, or a label table."""
    root: Path | None = None
    """The folder that a table's paths start from. By default the table's own."""
    labels: Annotated[list[str], OneOrMany] = []
    """The heads: each a column, or `NAME=A,B,C` for one multi-label head of 0/1 columns."""
    group: str | None = None
    """A column whose equal values stay in one split."""
    empty: Annotated[Literal["none", "unknown"] | None, AnyCase] = None
    """What an empty cell of a multi-label head means."""
    unlabelled: Annotated[list[Path], OneOrMany] = []
    """Folders of more photos, which the ensemble labels for the student."""
    skip_missing: bool = False
    """Leave out rows whose image file does not exist, instead of stopping."""
    val_share: float = Field(0.15, gt=0, le=0.45)
    """The share of groups for validation, where the data gives none."""
    test_share: float = Field(0.15, ge=0, le=0.45)
    """The share of groups for testing, among rows without a given split."""


class BackboneSettings(Settings):
    backbone: str = Field(min_length=1)
    """A timm name, a Hugging Face repository, or a folder with `config.json` and safetensors weights."""
    size: int | None = Field(None, ge=16, le=1024)
    """The side of the square input in pixels. By default the backbone's own."""
    blocks: int | None = Field(None, ge=1)
    """Keep only this many of a vision transformer's first blocks."""


class TrainingSettings(Settings):
    epochs: int = Field(10, ge=1, le=10_000)
    """Passes over the training images. The best one on validation data is kept."""
    batch_size: int = Field(32, ge=2, le=8192)
    """Images per step."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The peak of AdamW's schedule. By default chosen for the kind of backbone and tuning."""
    weight_decay: float = Field(0.05, ge=0, le=1)
    """AdamW's decay, for weight matrices only."""
    update_batch_norm: bool = False
    """Normalise with each batch's statistics instead of the pretrained ones. For images unlike photos."""


class AugmentSettings(Settings):
    min_crop: float = Field(0.5, gt=0, le=1)
    """The smallest share of a photo's area that a training view shows."""
    flip: bool = True
    """Mirror half of the views. Turn it off where left and right matter, as in text."""
    jitter: float = Field(0.2, ge=0, lt=1)
    """The largest relative change of brightness and contrast."""


class TeacherSettings(BackboneSettings, TrainingSettings):
    name: str = Field(pattern=r"^[^.=]+$")
    """The teacher's name in results and in `--set teachers.NAME.KEY=VALUE`. By default from the backbone's."""
    mode: Annotated[Literal["frozen", "lora", "ready"], AnyCase] = "frozen"
    """Fit linear heads, also tune LoRA adapters, or use a finished classifier or potstill model as it is."""
    lora_rank: int = Field(8, ge=1, le=512)
    """The rank of the adapters on the query and value projections."""
    lora_blocks: int | None = Field(None, ge=1)
    """Adapt only this many of the last blocks. By default all."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_backbone(cls, values: Any) -> Any:
        if isinstance(values, str):
            values = {"backbone": values}
        if isinstance(values, dict) and not values.get("name"):
            return values | {
                "name": Path(str(values.get("backbone"))).name.split(".")[0].replace("=", "-") or "teacher"
            }
        return values


class Candidate(BackboneSettings):
    learning_rate: float | None = Field(None, gt=0, le=1)
    """As for the student."""


class DistillationSettings(Settings):
    alpha: float = Field(0.8, ge=0, le=1)
    """The ensemble's share of the loss. The labels have the rest."""
    temperature: float = Field(2.0, gt=0, le=100)
    """Softens both sides of the KL term."""
    embedding_weight: float = Field(2.0, ge=0, le=100)
    """The weight of the cosine loss between the student's projected embedding and each teacher's."""
    views: int = Field(0, ge=0, le=1000)
    """Augmented views per image that the ensemble labels once, for the student to replay. With 0, every fresh view
    takes the answer for the whole photo."""
    online: bool = False
    """Run the teachers on a fresh view in every step, instead of storing their answers."""


class StudentSettings(BackboneSettings, TrainingSettings, DistillationSettings):
    heads: Annotated[list[str], OneOrMany] = []
    """The heads that the student keeps. By default all; the others only help to tune the teachers."""
    control_rates: list[Annotated[float, Field(gt=0)]] = [1.0, 0.3]
    """The control learns from labels alone, once at each of these multiples of the learning rate. `[]` skips it."""
    view_minutes: float | None = Field(None, gt=0)
    """Set `views` to as many as the teachers can label in this time on this machine."""
    min_images_per_second: float | None = Field(None, gt=0)
    """A speed budget for the model alone on this machine. The student is then chosen among `candidates`."""
    max_latency_ms: float | None = Field(None, gt=0)
    """The same, for one call with one image."""
    candidates: list[Candidate] = Field([], max_length=64)
    """Backbones that take the place of the one above. With a budget, the default is `presets/candidates.yaml`."""
    finalists: int = Field(2, ge=1)
    """How many of the candidates within budget are trained. The best on validation data ships."""


class ParityLimits(Settings):
    tie_margin: float = Field(ge=0, le=1)
    """A decision is a near-tie when a score change of this size would turn it."""
    max_changed: float = Field(ge=0, le=1)
    """The largest share of images whose decision may change, near-ties aside."""
    max_score_difference: float = Field(ge=0, le=1)
    """The largest change of any one probability."""
    max_metric_drop: float = Field(ge=0, le=1)
    """The largest loss in a head's main metric. FP32 and FP16 are not charged for near-ties."""


DEFAULT_PARITY: dict[Precision, dict[str, float]] = {
    "fp32": {"tie_margin": 1e-4, "max_changed": 0, "max_score_difference": 1e-3, "max_metric_drop": 0},
    "fp16": {"tie_margin": 0.01, "max_changed": 0.005, "max_score_difference": 0.1, "max_metric_drop": 0.005},
    "int8": {"tie_margin": 0.05, "max_changed": 0.02, "max_score_difference": 0.5, "max_metric_drop": 0.01},
}


class ExportSettings(Settings):
    precisions: Annotated[list[Annotated[Precision, AnyCase]], OneOrMany] = ["fp32", "fp16"]
    """The ONNX files to write. FP32 is always among them."""
    sample_images: int = Field(32, ge=0, le=1024)
    """Validation images, at the model's size, that the model carries to check itself on another backend."""
    parity: dict[Precision, ParityLimits] = Field({}, validate_default=True)
    """Per precision, what an exported file may change."""

    @model_validator(mode="before")
    @classmethod
    def _complete_limits(cls, values: Any) -> Any:
        given = values.get("parity", {}) if isinstance(values, dict) else None
        if not isinstance(given, dict) or not all(isinstance(limits, dict) for limits in given.values()):
            return values
        return values | {"parity": given | {name: base | given.get(name, {}) for name, base in DEFAULT_PARITY.items()}}


class Recipe(Settings):
    preset: Preset
    """The defaults that the other keys change: `fast` without a GPU, `balanced` with one."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes the student's initial weights, order and views."""
    device: Device = "auto"
    """Where to train: `auto`, `cpu`, `cuda` or `cuda:N`."""
    data: DataSettings
    augment: AugmentSettings = AugmentSettings()
    teachers: list[TeacherSettings] = Field(min_length=1, max_length=32)
    student: StudentSettings
    export: ExportSettings = ExportSettings()

    @model_validator(mode="after")
    def _teachers_have_own_names(self) -> Self:
        names = [teacher.name for teacher in self.teachers]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two teachers are named {repeated[0]!r}; give each its own `name`")
        return self
