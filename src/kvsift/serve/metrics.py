"""What Prometheus is told."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_GAUGES = {
    "queued_requests": "Choices that wait to be read.",
    "running_requests": "Choices that are being read or written.",
    "cache_bytes": "Keys and values of the decoding batch and of idle caches.",
    "cache_reserved_bytes": "The most that the running choices will hold.",
    "cache_idle_bytes": "Earlier turns and documents, kept for reuse.",
    "cache_limit_bytes": "The cap on reserved and idle bytes together.",
}
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvsift_{name}", meaning, labels, registry=self.registry)

        self.responses = counter("responses", "Responses under /v1, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.reused_tokens = counter("reused_tokens", "Those of them that came from a cache.")
        self.reading_seconds = counter("reading_seconds", "Time spent reading prompts.")
        self.decoded_tokens = counter("decoded_tokens", "Tokens after each answer's first.")
        self.decode_steps = counter("decode_steps", "Steps of the decoding batch.")
        self.decode_seconds = counter("decode_seconds", "Time spent in those steps.")
        self.first_token_seconds = Histogram(
            "kvsift_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )

    def watch(self, **gauges: Callable[[], float]) -> None:
        for name, read in gauges.items():
            Gauge(f"kvsift_{name}", _GAUGES[name], registry=self.registry).set_function(read)
