"""What can be refused from a model's configuration and tokenizer, before its weights load."""

from collections.abc import Callable

import torch

from kvsift.eviction.mode import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.identity.model import Identity
from kvsift.models.loading import Checkpoint
from kvsift.models.support import Context
from kvsift.paged.memory_plan import Sizes
from kvsift.repeat.layout import Planner
from kvsift.repeat.lingua import open_compressor
from kvsift.repeat.methods import Method
from kvsift.repeat.selectors import require_gate
from kvsift.text.prompts import Prompts, Turn


def check_prompt(
    checkpoint: Checkpoint, method: Method, turn_of: Callable[[Prompts], Turn], mode: Mode = PLAIN
) -> int:
    """Returns the prompt's tokens, without its repetition."""
    context = Context.of(checkpoint.config).under(mode)
    planner = Planner(method, checkpoint.prompts, context)
    return len(planner.lay_out(turn_of(planner.prompts)).plain)


def check_method(checkpoint: Checkpoint, method: Method) -> None:
    if (partrep := method.partrep) and (partrep.gate or partrep.selector == "gate"):
        require_gate(partrep, Identity.of(checkpoint.config, checkpoint.tokenizer))
    if method.compressor_name is not None:
        open_compressor(method.compressor_name, "cpu")


def check_policy(checkpoint: Checkpoint, policy: Policy) -> None:
    if sizes := Sizes.of(checkpoint.config, checkpoint.dtype, torch.device("cpu")):
        sizes.schedule(policy, Context.of(checkpoint.config).length).require_possible()
