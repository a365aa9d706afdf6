"""Checks a command's prompt and options against a checkpoint, and chunks what would not fit."""

from collections.abc import Callable

from kvsift.cli.options import own_code_here
from kvsift.cli.terminal import say
from kvsift.engine.checkpoint import Checkpoint
from kvsift.engine.model import Model
from kvsift.engine.prompt import document_schedule
from kvsift.eviction.options import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.io.sizes import size
from kvsift.models.free_memory import free_bytes
from kvsift.repeat.layout import Planner
from kvsift.repeat.lingua import open_compressor
from kvsift.repeat.methods import Lingua, Method
from kvsift.repeat.own_selector import OwnSelector
from kvsift.repeat.selectors import require_gate
from kvsift.text.prompts import Prompts, Turn


def check_prompt(
    checkpoint: Checkpoint, method: Method, turn_of: Callable[[Prompts], Turn], mode: Mode = PLAIN
) -> int:
    """Refuses a prompt that is past the context. Returns its length without the repetition."""
    planner = Planner(method, checkpoint.prompts, checkpoint.context.under(mode))
    return len(planner.lay_out(turn_of(planner.prompts)).plain)


def check_method(checkpoint: Checkpoint, method: Method) -> None:
    if (partrep := method.partrep) and (partrep.gate or partrep.selector == "gate"):
        require_gate(partrep, checkpoint.identity)
    if partrep and partrep.has_own_selector:
        with own_code_here():
            OwnSelector(partrep.selector, len(checkpoint.layer_types))
    if isinstance(method, Lingua):
        open_compressor(method.compressor, "cpu")


def document_policy(checkpoint: Checkpoint, policy: Policy, tokens: int) -> Policy:
    """Returns the policy that will cut a document. `auto` may choose another scorer for one."""
    if (sizes := checkpoint.memory()) is None:
        return policy
    schedule = sizes.schedule(policy, checkpoint.context.length)
    return document_schedule(schedule, tokens, checkpoint.prompts).policy


def mode_that_fits(checkpoint: Checkpoint, model: Model, policy: Policy, tokens: int) -> Mode:
    """Returns the policy's mode, with a chunk size if a whole prefill would not fit the device."""
    sizes, free = checkpoint.memory(), free_bytes(model.device)
    if sizes is None or free is None:
        return policy.mode
    mode = sizes.chunked_to_fit(policy, tokens, free)
    # A model that cannot prefill in chunks is not refused, since the prediction may be too high.
    if not (
        mode.chunk
        and model.engine().capabilities.cuts
        and model.context.can_resume(mode.chunk, tokens)
    ):
        return policy.mode
    whole = size(sizes.footprint(policy, tokens).peak)
    say(
        f"Read whole, the prompt would take about {whole} of the {size(free)} that is free. "
        f"Reading it in chunks of {mode.chunk:,}."
    )
    return mode
