"""`potstill.gate`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from potstill import machine
from potstill.artifact import WEIGHTS_FILE, Artifact, onnx_file
from potstill.benchmarks.evaluate import holdout_for
from potstill.benchmarks.gate.accuracy import Answers, accuracy_checks
from potstill.benchmarks.gate.changes import changed_images, changed_share_check, export_changes_check
from potstill.benchmarks.gate.checks import Check, verdict
from potstill.benchmarks.gate.drift import drift_checks
from potstill.benchmarks.gate.limits import has_floors, limits_by_head
from potstill.benchmarks.gate.outputs import embedding_checks
from potstill.benchmarks.gate.speed import TimedModel, speed_checks
from potstill.benchmarks.gate.tours import tour_checks
from potstill.benchmarks.results import ChangedImage, CheckResult, GateResult, describe_setup
from potstill.config.files import read_yaml, validate
from potstill.config.policy import DEFAULT_MAX_DROP, Policy
from potstill.data.holdout import Holdout
from potstill.errors import BadInput
from potstill.evaluation.parity import images_to_rule_out
from potstill.outputs import PathLike
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.runtime.opening import RuntimeOptions, open_runner, processor
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.spec import PRECISIONS, name_key

_IMAGES_TIMED = 32


@dataclass(frozen=True)
class _Side:
    """The candidate or the baseline, running as it would serve, with its answers."""

    artifact: Artifact
    timed: TimedModel
    predictions: Predictions
    """For the judged images."""
    answers: Answers
    """With its heads spelled as the candidate's are."""

    @classmethod
    def score(cls, artifact: Artifact, runner: Runner, holdout: Holdout) -> "_Side":
        """Run a model on the holdout's judged images, and on its sample of seen ones."""
        predictor = Predictor(artifact.manifest.spec, runner)
        heads = holdout.judged.heads
        pixels = np.stack([predictor.pixels(path) for path in holdout.judged.photos.paths[:_IMAGES_TIMED]])
        judged = predictor.score(holdout.judged.photos)
        seen = predictor.score(holdout.seen.photos).spelled_like(heads) if len(holdout.seen) else None
        return cls(artifact, TimedModel(runner, pixels), judged, Answers(judged.spelled_like(heads), seen))

    @property
    def setup(self) -> RuntimeConfig:
        return self.timed.runner.setup

    @property
    def weights(self) -> object:
        """A value that is equal for all exports of one model."""
        manifest = self.artifact.manifest
        return manifest.files[onnx_file("fp32") if manifest.is_imported else WEIGHTS_FILE], manifest.spec

    @property
    def served_file(self) -> object:
        """A value that is equal for two sides that run the same file in the same way."""
        return self.setup, self.artifact.manifest.files.get(onnx_file(self.setup.variant))


