"""How a model's own `forward` and `generate` reach the engine when they are given a kvsift cache.

Every other call goes to the model's own code.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvsift.engine.engine import Engine
from kvsift.errors import KvsiftError
from kvsift.integrations.transformers.cache import Cache
from kvsift.models.patches import Patches
from kvsift.models.runner import CACHE_ARGUMENT, CACHE_ARGUMENTS
from kvsift.models.running import lock_of


def unwrap(model: Any) -> Any:
    """The transformers model behind a PEFT or torch.compile wrapper."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise KvsiftError(
                f"{model.active_peft_config.peft_type.value} adapters add virtual tokens, which "
                "kvsift does not support. LoRA and other weight adapters work."
            )
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise KvsiftError(
            f"kvsift needs a transformers model that can generate, not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    return model


class _Doors:
    def __init__(self, model: Any) -> None:
        self.engine = Engine(model)
        self.blocks = 0
        self._own_forward: Callable[..., Any] = model.forward
        self._own_prefill: Callable[..., Any] = model._prefill
        self._positional = list(inspect.signature(model.forward).parameters)
        self._allowed = {"input_ids", "attention_mask", "position_ids"}
        if model.config.get_text_config() is not model.config:
            # A multimodal model's token types mark its images, which are refused.
            self._allowed |= {"token_type_ids", "mm_token_type_ids"}

        @wraps(model.forward)  # `generate` reads its signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._forward(args, kwargs)

        # Only `_prefill` sees the whole history, and where a prompt ends.
        self.patches = Patches([(model, "forward", forward), (model, "_prefill", self._prefill)])

    def _cache_in(self, arguments: Mapping[str, Any]) -> Cache | None:
        for cache in map(arguments.get, CACHE_ARGUMENTS):
            if isinstance(cache, Cache):
                if cache._model is not self.engine.model:
                    raise KvsiftError("This kvsift cache was made for another model.")
                _refuse_other_inputs(arguments, self._allowed)
                return cache
        return None

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        cache = self._cache_in(arguments)
        if cache is None:
            with self.engine.lock:
                return self._own_forward(*args, **kwargs)
        ids, hidden = arguments["input_ids"], bool(arguments.get("output_hidden_states"))
        rows, new = ids.shape
        if new == 1 and len(cache._store.seen) == rows and self.engine.can_step(cache):
            step = self.engine.step(cache, ids, hidden)
            output = _output(cache, step.logits, step.hidden_states)
        else:
            real = _real_tokens(ids, arguments.get("attention_mask"))
            wanted = real[:, -(arguments.get("logits_to_keep") or new) :]
            counts = wanted.sum(dim=1).clamp(min=1).tolist()
            if new > 1:
                _require_plain_positions(arguments.get("position_ids"), real, cache)
            outputs = self.engine.append(cache, _unpadded(ids, real), counts, hidden)
            output = _padded_output(cache, outputs, wanted, real if hidden else None)
        return output.to_tuple() if arguments.get("return_dict") is False else output

    def _prefill(self, ids: Tensor, config: Any, arguments: dict[str, Any], **more: Any) -> Any:
        cache = self._cache_in(arguments)
        if cache is None:
            return self._own_prefill(ids, config, arguments, **more)
        arguments["use_cache"] = True  # Some fine-tuned models were saved with it off.
        if (logits := cache._first_logits) is not None:
            beams, cache._first_logits = len(ids) // len(logits), None
            cache.batch_repeat_interleave(beams)
            return _output(cache, logits.repeat_interleave(beams, dim=0)[:, None], None)
        mask = arguments.get("attention_mask")
        # `generate` drops a mask of all ones, and notes its length.
        width = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
        real = _real_tokens(ids, mask)
        sequences, only_new = _unpadded(ids, real), width > ids.shape[1]
        _require_plain_positions(arguments.get("position_ids"), real, cache if only_new else None)
        lengths = [len(row) for row in sequences]
        if not only_new:
            self.engine.context.require_one_rotation(lengths, config.max_length - ids.shape[1] - 1)
        hidden = bool(config.output_hidden_states)
        read = self.engine.append if only_new else self.engine.read
        chunk = None if hidden else config.prefill_chunk_size
        outputs = read(cache, sequences, hidden_states=hidden, chunk=chunk)
        last = real.new_ones(len(sequences), 1)
        return _padded_output(cache, outputs, last, real if hidden else None)


def _refuse_other_inputs(arguments: Mapping[str, Any], allowed: set[str]) -> None:
    if arguments.get("output_attentions"):
        raise KvsiftError("output_attentions does not work with a kvsift cache.")
    for name, value in arguments.items():
        if isinstance(value, Tensor) and name not in allowed:
            raise KvsiftError(f"A tensor of {name} does not work with a kvsift cache.")


def _real_tokens(ids: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, new], bool: which of `ids` are not padding."""
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < ids.shape[1]:
        raise KvsiftError("A kvsift cache needs an attention_mask of [batch, tokens], or none.")
    return mask[:, -ids.shape[1] :].to(ids.device).bool()


def _unpadded(ids: Tensor, real: Tensor) -> list[list[int]]:
    sequences = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
    if not all(sequences):
        raise KvsiftError("A row of this batch has no tokens but padding.")
    return sequences


def _require_plain_positions(given: Tensor | None, real: Tensor, earlier: Cache | None) -> None:
    if given is None:
        return
    pasts = earlier._store.rows_for(len(real)) if earlier is not None else [None]
    seen = torch.tensor([[len(past.ids) if past else 0] for past in pasts], device=real.device)
    given = given[..., -real.shape[1] :].to(real.device)
    if (real & (given != seen + real.cumsum(dim=1) - 1)).any():
        raise KvsiftError(
            "These position_ids do not count the tokens that the kvsift cache has seen. "
            "Pass the whole history, and leave position_ids out."
        )


def _output(cache: Cache, logits: Tensor, hidden_states: Any) -> CausalLMOutputWithPast:
    fields: dict[str, Any] = {
        "logits": logits,
        "hidden_states": hidden_states,
        CACHE_ARGUMENT: cache,
    }
    return CausalLMOutputWithPast(**fields)


def _padded_output(cache: Cache, rows: list[Any], logits: Tensor, hidden: Tensor | None) -> Any:
    """Lay rows' outputs out as a batch. The masks mark the columns that they belong in."""
    states = None
    if hidden is not None:
        layers = zip(*(row.hidden_states for row in rows), strict=True)
        states = tuple(_padded(list(layer), hidden) for layer in layers)
    return _output(cache, _padded([row.logits for row in rows], logits), states)


def _padded(rows: list[Tensor], real: Tensor) -> Tensor:
    """[1, tokens, width] each -> [rows, columns, width], zero where nothing was computed."""
    if len(rows) == 1 and real.all():
        return rows[0][:, -real.shape[1] :]
    batch = rows[0].new_zeros(*real.shape, rows[0].shape[-1])
    for target, row, marks in zip(batch, rows, real.to(batch.device), strict=True):
        columns = marks.nonzero()[-row.shape[1] :, 0]
        target[columns] = row[0, row.shape[1] - len(columns) :]
    return batch


_open: dict[int, _Doors] = {}


@contextmanager
def opened(model: Any) -> Iterator[Engine]:
    """Open a model's doors until the last block on it, in any thread, has ended."""
    model = unwrap(model)
    lock = lock_of(model)
    with lock:
        doors = _open[id(model)] = _open.get(id(model)) or _Doors(model)
        doors.blocks += 1
    try:
        doors.patches.apply()
        yield doors.engine
    finally:
        with lock:
            doors.blocks -= 1
            if doors.blocks == 0:
                doors.patches.revert()
                doors.engine.restore_model()
                del _open[id(model)]
