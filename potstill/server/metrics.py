"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from potstill.runtime.predictor import Row
from potstill.runtime.tally import answers_in
from potstill.spec import UNFAMILIAR_NAME, ModelSpec

_CONFIDENCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Metrics:
    """One server's counters, in a registry of their own."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("potstill_requests", "Answered uploads.", ["endpoint", "status"], registry=registry)
        self.seconds = Histogram("potstill_request_seconds", "Time to a successful answer.", registry=registry)
        self.images = Counter(
            "potstill_images", "Images, by whether they could be read.", ["outcome"], registry=registry
        )
        self.batches = Histogram(
            "potstill_batch_images", "Images per call.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.queued = Gauge("potstill_queued_images", "Images accepted and not yet labelled.", registry=registry)
        self.labels = Counter("potstill_labels", "Labels given.", ["head", "label"], registry=registry)
        self.unanswered = Counter(
            "potstill_unanswered", "Readable images without a label.", ["head"], registry=registry
        )
        self.confidence = Histogram(
            "potstill_confidence", "Confidences of answers.", ["head"], buckets=_CONFIDENCES, registry=registry
        )
        # A model that cannot tell must not report that no image is unfamiliar.
        self.unfamiliar = Counter(
            "potstill_unfamiliar", "Images unlike the training data.", registry=registry if spec.unfamiliar else None
        )
        # Prometheus sees a counter's first increase only if it has seen it at 0.
        for head in spec.heads:
            self.unanswered.labels(head.name)
            for label in head.classes:
                self.labels.labels(head.name, label)

    def count(self, row: Row) -> None:
        """Count one image's row."""
        self.images.labels("unreadable" if row["error"] else "labelled").inc()
        if row["error"]:
            return
        if self.spec.unfamiliar and row[UNFAMILIAR_NAME]:
            self.unfamiliar.inc()
        for head in self.spec.heads:
            labels, confidences = answers_in(row, head)
            if not labels:
                self.unanswered.labels(head.name).inc()
            for label in labels:
                self.labels.labels(head.name, label).inc()
            for confidence in confidences:
                self.confidence.labels(head.name).observe(confidence)
