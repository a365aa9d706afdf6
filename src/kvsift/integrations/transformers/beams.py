"""Beam search, which stays on the model's own `generate`."""

from typing import Any

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.integrations.transformers.cache import Cache, CacheState
from kvsift.integrations.transformers.generate_hooks import hooked
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.models.generating import continuation, search
from kvsift.models.running import input_device
from kvsift.paged.engine import PagedEngine


def write_answers(
    engine: Engine[Any], requests: list[Request], sequences: list[Any], logits: Tensor
) -> list[Any]:
    """Decode prefilled sequences, given their [rows, vocabulary] logits.

    Returns the sequences that a next turn may continue.
    """
    scheduler, beams = Scheduler(engine), requests[0].params.num_beams
    if beams == 1:
        scheduler.begin(requests, sequences, logits)
        scheduler.run()
        return sequences
    scheduler.attach(requests, sequences)
    stops = list(requests[0].stops)
    options = {
        "num_beams": beams,
        "min_new_tokens": requests[0].params.min_tokens,
        "max_new_tokens": min(request.most_tokens for request in requests),
    }
    if isinstance(engine, PagedEngine):
        state = CacheState(engine, sequences, logits)
        rows, sequences = _search(state, stops, options), state.sequences
    else:
        # Not every kind of cache can be copied out to beams, so the prompt is prefilled again.
        rows = [continuation(engine.model, own.ids, stops, **options) for own in sequences]
    for request, tokens in zip(requests, rows, strict=True):
        for token in tokens:
            if not request.over:
                request.put(token)
        if not request.over:
            request.finish("length")
    return sequences


def _search(state: CacheState, stops: list[int], options: dict[str, Any]) -> list[list[int]]:
    prompts, model = [own.ids for own in state.sequences], state.engine.model
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts])
    ids, mask = ids.to(input_device(model)), mask.to(input_device(model))
    options = options | {CACHE_ARGUMENT: Cache(state), "attention_mask": mask}
    with hooked(model):
        return search(model, ids, stops, **options).tolist()
