"""Hidden states and losses, taken from a forward pass of any causal model as it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvsift.cache.transfer import to_device
from kvsift.errors import KvsiftError
from kvsift.models.running import caller, input_device


class Logprobs(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


def logprobs_of(logits: Tensor, tokens: Tensor, top: int) -> list[Logprobs]:
    """logits is [rows, vocabulary], and tokens [rows]."""
    chances = logits.float().log_softmax(dim=-1)
    own, (values, ids) = chances.gather(1, tokens[:, None])[:, 0], chances.topk(top)
    return [
        Logprobs(token, logprob, list(zip(*best, strict=True)))
        for token, logprob, *best in zip(
            tokens.tolist(), own.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]


_LOGITS_PER_BLOCK = {"cpu": 2**24}
_LOGITS_PER_GPU_BLOCK = 2**27


@dataclass(frozen=True, kw_only=True)
class CaptureSpec:
    layers: tuple[int, ...] = ()
    """Counted from 1: layer n's state is what n layers have made."""
    losses: bool = False
    attention: bool = False
    likeliest: int | None = None
    """With `losses`: note each token's log-probability, beside those of so many others."""


@dataclass
class Activations:
    first: int
    """The position of the first token that passed. Earlier ones came from a cache."""
    states: dict[int, Tensor] = field(default_factory=dict)
    """[passed, width] for each wanted layer."""
    losses: Tensor | None = None
    """[passed - 1], float32: -log p of each token after the first that passed."""
    logprobs: list[Logprobs] = field(default_factory=list)
    """Of the same tokens."""
    next_losses: Tensor | None = None
    """[vocabulary]: the same for whatever token comes next."""
    attention: Tensor | None = None
    """[tokens]: what each position received from those that passed, summed over the layers."""

    def followed_by(self, later: "Activations", ids: list[int]) -> "Activations":
        """As if `ids` had passed in one call."""
        states = {n: torch.cat([state, later.states[n]]) for n, state in self.states.items()}
        whole = Activations(self.first, states, next_losses=later.next_losses)
        if self.losses is not None and self.next_losses is not None and later.losses is not None:
            between = self.next_losses[ids[later.first]]
            whole.losses = torch.cat([self.losses, between[None], later.losses])
        if self.attention is not None and later.attention is not None:
            whole.attention = later.attention + F.pad(self.attention, (0, len(ids) - later.first))
        return whole


class _EnoughError(Exception):
    """Ends a pass whose remaining layers are not needed."""


def text_layers(model: Any) -> nn.ModuleList:
    """The language model's layers, without those of any vision or audio tower."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise KvsiftError(f"The {count} layers of this {model.config.model_type} model were not found.")


def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook belongs to the whole model, which another thread, or a decode step, may be calling."""
    owner = caller()
    return lambda *args: hook(*args) if caller() == owner else None


def capture(
    model: Any,
    run: Callable[[int], Any],
    ids: list[int],
    first: int,
    wanted: CaptureSpec,
    stop_early: bool = False,
) -> Activations:
    """`run(logits_to_keep)` passes `ids[first:]` through the model, and returns its output."""
    seen, head = Activations(first), model.get_output_embeddings()
    at_head: dict[str, Tensor] = {}

    def keep_state(layer: int, _: nn.Module, __: Any, output: Any) -> None:
        state = output if isinstance(output, Tensor) else output[0]
        state = state[0] if state.ndim == 4 else state  # Gemma 3n carries several streams.
        if state.shape[:-1] != (1, len(ids) - first):
            raise KvsiftError(f"A {model.config.model_type} layer has no one state for each token.")
        # Cloned, since the next layer may add to it in place.
        seen.states[layer] = state[0].clone()
        if stop_early and not wanted.losses and len(seen.states) == len(wanted.layers):
            raise _EnoughError

    def only_the_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        if wanted.losses:
            at_head["states"] = inputs[0]
        return (inputs[0][:, -1:],)

    def keep_logits(_: nn.Module, __: Any, logits: Tensor) -> None:
        at_head["logits"] = logits.clone()

    with ExitStack() as hooks:
        for layer in wanted.layers:
            hook = in_this_thread(partial(keep_state, layer))
            hooks.enter_context(text_layers(model)[layer - 1].register_forward_hook(hook))
        hooks.enter_context(head.register_forward_pre_hook(in_this_thread(only_the_last)))
        hooks.enter_context(head.register_forward_hook(in_this_thread(keep_logits)))
        try:
            # Every position is asked for, or Gemma 4's later layers would skip all but the last.
            output = run(0)
        except _EnoughError:
            return seen
    if wanted.losses:
        last = output.logits[0, -1].float()
        bare = torch.equal(last.cpu(), at_head["logits"][0, -1].float().cpu())
        logits_of = head if bare else partial(_as_the_model_would, model)
        losses = [last.new_empty(0)]
        for logits, labels in _in_blocks(logits_of, at_head["states"], ids[first + 1 :], len(last)):
            losses.append(F.cross_entropy(logits, labels, reduction="none"))
            if wanted.likeliest is not None:
                seen.logprobs += logprobs_of(logits, labels, wanted.likeliest)
        seen.losses = torch.cat(losses).cpu()
        seen.next_losses = -last.log_softmax(dim=0).cpu()
    return seen


def _in_blocks(
    logits_of: Callable[[Tensor], Tensor], states: Tensor, targets: list[int], vocabulary: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and labels of [1, tokens, width] states, with no tokens x vocabulary matrix held."""
    rows = max(1, _LOGITS_PER_BLOCK.get(states.device.type, _LOGITS_PER_GPU_BLOCK) // vocabulary)
    for start in range(0, len(targets), rows):
        block = targets[start : start + rows]
        logits = logits_of(states[:, start : start + len(block)])[0].float()
        yield logits, to_device(block, logits.device)


def _as_the_model_would(model: Any, states: Tensor) -> Tensor:
    """Some models cap or scale their logits. One token's pass carries a block through that code."""
    swap = in_this_thread(lambda *_: (states,))
    with model.get_output_embeddings().register_forward_pre_hook(swap):
        token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
        return model(input_ids=token, use_cache=False).logits
