"""The reader's two ways to decode: its own loop, and transformers' beam search."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import zip_longest

import torch
from torch import Tensor

from kvsift.engine.batch import Batch
from kvsift.engine.sampler import Chooser
from kvsift.engine.sampling_params import SamplingParams


def _steps_ahead(device: torch.device) -> int:
    """A GPU gets its next step before the host looks at the last, so it never stands idle."""
    return int(device.type == "cuda")


def _send_to_host(tokens: Tensor) -> Callable[[], list[int]]:
    if not tokens.is_cuda:
        return tokens[:, 0].tolist
    copy, arrived = tokens[:, 0].to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(tokens.device))

    def receive() -> list[int]:
        arrived.synchronize()
        return copy.tolist()

    return receive


def token_by_token(
    batch: Batch, logits: Tensor, settings: SamplingParams, count: int
) -> Iterator[list[int]]:
    """From the prompts' [rows, vocabulary] logits, yield each row's next token `count` times."""
    choose = Chooser(settings, len(logits), logits.device)
    tokens = choose(logits)
    yield tokens[:, 0].tolist()
    in_transit: deque[Callable[[], list[int]]] = deque()
    for _ in range(count - 1):
        tokens = choose(batch.step(tokens))
        in_transit.append(_send_to_host(tokens))
        if len(in_transit) > _steps_ahead(tokens.device):
            yield in_transit.popleft()()
    yield from (receive() for receive in in_transit)


def beam_search(
    batch: Batch, logits: Tensor, beams: int, count: int, stops: list[int]
) -> Iterator[list[int]]:
    """The same, for the best beam of each row, once the search is over."""
    rows = batch.search(logits, stops, max_new_tokens=count, num_beams=beams)
    return map(list, zip_longest(*rows, fillvalue=0))  # A shorter row has stopped by then.
