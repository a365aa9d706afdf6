"""Checks a command's prompt and options against a checkpoint, and chunks what would not fit."""

from collections.abc import Callable

import torch

from kvsift.cli.terminal import say
from kvsift.engine.model import Model
from kvsift.engine.prompt import document_schedule
from kvsift.eviction.options import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.identity.model import Identity
from kvsift.io.sizes import size
from kvsift.models.free_memory import free_bytes
from kvsift.models.loading import Checkpoint
from kvsift.models.support import Context
from kvsift.paged.memory_plan import Sizes, chunked_to_fit, footprint
from kvsift.repeat.layout import Planner
from kvsift.repeat.lingua import open_compressor
from kvsift.repeat.methods import Lingua, Method
from kvsift.repeat.selectors import require_gate
from kvsift.text.prompts import Prompts, Turn


def check_prompt(
    checkpoint: Checkpoint, method: Method, turn_of: Callable[[Prompts], Turn], mode: Mode = PLAIN
) -> int:
    """Refuses a prompt that is past the context. Returns its length without the repetition."""
    planner = Planner(method, checkpoint.prompts, Context.of(checkpoint.config).under(mode))
    return len(planner.lay_out(turn_of(planner.prompts)).plain)


def check_method(checkpoint: Checkpoint, method: Method) -> None:
    if (partrep := method.partrep) and (partrep.gate or partrep.selector == "gate"):
        require_gate(partrep, Identity.of(checkpoint.config, checkpoint.tokenizer))
    if isinstance(method, Lingua):
        open_compressor(method.compressor, "cpu")


def check_policy(checkpoint: Checkpoint, policy: Policy) -> None:
    if schedule := _schedule(checkpoint, policy):
        schedule.require_possible()


def document_policy(checkpoint: Checkpoint, policy: Policy, tokens: int) -> Policy:
    """Returns the policy that will cut a document. `auto` may choose another scorer for one."""
    schedule = _schedule(checkpoint, policy)
    return document_schedule(schedule, tokens, checkpoint.prompts).policy if schedule else policy


def mode_that_fits(checkpoint: Checkpoint, model: Model, policy: Policy, tokens: int) -> Mode:
    """Returns the policy's mode, with a chunk size if a whole prefill would not fit the device."""
    device = model.device
    sizes, free = Sizes.of(checkpoint.config, checkpoint.dtype, device), free_bytes(device)
    if sizes is None or free is None:
        return policy.mode
    mode = chunked_to_fit(sizes, policy, tokens, free)
    # A model that cannot prefill in chunks is not refused, since the prediction may be too high.
    if not (
        mode.chunk
        and model.engine().capabilities.cuts
        and model.context.can_resume(mode.chunk, tokens)
    ):
        return policy.mode
    whole = size(footprint(sizes, policy, tokens).peak)
    say(
        f"Read whole, the prompt would take about {whole} of the {size(free)} that is free. "
        f"Reading it in chunks of {mode.chunk:,}."
    )
    return mode


def _schedule(checkpoint: Checkpoint, policy: Policy) -> CutSchedule | None:
    sizes = Sizes.of(checkpoint.config, checkpoint.dtype, torch.device("cpu"))
    return sizes.schedule(policy, Context.of(checkpoint.config).length) if sizes else None
