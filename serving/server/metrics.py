"""What the server tells Prometheus."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter(
            "gated_requests", "Inference requests answered.", ["model", "status"], registry=registry
        )
        seconds = Histogram(
            "gated_request_seconds",
            "Time to answer a request.",
            ["model"],
            buckets=SECONDS,
            registry=registry,
        )
        batch_rows = Histogram(
            "gated_batch_rows",
            "Records that a thread took on together.",
            ["model"],
            buckets=[2**power for power in range(10)],
            registry=registry,
        )
        self.queue = Gauge("gated_queue_depth", "Requests accepted and not yet answered.", registry=registry)
        self.streams = Gauge("gated_live_streams", "Streams that are open.", registry=registry)
        self.expired = Counter("gated_expired_streams", "Streams dropped for being idle.", registry=registry)
        # Looking a label up costs more than counting.
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self._batch_rows = cache(batch_rows.labels)

    def answered(self, model: str, status: int, seconds: float) -> None:
        """Count an inference request."""
        self._requests(model, status).inc()
        self._seconds(model).observe(seconds)

    def batched(self, model: str, rows: int) -> None:
        """Count a batch."""
        self._batch_rows(model).observe(rows)
