"""From an HTTP request to its choices, with every check that does not need the model."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from itertools import product

from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.prompt import Prompt
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import SHORTEST_DOCUMENT, ServingScheduler, bytes_to_answer
from kvsift.engine.validate import validate_policy
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.io.token_ids import common_length
from kvsift.io.units import size
from kvsift.models.generating import stop_tokens
from kvsift.models.prompts import Turn, last_user_turn
from kvsift.models.support import ContextError
from kvsift.reader.answering import TurnBuilder
from kvsift.reader.marking import Quotes
from kvsift.reader.plan import Plan
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.formatted import turn_within
from kvsift.repeat.layout import Layout
from kvsift.repeat.methods import NoRepetition
from kvsift.repeat.repeater import Repeater
from kvsift.serve.choice import Choice, Event
from kvsift.serve.metrics import Metrics
from kvsift.serve.protocol import MOST_CHOICES, ApiError, ChatRequest, CompletionRequest, Generation
from kvsift.serve.settings import Defaults, Limits

_COMPLETION_TOKENS = 16  # OpenAI's default.
_CONNECTOR_TOKENS = 32
_SMALLEST_TOP_P = 1e-9  # OpenAI's 0 means the likeliest token alone.


class Intake:
    def __init__(
        self, scheduler: ServingScheduler, defaults: Defaults, limits: Limits, metrics: Metrics
    ) -> None:
        self._scheduler, self._defaults, self._limits = scheduler, defaults, limits
        self._model, self._setup = scheduler.engine.model, scheduler.engine.setup
        self._prompts, self._metrics = self._setup.prompts, metrics
        mode = defaults.plan.policy.mode
        self._repeater = lru_cache(16)(lambda m: Repeater(m, self._model, self._prompts, mode))
        self._repeater(defaults.plan.method)

    def require_room(self, choices: int = 1) -> None:
        if choices > self._limits.queue:
            raise ApiError(400, f"This server queues at most {self._limits.queue} choices.")
        if len(self._scheduler.waiting) + choices > self._limits.queue:
            raise ApiError(429, "The server's queue is full. Try again later.", "queue_full")

    def submit(self, choices: list[Choice]) -> None:
        with self._scheduler.changed:
            self.require_room(len(choices))
            self._scheduler.submit(choices)

    def choices(
        self, asked: ChatRequest | CompletionRequest, tell: Callable[[Event], None]
    ) -> list[Choice]:
        try:
            plan = self._defaults.overridden(asked.policy, asked.budget, asked.repeat)
            validate_policy(plan.policy, self._model.config, self._setup.specs)
            most, turns = self._most_tokens(asked), self._turns(asked, plan)
            repeater, quotes = self._repeater(plan.method), Quotes.of(asked.keep, asked.focus)
        except KvsiftError as error:
            raise ApiError(400, str(error)) from error
        vocabulary = self._model.config.get_text_config().vocab_size
        if any(int(token) >= vocabulary for token in asked.logit_bias):
            raise ApiError(400, f"The model has only {vocabulary:,} tokens.", param="logit_bias")
        reuse = asked.reuse_documents
        reuse = self._defaults.reuse_documents if reuse is None else reuse
        prompts, policy = [], self._within_the_cap(plan.policy)
        for turn, before_question in turns:
            layout = self._layout(repeater, turn)
            apart = reuse and repeater.selector is None
            document = self._document(layout, before_question) if apart else []
            prompts.append((layout, *self._reservation(plan, repeater, layout, document, most)))
        return [
            Choice(
                index=index,
                turn=TurnBuilder(repeater, layout, quotes=quotes),
                plan=plan,
                policy=policy,
                reuse=asked.reuse or self._defaults.reuse,
                params=_sampling_params(asked, nth, most),
                stop_tokens=stop_tokens(self._model, self._prompts.tokenizer),
                stop_texts=asked.stop,
                tokenizer=self._prompts.tokenizer,
                document=document,
                reserved_bytes=reserved,
                metrics=self._metrics,
                tell=tell,
            )
            for index, ((layout, document, reserved), nth) in enumerate(
                product(prompts, range(asked.n))
            )
        ]

    def _within_the_cap(self, policy: Policy) -> Policy:
        """A late cut's first stage keeps less, rather than make a request too large to serve."""
        staged, per_token = self._setup.first_stage(policy), self._setup.token_bytes
        if (late := policy.late_cut) is None:
            return policy
        room = self._limits.cache_bytes // per_token - late.steps - 2 * BLOCK_SIZE
        return dataclasses.replace(staged, widest=max(1, min(staged.widest, room)))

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
        policy, per_token, limits = plan.policy, self._setup.token_bytes, self._limits
        tokens = len(layout.plain)
        if layout.head != layout.plain:
            tokens += len(layout.span) + _CONNECTOR_TOKENS
        kept = policy.tokens(tokens, per_token)
        if limits.budget is not None and plan != self._defaults.plan:
            allowed = limits.budget.tokens(tokens, per_token)
            if kept > allowed:
                message = f"This would keep {kept:,} tokens, and this server allows {allowed:,}."
                raise ApiError(400, message, param="budget")

        def in_prefill(own: Policy, count: int) -> int:
            whole = own.replays(count, per_token) or repeater.selector is not None
            return per_token * min(count, kept + (own.mode.chunk or count) * whole)

        new = self._setup.context.room_after(len(layout.plain), most)
        needed = max(in_prefill(policy, tokens), bytes_to_answer(policy, kept, new, per_token))
        if (late := policy.late_cut) and (
            wide := self._within_the_cap(policy).tokens(tokens, per_token)
        ) > kept:
            needed = max(needed, (wide + late.steps + 2 * BLOCK_SIZE) * per_token)
        if needed > limits.cache_bytes:
            raise ApiError(
                400,
                f"This request needs {size(needed)} of cache, and this server has "
                f"{size(limits.cache_bytes)}. Lower the budget or max_tokens.",
                "cache_limit_exceeded",
            )
        if not document:
            return [], needed
        cut_by = self._setup.policy_for(Prompt.document(document, policy))
        apart = max(
            in_prefill(cut_by, len(document)), needed + bytes_to_answer(cut_by, kept, 0, per_token)
        )
        return (document, apart) if apart <= limits.cache_bytes else ([], needed)


def _sampling_params(asked: Generation, nth: int, most_tokens: int) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=most_tokens,
        temperature=asked.temperature,
        top_k=asked.top_k,
        top_p=None if asked.top_p == 1 else max(asked.top_p, _SMALLEST_TOP_P),
        seed=None if asked.seed is None else (asked.seed + nth) % 2**64,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        logit_bias={int(token): bias for token, bias in asked.logit_bias.items()},
    )


def _before_last_paragraph(text: str) -> str:
    document, gap, _ = text.rstrip().rpartition(BLANK_LINE)
    return document + gap
