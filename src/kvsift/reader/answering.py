"""One batch of prompts, from their reading to the answers and their costs."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvsift.engine.batch import Batch
from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.engine.sampling_params import SamplingParams
from kvsift.models.generating import stop_tokens
from kvsift.reader.answer import Answer
from kvsift.reader.decode import beam_search, token_by_token
from kvsift.repeat.layout import Layout
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores

OnText = Callable[[str], object] | None


@dataclass
class Request:
    """One row. As a draft, it settles its repetition while it is read."""

    repeater: Repeater
    layout: Layout
    earlier: Scores | None
    question: int | None
    """Its tokens, where the question is known apart from the text."""
    rewritten: Rewritten | None = None

    def __call__(self, prefill_start: PrefillStart) -> Prompt:
        self.rewritten = self.repeater.rewrite(self.layout, prefill_start, self.earlier)
        return dataclasses.replace(self.rewritten.prompt, question=self.question)


def answer(
    batch: Batch,
    tokenizer: Any,
    requests: Sequence[Request],
    settings: SamplingParams,
    on_text: OnText,
) -> list[Answer]:
    def room_after(lengths: list[int]) -> int:
        count, context = settings.max_new_tokens, batch.context
        if context.length is not None:
            count = max(1, min(count, context.length - max(lengths) + 1))
        context.require_one_rotation(lengths, count - 1)
        return count

    room_after([len(request.layout.plain) for request in requests])  # Refuses before any work.
    stops, beams = stop_tokens(batch.model, tokenizer), settings.num_beams
    started, (warmup_before, steps_before) = time.perf_counter(), batch.warmup()
    logits = batch.read(requests)
    logits[0, 0].item()  # Waits for the device.
    first_token, held = time.perf_counter(), batch.held()
    count = room_after([len(row.ids) for row in held])
    if beams > 1:
        steps = beam_search(batch, logits, beams, count, stops)
    else:
        steps = token_by_token(batch, logits, settings, count)
    streams = [Detokenizer(tokenizer, on_text) for _ in requests]
    generated = until_stopped(steps, streams, stops)

    warmup, warmup_steps = batch.warmup()
    timed_steps = max(map(len, generated)) - 1 - (warmup_steps - steps_before)
    decoding = time.perf_counter() - first_token - (warmup - warmup_before)
    return [
        Answer(
            text=stream.end(),
            token_ids=tuple(tokens),
            finish_reason="stop" if tokens[-1] in stops else "length",
            prompt_tokens=len(request.layout.plain),
            repeated_tokens=request.rewritten.repeated_tokens if request.rewritten else 0,
            read_tokens=len(row.ids),
            kept_tokens=row.kept_tokens,
            cache_bytes=beams * row.cache_bytes,
            full_cache_bytes=beams * row.full_cache_bytes,
            ttft_s=first_token - started,
            tokens_per_s=max(0, timed_steps) / decoding,
            compiled=batch.stats().compiled,
            warmup_s=warmup - warmup_before,
        )
        for request, row, stream, tokens in zip(requests, held, streams, generated, strict=True)
    ]


def until_stopped(
    steps: Iterator[list[int]], streams: list[Detokenizer], stops: list[int]
) -> list[list[int]]:
    """Each row's tokens, up to its first stop."""
    generated: list[list[int]] = [[] for _ in streams]
    writing = set(range(len(streams)))
    for tokens in steps:
        for row in sorted(writing):
            generated[row].append(tokens[row])
            if tokens[row] in stops:
                writing.remove(row)
            else:
                streams[row].put(tokens[row])
        if not writing:
            break
    return generated
