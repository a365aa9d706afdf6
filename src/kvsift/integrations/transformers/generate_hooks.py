"""Routes a model's `forward` and `generate` to the engine when they are given a kvsift cache.

Every other call goes to the model's original code.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvsift.cache.transfer import Tokens
from kvsift.engine.engine import Extension
from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.prompt import Prompt
from kvsift.engine.sequence import longest_parent
from kvsift.errors import KvsiftError
from kvsift.integrations.transformers.cache import Cache, state_of
from kvsift.models.attention_hook import CACHE_ARGUMENT, CACHE_ARGUMENTS
from kvsift.models.runner import ModelRunner
from kvsift.models.running import Patches, lock_of, unwrap
from kvsift.paged.sequence import PagedSequence

_NOT_TRACEABLE = "kvsift's cache cannot be traced. Leave the model uncompiled; use compile=True."
# A model may be saved with these. They change only its speed, so a kvsift cache overrides them.
_OVERRIDDEN_SETTINGS = ("cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit")


class GenerateHooks:
    def __init__(self, model: Any) -> None:
        self.blocks = self.prefills = 0
        self._model, self._lock = model, lock_of(model)
        self._stock_forward: Callable[..., Any] = model.forward
        self._stock_prefill: Callable[..., Any] = model._prefill
        self._positional = list(inspect.signature(model.forward).parameters)
        self._allowed = {"input_ids", "attention_mask", "position_ids"}
        if model.config.get_text_config() is not model.config:
            # Token types only mark a multimodal model's images, and those are refused anyway.
            self._allowed |= {"token_type_ids", "mm_token_type_ids"}
        untraced = torch.compiler.disable(self._forward, reason=_NOT_TRACEABLE)

        @wraps(model.forward)  # `generate` reads its signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            return untraced(args, kwargs)

        stock_generate = model.generate

        @wraps(stock_generate)
        def generate(*args: Any, **kwargs: Any) -> Any:
            if (cache := _cache_among(kwargs)) is None:
                return stock_generate(*args, **kwargs)
            for name in _OVERRIDDEN_SETTINGS:
                if getattr(model.generation_config, name, None) is not None:
                    kwargs.setdefault(name, None)
            output = stock_generate(*args, **kwargs)
            state = state_of(cache)
            state.engine.cut(state.sequences, answers_ended=True)
            return output

        # Only `_prefill` sees the whole history, and where a prompt ends.
        hooks = {"forward": forward, "generate": generate, "_prefill": self._prefill}
        self.patches = Patches((model, name, hook) for name, hook in hooks.items())

    def _cache_in(self, arguments: Mapping[str, Any]) -> Cache | None:
        if (cache := _cache_among(arguments)) is not None:
            if state_of(cache).engine.model is not self._model:
                raise KvsiftError("This kvsift cache was made for another model.")
            if arguments.get("output_attentions"):
                raise KvsiftError("output_attentions does not work with a kvsift cache.")
            for name, value in arguments.items():
                if isinstance(value, Tensor) and name not in self._allowed:
                    raise KvsiftError(f"A tensor of {name} does not work with a kvsift cache.")
        return cache

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        if (cache := self._cache_in(arguments)) is None:
            with self._lock:
                return self._stock_forward(*args, **kwargs)
        ids, hidden = arguments["input_ids"], bool(arguments.get("output_hidden_states"))
        state, (rows, new) = state_of(cache), ids.shape
        if new == 1 and len(state.sequences) == rows:
            step = state.engine.decode(state.sequences, Tokens(ids[:, 0].clone()), hidden)
            output = _output(cache, *step)
        else:
            real = _real_tokens(ids, arguments.get("attention_mask"))
            parents = state.parents_of(rows)
            logit_mask = real[:, -(arguments.get("logits_to_keep") or new) :]
            counts = logit_mask.sum(dim=1).clamp(min=1).tolist()
            if new > 1:
                _require_plain_positions(arguments.get("position_ids"), real, parents)
            prompts = _after_history(parents, _unpadded(ids, real))
            jobs = [
                Extension(Prompt(prompt, marks=state.marks), past, logits=n, hidden_states=hidden)
                for prompt, past, n in zip(prompts, parents, counts, strict=True)
            ]
            output = self._run(cache, jobs, logit_mask, real)
        return output.to_tuple() if arguments.get("return_dict") is False else output

    def _prefill(self, ids: Tensor, config: Any, arguments: dict[str, Any], **kwargs: Any) -> Any:
        if (cache := self._cache_in(arguments)) is None:
            return self._stock_prefill(ids, config, arguments, **kwargs)
        arguments["use_cache"] = True  # Some fine-tuned models were saved with it off.
        state = state_of(cache)
        if (logits := state.first_logits) is not None:
            beams, state.first_logits = len(ids) // len(logits), None
            cache.batch_repeat_interleave(beams)
            return _output(cache, logits.repeat_interleave(beams, dim=0)[:, None], None)
        mask = arguments.get("attention_mask")
        # `generate` drops a mask of all ones, and notes its length.
        width = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
        real, steps = _real_tokens(ids, mask), config.max_length - ids.shape[1] - 1
        prompts, only_new = _unpadded(ids, real), width > ids.shape[1]
        parents = state.parents_of(len(ids)) if only_new else [state.sequences] * len(ids)
        _require_plain_positions(arguments.get("position_ids"), real, parents if only_new else [[]])
        if only_new:
            prompts = _after_history(parents, prompts)
        else:
            state.engine.context.require_one_rotation(list(map(len, prompts)), steps)
        hidden = bool(config.output_hidden_states)
        options = {
            "answer_tokens": max(0, steps),
            "hidden_states": hidden,
            "pass_tokens": None if hidden else config.prefill_chunk_size,
        }
        jobs = [
            Extension(Prompt(prompt, marks=state.marks), past, **options)
            for prompt, past in zip(prompts, parents, strict=True)
        ]
        return self._run(cache, jobs, real.new_ones(len(jobs), 1), real)

    def _run(self, cache: Cache, jobs: list[Extension], logit_mask: Tensor, real: Tensor) -> Any:
        """Prefills the jobs into the cache. A prompt that beams repeat is prefilled once.

        The two masks mark the columns to fill in the padded logits and hidden states.
        """
        self.prefills += 1
        state = state_of(cache)
        distinct: list[Extension] = []
        for job in jobs:
            state.engine.context.require_fits(len(job.prompt.ids))
            if job not in distinct:
                distinct.append(job)
        cached = sum(longest_parent(job.parents, job.prompt.ids)[1] for job in distinct)
        check_full_cache(state.engine, [len(job.prompt.ids) for job in distinct], cached)
        results, rows = state.engine.extend(distinct), list(map(distinct.index, jobs))
        state.sequences = [result.sequence for result in results]
        state.select(rows)
        outputs, hidden = [results[row].output for row in rows], None
        if jobs[0].hidden_states:
            layers = zip(*(output.hidden_states or () for output in outputs), strict=True)
            hidden = tuple(_padded(list(layer), real) for layer in layers)
        return _output(cache, _padded([output.logits for output in outputs], logit_mask), hidden)


def _after_history(parents: list[list[PagedSequence]], rows: list[list[int]]) -> list[list[int]]:
    """Returns each row's new tokens, preceded by the tokens that its parent has seen."""
    return [(past[0].ids if past else []) + new for past, new in zip(parents, rows, strict=True)]


