"""PartRep's gate, which predicts from a token's hidden state whether its loss is high."""

import torch
from torch import Tensor, nn

from kvsift.gate.recipe import LONGEST_SEQUENCE

_QUERY_WIDTH = 64


class GateNetwork(nn.Module):
    def __init__(self, width: int, kind: str, keys: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _QUERY_WIDTH * (1 if kind == "linear" else 2), bias=False)
        self.second = (
            None if kind == "linear" else nn.Linear(2 * _QUERY_WIDTH, _QUERY_WIDTH, bias=False)
        )
        self.mixer = (
            nn.TransformerEncoderLayer(
                _QUERY_WIDTH, 4, 4 * _QUERY_WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            if kind == "transformer"
            else None
        )
        self.keys = nn.Parameter(torch.randn(keys, _QUERY_WIDTH))
        # The values bound the logit and Adam moves them little, so they start widely spread.
        self.values = nn.Parameter(torch.linspace(-6, 6, keys))

    def forward(self, states: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Maps [tokens, width] to [tokens] logits. `lengths` splits the tokens into sequences."""
        queries = self.first(states)
        if self.second is not None:
            queries = self.second(nn.functional.silu(queries))
        if self.mixer is not None:
            sequences = queries.split(lengths or LONGEST_SEQUENCE)
            queries = torch.cat([self.mixer(sequence[None])[0] for sequence in sequences])
        return (queries @ self.keys.T / _QUERY_WIDTH**0.5).softmax(dim=-1) @ self.values
