"""The `kvsift` model type of lm-evaluation-harness: its `hf` type, reading through our cache."""

import dataclasses
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from kvsift.engine.batch import SiftedBatch, empty_batch
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.models.prompts import Prompts
from kvsift.models.runner import CACHE_ARGUMENT
from kvsift.reader.plan import Plan
from kvsift.repeat.formatted import turn_within
from kvsift.repeat.methods import Method, NoRepetition
from kvsift.repeat.repeater import Repeater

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
        self._empty = empty_batch(self.model, plan.policy, False, plan.evicts, prompts)
        self._repeater = Repeater(plan.method, self._empty.model, prompts, mode)

    def _prompt(self, ids: list[int], prefill_start: PrefillStart) -> Prompt:
        planner = self._repeater.planner
        if isinstance(planner.method, NoRepetition):
            return Prompt(ids)
        turn = turn_within(planner.prompts, ids)
        return (
            self._repeater.rewrite(planner.lay_out(turn), prefill_start).prompt
            if turn
            else Prompt(ids)
        )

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
        batch, last = self._empty.fork(), context[-1:]

        def all_but_the_last(prefill_start: PrefillStart) -> Prompt:
            prompt = self._prompt(context, prefill_start)
            last[:] = prompt.ids[-1:]
            batch.context.require_fits(len(prompt.ids) + max(map(len, continuations)) - 1)
            return dataclasses.replace(prompt, ids=prompt.ids[:-1])

        def alone(_: int, ids: list[int]) -> Tensor:
            return self._model_call(torch.tensor([ids], device=self.device))[0]

        with batch.open():
            if len(context) > 1:
                batch.read([all_but_the_last])
            follow = batch.follower() if len(context) > 1 else alone
            # Choices of one token each all come from the same logits.
            leads = dict.fromkeys(tuple(last + own[:-1]) for own in continuations)
            logits = {lead: follow(0, list(lead)) for lead in leads}
        return [_score(logits[tuple(last + own[:-1])], own) for own in continuations]

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        """context is [rows, tokens]. Returns that, followed by the new tokens."""
        real = options.pop("attention_mask", torch.ones_like(context)).bool()
        rows = [row[keep].tolist() for row, keep in zip(context, real, strict=True)]
        batch = self._empty.fork()
        with batch.open():
            logits = batch.read([partial(self._prompt, ids) for ids in rows])
            read = [context.new_tensor(row.ids) for row in batch.held()]
            padded = partial(pad_sequence, batch_first=True, padding_side="left")
            ids = padded(read, padding_value=self.tokenizer.pad_token_id)
            options["attention_mask"] = padded([torch.ones_like(row) for row in read])
            if isinstance(batch, SiftedBatch):
                batch.cache._first_logits, options[CACHE_ARGUMENT] = logits, batch.cache
            length = ids.shape[1] + max_length - context.shape[1]
            batch.context.require_fits(length - 1)
            output = super()._model_generate(ids, length, stop, **options)
        return torch.cat([context, output[:, ids.shape[1] :]], dim=1)


def _score(logits: Tensor, tokens: list[int]) -> Scored:
    """logits is [tokens, vocabulary]."""
    chances = logits.float().log_softmax(dim=-1)
    return chances[range(len(tokens)), tokens].sum().item(), chances.argmax(-1).tolist() == tokens
