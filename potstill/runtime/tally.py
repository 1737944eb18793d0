"""What a model has answered over many images, in which a change of the photos shows without any label."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from potstill.errors import first_few
from potstill.spec import UNFAMILIAR_NAME, Head, ModelSpec

_CLASSES_SHOWN = 8
_UNSURE_BELOW = 0.9


def answers_in(row: Mapping[str, Any], head: Head) -> tuple[list[str], list[float]]:
    """A row's labels for this head, and its confidences. A head that abstains has a confidence but no label."""
    label, confidence = row[head.name], row[f"{head.name}_confidence"]
    if head.multi:
        return label or [], confidence or []
    return [] if label is None else [label], [] if confidence is None else [confidence]


@dataclass
class Tally:
    """Counts of a model's rows."""

    spec: ModelSpec
    counts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """Those of several tallies can be added up."""

    @property
    def labelled(self) -> int:
        """How many rows had no error."""
        return self.counts["labelled",]

    @property
    def failed(self) -> int:
        """How many rows had an error."""
        return self.counts["failed",]

    def add(self, row: Mapping[str, Any]) -> None:
        """Count one row."""
        counts = self.counts
        if row["error"]:
            counts["failed",] += 1
            return
        counts["labelled",] += 1
        counts["unfamiliar",] += bool(self.spec.unfamiliar and row[UNFAMILIAR_NAME])
        for head in self.spec.heads:
            labels, confidences = answers_in(row, head)
            counts["unanswered", head.name] += not labels
            for label in labels:
                counts["class", head.name, label] += 1
            for confidence in confidences:
                counts["confidences", head.name] += 1
                counts["millionths", head.name] += round(confidence * 1e6)
                counts["unsure", head.name] += confidence < _UNSURE_BELOW

    def summary(self, seconds: float) -> str:
        """For people: the number of images, each head's commonest classes and confidence, and the unfamiliar share."""
        failed = f"; {self.failed:,} failed" if self.failed else ""
        total = f"Labelled {self.labelled:,} of {self.labelled + self.failed:,} images in {seconds:.1f} s{failed}."
        return "\n  ".join([total, *self._details()])

    def _details(self) -> Iterator[str]:
        if not self.labelled:
            return
        for head in self.spec.heads:
            yield f"{head.name}: {self._classes(head)}.{self._confidence(head)}"
        if self.spec.unfamiliar:
            flagged, usual = self._share(self.counts["unfamiliar",]), 100 * self.spec.unfamiliar.share
            yield f"Unfamiliar: {flagged}, against about {usual:g}% for photos like the training data."

    def _classes(self, head: Head) -> str:
        by_class = Counter({name: self.counts["class", head.name, name] for name in head.classes})
        parts = [f"{name} {self._share(count)}" for name, count in by_class.most_common() if count]
        shown = [first_few(parts, _CLASSES_SHOWN)] if parts else []
        if unanswered := self.counts["unanswered", head.name]:
            shown.append(f"no label {self._share(unanswered)}")
        return "; ".join(shown)

    def _confidence(self, head: Head) -> str:
        count, millionths, unsure = (self.counts[kind, head.name] for kind in ("confidences", "millionths", "unsure"))
        if not count:
            return ""
        return f" Mean confidence {millionths / count / 1e6:.3f}, with {unsure / count:.1%} below {_UNSURE_BELOW}."

    def _share(self, count: int) -> str:
        return f"{count:,} ({count / self.labelled:.1%})"
