"""What `/metrics` shows to Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from treespec.serving._model_thread import ModelThread


class Metrics:
    def __init__(self, model_thread: ModelThread) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"treespec_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, *edges: float) -> Histogram:
            return Histogram(f"treespec_{name}", about, buckets=edges, registry=registry)

        self.answers = counter("answers", "Choices that have ended", "finish_reason")
        self.errors = counter("errors", "Requests that got an error", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens reused from the cache")
        self.generated_tokens = counter("generated_tokens", "Tokens in answers")
        self.tokens_per_pass = histogram(
            "tokens_per_pass", "Tokens that one choice got from one pass", 1, 2, 3, 4, 6, 8, 16, 32
        )
        self.first_token = histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token",
            *(0.01 * 2**power for power in range(14)),
        )
        for name, about in (
            ("waiting", "Choices in the queue"),
            ("running", "Choices being decoded"),
        ):
            gauge = Gauge(f"treespec_requests_{name}", about, registry=registry)
            gauge.set_function(partial(getattr, model_thread, name))
