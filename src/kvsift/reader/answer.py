"""An answer, with what it cost."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str = ""
    """What a model that thinks wrote before `text`."""
    token_ids: tuple[int, ...] = field(repr=False)
    """What the model generated, its end-of-sequence token included."""
    finish_reason: str
    """Either "stop", or "length" where `max_new_tokens` or the model's context ended it."""
    prompt_tokens: int
    """Without this turn's repetition."""
    repeated_tokens: int
    """What was repeated, windows included, without the connector."""
    read_tokens: int
    """The prompt as the model read it, with the connector and the repetition."""
    kept_tokens: int
    """Of those read, per KV head, averaged over the layers."""
    cache_bytes: int
    """The keys and values held once the prompt is cut."""
    full_cache_bytes: int
    """The same with nothing evicted."""
    held_bytes: int = 0
    """What was held from the first token until a late cut. Without one, `cache_bytes`."""
    state_bytes: int = 0
    """What recurrent and convolutional layers carry. It comes on top, and is never evicted."""
    ttft_s: float
    """From the start of reading to the first token."""
    tokens_per_s: float
    """After the first token, compiling aside. 0 where there was no second token."""
    compiled: bool
    warmup_s: float
    """Time spent compiling during this answer."""

    def __str__(self) -> str:
        return self.text
