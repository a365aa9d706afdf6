"""Describes layers that do more than plain attention: shared keys, latents or recurrence."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.models.attention_hook import AttentionHandler
from kvsift.models.pass_through import LatentPassThrough


class Expansion(NamedTuple):
    """The linear maps from a cached latent to each head's key and value."""

    keys: Tensor  # [heads, latent, key dim]
    values: Tensor  # [heads, latent, value dim]


@dataclass(frozen=True, kw_only=True)
class Wiring:
    owners: tuple[int, ...] = ()
    """If layers share keys, the index of the cached layer that each attention call reads."""
    expansions: dict[int, Expansion] = field(default_factory=dict)
    """The expansion of each layer that has latent attention, by layer index."""
    state_bytes: int = 0
    """The size of one sequence's recurrent and convolutional state."""
    reads_length: bool = False
    """Whether the model scales queries by the cache's length, which a whole batch shares."""
    is_chunked: bool = False

    @property
    def why_eager(self) -> str | None:
        """The reason that the decode step cannot be replayed as a graph, or None if it can."""
        reasons = {
            "it has recurrent layers": self.state_bytes,
            "it has latent attention": self.expansions,
            "it has chunked attention": self.is_chunked,
            "it scales queries by the cache's length": self.reads_length,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    @property
    def why_not_plain(self) -> str | None:
        return "its layers share keys" if self.owners else self.why_eager


def latent_of(first: Tensor, second: Tensor) -> Tensor:
    """Joins the two cached parts. The rotary part is the smaller, and goes first as in a key."""
    return torch.cat(sorted((second, first), key=lambda part: part.shape[-1]), dim=-1)


def absorbing(
    handler: AttentionHandler, cache: LatentPassThrough, expansions: dict[int, Expansion]
) -> AttentionHandler:
    """Folds each expansion into the queries and the output (DeepSeek-V2, section 2.1).

    The handler then sees one KV head, whose keys are the latents and whose values have no width.
    """

    def handle(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        if (expansion := expansions.get(layer)) is None:
            return handler(layer, query, key, value, params)
        latent = latent_of(*cache.latest)
        absorbed = torch.einsum("rhnd,hld->rhnl", query, expansion.keys.to(query.dtype))
        mixed = handler(layer, absorbed, latent, latent[..., :0], params)
        return torch.einsum("rnhl,hld->rnhd", mixed, expansion.values.to(mixed.dtype))

    return handle
