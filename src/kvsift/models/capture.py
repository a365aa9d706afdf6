"""Captures hidden states, losses and log-probabilities from any causal model's forward pass."""

from collections.abc import Callable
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
    """The likeliest tokens at this position, with their log-probabilities."""


def logprobs_of(logits: Tensor, tokens: Tensor, top: int) -> list[Logprobs]:
    """Returns the log-probabilities of [rows] tokens under [rows, vocabulary] logits."""
    logprobs = logits.float().log_softmax(dim=-1)
    chosen, (values, ids) = logprobs.gather(1, tokens[:, None])[:, 0], logprobs.topk(top)
    rows = zip(tokens.tolist(), chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [Logprobs(token, score, list(zip(*best, strict=True))) for token, score, *best in rows]


_LOGITS_PER_CPU_BLOCK, _LOGITS_PER_GPU_BLOCK = 2**24, 2**27


@dataclass(frozen=True, kw_only=True)
class CaptureSpec:
    layers: tuple[int, ...] = ()
    """The layers whose hidden states to capture. They count from 1: n is the nth layer's output."""
    losses: bool = False
    attention: bool = False
    likeliest: int | None = None
    """With `losses`, also record each token's `Logprobs`, with this many top alternatives."""


@dataclass
class Activations:
    first: int
    """The position of the first new token. Earlier tokens came from a cache."""
    states: dict[int, Tensor] = field(default_factory=dict)
    """[new, width] for each captured layer."""
    losses: Tensor | None = None
    """[new - 1], float32: -log p of each new token after the first."""
    logprobs: list[Logprobs] = field(default_factory=list)
    """The log-probabilities of the same tokens as `losses`."""
    next_losses: Tensor | None = None
    """[vocabulary]: the loss of each token that could come next."""
    attention: Tensor | None = None
    """[tokens]: the attention that each position got from the new tokens, summed over layers."""

    def followed_by(self, later: "Activations", ids: list[int]) -> "Activations":
        """Joins two passes' activations, as if `ids` had been prefilled in one."""
        states = {n: torch.cat([state, later.states[n]]) for n, state in self.states.items()}
        whole = Activations(self.first, states, next_losses=later.next_losses)
        if self.losses is not None and self.next_losses is not None and later.losses is not None:
            between = self.next_losses[ids[later.first]]
            whole.losses = torch.cat([self.losses, between[None], later.losses])
        if self.attention is not None and later.attention is not None:
            whole.attention = later.attention + F.pad(self.attention, (0, len(ids) - later.first))
        return whole


class _StopEarlyError(Exception):
    """Ends a pass whose remaining layers are not needed."""


def text_layers(model: Any) -> nn.ModuleList:
    """Returns the language model's layers, without those of any vision or audio tower."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise KvsiftError(f"The {count} layers of this {model.config.model_type} model were not found.")


def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a hook so that it ignores other threads, and decode steps within a prefill."""
    owner = caller()
    return lambda *args: hook(*args) if caller() == owner else None


def capture(
    model: Any,
    run: Callable[[int], Any],
    ids: list[int],
    first: int,
    spec: CaptureSpec,
    stop_early: bool = False,
) -> Activations:
    """Captures from `run(logits_to_keep)`, which runs the model on `ids[first:]`."""
    activations, head = Activations(first), model.get_output_embeddings()
    at_head: dict[str, Tensor] = {}

    def keep_state(layer: int, _: nn.Module, __: Any, output: Any) -> None:
        state = output if isinstance(output, Tensor) else output[0]
        state = state[0] if state.ndim == 4 else state  # Gemma 3n carries several streams.
        if state.shape[:-1] != (1, len(ids) - first):
            raise KvsiftError(f"A {model.config.model_type} layer has no one state for each token.")
        # The next layer may add to the state in place, so it is cloned.
        activations.states[layer] = state[0].clone()
        if stop_early and not spec.losses and len(activations.states) == len(spec.layers):
            raise _StopEarlyError

    def only_the_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        if spec.losses:
            at_head["states"] = inputs[0]
        return (inputs[0][:, -1:],)

    def keep_logits(_: nn.Module, __: Any, logits: Tensor) -> None:
        at_head["logits"] = logits.clone()

    with ExitStack() as hooks:
        for layer in spec.layers:
            hook = in_this_thread(partial(keep_state, layer))
            hooks.enter_context(text_layers(model)[layer - 1].register_forward_hook(hook))
        hooks.enter_context(head.register_forward_pre_hook(in_this_thread(only_the_last)))
        hooks.enter_context(head.register_forward_hook(in_this_thread(keep_logits)))
        try:
            # Every position is asked for, or Gemma 4's later layers would skip all but the last.
            output = run(0)
        except _StopEarlyError:
            return activations
    if spec.losses:
        last = output.logits[0, -1].float()
        is_plain_head = torch.equal(last.cpu(), at_head["logits"][0, -1].float().cpu())
        logits_of = head if is_plain_head else partial(_final_logits, model)
        states, targets, losses = at_head["states"], ids[first + 1 :], [last.new_empty(0)]
        block_size = _LOGITS_PER_CPU_BLOCK if states.is_cpu else _LOGITS_PER_GPU_BLOCK
        rows = max(1, block_size // len(last))
        for start in range(0, len(targets), rows):  # Blocks of logits bound the memory.
            block = targets[start : start + rows]
            logits = logits_of(states[:, start : start + len(block)])[0].float()
            labels = to_device(block, logits.device)
            losses.append(F.cross_entropy(logits, labels, reduction="none"))
            if spec.likeliest is not None:
                activations.logprobs += logprobs_of(logits, labels, spec.likeliest)
        activations.losses = torch.cat(losses).cpu()
        activations.next_losses = -last.log_softmax(dim=0).cpu()
    return activations


def _final_logits(model: Any, states: Tensor) -> Tensor:
    """Returns the states' logits after any capping or scaling that the model applies."""
    # The model runs on one dummy token, and the hook swaps the states in at its head.
    swap = in_this_thread(lambda *_: (states,))
    with model.get_output_embeddings().register_forward_pre_hook(swap):
        token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
        return model(input_ids=token, use_cache=False).logits
