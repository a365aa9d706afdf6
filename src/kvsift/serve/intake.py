"""From a request to its jobs, with every check that needs no turn on the model."""

import copy
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any

from kvsift.cache.block_pool import PAGE
from kvsift.cache.manager import RUNWAY_STEPS
from kvsift.cache.sequence import common_length
from kvsift.engine.batch import SiftedBatch, empty_batch
from kvsift.engine.prompt import Prompt
from kvsift.engine.validate import validate_policy
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.integrations.transformers.cache import Cache
from kvsift.io.units import size
from kvsift.models.generating import stop_tokens
from kvsift.models.prompts import Prompts, Turn, last_user_turn
from kvsift.models.running import input_device
from kvsift.models.support import ContextError
from kvsift.reader.answering import Request
from kvsift.reader.plan import Plan
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.formatted import turn_within
from kvsift.repeat.layout import Layout
from kvsift.repeat.methods import NoRepetition
from kvsift.repeat.repeater import Repeater
from kvsift.serve.job import Event, Job
from kvsift.serve.protocol import MOST_CHOICES, ApiError, ChatRequest, CompletionRequest
from kvsift.serve.settings import Defaults, Limits
from kvsift.serve.writer import Writer

SHORTEST_DOCUMENT = 256
_COMPLETION_TOKENS = 16  # OpenAI's default.
_FREE_SLOTS = RUNWAY_STEPS + PAGE
_CONNECTOR_TOKENS = 32


def bytes_to_answer(policy: Policy, kept: int, new: int, per_token: int) -> int:
    """The most that a row takes while it writes `new` tokens, free slots included."""
    slots = kept + new + _FREE_SLOTS
    if policy.mode.hold:
        slots = min(slots, policy.budget.tokens(0, per_token) + PAGE)
    return slots * per_token


