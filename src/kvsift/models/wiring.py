"""How a model's layers use the cache, where they do more than attend to their own keys."""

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
    """Where layers share keys: for each call of attention, the cached layer that it reads."""
    expansions: dict[int, Expansion] = field(default_factory=dict)
    """Of the layers with latent attention."""
    state_bytes: int = 0
    """What one sequence's recurrent and convolutional layers carry."""
    reads_length: bool = False
    """Whether it scales queries by the cache's length, of which a batch has only one."""
    is_chunked: bool = False

    @property
    def why_eager(self) -> str | None:
        """Why no graph can replay its decode step, if none can."""
        reasons = {
            "it has recurrent layers": self.state_bytes,
            "it has latent attention": self.expansions,
            "it has chunked attention": self.is_chunked,
            "it scales queries by the cache's length": self.reads_length,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def why_not_plain(self) -> str | None:
        return "its layers share keys" if self.owners else self.why_eager


def latent_of(first: Tensor, second: Tensor) -> Tensor:
    """The two cached parts as one vector. The rotary one is the smaller, and leads as in a key."""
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
        if (own := expansions.get(layer)) is None:
            return handler(layer, query, key, value, params)
        latent = latent_of(*cache.latest)
        absorbed = torch.einsum("rhnd,hld->rhnl", query, own.keys.to(query.dtype))
        mixed = handler(layer, absorbed, latent, latent[..., :0], params)
        return torch.einsum("rnhl,hld->rnhd", mixed, own.values.to(mixed.dtype))

    return handle
