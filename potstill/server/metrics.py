"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("potstill_requests", "Answered uploads.", ["endpoint", "status"], registry=own)
        self.seconds = Histogram("potstill_request_seconds", "Time to a successful answer.", registry=own)
        self.images = Counter("potstill_images", "Images, by whether they could be read.", ["outcome"], registry=own)
        self.batches = Histogram(
            "potstill_batch_images", "Images per call.", buckets=(1, 2, 4, 8, 16, 32), registry=own
        )
        self.queued = Gauge("potstill_queued_images", "Images accepted and not yet labelled.", registry=own)