def gate(
    model: PathLike,
    data: PathLike,
    *,
    baseline: PathLike | None = None,
    policy: PathLike | Mapping[str, Any] | None = None,
    backend: str | None = None,
    precision: str | None = None,
    baseline_precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> GateResult:
    """Judge a model against a policy, a baseline, or both. The result's `verdict` is pass, fail or undecided.

    Each model runs as it would serve, unless a precision is given. `options` are the data keys that `run` takes.
    """
    rules = _read_policy(policy)
    artifact = Artifact.open(model)
    baseline_artifact = Artifact.open(baseline) if baseline else None
    limits = limits_by_head(rules, artifact.manifest.spec.heads, baseline is not None)
    if baseline_artifact is None:
        _require_absolute_limits(rules, any(map(has_floors, limits.values())), baseline_precision)
    runtime = RuntimeOptions(backend, precision, device, threads)
    runner = _open("model", artifact, runtime)
    baseline_runner = None
    if baseline_artifact:
        baseline_precision = baseline_precision or _baseline_precision(
            artifact, baseline_artifact, runner.setup, runtime
        )
        baseline_runner = _open("baseline", baseline_artifact, replace(runtime, precision=baseline_precision))

    baseline_heads = (
        {name_key(head.name) for head in baseline_artifact.manifest.spec.heads} if baseline_artifact else ()
    )
    doubted_rules = [name for name in limits if not limits[name].trust_rule and name_key(name) not in baseline_heads]
    holdout = holdout_for(artifact, baseline_artifact, data, options, doubted_rules)
    new = _Side.score(artifact, runner, holdout)
    old = _Side.score(baseline_artifact, baseline_runner, holdout) if baseline_artifact and baseline_runner else None

    changed = changed_images(holdout.judged, old.answers.judged, new.answers.judged) if old else []
    models = [(side.artifact.manifest.spec, side.predictions) for side in (new, old) if side]
    checks = [
        *accuracy_checks(
            rules, holdout, new.answers, old.answers if old else None, exact=_drop_is_exact(new, old, holdout)
        ),
        *(embedding_checks(models[0][0], models[1][0]) if old and not rules.allow_lost_embedding else ()),
        *_change_checks(rules, new, old, changed),
        *tour_checks(rules.tour, models, holdout.judged),
        *_drift_checks(rules, new, old),
        *speed_checks(rules.speed, new.timed, old.timed if old else None),
    ]
    counts = holdout.counts()
    return {
        "verdict": verdict(checks),
        "model": artifact.name,
        "model_id": artifact.id,
        "setup": describe_setup(new.setup),
        "baseline": old.artifact.name if old else None,
        "baseline_id": old.artifact.id if old else None,
        "baseline_setup": describe_setup(old.setup) if old else None,
        "images": counts["images"],
        "left_out_as_seen": counts["left_out_as_seen"],
        "unreadable": counts["unreadable"],
        "notes": holdout.judged.notes,
        "checks": [cast(CheckResult, vars(check)) for check in checks],
        "changed_images": changed,
        "machine": machine.describe(),
    }


def _read_policy(policy: PathLike | Mapping[str, Any] | None) -> Policy:
    if policy is None or isinstance(policy, Mapping):
        return validate(Policy, policy or {}, "policy")
    return validate(Policy, read_yaml(Path(policy)), str(policy))


def _require_absolute_limits(rules: Policy, has_accuracy_floors: bool, baseline_precision: str | None) -> None:
    speed = rules.speed
    slowdown = speed.max_slowdown if "max_slowdown" in speed.model_fields_set else None
    if baseline_precision:
        raise BadInput("--baseline-precision needs a model to compare with. Add --baseline.")
    if any(limit is not None for limit in (rules.max_changed, slowdown, rules.tour.max_rise)):
        raise BadInput(
            "The policy's max_changed, max_slowdown and max_rise need a model to compare with. Add --baseline."
        )
    has_speed_limits = speed.max_latency_ms or speed.min_images_per_second
    if not (has_accuracy_floors or has_speed_limits or rules.tour.max_error is not None):
        raise BadInput(
            "The gate has neither a baseline nor a policy to check the model against. Add --baseline MODEL, or "
            "--policy FILE with limits."
        )


def _open(role: str, artifact: Artifact, runtime: RuntimeOptions) -> Runner:
    setup = runtime.resolve(artifact)
    say(f"The {role} {artifact.id} runs with {setup}")
    return open_runner(artifact, setup)


def _baseline_precision(
    model: Artifact, baseline: Artifact, setup: RuntimeConfig, runtime: RuntimeOptions
) -> str | None:
    """The precision that was asked for if the baseline has it, or None for the one that it serves with."""
    if model.folder.samefile(baseline.folder):
        return "fp32"  # A file that is compared with itself could not fail.
    variant = baseline.manifest.variants.get(setup.variant)
    has_precision = not setup.row.runs_onnx or (variant and variant.passed)
    return runtime.precision if has_precision else None


def _drop_is_exact(new: _Side, old: _Side | None, holdout: Holdout) -> bool:
    """Whether the measured drop needs no interval, because both sides have the same weights.

    Two files of the same weights can still differ, and a few images without a difference would not show it.
    """
    if old is None or new.weights != old.weights:
        return False
    return new.served_file == old.served_file or len(holdout.judged) >= images_to_rule_out(DEFAULT_MAX_DROP)


def _change_checks(rules: Policy, new: _Side, old: _Side | None, changed: list[ChangedImage]) -> Iterator[Check]:
    if old and new.weights == old.weights:
        coarser = max(new.setup.precision, old.setup.precision, key=PRECISIONS.index)
        parity = old.artifact.parity_limits(coarser)
        most = parity.max_changed if rules.max_changed is None else rules.max_changed
        yield export_changes_check(old.predictions, new.predictions, parity.tie_margin, most)
    elif old and rules.max_changed is not None:
        yield changed_share_check(changed, len(new.predictions.ids), rules.max_changed)


def _drift_checks(rules: Policy, new: _Side, old: _Side | None) -> Iterator[Check]:
    for role, side, max_slowdown in (("model", new, None), ("baseline", old, rules.speed.max_slowdown)):
        if side:
            # The baseline's limits hold for both, so that a candidate cannot bring looser ones.
            limits = (old or new).artifact.parity_limits(side.setup.precision)
            chip = processor(side.setup)
            yield from drift_checks(role, side.artifact, side.predictions, side.timed, chip, limits, max_slowdown)
