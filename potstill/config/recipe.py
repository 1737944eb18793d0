"""The recipe's schema. `docs/recipe.md` is generated from the descriptions of all its settings."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from potstill.config.base import AnyCase, OneOrMany, Settings
from potstill.config.data import DataSettings, HeadSettings
from potstill.config.models import AugmentSettings, StudentSettings, TeacherSettings
from potstill.spec import Precision

if TYPE_CHECKING:
    from potstill.config.resolve import Overrides, RecipeSource

Preset = Literal["fast", "balanced", "best"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase]
Logger = Literal["csv", "tensorboard", "mlflow", "wandb"]


class ParityLimits(Settings):
    """How far an exported file may differ from the student."""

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
    """The files that a run exports."""

    precisions: Annotated[list[Annotated[Precision, AnyCase]], OneOrMany] | None = None
    """The ONNX files to write. FP32 is always among them. By default they are FP32 and FP16, and in a run on a CPU
    also INT8 for CPUs. Naming `int8` writes TensorRT's INT8 file too."""
    sample_images: int = Field(0, ge=0, le=1024)
    """Put this many validation photos into the model's folder. It then checks itself on another backend with them,
    instead of with drawn images."""
    parity: dict[Precision, ParityLimits] = {}
    """Per precision, what an exported file may change."""

    def precisions_on(self, device_type: str) -> list[Precision]:
        """The precisions that a run on this kind of device exports, with FP32 first."""
        usual: list[Precision] = ["fp16", "int8"] if device_type == "cpu" else ["fp16"]
        return list(dict.fromkeys(("fp32", *(usual if self.precisions is None else self.precisions))))

    @model_validator(mode="before")
    @classmethod
    def _complete_limits(cls, values: Any) -> Any:
        given = values.get("parity", {}) if isinstance(values, dict) else None
        if not isinstance(given, dict) or not all(isinstance(limits, dict) for limits in given.values()):
            return values
        return values | {"parity": given | {name: base | given.get(name, {}) for name, base in DEFAULT_PARITY.items()}}


class ReportSettings(Settings):
    """What a run measures and logs beside its model."""

    learning_curve: list[Annotated[float, Field(gt=0, lt=1)]] = Field([0.125, 0.25, 0.5], max_length=32)
    """Shares of the training labels at which the untuned teachers' error is measured. `[]` skips it."""
    price_per_hour: float | None = Field(None, gt=0)
    """This machine's price, for the cost per million images."""
    loggers: Annotated[list[Annotated[Logger, AnyCase]], OneOrMany] = []
    """Send training curves to any of `csv`, `tensorboard`, `mlflow` and `wandb`. Files go to `logs/`."""
    mlflow_experiment: str | None = Field(None, min_length=1)
    """Log the recipe, results, report and model of a run that passes to this MLflow experiment."""
    register_as: str | None = None
    """Log them, by default to the experiment `potstill`, and register the model in MLflow as `NAME` or `NAME@ALIAS`."""


class Range(Settings):
    """The values that a sweep tries for one key."""

    choices: list[Any] = []
    """The values to try. A plain list in place of the range means this."""
    low: float | None = None
    """Or the smallest number to try."""
    high: float | None = None
    """And the largest."""
    log: bool = False
    """Draw evenly in the logarithm."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        if len(bounds) != (0 if self.choices else 2) or bounds != sorted(bounds):
            raise ValueError("give a list of choices, or `low` and a `high` above it")
        if self.log and min(bounds, default=0) <= 0:
            raise ValueError("`log` needs a `low` above 0")
        return self


class SweepSettings(Settings):
    """What a sweep searches, and how."""

    search: dict[str, Annotated[Range, BeforeValidator(lambda v: {"choices": v} if isinstance(v, list) else v)]] = {}
    """Keys as `--set` takes them, each with its range."""
    trials: int = Field(20, ge=1, le=100_000)
    """How many recipes to try in all, counting those of an earlier call."""
    sampler: Annotated[Literal["tpe", "random"], AnyCase] = "tpe"
    """How the next values are drawn."""
    judge: Annotated[Literal["student", "ensemble"], AnyCase] = "student"
    """The model whose calibrated validation loss is minimised."""
    prune: bool = True
    """Stop a trial once an epoch's loss is above the median of earlier trials."""


class Recipe(Settings):
    """All settings of a run. Make one with `Recipe.load`, which fills in a preset."""

    preset: Preset
    """The defaults that the other keys change: `fast` without a GPU, `balanced` with one."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes the student's initial weights, order and views."""
    seeds: int = Field(1, ge=1, le=100)
    """Train the tuned teachers and the student this many times, and report the spread. The first student ships."""
    device: Device = "auto"
    """Where to train: `auto`, `cpu`, `cuda` or `cuda:N`."""
    minutes: float | None = Field(None, gt=0)
    """Plan teachers, candidates and epochs so that the run ends within this time."""
    training_precision: Annotated[Literal["auto", "fp32", "fp16", "bf16"], AnyCase] = "auto"
    """What teachers and students compute in during a run. `auto` takes the device's fastest, which is FP16 on a T4.
    Choose `fp32` for a backbone whose values overflow in FP16."""
    data: DataSettings
    heads: dict[str, HeadSettings] = {}
    """Rules for heads, by name."""
    augment: AugmentSettings = AugmentSettings()
    teachers: list[TeacherSettings] = Field(min_length=1, max_length=32)
    student: StudentSettings
    export: ExportSettings = ExportSettings()
    report: ReportSettings = ReportSettings()
    sweep: SweepSettings = SweepSettings()
    """For `potstill sweep`. A run ignores it."""

    @classmethod
    def load(
        cls,
        source: "RecipeSource",
        *,
        preset: str | None = None,
        overrides: "Overrides" = (),
        device: str | None = None,
        **data: Any,
    ) -> "Recipe":
        """The checked recipe for data, a YAML file or a dict, with the preset's values for all that it leaves out.

        The arguments are as for `prepare`. A `Recipe` as the source gives a changed copy.
        """
        from potstill.config.resolve import likely_recipe, recipe_options

        return likely_recipe(source, preset, recipe_options(data, device), overrides)

    @model_validator(mode="after")
    def _teachers_have_own_names(self) -> Self:
        names = [teacher.name for teacher in self.teachers]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two teachers are named {repeated[0]!r}; give each its own `name`")
        if all(teacher.on_demand for teacher in self.teachers):
            raise ValueError("every teacher is `on_demand`; turn that off for the cheapest one")
        return self