def _cache_among(arguments: Mapping[str, Any]) -> Cache | None:
    given = map(arguments.get, CACHE_ARGUMENTS)
    return next((cache for cache in given if isinstance(cache, Cache)), None)


def _real_tokens(ids: Tensor, mask: Tensor | None) -> Tensor:
    """Returns a [rows, new] mask of the tokens in `ids` that are not padding."""
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < ids.shape[1]:
        raise KvsiftError("A kvsift cache needs an attention_mask of [batch, tokens], or none.")
    return mask[:, -ids.shape[1] :].to(ids.device).bool()


def _unpadded(ids: Tensor, real: Tensor) -> list[list[int]]:
    sequences = [[token for token in row if token >= 0] for row in ids.where(real, -1).tolist()]
    if not all(sequences):
        raise KvsiftError("A row of this batch has no tokens but padding.")
    return sequences


def _require_plain_positions(
    position_ids: Tensor | None, real: Tensor, parents: list[list[PagedSequence]]
) -> None:
    if position_ids is None:
        return
    lengths = [[past[0].length if past else 0] for past in parents]
    expected = torch.tensor(lengths, device=real.device) + real.cumsum(dim=1) - 1
    if (real & (position_ids[..., -real.shape[1] :].to(real.device) != expected)).any():
        raise KvsiftError(
            "These position_ids do not count the tokens that the kvsift cache has seen. "
            "Pass the whole history, and leave position_ids out."
        )


def _output(cache: Any, logits: Any, hidden: Any) -> CausalLMOutputWithPast:
    return CausalLMOutputWithPast(logits=logits, hidden_states=hidden, **{CACHE_ARGUMENT: cache})


def _padded(rows: list[Tensor], real: Tensor) -> Tensor:
    """Scatters [1, tokens, width] rows into a [rows, columns, width] batch of zeros."""
    width = real.shape[1]
    if all(row.shape[1] >= width for row in rows) and real.all():
        return rows[0][:, -width:] if len(rows) == 1 else torch.cat([r[:, -width:] for r in rows])
    batch = rows[0].new_zeros(*real.shape, rows[0].shape[-1])
    for target, row, mask in zip(batch, rows, real.to(batch.device), strict=True):
        columns = mask.nonzero()[-row.shape[1] :, 0]
        target[columns] = row[0, row.shape[1] - len(columns) :]
    return batch


_installed: dict[int, GenerateHooks] = {}


@contextmanager
def hooked(model: Any) -> Iterator[GenerateHooks]:
    """Installs the hooks until the last `with` block on the model, in any thread, has ended.

    The hooks also make other threads' plain calls wait while the model runs kvsift's attention.
    """
    model = unwrap(model)
    lock = lock_of(model)
    with lock:
        hooks = _installed[id(model)] = _installed.get(id(model)) or GenerateHooks(model)
        hooks.blocks += 1
    try:
        hooks.patches.apply()
        yield hooks
    finally:
        with lock:
            hooks.blocks -= 1
            if hooks.blocks == 0:
                hooks.patches.revert()
                ModelRunner.of(model).restore()
                del _installed[id(model)]
