"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    """One server's counters, in a registry of their own."""

    def __init__(self) -> None:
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
