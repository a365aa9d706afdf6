"""What can be refused from a model's configuration and tokenizer, before its weights load."""

from collections.abc import Callable

import torch

from kvsift.eviction.mode import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.identity.model import Identity
from kvsift.models.loading import Checkpoint
from kvsift.models.support import Context
from kvsift.paged.memory_plan import Sizes
from kvsift.paged.validate import require_room
from kvsift.repeat.layout import Planner
from kvsift.repeat.lingua import open_compressor
from kvsift.repeat.methods import Lingua, Method, PartRep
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
    if isinstance(method, PartRep) and (method.gate or method.selector == "gate"):
        require_gate(method, Identity.of(checkpoint.config, checkpoint.tokenizer))
    if isinstance(method, Lingua):
        open_compressor(method.compressor, "cpu")


def check_policy(checkpoint: Checkpoint, policy: Policy) -> None:
    if sizes := Sizes.of(checkpoint.config, checkpoint.dtype, torch.device("cpu")):
        per_token = sizes.token_bytes(policy.mode.cache_bits)
        require_room(policy, Context.of(checkpoint.config), per_token)
