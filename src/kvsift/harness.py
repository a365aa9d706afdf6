"""The `kvsift` model type of lm-evaluation-harness: its `hf` type, reading through our cache."""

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

from kvsift.engine.create import create_engine
from kvsift.engine.engine import PrefillJob
from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.transformers.cache import Cache, CacheState
from kvsift.integrations.transformers.generate_hooks import hooked
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.models.support import ContextError
from kvsift.paged.engine import PagedEngine
from kvsift.reader.plan import Plan
from kvsift.repeat.formatted import turn_within
from kvsift.repeat.methods import Method, NoRepetition
from kvsift.repeat.repeater import Repeater
from kvsift.text.prompts import Prompts

Scored = tuple[float, bool]
"""A continuation's log-likelihood, and whether it is the greedy one."""


@register_model("kvsift")
class HarnessModel(HFLM):  # type: ignore[misc]
    """It takes the `hf` type's arguments, and a `Reader`'s for what is kept and repeated."""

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
        prompts = Prompts(self.tokenizer)
        self._engine = create_engine(self.model, plan.policy, plan.evicts, prompts)
        self._repeater = Repeater(plan.method, self._engine.model, prompts, mode)

    def _check_memory(self, contexts: list[list[int]]) -> None:
        if not self._repeater.planner.method.evicts:
            check_full_cache(self._engine, list(map(len, contexts)))

    def _prompt(self, ids: list[int], after: int, prefill_start: PrefillStart) -> Prompt:
        """Cut from the left, as lm-eval does, until `after` tokens fit behind its repetition."""
        repeater = self._repeater.within(self.max_length - after)
        planner = repeater.planner
        if isinstance(planner.method, NoRepetition):
            return Prompt(ids)
        while turn := turn_within(planner.prompts, ids):
            try:
                layout = planner.lay_out(turn)
            except ContextError:
                ids = ids[1 + len(ids) // 16 :]
            else:
                return repeater.rewrite(layout, prefill_start).prompt
        return Prompt(ids)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[Scored]:
        """Each request is its texts, its context's ids and its continuation's."""
        sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for at, (_, context, continuation) in enumerate(requests):
            room = max(1, self.max_length + 1 - len(continuation))
            sharing[tuple(context[-room:])].append(at)
        results: dict[int, Scored] = {}
        for context, places in tqdm(sharing.items(), "Contexts", disable=disable_tqdm):
            scored = self._scored(list(context), [requests[at][2] for at in places])
            for at, result in zip(places, scored, strict=True):
                results[at] = result
                if (texts := requests[at][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, result)
        return [results[at] for at in range(len(requests))]

    def _scored(self, context: list[int], continuations: list[list[int]]) -> list[Scored]:
        """The context's last token is read after the cut, or its logits would have seen it all."""
        engine, last, after = self._engine, context[-1:], max(map(len, continuations)) - 1

        def all_but_the_last(prefill_start: PrefillStart) -> Prompt:
            prompt = self._prompt(context, after, prefill_start)
            last[:] = prompt.ids[-1:]
            engine.context.require_fits(len(prompt.ids) + after)
            return dataclasses.replace(prompt, ids=prompt.ids[:-1])

        def alone(ids: list[int]) -> Tensor:
            return self._model_call(torch.tensor([ids], device=self.device))[0]

        follow: Callable[[list[int]], Tensor] = alone
        if len(context) > 1:
            self._check_memory([context])
            ((sequence, _),) = engine.prefill([PrefillJob(all_but_the_last)])
            follow = partial(engine.logits_after, sequence)
        # Choices of one token each all come from the same logits.
        leads = dict.fromkeys(tuple(last + own[:-1]) for own in continuations)
        logits = {lead: follow(list(lead)) for lead in leads}
        return [_score(logits[tuple(last + own[:-1])], own) for own in continuations]

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        """context is [rows, tokens]. Returns that, followed by the new tokens."""
        real = options.pop("attention_mask", torch.ones_like(context)).bool()
        rows = [row[keep].tolist() for row, keep in zip(context, real, strict=True)]
        engine, new = self._engine, max_length - context.shape[1]
        self._check_memory(rows)
        jobs = [PrefillJob(partial(self._prompt, ids, new - 1), answer_tokens=new) for ids in rows]
        sequences, outputs = zip(*engine.prefill(jobs), strict=True)
        prompts = [context.new_tensor(sequence.ids) for sequence in sequences]
        padded = partial(pad_sequence, batch_first=True, padding_side="left")
        ids = padded(prompts, padding_value=self.tokenizer.pad_token_id)
        options["attention_mask"] = padded([torch.ones_like(row) for row in prompts])
        if isinstance(engine, PagedEngine):
            logits = torch.cat([output.logits[:, -1] for output in outputs])
            options[CACHE_ARGUMENT] = Cache(CacheState(engine, list(sequences), logits))
        engine.context.require_fits(ids.shape[1] + new - 1)
        with hooked(engine.model):
            output = super()._model_generate(ids, ids.shape[1] + new, stop, **options)
        return torch.cat([context, output[:, ids.shape[1] :]], dim=1)


def _score(logits: Tensor, tokens: list[int]) -> Scored:
    """logits is [tokens, vocabulary]."""
    chances = logits.float().log_softmax(dim=-1)
    return chances[range(len(tokens)), tokens].sum().item(), chances.argmax(-1).tolist() == tokens
