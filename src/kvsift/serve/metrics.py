"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvsift.engine.serving import ServingScheduler

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Collector):
    def __init__(self, scheduler: ServingScheduler) -> None:
        self._scheduler, self.registry = scheduler, CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"kvsift_{name}", description, labels, registry=self.registry)

        self.responses = counter("responses", "Responses under /v1, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.reused_tokens = counter("reused_tokens", "Those of them that came from a cache.")
        self.checked_answers = counter("checked_answers", "Answers compared with the full cache's.")
        self.differing_answers = counter("differing_answers", "Those of them that were not its.")
        description = "From joining the queue to the first token."
        self.first_token_seconds = Histogram(
            "kvsift_first_token_seconds", description, buckets=_SECONDS, registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        scheduler, totals = self._scheduler, self._scheduler.totals
        reserved, limit = scheduler.reserved_bytes, scheduler.cache_bytes
        counters = (
            ("reading_seconds", "Time spent in prefill.", totals.prefill_seconds),
            ("decoded_tokens", "Tokens after each answer's first.", totals.decoded_tokens),
            ("decode_steps", "Steps of the decoding batch.", totals.decode_steps),
            ("decode_seconds", "Time spent in those steps.", totals.decode_seconds),
        )
        gauges = (
            ("queued_requests", "Choices that wait for their prefill.", len(scheduler.waiting)),
            ("running_requests", "Choices in prefill or decoding.", len(scheduler.active)),
            ("cache_bytes", "Blocks in use, idle ones included.", scheduler.used_bytes),
            ("cache_reserved_bytes", "The most that running choices will hold.", reserved),
            ("cache_idle_bytes", "Earlier turns and documents.", scheduler.prefix_cache.kv_bytes),
            ("cache_limit_bytes", "The cap on reserved and idle bytes together.", limit),
        )
        for name, description, value in counters:
            yield CounterMetricFamily(f"kvsift_{name}", description, value)
        for name, description, value in gauges:
            yield GaugeMetricFamily(f"kvsift_{name}", description, value)
