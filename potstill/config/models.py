"""Settings for the teachers and the student."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from potstill.config.base import AnyCase, OneOrMany, Settings, Share
from potstill.config.data import TableSettings
from potstill.spec import Architecture, Pooling

AUTO = "auto"
"""As the student's `backbone`, this has the run search for one."""
DIALS = ("max_drop", "min_images_per_second", "max_latency_ms")
"""The student's keys that say what the search must reach."""


class BackboneSettings(Settings):
    """Which network a model starts from."""

    backbone: str = Field(min_length=1)
    """A timm name, a Hugging Face repository, or a folder with `config.json` and safetensors weights."""
    size: int | None = Field(None, ge=16, le=1024)
    """The side of the square input in pixels. By default the backbone's own."""
    blocks: int | None = Field(None, ge=1)
    """Keep only this many of a vision transformer's first blocks."""
    pooling: Annotated[Pooling, AnyCase] = "own"
    """The backbone's own summary of an image, or the mean of its patch tokens."""

    @property
    def architecture(self) -> Architecture:
        """The settings that shape the network."""
        return Architecture(**self.model_dump(include=set(Architecture.model_fields)))


class HeadFitting(Settings):
    """The heads and their loss."""

    hidden: int | None = Field(None, ge=1, le=16_384)
    """Make each head a two-layer MLP of this width. By default heads are linear."""
    label_smoothing: float = Field(0, ge=0, lt=1)
    """The share of each label that is spread over all classes."""
    balance: Annotated[Literal["auto", "loss", "sampling"] | None, AnyCase] = "auto"
    """Give all classes equal weight, in the `loss` or by `sampling` rare ones more often, or not at all with `null`.
    `auto` means `loss` for each single-label head whose classes are clearly uneven."""
    balance_heads: Annotated[list[str], OneOrMany] = []
    """The heads that `balance` applies to. By default all."""
    transport_weight: Share = 0
    """The optimal-transport loss's share in a single-label head. It makes mistaking a class for a near one cheaper."""
    transport_blur: float = Field(0.1, ge=0.01, le=10)
    """The strength of that loss's entropy term."""

    def balances(self, head: str) -> bool:
        """Whether the classes of this head get equal weight. A run's plan has resolved `auto` by then."""
        return self.balance in ("loss", "sampling") and (not self.balance_heads or head in self.balance_heads)


class TrainingSettings(HeadFitting):
    """How a backbone is tuned."""

    epochs: int = Field(10, ge=1, le=10_000)
    """Passes over the training images. The best one on validation data is kept."""
    batch_size: int = Field(32, ge=2, le=8192)
    """Images per forward pass, over all processes together."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The peak of AdamW's schedule. By default chosen for the kind of backbone and tuning."""
    weight_decay: float = Field(0.05, ge=0, le=1)
    """AdamW's decay, for weight matrices only."""
    update_batch_norm: bool = False
    """Normalise with each batch's statistics instead of the pretrained ones. For images unlike photos."""
    schedule: Annotated[Literal["cosine", "step"], AnyCase] = "cosine"
    """After a warm-up the rate follows a cosine, or drops tenfold at half and at three quarters of the steps."""
    layer_decay: float = Field(1, gt=0, le=1)
    """Each block learns at this share of the rate of the block above it."""
    sam_radius: float = Field(0, ge=0, le=10)
    """Sharpness-aware minimisation: take each gradient this far uphill, at twice the cost. 0.05 is usual."""
    accumulate: int = Field(1, ge=1, le=4096)
    """Batches per optimiser step."""
    checkpointing: bool = False
    """Compute activations again in the backward pass, which saves memory."""
    patch_dropout: float | None = Field(None, ge=0, le=0.9)
    """Leave out this share of each training image's patches, at random. With 0.5, a vision transformer trains in about
    half the time. Validation and serving use all patches."""
    tuned_blocks: int | None = Field(None, ge=1)
    """Tune only this many of the last blocks. By default all. A network that is no plain stack of transformer blocks
    counts as 12 blocks, in the order of its weights."""
    store_activations: bool = False
    """Run the blocks below the tuned ones once and store their output. Training then sees only the whole photo and
    `views` fixed views of it."""
    views: int = Field(0, ge=0, le=1000)
    """Augmented views per image that are stored once and replayed. For the student, the ensemble labels each of them;
    with 0, every fresh view takes the answer for the whole photo."""


def _known_flip(value: Any) -> Any:
    """Gives one error for a wrong value, where the union would give one for each of its parts."""
    if str(value).lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("write true, false or auto") from None


