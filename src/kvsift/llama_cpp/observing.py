"""Collects what scorers and selectors need from a watched forward pass."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights, weights_per_block
from kvsift.cache.layer import DenseKV
from kvsift.engine.replay import Replay
from kvsift.errors import KvsiftError
from kvsift.eviction.query_stats import Observer
from kvsift.llama_cpp.layouts import Node
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.llama_cpp.workspace import TILE, Attended, Listeners, Workspace
from kvsift.models.capture import Activations, CaptureSpec, logprobs_of
from kvsift.probe.copying import CopyingTest


class Statistics:
    """Adds each attention's queries to a sequence's `stats`, and its weights to any `tally`."""

    def __init__(
        self,
        workspace: Workspace,
        sequence: LlamaSequence,
        observer: Observer,
        tally: Tensor | None,
    ) -> None:
        self._workspace, self._sequence, self._observer = workspace, sequence, observer
        self._tally = tally

    def __call__(self, attended: Attended) -> None:
        sequence, (layer, queries, first, reader) = self._sequence, attended
        spec, earlier = sequence.geometry.layers[layer], sequence.stats[layer]
        if reader:
            stats = dict(self._observer.observe_reader(earlier, queries, reader))
        else:
            cells = attended.stop - sequence.length + sequence.held
            stats = self._observer.observe(earlier, queries, cells, first, spec.rope)
        if "received" in stats or self._tally is not None:
            keys = self._workspace.keys(attended)
            weights = _received(queries, keys, spec.params)
            if "received" in stats:
                stats["received"] = stats["received"] + weights
            if self._tally is not None:
                self._tally.index_add_(0, keys.positions.flatten(), weights.flatten() / spec.heads)
        sequence.stats[layer] = stats


def _received(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Returns [heads, tokens]: the attention summed over the queries, and averaged over a group."""
    heads, group, new, _ = queries.shape
    rows = max(1, weights_per_block(queries.device) // (heads * group * kv.tokens))
    received, stop = torch.zeros(heads, kv.tokens), kv.tokens - new
    for block in queries.split(rows, dim=2):
        stop += block.shape[2]
        received[:, :stop] += attention_weights(block, kv.span(0, stop), params).sum(dim=(1, 2))
    return received / group


def score_replay(
    workspace: Workspace, sequence: LlamaSequence, replay: Replay, attended: Attended
) -> None:
    layer, held, kept = attended.layer, sequence.held, sequence.kept
    keys, stats = workspace.keys(attended), sequence.stats[layer]
    params = sequence.geometry.layers[layer].params
    scores = replay.scored(
        stats.get("replayed"), attended.queries, keys.span(0, held), keys.span(held), params
    )
    if kept.replayed:  # The tokens of an earlier replay keep its scores.
        scores[:, : kept.tokens] = kept.replayed[layer]
    sequence.stats[layer] = stats | {"replayed": scores}


class Capture:
    """Builds the `Activations` of the tokens of `ids` from `first` on."""

    def __init__(self, spec: CaptureSpec, ids: list[int], first: int, layers: int) -> None:
        self._spec, self._ids = spec, ids
        # llama.cpp computes the last layer only for the tokens that have logits.
        self.needs_every_logit = spec.losses or layers in spec.layers
        self._activations = Activations(first)
        self.tally = torch.zeros(len(ids)) if spec.attention else None
        self._states = {layer: list[Tensor]() for layer in spec.layers}
        self._losses = [torch.empty(0)]

    def listening(self, listeners: Listeners) -> Listeners:
        """Returns listeners that also feed this capture."""

        def on_logits(first: int, logits: Tensor) -> None:
            if self._spec.losses:
                self._add_losses(first, logits)
            if (
                listeners.logits
                and (wanted := logits[max(0, listeners.first_logits - first) :]).numel()
            ):
                listeners.logits(max(first, listeners.first_logits), wanted)

        both = listeners._replace(layer_output=self._add_states, layers=self._spec.layers)
        if self.needs_every_logit:
            return both._replace(logits=on_logits, first_logits=self._activations.first)
        return both

    def result(self) -> Activations:
        new = len(self._ids) - self._activations.first
        if any(sum(map(len, parts)) < new for parts in self._states.values()):
            raise KvsiftError("llama.cpp does not show this model's layers. Use another selector.")
        return replace(
            self._activations,
            states={layer: torch.cat(parts)[:new] for layer, parts in self._states.items()},
            losses=torch.cat(self._losses) if self._spec.losses else None,
            attention=self.tally,
        )

    def _add_states(self, layer: int, node: Node) -> None:
        self._states[layer].append(node.read()[0, 0])

    def _add_losses(self, first: int, logits: Tensor) -> None:
        labels = torch.tensor(self._ids[first + 1 : first + 1 + len(logits)], dtype=torch.long)
        if len(labels) < len(logits):
            self._activations.next_losses = -logits[-1].log_softmax(dim=0)
        if len(logits := logits[: len(labels)]):
            self._losses.append(F.cross_entropy(logits, labels, reduction="none"))
            if self._spec.likeliest is not None:
                self._activations.logprobs += logprobs_of(logits, labels, self._spec.likeliest)


def copying_of(runner: Runner, blank: Callable[[], LlamaSequence], layer: int) -> Tensor:
    """Returns [heads]: how much each head copies from the text. The first call runs the model."""
    if runner.copying is None:
        sequence, weights = blank(), runner.weights
        test = CopyingTest(weights.vocabulary, weights.file.setting("context_length") or None)
        count, sequence.tokens = len(test.ids), test.ids
        flash_attention = runner.flash_attention(sequence.geometry, count < TILE)
        workspace = Workspace(runner, sequence, count, count, 0, flash_attention)

        def on_attention(attended: Attended) -> None:
            keys, params = (
                workspace.keys(attended).keys[None],
                sequence.geometry.layers[attended.layer].params,
            )
            test(attended.layer, attended.queries.flatten(0, 1)[None], keys, keys, params)

        workspace.run(test.ids, 0, Listeners(on_attention), unreported=count)
        runner.copying = [test.found[index] for index in range(len(test.found))]
    return runner.copying[layer]
