"""The tour error, and how far it may rise above the baseline's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from potstill.benchmarks.gate.checks import Check, pass_if
from potstill.benchmarks.gate.evidence import LEAST_GROUPS
from potstill.config.policy import TourLimits
from potstill.data.catalog import Catalog
from potstill.data.rooms import NO_ROOM
from potstill.evaluation.parity import images_to_rule_out
from potstill.predictions import Predictions
from potstill.spec import ModelSpec
from potstill.tours.grouping import tour_embedding
from potstill.tours.scoring import tour_error

ScoredModel = tuple[ModelSpec, Predictions]


def tour_checks(limits: TourLimits, models: Sequence[ScoredModel], catalog: Catalog) -> Iterator[Check]:
    """Hold the candidate's tours to the policy. `models` are the candidate, and then the baseline if there is one."""
    if limits.max_error is not None:
        yield _tour_check("tour error", limits.max_error, models[:1], catalog)
    if limits.max_rise is not None:
        yield _tour_check("tour error rise", limits.max_rise, models, catalog)


def _tour_check(name: str, limit: float, models: Sequence[ScoredModel], catalog: Catalog) -> Check:
    """On the first model's error, less the second's if there is one."""
    if any(tour_embedding(spec) is None for spec, _ in models):
        return Check(name, "undecided", "a model needs an embedding and a single-label head to make tours")
    if not all(np.isfinite(values).all() for _, predictions in models for values in predictions.scores.values()):
        return Check(name, "undecided", "tours cannot be made from NaN or infinite outputs")
    errors = [error for spec, predictions in models if (error := tour_error(spec, predictions, catalog))]
    if not errors:
        return Check(name, "undecided", "the data does not say which room any photo shows; add --rooms COLUMN")
    value = errors[0]["value"] - sum(error["value"] for error in errors[1:])
    check = Check(name, pass_if(value <= limit), f"{value:.1%} of photos; {limit:.1%} allowed", value, limit)
    photos = errors[0]["photos"]
    groups = len(np.unique(catalog.groups[catalog.rooms != NO_ROOM]))
    needed = max(images_to_rule_out(limit), math.ceil(photos * LEAST_GROUPS / groups))
    return check.needing(needed, photos) if check.status == "pass" and photos < needed else check
