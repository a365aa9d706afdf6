"""One prefill of a prompt, from which any number of policies each evict on their own."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.packed import PackedKV
from kvsift.cache.snapshot import Past, Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.engine.prompt import Prompt
from kvsift.eviction.evictor import Evictor, PrefilledLayer, finish_all
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observer, QueryStats
from kvsift.eviction.scorer import Scorer
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.runner import Output
from kvsift.paged.prefill import Prefill, PrefillSetup
from kvsift.paged.prefill_pass import PrefillPass
from kvsift.paged.validate import validate_scorer

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Sharing:
    scorers: list[Scorer]
    """All that will evict, so that what they need is observed."""
    wanted: CaptureSpec = dataclasses.field(default_factory=CaptureSpec)
    """All that any selector will ask to see."""
    on_host: bool = False
    """Keep each layer in host memory, except while it is worked on."""


class SharedPass(PrefillPass):
    """Evicts nothing itself, and keeps what it observed."""

    def __init__(self, sharing: Sharing, specs: list[LayerSpec]) -> None:
        super().__init__(None, Policy.of("full", 1), specs)
        self._observer = Observer(
            max((scorer.window for scorer in sharing.scorers), default=0),
            {need for scorer in sharing.scorers for need in scorer.needs},
        )
        self._on_host = sharing.on_host

    def _close(self, layer: int, end: int) -> None:
        super()._close(layer, end)
        # The window is a view of all the queries, which would otherwise stay alive.
        self.stats[layer] = {name: own.clone() for name, own in self.stats[layer].items()}
        if self._on_host:
            self.layers[layer], self.stats[layer] = self._moved(layer, HOST)

    def fork(self) -> "SharedPass":
        """A further pass replaces tensors and writes to none, so the two can share them."""
        twin = copy.copy(self)
        vars(twin).update(layers=dict(self.layers), _open={})
        twin.stats = [{n: t for n, t in own.items() if n != "replayed"} for own in self.stats]
        return twin

    def evict(self, prompts: list[Prompt], policies: list[Policy]) -> list[Snapshot]:
        """Layer by layer, so that each moves once and policies share its window's attention."""
        evictors = [
            Evictor(prompt.ids, policy, self._specs, forget=prompt.forget)
            for prompt, policy in zip(prompts, policies, strict=True)
        ]
        for evictor in evictors:
            evictor.state = self.state
        for layer, spec in enumerate(self._specs):
            held, stats = self._moved(layer, spec.device)
            whole = PrefilledLayer(held.dense(), held.counts, self.params[layer], stats)
            for evictor in evictors:
                evictor.add(layer, whole)
        return finish_all(evictors)

    def _moved(self, layer: int, device: torch.device) -> tuple[PackedKV, QueryStats]:
        stats = {name: part.to(device) for name, part in self.stats[layer].items()}
        return self.layers[layer].to(device), stats


class _Prefix(NamedTuple):
    ids: list[int]
    own: SharedPass
    seen: Activations
    output: Output


class SharedPrefill(Prefill):
    """A prompt that begins with something given to `start` continues from there."""

    _pass: SharedPass

    def __init__(self, setup: PrefillSetup, sharing: Sharing) -> None:
        for scorer in sharing.scorers:
            validate_scorer(scorer, setup.runner.model.config, setup.specs)
        super().__init__(setup, None, lambda _: None)
        self._sharing = sharing
        self._prefixes: list[_Prefix] = []
        self._latest: _Prefix | None = None

    def start(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        known = self._longest_prefix(ids)
        if known is None or known.ids != ids:
            seen = super().start(ids, self._sharing.wanted)
            if known is not None:
                seen, added = known.seen.followed_by(seen, ids), len(ids) - len(known.ids)
                # The shorter becomes a view of the longer, so that it takes no memory.
                longer = self._pass.layers.items()
                known.own.layers = {layer: held.without_last(added) for layer, held in longer}
            self._prefixes.append(known := _Prefix(ids, self._pass, seen, self._output))
        return known.seen if wanted.attention else dataclasses.replace(known.seen, attention=None)

    def fork(self) -> "SharedPrefill":
        """It begins with what this one has, and adds nothing to it."""
        twin = SharedPrefill(self._setup, self._sharing)
        vars(twin).update(_prefixes=list(self._prefixes))
        return twin

    def evict(self, prompts: list[Prompt]) -> tuple[list[Snapshot], Tensor]:
        """For prompts of the same ids: what each one's policy keeps, and [1, vocabulary] logits."""
        ids = prompts[0].ids
        if self._latest is None or self._latest.ids != ids:
            self._latest = self._longest_prefix(ids)  # This also frees the one before.
        if self._latest is None or self._latest.ids != ids:
            own = self._begin(prompts[0], None)
            output = self._run(own, ids[own.position :], 1, False)
            self._latest = _Prefix(ids, own, Activations(0), output)
        own = self._latest.own
        policies = [self._setup.policy_for(prompt) for prompt in prompts]
        replays = any(policy.replays(len(ids), self._setup.token_bytes) for policy in policies)
        if replays and "replayed" not in own.stats[0]:
            self._replay(own, ids)
        return own.evict(prompts, policies), self._latest.output.logits[:, -1]

    def _longest_prefix(self, ids: list[int]) -> _Prefix | None:
        starts = [known for known in self._prefixes if ids[: len(known.ids)] == known.ids]
        return max(starts, key=lambda known: len(known.ids), default=None)

    def _begin(self, prompt: Prompt, past: Past | None) -> SharedPass:
        known = self._longest_prefix(prompt.ids)
        return known.own.fork() if known else SharedPass(self._sharing, self._setup.specs)
