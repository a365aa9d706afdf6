"""Holds the options for when a KV cache is cut, and how the kept tokens are stored."""

from dataclasses import dataclass

from kvsift.errors import KvsiftError, require_count

DEFAULT_CHUNK = 512


@dataclass(frozen=True, kw_only=True)
class Mode:
    chunk: int | None = None
    """Prefill the prompt in chunks of this many tokens, and cut after each."""
    hold: bool = False
    """Cut while decoding too."""
    renumber: bool = False
    """Rotate kept keys to consecutive positions, so that the model's context is no limit."""
    cache_bits: int | None = None

    def __post_init__(self) -> None:
        if self.chunk is not None:
            require_count("chunk", self.chunk, 1)
        for name in ("hold", "renumber"):
            if not isinstance(value := getattr(self, name), bool):
                raise KvsiftError(f"{name} must be True or False, not {value!r}.")
        if self.cache_bits not in (None, 8, 4):
            raise KvsiftError(
                f"cache_bits can only be 8 or 4, not {self.cache_bits!r}. Leave it out to store "
                "keys and values as the model makes them."
            )
        if self.renumber and self.chunk is None:
            object.__setattr__(self, "chunk", DEFAULT_CHUNK)

    @property
    def asks_to_evict(self) -> bool:
        """Whether an option that works by evicting is set. `cache_bits` is not one."""
        return self.chunk is not None or self.hold or self.renumber

    @property
    def in_use(self) -> list[str]:
        """The names of the options that are set."""
        return [name for name in ("renumber", "chunk", "hold", "cache_bits") if getattr(self, name)]


PLAIN = Mode()
