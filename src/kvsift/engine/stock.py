"""Running any causal model by its own attention and its own cache, which evicts nothing."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.models import tuning
from kvsift.models.capture import Activations, CaptureSpec, capture, in_this_thread, text_layers
from kvsift.models.patches import Patches
from kvsift.models.runner import CACHE_ARGUMENTS, attention_setting
from kvsift.models.running import input_device, running
from kvsift.models.support import Context, require_decoder_only


@dataclass(frozen=True)
class StockRow:
    ids: list[int]
    cache: Any = None


class Stock:
    def __init__(self, model: Any) -> None:
        require_decoder_only(model.config)
        self.model = model
        self.context = Context.of(model.config)
        self._takes = inspect.signature(model.forward).parameters
        names = (*CACHE_ARGUMENTS, "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._takes), "")
        # A recurrent layer may go on from its state by only one token at a time.
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        self._resumes = not getattr(model, "_is_stateful", False) and all(
            kind.endswith("attention") and not kind.startswith("linear") for kind in kinds
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        with running(self.model), Patches(tuning.for_reading(self.model)):
            yield

    def leads_to(self, row: StockRow, ids: list[int]) -> bool:
        """Whether `ids` can go on from `row`. A stock cache cannot be wound back."""
        read = len(row.ids)
        return (
            self._resumes
            and row.cache is not None
            and read < len(ids)
            and ids[:read] == row.ids
            and self.context.can_resume(read, len(ids))
        )

    def run(
        self, past: StockRow, ids: list[int], logits: int = 1, keep: bool = True
    ) -> tuple[StockRow, Any]:
        """Go on from `past`, whose cache this writes to. Returns the new row and the output."""
        first, device = 0 if past.cache is None else len(past.ids), input_device(self.model)
        offered = {
            "position_ids": torch.arange(first, len(ids), device=device)[None],
            "logits_to_keep": logits,
            "use_cache": keep,
            self._cache_name: past.cache,
        }
        arguments = {name: value for name, value in offered.items() if name in self._takes}
        output = self.model(input_ids=torch.tensor([ids[first:]], device=device), **arguments)
        return StockRow(ids, getattr(output, self._cache_name, None)), output

    def glance(self, ids: list[int], wanted: CaptureSpec) -> Activations:
        """Run only as many layers as `wanted` needs, and keep no cache."""
        with self.reading():
            return self.captured(
                lambda logits: self.run(StockRow([]), ids, logits, keep=False)[1],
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


class StockReading:
    """One row's prompt, read in one call or two. It leaves `pasts` as they are."""

    def __init__(self, stock: Stock, pasts: Sequence[StockRow]) -> None:
        self._stock, self._pasts = stock, pasts
        self._row = StockRow([])
        self._output: Any = None

    def prefill_start(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        past = self._past_of(ids, reuse)

        def run(logits: int) -> Any:
            self._row, self._output = self._stock.run(past, ids, logits)
            return self._output

        return self._stock.captured(run, ids, len(past.ids), wanted)

    def finish(self, prompt: Prompt) -> tuple[StockRow, Any]:
        ids = prompt.ids
        self._stock.context.require_fits(len(ids))
        if self._row.ids == ids:
            return self._row, self._output
        if not self._stock.leads_to(self._row, ids):
            self._row = self._past_of(ids, len(ids))
        return self._stock.run(self._row, ids)

    def _past_of(self, ids: list[int], most: int) -> StockRow:
        for row in self._pasts:
            if len(row.ids) <= most and self._stock.leads_to(row, ids):
                return StockRow(row.ids, copy.deepcopy(row.cache))
        return StockRow([])
