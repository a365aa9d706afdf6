"""Chunking unasked, where a prompt would not fit the device."""

from typing import Any

import torch

from kvsift.cli.terminal import say
from kvsift.engine.create import create_engine
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import Policy
from kvsift.io.sizes import size
from kvsift.models.free_memory import free_bytes
from kvsift.models.loading import Checkpoint
from kvsift.models.running import input_device
from kvsift.paged.engine import PagedEngine
from kvsift.paged.memory_plan import Sizes, chunked_to_fit, footprint
from kvsift.paged.validate import document_policy


def chunked_if_need_be(checkpoint: Checkpoint, model: Any, policy: Policy, tokens: int) -> Mode:
    device = input_device(model)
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
    prompts, per_token = checkpoint.prompts, sizes.token_bytes(policy.mode.cache_bits)
    return document_policy(policy, tokens, prompts, checkpoint.config, per_token)


def _can_chunk(model: Any, chunk: int, tokens: int) -> bool:
    """A prediction is no reason to refuse a prompt that might yet fit."""
    engine = create_engine(model, Policy.of("full", 1), evicts=False)
    return isinstance(engine, PagedEngine) and engine.context.can_resume(chunk, tokens)
