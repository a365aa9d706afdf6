"""The `kvsift` model type of lm-evaluation-harness: the `hf` type with a kvsift cache."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.prompt import Prompt, PromptSource
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.transformers.cache import Cache, CacheState
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.models.capture import Activations
from kvsift.models.support import ContextError
from kvsift.reader.answering import TurnBuilder
from kvsift.reader.plan import Plan
from kvsift.repeat.layout import turn_within
from kvsift.repeat.methods import Method
from kvsift.repeat.repeater import Repeater
from kvsift.text.prompts import Prompts

Scored = tuple[float, bool]
"""A continuation's log-likelihood, and whether it is the greedy one."""


@dataclasses.dataclass
class _WithoutLastToken:
    """A prompt without its last token, whose logits must come from after the cut."""

    source: PromptSource
    last: int = 0

    @property
    def preview(self) -> Prompt | None:
        return self.source.preview

    def resolve(self, activations: Activations | None) -> Prompt:
        prompt = self.source.resolve(activations)
        *ids, self.last = prompt.ids
        return dataclasses.replace(prompt, ids=ids)


@register_model("kvsift")
class HarnessModel(HFLM):  # type: ignore[misc]
    """Takes the arguments of the `hf` type, and a `Reader`'s for eviction and repetition."""

    def __init__(
        self,
        pretrained: Any,
        *,
        policy: PolicyLike | None = None,
        budget: int | float | str | None = None,
        repeat: str | Method | None = None,
        chunk: int | None = None,
        hold: bool = False,
        renumber: bool = False,
        cache_bits: int | None = None,
        **options: Any,
    ) -> None:
        mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
        plan = Plan.of(policy, budget, repeat, mode)
        if options.get("mixed_precision_dtype") or options.get("tp_plan"):
            raise KvsiftError("The kvsift model type takes no mixed_precision_dtype or tp_plan.")
        super().__init__(pretrained, **options)
        self._handle = TransformersModel(self.model, Prompts(self.tokenizer))
        self._engine: Any = self._handle.engine(plan.policy, plan.evicts)
        self._repeater = Repeater(plan.method, self._handle, mode)

    def _prefill(self, requests: list[Request], contexts: list[list[int]]) -> Tensor:
        if not self._repeater.method.evicts:
            check_full_cache(self._engine, list(map(len, contexts)))
        return Scheduler(self._engine).prefill(requests)

    def _prompt(self, ids: list[int], after: int) -> PromptSource:
        """Builds the prompt, truncated from the left until its repetition and `after` more fit."""
        repeater = self._repeater.within(self.max_length - after)
        while repeater.method.repeats and (turn := turn_within(repeater.prompts, ids)):
            try:
                return TurnBuilder(repeater, repeater.planner.lay_out(turn))
            except ContextError:
                ids = ids[1 + len(ids) // 16 :]
        return Prompt(ids)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[Scored]:
        """Scores requests of the form (texts, context ids, continuation ids)."""
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            room = max(1, self.max_length + 1 - len(continuation))
            by_context[tuple(context[-room:])].append(index)
        results: dict[int, Scored] = {}
        for context, indices in tqdm(by_context.items(), "Contexts", disable=disable_tqdm):
            scored = self._scored(list(context), [requests[index][2] for index in indices])
            for index, result in zip(indices, scored, strict=True):
                results[index] = result
                if (texts := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, result)
        return [results[index] for index in range(len(requests))]

    def _scored(self, context: list[int], continuations: list[list[int]]) -> list[Scored]:
        last, after = context[-1:], max(map(len, continuations)) - 1

        def uncached(ids: list[int]) -> Tensor:
            return self._model_call(torch.tensor([ids], device=self.device))[0]

        logits_after: Callable[[list[int]], Tensor] = uncached
        if len(context) > 1:
            request = Request(prompt := _WithoutLastToken(self._prompt(context, after)))
            self._prefill([request], [context])
            self._engine.context.require_fits(request.sequence.length + 1 + after)
            last, logits_after = [prompt.last], partial(self._engine.logits_after, request.sequence)
        # Choices of one token each all come from the same logits.
        inputs = dict.fromkeys(tuple(last + ids[:-1]) for ids in continuations)
        logits = {fed: logits_after(list(fed)) for fed in inputs}
        return [_score(logits[tuple(last + ids[:-1])], ids) for ids in continuations]

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        """Returns the [rows, tokens] context followed by the generated tokens."""
        real = options.pop("attention_mask", torch.ones_like(context)).bool()
        rows = [row[keep].tolist() for row, keep in zip(context, real, strict=True)]
        engine, new = self._engine, max_length - context.shape[1]
        requests = [Request(self._prompt(ids, new - 1)) for ids in rows]
        for request in requests:
            request.answer_tokens = new
        logits = self._prefill(requests, rows)
        sequences = [request.sequence for request in requests]
        prompts = [context.new_tensor(sequence.ids) for sequence in sequences]
        padded = partial(pad_sequence, batch_first=True, padding_side="left")
        ids = padded(prompts, padding_value=self.tokenizer.pad_token_id)
        options["attention_mask"] = padded([torch.ones_like(row) for row in prompts])
        if engine.capabilities.cuts:  # Otherwise `generate` prefills the prompts again.
            options[CACHE_ARGUMENT] = Cache(CacheState(engine, sequences, logits))
        engine.context.require_fits(ids.shape[1] + new - 1)
        with self._handle.in_use():
            output = super()._model_generate(ids, ids.shape[1] + new, stop, **options)
        return torch.cat([context, output[:, ids.shape[1] :]], dim=1)


def _score(logits: Tensor, tokens: list[int]) -> Scored:
    """Scores `tokens` by their [tokens, vocabulary] logits."""
    logprobs = logits.float().log_softmax(dim=-1)
    return logprobs[range(len(tokens)), tokens].sum().item(), logprobs.argmax(-1).tolist() == tokens
