"""Checks of the candidate's outputs that need no labels: all of the baseline's are kept, and all are finite."""

from collections.abc import Iterator, Sequence

import numpy as np

from potstill.benchmarks.gate.checks import Check
from potstill.errors import first_few
from potstill.predictions import Predictions
from potstill.spec import EMBEDDING_NAME, name_key


def removal_checks(candidate: Predictions, baseline: Predictions, allow_lost_embedding: bool) -> Iterator[Check]:
    """A failure for each head or embedding of the baseline that the candidate lacks, or has with fewer classes."""
    for head in baseline.heads:
        if head.name not in candidate.scores or candidate.head(head.name).kind != head.kind:
            yield Check(f"{head.name}: head kept", "fail", f"the model has no {head.kind}-label head {head.name!r}")
            continue
        kept = candidate.head(head.name).positions()
        if removed := [name for name in head.classes if name_key(name) not in kept]:
            yield Check(f"{head.name}: classes kept", "fail", f"the model no longer has: {first_few(removed, 10)}")
    if EMBEDDING_NAME in baseline.scores and EMBEDDING_NAME not in candidate.scores and not allow_lost_embedding:
        detail = (
            "the model has no same-room embedding, so it makes no tours. "
            "Train it with student.same_room=true, or set allow_lost_embedding in the policy"
        )
        yield Check(f"{EMBEDDING_NAME}: embedding kept", "fail", detail)


def non_finite_checks(parts: Sequence[Predictions]) -> Iterator[Check]:
    """A failure for each output that is NaN or infinite on any image of these predictions, all by one model."""
    for name in parts[0].scores:
        finite = np.concatenate([np.isfinite(part.scores[name]).all(axis=1) for part in parts])
        if not finite.all():
            detail = f"NaN or infinite for {(~finite).sum():,} of {len(finite):,} images, which `predict` cannot label"
            yield Check(f"{name}: finite outputs", "fail", detail)
