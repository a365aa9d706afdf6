"""`sift`, the context manager that evicts under a transformers model's `generate`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions
from kvsift.engine.model import Model
from kvsift.errors import KvsiftError
from kvsift.eviction.options import Marks, Mode
from kvsift.eviction.policy import Policy, PolicyLike
from kvsift.integrations.transformers.cache import Cache, CacheState
from kvsift.integrations.transformers.generate_hooks import hooked
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.paged.engine import PagedEngine


@contextmanager
def sift(
    model: Any,
    policy: PolicyLike | Cache | None = None,
    *,
    budget: int | float | str | None = None,
    compile: bool = False,
    cuda_graphs: bool = True,
    chunk: int | None = None,
    hold: bool = False,
    renumber: bool = False,
    cache_bits: int | None = None,
    keep: range | Sequence[range] = (),
    focus: range | None = None,
) -> Iterator[Cache]:
    """Yields a cache that cuts each prompt to `budget`.

        with kvsift.sift(model, budget=512) as cache:
            output = model.generate(**inputs, cache=cache)

    `budget` is tokens per KV head, a fraction of the prompt, or a size such as "256MiB", for each
    sequence. Nothing is evicted unless a budget, a policy, `chunk`, `hold` or `renumber` is given.
    The policy then defaults to "auto", and the budget to 512.

    In place of a policy, pass an earlier block's cache to continue it. Calls without the cache
    run as they always do, and the block leaves the model as it was.

    `chunk=n` also cuts after every n tokens of a prompt, and `hold` also cuts while decoding.
    `renumber` allows prompts longer than the context. `cache_bits` quantises to 8 or 4 bits.

    `keep` marks token positions that must stay, and `focus` those of the question.

    On a GPU, decode steps replay CUDA graphs unless `cuda_graphs` is False. `compile` compiles the
    step, which is the fastest way to decode on a CPU.
    """
    if isinstance(model, Model):
        raise KvsiftError(
            "sift works through transformers' generate. For a GGUF model, use Reader."
        )
    mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
    options = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
    marks = Marks((keep,) if isinstance(keep, range) else tuple(keep), focus)
    if isinstance(policy, Cache):
        if budget is not None or marks.pinned or options != DEFAULT_DECODING or mode.in_use:
            raise KvsiftError("A cache keeps the budget and the settings that it was made with.")
        with hooked(model):
            yield policy
        return
    parsed = Policy.requested(policy, budget, mode)
    if "replayed" in parsed.needs:
        raise KvsiftError(
            "This policy asks the model to repeat the text, which takes a tokenizer. "
            "Use a kvsift.Reader in place of sift."
        )
    with hooked(model) as hooks:
        prefills = hooks.prefills
        yield Cache(CacheState(PagedEngine(model, parsed, options=options), marks=marks))
        if hooks.prefills == prefills:
            warnings.warn(
                f"Nothing was evicted: pass the sift block's cache, as {CACHE_ARGUMENT}=cache.",
                stacklevel=3,
            )
