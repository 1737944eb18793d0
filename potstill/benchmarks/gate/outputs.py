"""Checks of the candidate's outputs that need no labels: all of the baseline's are kept, and all are finite."""

from collections.abc import Iterator, Sequence

import numpy as np

from potstill.benchmarks.gate.checks import Check
from potstill.errors import first_few
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.spec import EMBEDDING_NAME, SAME_ROOM_NAME, UNFAMILIAR_NAME, ModelSpec, name_key


def removal_checks(candidate: Predictions, baseline: Predictions) -> Iterator[Check]:
    """A failure for each head of the baseline that the candidate lacks, or has with fewer classes."""
    for head in baseline.heads:
        if head.name not in candidate.scores or candidate.head(head.name).kind != head.kind:
            yield Check(f"{head.name}: head kept", "fail", f"the model has no {head.kind}-label head {head.name!r}")
            continue
        kept = candidate.head(head.name).positions()
        if removed := [name for name in head.classes if name_key(name) not in kept]:
            yield Check(f"{head.name}: classes kept", "fail", f"the model no longer has: {first_few(removed, 10)}")


def embedding_checks(candidate: ModelSpec, baseline: ModelSpec) -> Iterator[Check]:
    """A failure for each embedding of the baseline that the candidate lacks, and has nothing in place of."""

    def lost(name: str, option: str) -> Check:
        advice = f"Train it with {option}, or set allow_lost_embedding in the policy"
        return Check(f"{name}: embedding kept", "fail", f"the model lacks the baseline's output {name!r}. {advice}")

    if baseline.unfamiliar and not candidate.unfamiliar:
        say(f"  The model lacks the baseline's output {UNFAMILIAR_NAME!r}, so its rows do not flag any photo.")
    if baseline.embedding and not candidate.embedding:
        yield lost(EMBEDDING_NAME, "student.embedding=true")
    if not baseline.same_room or candidate.same_room:
        return
    if baseline.same_room.learned_from == "room ids":
        yield lost(SAME_ROOM_NAME, "--rooms or --pairs")
    elif not candidate.embedding:
        yield lost(SAME_ROOM_NAME, "student.embedding=true")
    else:
        say(f"  The model's output {EMBEDDING_NAME!r} takes the place of the baseline's {SAME_ROOM_NAME!r}.")


def non_finite_checks(parts: Sequence[Predictions]) -> Iterator[Check]:
    """A failure for each output that is NaN or infinite on any image of these predictions, all by one model."""
    for name in parts[0].scores:
        finite = np.concatenate([np.isfinite(part.scores[name]).all(axis=1) for part in parts])
        if not finite.all():
            detail = f"NaN or infinite for {(~finite).sum():,} of {len(finite):,} images, which `predict` cannot label"
            yield Check(f"{name}: finite outputs", "fail", detail)
