"""Chunking unasked, where a prompt would not fit the device."""

import torch

from kvsift.cli.terminal import say
from kvsift.engine.model import Model
from kvsift.engine.prompt import document_schedule
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import Policy
from kvsift.io.sizes import size
from kvsift.models.free_memory import free_bytes
from kvsift.models.loading import Checkpoint
from kvsift.models.support import Context
from kvsift.paged.memory_plan import Sizes, chunked_to_fit, footprint


def chunked_if_need_be(checkpoint: Checkpoint, model: Model, policy: Policy, tokens: int) -> Mode:
    device = model.device
    sizes, free = Sizes.of(checkpoint.config, checkpoint.dtype, device), free_bytes(device)
    if sizes is None or free is None:
        return policy.mode
    mode = chunked_to_fit(sizes, policy, tokens, free)
    if mode.chunk is None or not _can_chunk(model, mode.chunk, tokens):
        return policy.mode
    whole = size(footprint(sizes, policy, tokens).peak)
    say(
        f"Read whole, the prompt would take about {whole} of the {size(free)} that is free. "
        f"Reading it in chunks of {mode.chunk:,}."
    )
    return mode


def document_cut_by(checkpoint: Checkpoint, policy: Policy, tokens: int) -> Policy:
    sizes = Sizes.of(checkpoint.config, checkpoint.dtype, torch.device("cpu"))
    if sizes is None:
        return policy
    schedule = sizes.schedule(policy, Context.of(checkpoint.config).length)
    return document_schedule(schedule, tokens, checkpoint.prompts).policy


def _can_chunk(model: Model, chunk: int, tokens: int) -> bool:
    """A prediction is no reason to refuse a prompt that might yet fit."""
    return model.engine().capabilities.cuts and model.context.can_resume(chunk, tokens)