class AugmentSettings(Settings):
    """The random views of a photo that training shows."""

    min_crop: float = Field(0.5, gt=0, le=1)
    """The smallest share of a photo's area that a training view shows."""
    flip: Annotated[bool | Literal["auto"], BeforeValidator(_known_flip)] = "auto"
    """Mirror half of the views. With `auto`, the run does so unless it finds that mirroring changes the label."""
    jitter: float = Field(0.2, ge=0, lt=1)
    """The largest relative change of brightness and contrast."""
    colour: float = Field(0, ge=0, lt=1)
    """The largest relative change of saturation. White balance shifts by a quarter as much."""
    rotation: float = Field(0, ge=0, le=180)
    """The largest turn, in degrees."""
    perspective: float = Field(0, ge=0, le=0.4)
    """The largest tilt: the relative change of scale from a view's centre to its edge."""


class AuxiliaryTask(Settings):
    """One more task that a tuned teacher learns beside the main heads."""

    head: str | None = None
    """A head of the data. Only teachers that list it learn it, and the student only if `student.heads` names it."""
    backbone: str | None = None
    """Or a pretrained classifier, whose top answers for each training image are the labels."""
    weight: float = Field(0.5, gt=0, le=100)
    """The weight of this task's loss. A main head has 1."""
    ratio: float = Field(1, gt=0, le=100)
    """Per epoch and image of the main heads, how many images are drawn that have only this task's labels."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.head) == bool(self.backbone):
            raise ValueError("an auxiliary task needs either `head` or `backbone`; give one")
        return self


class Stage(Settings):
    """Data that a teacher is tuned on before the run's own."""

    data: TableSettings
    """Labels for some of the classes. They may be noisy, since none is used for validation or testing."""
    epochs: int = Field(1, ge=1, le=10_000)
    """Passes over these images. The last one is kept."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """By default the teacher's."""


class TeacherSettings(BackboneSettings, TrainingSettings):
    """One teacher."""

    name: str = Field(pattern=r"^[^.=]+$")
    """The teacher's name in results and in `--set teachers.NAME.KEY=VALUE`. By default from the backbone's."""
    mode: Annotated[Literal["frozen", "lora", "full", "zero_shot", "ready"], AnyCase] = "frozen"
    """Fit heads only; also tune LoRA adapters, or all weights; score class names with a SigLIP model's text tower;
    or use a finished classifier or potstill model as it is."""
    lora_rank: int = Field(8, ge=1, le=512)
    """The rank of the adapters on the query and value projections."""
    lora_blocks: int | None = Field(None, ge=1)
    """Adapt only this many of the last blocks. By default `tuned_blocks`."""
    text_start: bool | None = None
    """Start linear heads from the zero-shot scores of the class names, and keep them near those as far as the labels
    bear them out. By default wherever the backbone is a whole SigLIP model."""
    auxiliary: Annotated[list[AuxiliaryTask], OneOrMany] = Field([], max_length=32)
    """More tasks to learn beside the main heads. They do not choose the epoch."""
    stages: Annotated[list[Stage], OneOrMany] = Field([], max_length=32)
    """Data to tune on first, in order. Each stage starts from the weights of the one before."""
    refit_heads: bool = False
    """After tuning, fit each head again on the tuned, frozen backbone."""
    on_demand: bool = False
    """For a costly teacher: skip it if the others make next to no mistake, fit its heads on a sample of a large
    training set, and ask it only about those further photos that the others are unsure of."""
    tune_on_demand: bool = False
    """Skip its tuning if it makes next to no mistake with fitted heads alone."""
    save: bool = False
    """Write the teacher to `teachers/NAME/HEAD` in the run's folder, for plain transformers or timm."""

    @property
    def tuned(self) -> bool:
        """Whether training changes its backbone."""
        return self.mode in ("lora", "full")

    @property
    def reads_text(self) -> bool:
        """Whether it needs a text tower."""
        return self.mode == "zero_shot" or bool(self.text_start)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden and (self.text_start or self.save):
            raise ValueError("`text_start` and `save` need linear heads; leave out `hidden`")
        if self.reads_text and (self.blocks or self.pooling != "own"):
            raise ValueError(
                "class names can be matched only with the whole model and its own pooling; leave out `blocks` and "
                "`pooling`"
            )
        if self.save and self.mode in ("zero_shot", "ready"):
            raise ValueError(f"a {self.mode} teacher is not trained, so there is nothing to `save`")
        return self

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
    """A backbone that may become the student."""

    learning_rate: float | None = Field(None, gt=0, le=1)
    """By default the student's."""
    layer_decay: float | None = Field(None, gt=0, le=1)
    """By default the student's."""
    tuned_blocks: int | None = Field(None, ge=1)
    """Tune only this many of its last blocks, from stored activations. By default as the student's settings say."""
    patch_dropout: float | None = Field(None, ge=0, le=0.9)
    """By default the student's, if this backbone allows it."""
    epoch_share: float = Field(1, ge=0, le=1)
    """It trains for this share of the student's `epochs`, rounded up."""


