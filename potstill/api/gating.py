"""`potstill.gate`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from potstill import machine
from potstill.api import PathLike
from potstill.api.evaluating import judging_catalog
from potstill.artifact import WEIGHTS_FILE, Artifact
from potstill.benchmarks.gate.accuracy import accuracy_checks, has_floors, limits_by_head
from potstill.benchmarks.gate.checks import Check, held, verdict
from potstill.benchmarks.gate.drift import drift_checks
from potstill.benchmarks.gate.speed import Contender, speed_checks
from potstill.benchmarks.parity import changed_decisions
from potstill.config.files import read_yaml, validate
from potstill.config.policy import Policy, TourLimits
from potstill.data.catalog import Catalog
from potstill.data.images import decode
from potstill.errors import BadInput
from potstill.pipeline.backends import Request, open_runner, processor
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Setup
from potstill.touring.scoring import tour_error

_IMAGES_TIMED = 32


def gate(
    model: PathLike,
    data: PathLike,
    *,
    baseline: PathLike | None = None,
    policy: PathLike | Mapping[str, Any] | None = None,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Judge a model against a policy, a baseline, or both. The result's `verdict` is pass, fail or undecided."""
    if policy is None or isinstance(policy, Mapping):
        rules = validate(Policy, policy or {}, "policy")
    else:
        rules = validate(Policy, read_yaml(Path(policy)), str(policy))
    artifacts = {"model": Artifact.open(Path(model))} | (
        {"baseline": Artifact.open(Path(baseline))} if baseline else {}
    )
    limits = limits_by_head(rules, artifacts["model"].manifest.spec.heads, baseline is not None)
    if not baseline:
        _require_absolute_limits(rules, any(map(has_floors, limits.values())))
    setup = _pinned_setup(Request(backend, precision, device, threads), list(artifacts.values()))
    say(f"Using {setup}")
    runners = {role: open_runner(artifact, setup) for role, artifact in artifacts.items()}
    catalog, left_out = judging_catalog(list(artifacts.values()), data, options)

    predictions, contenders = {}, {}
    drift: list[Check] = []
    for role, artifact in artifacts.items():
        spec = artifact.manifest.spec
        predictions[role] = Predictor(spec, runners[role]).score(catalog.photos)
        pixels = np.stack(
            [decode(path, spec.input.size, spec.input.pad) for path in catalog.photos.paths[:_IMAGES_TIMED]]
        )
        contenders[role] = Contender(runners[role], pixels)
        slowdown = rules.speed.max_slowdown if role == "baseline" else None
        drift += drift_checks(role, artifact, predictions[role], contenders[role], processor(setup), slowdown)
    new, old = predictions["model"], predictions.get("baseline")
    identities = {(a.manifest.files[WEIGHTS_FILE], a.manifest.spec) for a in artifacts.values()}
    same_weights = old is not None and len(identities) == 1
    checks = accuracy_checks(limits, catalog, new, old, same_weights)
    changed = _changed_images(catalog, old, new) if old else []
    if old and (same_weights or rules.max_changed is not None):
        parity = artifacts["model"].parity_limits(setup.precision)
        most = parity.max_changed if rules.max_changed is None else rules.max_changed
        share = len({image["row"] for image in changed}) / len(catalog)
        share = float(changed_decisions(old, new, parity.tie_margin)[1].mean()) if same_weights else share
        checks.append(Check("changed decisions", held(share <= most), f"{share:.2%}; {most:.2%} allowed", share, most))
    checks += _tour_checks(rules.tour, artifacts, predictions, catalog)
    checks += [*drift, *speed_checks(rules.speed, contenders["model"], contenders.get("baseline"))]
    return {
        "verdict": verdict(checks),
        "model": str(artifacts["model"].folder),
        "baseline": str(artifacts["baseline"].folder) if baseline else None,
        "setup": vars(setup),
        "images": len(catalog),
        "left_out_as_seen": left_out,
        "notes": catalog.notes,
        "checks": [vars(check) for check in checks],
        "changed_images": changed,
        "machine": machine.describe(),
    }


def _tour_checks(
    limits: TourLimits, artifacts: Mapping[str, Artifact], predictions: Mapping[str, Predictions], catalog: Catalog
) -> Iterator[Check]:
    def error(role: str) -> float | None:
        found = tour_error(artifacts[role].manifest.spec, predictions[role], catalog)
        return found["value"] if found else None

    for name, limit, rise in (("tour error", limits.max_error, False), ("tour error rise", limits.max_rise, True)):
        if limit is not None and (value := error("model")) is None:
            yield Check(name, "undecided", "the data says of no photo which room it shows; add --rooms COLUMN")
        elif limit is not None and value is not None:
            value -= (error("baseline") or 0) if rise else 0
            yield Check(name, held(value <= limit), f"{value:.1%} of photos; {limit:.1%} allowed", value, limit)


def _require_absolute_limits(rules: Policy, has_accuracy_floors: bool) -> None:
    speed = rules.speed
    slowdown = speed.max_slowdown if "max_slowdown" in speed.model_fields_set else None
    if (rules.max_changed, slowdown, rules.tour.max_rise) != (None,) * 3:
        raise BadInput(
            "The policy's max_changed, max_slowdown and max_rise need a model to compare with. Add --baseline."
        )
    if not (
        has_accuracy_floors or speed.max_latency_ms or speed.min_images_per_second or rules.tour.max_error is not None
    ):
        raise BadInput("There is nothing to hold the model to. Add --baseline MODEL, or --policy FILE with limits.")


def _pinned_setup(request: Request, artifacts: list[Artifact]) -> Setup:
    """What the models would serve with by default, or FP32 where their defaults differ."""
    setups = {request.resolve(artifact) for artifact in artifacts}
    if len(setups) == 1:
        return setups.pop()
    setup = setups.pop()
    has_fp16 = all("fp16" in a.manifest.variants and a.manifest.variants["fp16"].passed for a in artifacts)
    return replace(setup, precision="fp16" if setup.device != "cpu" and has_fp16 else "fp32")


def _changed_images(catalog: Catalog, old: Predictions, new: Predictions) -> list[dict[str, Any]]:
    changed = []
    for head in catalog.heads:
        if head.name not in old.scores:
            continue
        before, after, truth = old.matched(head)[1], new.matched(head)[1], catalog.targets[head.name] == 1
        for row in np.flatnonzero((before != after).any(axis=1)).tolist():
            labels = {
                key: "|".join(head.classes[at] for at in np.flatnonzero(values[row]))
                for key, values in (("label", truth), ("baseline", before), ("model", after))
            }
            changed.append({"row": row, "path": str(catalog.photos.paths[row]), "head": head.name} | labels)
    return changed
