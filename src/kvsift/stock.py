"""The engine for any causal model: it uses transformers' attention and cache, and never evicts."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn

from kvsift.cache.transfer import Tokens
from kvsift.engine.capabilities import Capabilities
from kvsift.engine.engine import Engine, Extended, Extension, Pause
from kvsift.engine.prompt import Prompt
from kvsift.engine.sequence import Sequence, Stats, Usage
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import KEEP_ALL
from kvsift.models import tuning
from kvsift.models.attention_hook import CACHE_ARGUMENTS, attention_setting
from kvsift.models.capture import Activations, CaptureSpec, capture, in_this_thread, text_layers
from kvsift.models.runner import Output
from kvsift.models.running import Patches, input_device, running
from kvsift.models.support import Context, require_decoder_only


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields every tensor inside `value`, since a model's cache may be of any class."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif not isinstance(value, nn.Module | type):
        yield from _tensors_in(getattr(value, "__dict__", []))


class StockSequence(Sequence):
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cache: Any = None

    @property
    def ids(self) -> list[int]:
        return self.tokens

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in _tensors_in(self.cache) if part.is_floating_point())

    def fork(self) -> Self:
        return copy.deepcopy(self)


class StockEngine(Engine[StockSequence]):
    """Gives each sequence a separate cache and forward pass, so nothing is padded."""

    model: Any

    def __init__(self, model: Any) -> None:
        require_decoder_only(model.config)
        super().__init__(KEEP_ALL, Context.of(model.config), None)
        name = f"{model.config.model_type} models"
        self.model = model
        self.capabilities = Capabilities(name=name, cuts=False, shared_prefill=False)
        self._parameters = inspect.signature(model.forward).parameters
        names = (*CACHE_ARGUMENTS, "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._parameters), "")
        # Some recurrent layers can continue from their state only one token at a time.
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        self._can_resume = not getattr(model, "_is_stateful", False) and all(
            kind.endswith("attention") and not kind.startswith("linear") for kind in kinds
        )

    def extend(self, jobs: list[Extension], pause: Pause = None) -> list[Extended]:
        with self._prefilling():
            return list(map(self._extend, jobs))

    def _extend(self, job: Extension) -> Extended:
        prompt, ids, past = job.prompt, job.prompt.ids, job.start
        self.context.require_fits(len(ids))
        if past is None or not self._can_continue(past, ids):
            longest = prompt.max_cached_tokens if prompt.capture else len(ids)
            usable = (p for p in job.parents if p.length <= longest and self._can_continue(p, ids))
            past = parent.fork() if (parent := next(usable, None)) else StockSequence()
        if not (spec := prompt.capture):
            return Extended(past, self._forward(past, ids))
        outputs: list[Output] = []

        def run(logits: int) -> Output:
            outputs.append(self._forward(past, ids, logits))
            return outputs[0]

        with self._attention_received(len(ids)) if spec.attention else nullcontext() as received:
            activations = capture(self.model, run, ids, past.length, spec)
        activations.attention = received
        return Extended(past, outputs[0], activations)

    def decode(self, sequences: list[StockSequence], tokens: Tokens) -> Output:
        rows = zip(sequences, tokens.tolist(), strict=True)
        with running(self.model):
            logits = [self._forward(row, [*row.ids, token]).logits[:, -1:] for row, token in rows]
        return Output(torch.cat(logits))

    def logits_after(self, sequence: StockSequence, tokens: list[int]) -> Tensor:
        ids = sequence.ids + tokens
        past = sequence.fork() if self._can_continue(sequence, ids) else StockSequence()
        with self._prefilling():
            return self._forward(past, ids, len(tokens)).logits[0, -len(tokens) :]

    def usage(self, sequence: StockSequence) -> Usage:
        layers = getattr(sequence.cache, "layers", ())
        stored = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        parts = [part for part in stored if isinstance(part, Tensor) and part.numel()]
        size = sum(part.nbytes for part in parts)
        kept = round(fmean([part.shape[-2] for part in parts] or [0]))
        return Usage(sequence.length, kept, size, size, size, sequence.nbytes - size)

    def stats(self, sequences: list[StockSequence]) -> Stats:
        rows = list(map(self.usage, sequences))
        size = sum(row.cache_bytes for row in rows)
        return Stats(
            seen_tokens=tuple(row.tokens for row in rows),
            kept_tokens=tuple(row.kept_tokens for row in rows),
            cache_bytes=size,
            full_cache_bytes=size,
            state_bytes=sum(row.state_bytes for row in rows),
        )

    @property
    def devices(self) -> list[torch.device]:
        return [input_device(self.model)]

    def running(self) -> AbstractContextManager[None]:
        return running(self.model)

    @property
    def layer_bytes(self) -> tuple[int, ...]:
        return (max(1, self._sizes[1] - self._sizes[0]),)

    @property
    def state_bytes(self) -> int:
        return max(0, self._sizes[0] - 2 * self.token_bytes)

    @cached_property
    def _sizes(self) -> list[int]:
        """The bytes of a cache of two tokens, and of a cache of three."""
        results = self.extend([Extension(Prompt([0] * count)) for count in (2, 3)])
        return [result.sequence.nbytes for result in results]

    @contextmanager
    def _prefilling(self) -> Iterator[None]:
        with running(self.model), Patches(tuning.for_prefill(self.model)):
            yield

    def _can_continue(self, past: StockSequence, ids: list[int]) -> bool:
        """Returns whether `ids` can continue all of `past`, whose cache cannot be truncated."""
        return (
            self._can_resume
            and past.cache is not None
            and past.length < len(ids)
            and ids[: past.length] == past.ids
            and self.context.can_resume(past.length, len(ids))
        )

    def _forward(
        self, past: StockSequence, ids: list[int], logits: int = 1, use_cache: bool = True
    ) -> Output:
        """Extends `past` in place, so that it holds `ids`."""
        first, device = 0 if past.cache is None else len(past.ids), input_device(self.model)
        optional = {
            "position_ids": torch.arange(first, len(ids), device=device)[None],
            "logits_to_keep": logits,
            "use_cache": use_cache,
            self._cache_name: past.cache,
        }
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        output = self.model(input_ids=torch.tensor([ids[first:]], device=device), **arguments)
        past.tokens, past.cache = ids, getattr(output, self._cache_name, None)
        return Output(output.logits)

    def activations(self, ids: list[int], spec: CaptureSpec) -> Activations:
        """Runs only as many layers as `spec` needs, and keeps no cache. It sums no attention."""
        run = partial(self._forward, StockSequence(), ids, use_cache=False)
        with self._prefilling():
            return capture(self.model, run, ids, 0, spec, stop_early=True)

    @contextmanager
    def _attention_received(self, tokens: int) -> Iterator[Tensor]:
        """Yields the [tokens] sums of the attention that each token receives within the block."""
        received = torch.zeros(tokens)

        def add(_: nn.Module, __: Any, output: Any) -> None:
            weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
            if isinstance(weights, Tensor) and weights.ndim == 4:  # [1, heads, queries, keys]
                received[-weights.shape[3] :] += weights[0].float().sum(dim=1).mean(dim=0).cpu()

        with ExitStack() as stack:
            stack.enter_context(attention_setting(self.model, "eager"))
            for layer in text_layers(self.model):
                for module in layer.children():
                    stack.enter_context(module.register_forward_hook(in_this_thread(add)))
            yield received
        if not received.any():
            raise KvsiftError(
                f"{self.model.config.model_type} models show no attention weights. "
                "Use another selector."
            )