class DistillationSettings(Settings):
    """What the student learns from the ensemble."""

    alpha: float = Field(0.8, ge=0, le=1)
    """The ensemble's share of the loss. The labels have the rest."""
    temperature: float = Field(2.0, gt=0, le=100)
    """Softens both sides of the KL term."""
    embedding_weight: float = Field(2.0, ge=0, le=100)
    """The weight of the cosine loss between the student's projected embedding and each teacher's."""
    online: bool = False
    """Run the teachers on a fresh view in every step, instead of storing their answers."""


class StudentSettings(BackboneSettings, TrainingSettings, DistillationSettings):
    """The student, its control, and the search among candidates."""

    backbone: str = Field(AUTO, min_length=1)
    """`auto` searches for the student. A timm name, a Hugging Face repository or a model's folder skips the search."""
    epochs: int = Field(10, ge=0, le=10_000)
    """Passes over the training images. The best one on validation data is kept. With 0, only heads are fitted."""
    heads: Annotated[list[str], OneOrMany] = []
    """The heads that the student keeps. By default all but the auxiliary ones."""
    control_rates: list[Annotated[float, Field(gt=0)]] = [1.0]
    """The control learns from labels alone, once at each of these multiples of the learning rate. `[]` skips it."""
    max_unlabelled: int | None = Field(None, ge=0)
    """Learn from only this many of the unlabelled photos. By default from all."""
    control_same_steps: bool = False
    """Repeat the control's images until it takes as many steps as the student, which has unlabelled ones too."""
    view_minutes: float | None = Field(None, gt=0)
    """Set `views` to as many as the teachers can label in this time on this machine."""
    max_drop: Share | None = None
    """Ship the fastest student that is within this much of the ensemble on every head, or fail. 0.01 is one point."""
    min_images_per_second: float | None = Field(None, gt=0)
    """A speed budget for the file that ships, without decoding. The most accurate student within it ships."""
    max_latency_ms: float | None = Field(None, gt=0)
    """The same, for one call with one image."""
    serve_on: Annotated[Literal["auto", "cpu"], AnyCase] = "auto"
    """Where the student will serve: on the kind of device that trains, or on a `cpu`. With `cpu`, a run on a GPU times
    its candidates on this machine's CPU, and exports the files that a run on a CPU would. For a search, `auto` also
    means `cpu` if no installed runtime runs ONNX files on the GPU."""
    candidates: list[Candidate] = Field([], max_length=64)
    """The backbones to search, in place of the preset's in `presets/candidates.yaml`."""
    finalists: int = Field(3, ge=1)
    """The search briefly tunes the best candidate of this many backbones, before it chooses one."""
    refit: bool = False
    """Train the shipped model again on training and validation images, up to the chosen epoch. It keeps the
    temperatures and thresholds of the first fit, which had not seen the validation images."""
    embedding: bool = True
    """Give the model the output `embedding`, which follows the teachers' similarity, and with `data.rooms` or
    `data.pairs` also `same_room`. Without them it makes no tours."""
    unfamiliar_share: Annotated[Share, Field(le=0.5)] = 0.02
    """Flag as `unfamiliar` the photos that lie further from the training photos than all but this share of the
    validation photos. With 0, the model has no such flag."""

    @model_validator(mode="before")
    @classmethod
    def _from_stored_recipes(cls, values: Any) -> Any:
        """Earlier runs wrote `embedding` as `same_room`. Of both, the later counts, which is the override."""
        if isinstance(values, dict):
            return {"embedding" if key == "same_room" else key: value for key, value in values.items()}
        return values

    @property
    def has_budget(self) -> bool:
        """Whether it must reach a speed."""
        return bool(self.min_images_per_second or self.max_latency_ms)

    @property
    def is_searched(self) -> bool:
        """Whether the run chooses it among candidates. A named backbone with a dial is the only candidate."""
        return self.backbone == AUTO or bool(self.candidates) or self.has_budget or self.max_drop is not None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.refit and not self.epochs:
            raise ValueError("`refit` trains again, which needs `epochs` above 0")
        if self.online and self.store_activations:
            raise ValueError(
                "`online` needs new crops in each epoch, and `store_activations` needs fixed ones; turn one off"
            )
        return self
