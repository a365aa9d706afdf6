"""Running any causal model by its own attention and its own cache, which evicts nothing."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn

from kvsift.cache.transfer import Tokens
from kvsift.engine.capabilities import Capabilities
from kvsift.engine.engine import Engine, Extended, Extension, Pause
from kvsift.engine.sequence import Sequence, Stats, Usage
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import KEEP_ALL
from kvsift.models import tuning
from kvsift.models.attention_hook import CACHE_ARGUMENTS, attention_setting
from kvsift.models.capture import Activations, CaptureSpec, capture, in_this_thread, text_layers
from kvsift.models.patches import Patches
from kvsift.models.runner import Output
from kvsift.models.running import input_device, running
from kvsift.models.support import Context, require_decoder_only


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """A model's cache may be of any class."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for own in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(own)
    elif not isinstance(value, nn.Module | type):
        yield from _tensors_in(getattr(value, "__dict__", []))


class StockSequence(Sequence):
    def __init__(self, ids: list[int], cache: Any = None) -> None:
        self.tokens, self.cache = ids, cache

    @property
    def ids(self) -> list[int]:
        return self.tokens

    @property
    def keys_and_values(self) -> list[Tensor]:
        layers = getattr(self.cache, "layers", ())
        parts = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        return [part for part in parts if isinstance(part, Tensor) and part.numel()]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in _tensors_in(self.cache) if part.is_floating_point())

    def fork(self) -> Self:
        return copy.deepcopy(self)


class StockEngine(Engine[StockSequence]):
    """Each sequence has its own cache and takes its own step, so nothing is padded."""

    model: Any

    def __init__(self, model: Any) -> None:
        require_decoder_only(model.config)
        super().__init__(KEEP_ALL, Context.of(model.config), None)
        name = f"{model.config.model_type} models"
        self.model = model
        self.capabilities = Capabilities(name=name, cuts=False, shared_prefill=False)
        self._takes = inspect.signature(model.forward).parameters
        names = (*CACHE_ARGUMENTS, "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._takes), "")
        # A recurrent layer may go on from its state by only one token at a time.
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        self._resumes = not getattr(model, "_is_stateful", False) and all(
            kind.endswith("attention") and not kind.startswith("linear") for kind in kinds
        )

    def extend(self, jobs: list[Extension], pause: Pause = None) -> list[Extended]:
        with self.prefilling():
            return list(map(self._extend, jobs))

    def _extend(self, job: Extension) -> Extended:
        prompt, ids, past = job.prompt, job.prompt.ids, job.start
        self.context.require_fits(len(ids))
        if past is None or not self.leads_to(past, ids):
            most = prompt.most_reused if prompt.capture else len(ids)
            usable = (p for p in job.parents if p.length <= most and self.leads_to(p, ids))
            past = parent.fork() if (parent := next(usable, None)) else StockSequence([])
        result: Any = None

        def run(logits: int) -> Any:
            nonlocal result
            result = self.run(past, ids, logits)
            return result[1]

        if prompt.capture:
            activations = self.captured(run, ids, past.length, prompt.capture)
        else:
            activations, _ = None, run(1)
        return Extended(result[0], Output(result[1].logits), activations)

    def decode(self, sequences: list[StockSequence], tokens: Tokens) -> Output:
        logits = []
        with running(self.model):
            for sequence, token in zip(sequences, tokens.tolist(), strict=True):
                after, output = self.run(sequence, [*sequence.ids, token])
                sequence.tokens, sequence.cache = after.tokens, after.cache
                logits.append(output.logits[:, -1:])
        return Output(torch.cat(logits))

    def logits_after(self, sequence: StockSequence, tokens: list[int]) -> Tensor:
        ids = sequence.ids + tokens
        past = sequence.fork() if self.leads_to(sequence, ids) else StockSequence([])
        with self.prefilling():
            return self.run(past, ids, len(tokens))[1].logits[0, -len(tokens) :]

    def usage(self, sequence: StockSequence) -> Usage:
        parts = sequence.keys_and_values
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
            position_bytes=0,
            full_cache_bytes=size,
            state_bytes=sum(row.state_bytes for row in rows),
            compiled=False,
            warmup_s=0.0,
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
        """Of a cache of two tokens, and of three."""
        with self.prefilling():
            return [self.run(StockSequence([]), [0] * count)[0].nbytes for count in (2, 3)]

    @contextmanager
    def prefilling(self) -> Iterator[None]:
        with running(self.model), Patches(tuning.for_prefill(self.model)):
            yield

    def leads_to(self, row: StockSequence, ids: list[int]) -> bool:
        """Whether `ids` can continue `row`. A stock cache cannot be wound back."""
        read = len(row.ids)
        return (
            self._resumes
            and row.cache is not None
            and read < len(ids)
            and ids[:read] == row.ids
            and self.context.can_resume(read, len(ids))
        )

    def run(
        self, past: StockSequence, ids: list[int], logits: int = 1, keep: bool = True
    ) -> tuple[StockSequence, Any]:
        """Continue `past`, whose cache this writes to."""
        first, device = 0 if past.cache is None else len(past.ids), input_device(self.model)
        offered = {
            "position_ids": torch.arange(first, len(ids), device=device)[None],
            "logits_to_keep": logits,
            "use_cache": keep,
            self._cache_name: past.cache,
        }
        arguments = {name: value for name, value in offered.items() if name in self._takes}
        output = self.model(input_ids=torch.tensor([ids[first:]], device=device), **arguments)
        return StockSequence(ids, getattr(output, self._cache_name, None)), output

    def glance(self, ids: list[int], wanted: CaptureSpec) -> Activations:
        """Run only as many layers as `wanted` needs, and keep no cache."""
        with self.prefilling():
            return self.captured(
                lambda logits: self.run(StockSequence([]), ids, logits, keep=False)[1],
                ids,
                0,
                wanted,
                stop_early=True,
            )

    def captured(
        self,
        run: Callable[[int], Any],
        ids: list[int],
        first: int,
        wanted: CaptureSpec,
        stop_early: bool = False,
    ) -> Activations:
        if not wanted.attention:
            return capture(self.model, run, ids, first, wanted, stop_early)
        tally = torch.zeros(len(ids))

        def add(_: nn.Module, __: Any, output: Any) -> None:
            weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
            if isinstance(weights, Tensor) and weights.ndim == 4:  # [1, heads, queries, keys]
                tally[-weights.shape[3] :] += weights[0].float().sum(dim=1).mean(dim=0).cpu()

        with ExitStack() as stack:
            stack.enter_context(attention_setting(self.model, "eager"))
            for layer in text_layers(self.model):
                for module in layer.children():
                    stack.enter_context(module.register_forward_hook(in_this_thread(add)))
            seen = capture(self.model, run, ids, first, wanted)
        if not tally.any():
            raise KvsiftError(
                f"{self.model.config.model_type} models show no attention weights. "
                "Use another selector."
            )
        seen.attention = tally
        return seen