class Intake:
    def __init__(self, model: Any, tokenizer: Any, defaults: Defaults, limits: Limits) -> None:
        self._prompts, self._defaults, self._limits = Prompts(tokenizer), defaults, limits
        batch = empty_batch(model, defaults.plan.policy, False, True, self._prompts)
        assert isinstance(batch, SiftedBatch)
        self._model, self._empty = batch.model, batch.cache
        self._per_token, self._context = batch.cache._token_bytes, batch.context
        mode = defaults.plan.policy.mode
        self._repeater = lru_cache(16)(lambda m: Repeater(m, batch.model, self._prompts, mode))
        self._repeater(defaults.plan.method)

    def new_cache(self, policy: Policy | None = None) -> Cache:
        cache = copy.copy(self._empty)
        cache._policy = policy or cache._policy
        return cache

    def jobs(
        self, asked: ChatRequest | CompletionRequest, tell: Callable[[Event], None]
    ) -> list[Job]:
        try:
            plan = self._defaults.overridden(asked.policy, asked.budget, asked.repeat)
            validate_policy(plan.policy, self._model.config, self._empty._shapes)
            most, turns = self._most_tokens(asked), self._turns(asked, plan)
            repeater = self._repeater(plan.method)
        except KvsiftError as error:
            raise ApiError(400, str(error)) from error
        vocabulary = self._model.config.get_text_config().vocab_size
        if any(int(token) >= vocabulary for token in asked.logit_bias):
            raise ApiError(400, f"The model has only {vocabulary:,} tokens.", param="logit_bias")
        reuse = asked.reuse_documents
        reuse = self._defaults.reuse_documents if reuse is None else reuse
        prompts = []
        for turn, before_question in turns:
            layout = self._layout(repeater, turn)
            apart = reuse and repeater.selector is None
            document = self._document(layout, before_question) if apart else []
            prompts.append((layout, *self._reservation(plan, repeater, layout, document, most)))
        ends, device = stop_tokens(self._model, self._prompts.tokenizer), input_device(self._model)
        return [
            Job(
                choice=choice,
                request=Request(repeater, layout, None, None),
                plan=plan,
                document=document,
                writer=Writer(asked, nth, self._prompts.tokenizer, ends, device),
                most_tokens=most,
                reserved_bytes=reserved,
                tell=tell,
            )
            for choice, ((layout, document, reserved), nth) in enumerate(
                product(prompts, range(asked.n))
            )
        ]

    def _most_tokens(self, asked: ChatRequest | CompletionRequest) -> int:
        limit = self._limits.new_tokens
        if asked.max_tokens is None:
            return limit if isinstance(asked, ChatRequest) else min(limit, _COMPLETION_TOKENS)
        if asked.max_tokens > limit:
            raise ApiError(400, f"This server writes at most {limit:,} tokens.", param="max_tokens")
        return asked.max_tokens

    def _turns(self, asked: ChatRequest | CompletionRequest, plan: Plan) -> list[tuple[Turn, str]]:
        """Each prompt, with the start of its text up to where a question would begin."""
        if isinstance(asked, CompletionRequest):
            if len(asked.prompt) * asked.n > MOST_CHOICES:
                raise KvsiftError(f"A request may ask for at most {MOST_CHOICES} choices in all.")
            turns = [self._raw_turn(prompt, plan) for prompt in asked.prompt]
            return [(turn, _before_last_paragraph(turn.text)) for turn in turns]
        messages = [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": BLANK_LINE.join(part.text for part in message.content),
            }
            for message in asked.messages
        ]
        turn, parts = self._prompts.turn(messages), asked.messages[last_user_turn(messages)].content
        if len(parts) > 1:
            return [(turn, turn.text.removesuffix(parts[-1].text))]
        return [(turn, _before_last_paragraph(turn.text))]

    def _raw_turn(self, prompt: str, plan: Plan) -> Turn:
        turn = self._prompts.raw_turn(prompt)
        if isinstance(plan.method, NoRepetition):
            return turn
        return turn_within(self._prompts, turn.encode(turn.text)) or turn

    def _layout(self, repeater: Repeater, turn: Turn) -> Layout:
        try:
            return repeater.planner.lay_out(turn)
        except ContextError as error:
            raise ApiError(400, str(error), "context_length_exceeded") from error
        except KvsiftError as error:
            raise ApiError(400, str(error)) from error

    def _document(self, layout: Layout, before_question: str) -> list[int]:
        # A token can span the boundary, so it is found by trying both a letter and a sign.
        others = (type(layout.turn.text)(before_question + start) for start in "Q(")
        shared = min(common_length(layout.stem, layout.turn.encode(other)) for other in others)
        return layout.plain[:shared] if shared >= SHORTEST_DOCUMENT else []

    def _reservation(
        self, plan: Plan, repeater: Repeater, layout: Layout, document: list[int], most: int
    ) -> tuple[list[int], int]:
        """The document, unless there is no room to keep it apart, and the bytes to reserve."""
        policy, per_token, limits = plan.policy, self._per_token, self._limits
        tokens = len(layout.plain)
        if layout.head != layout.plain:
            tokens += len(layout.span) + _CONNECTOR_TOKENS
        kept = policy.tokens(tokens, per_token)
        if limits.budget is not None and plan != self._defaults.plan:
            allowed = limits.budget.tokens(tokens, per_token)
            if kept > allowed:
                message = f"This would keep {kept:,} tokens, and this server allows {allowed:,}."
                raise ApiError(400, message, param="budget")

        def while_reading(own: Policy, count: int) -> int:
            whole = own.replays(count, per_token) or repeater.selector is not None
            return per_token * min(count, kept + (own.mode.chunk or count) * whole)

        room = self._context.length
        new = most if room is None else max(1, min(most, room - len(layout.plain) + 1))
        needed = max(while_reading(policy, tokens), bytes_to_answer(policy, kept, new, per_token))
        if needed > limits.cache_bytes:
            raise ApiError(
                400,
                f"This request needs {size(needed)} of cache, and this server has "
                f"{size(limits.cache_bytes)}. Lower the budget or max_tokens.",
                "cache_limit_exceeded",
            )
        if not document:
            return [], needed
        cut_by = self._empty._policy_for(Prompt.document(document, policy))
        apart = max(while_reading(cut_by, len(document)), needed + kept * per_token)
        return (document, apart) if apart <= limits.cache_bytes else ([], needed)


def _before_last_paragraph(text: str) -> str:
    document, gap, _ = text.rstrip().rpartition(BLANK_LINE)
    return document + gap
