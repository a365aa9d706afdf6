"""From an HTTP request to its choices, with every check that does not need the model."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from kvsift.engine.model import Model
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import ServingScheduler
from kvsift.errors import KvsiftError
from kvsift.reader.marking import Quotes
from kvsift.reader.plan import Plan
from kvsift.repeat.repeater import Repeater
from kvsift.serve.admission import Admission
from kvsift.serve.bodies import unsupported
from kvsift.serve.choice import Choice, Event
from kvsift.serve.conversation import (
    callable_tools,
    messages_of,
    prompts_for,
    required_tools,
    tool_span,
)
from kvsift.serve.errors import ApiError, as_api_error
from kvsift.serve.grammar import Grammar, Grammars
from kvsift.serve.metrics import Metrics
from kvsift.serve.prompts import ServedPrompt, chat_turn, completion_turns
from kvsift.serve.protocol import ChatRequest, CompletionRequest, Generation
from kvsift.serve.settings import Defaults, Limits
from kvsift.serve.strict_tools import StrictTools
from kvsift.serve.token_scores import TextScores
from kvsift.text.output_stream import ChatStream, OutputStream, stop_texts
from kvsift.text.prompts import Prompts, Turn

_COMPLETION_TOKENS = 16  # OpenAI's default.
_SMALLEST_TOP_P = 1e-9  # OpenAI's 0 means the likeliest token alone.


class Intake:
    def __init__(
        self,
        scheduler: ServingScheduler,
        model: Model,
        defaults: Defaults,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._scheduler, self._defaults, self._limits = scheduler, defaults, limits
        self._engine, self._prompts, self._metrics = scheduler.engine, model.prompts, metrics
        prompts, mode = model.prompts, defaults.plan.policy.mode
        self._admission = Admission(self._engine, limits)
        self._vocabulary = model.vocabulary
        self._ends = model.stop_tokens
        added = prompts.tokenizer.added_tokens_decoder
        self._special_tokens = {id for id, token in added.items() if token.special}
        self._grammars = Grammars(prompts.tokenizer, self._vocabulary, self._ends)
        self._repeater = lru_cache(16)(lambda method: Repeater(method, model, mode))
        self._repeater(defaults.plan.method)

    def require_room(self, choices: int = 1) -> None:
        if choices > self._limits.queue:
            raise ApiError(400, f"This server queues at most {self._limits.queue} choices.")
        if len(self._scheduler.waiting) + choices > self._limits.queue:
            raise ApiError(429, "The server's queue is full. Try again later.", "queue_full")

    def require_tokens(self, field: str, tokens: Iterable[int]) -> None:
        if any(token >= self._vocabulary for token in tokens):
            raise ApiError(400, f"The model has only {self._vocabulary:,} tokens.", param=field)

    def submit(self, choices: list[Choice]) -> None:
        with self._scheduler.changed:
            self.require_room(len(choices))
            self._scheduler.submit(choices)

    def choices(
        self, asked: ChatRequest | CompletionRequest, tell: Callable[[Event], None]
    ) -> list[Choice]:
        try:
            return self._choices(asked, tell)
        except KvsiftError as error:
            raise as_api_error(error) from error

    def _choices(
        self, asked: ChatRequest | CompletionRequest, tell: Callable[[Event], None]
    ) -> list[Choice]:
        self.require_tokens("logit_bias", (int(token) for token, _ in asked.logit_bias))
        self.require_tokens("stop_token_ids", asked.stop_token_ids)
        plan, most, context = self._plan(asked), self._most_tokens(asked), self._engine.context
        chat = asked if isinstance(asked, ChatRequest) else None
        prompts = prompts_for(chat, self._prompts) if chat else self._prompts
        required, tools = required_tools(chat) if chat else [], callable_tools(chat) if chat else []
        may_call = bool(chat and prompts.arguments.get("tools"))
        matcher = self._grammars.matcher(asked, required)
        if matcher and chat and chat.continue_final_message:
            what = "continue_final_message with a response_format or a required call"
            raise unsupported(what, "continue_final_message")
        strict = StrictTools(self._grammars, [] if required else tools)
        if isinstance(asked, ChatRequest):
            turns = [chat_turn(asked, prompts, context)]
        else:
            for ids in (own for own in asked.prompt if isinstance(own, list)):
                self.require_tokens("prompt", ids)
            turns = completion_turns(asked, prompts, context, plan.method.repeats)
        served = [self._prompt(asked, turn, prompts, plan) for turn, _ in turns]
        # Only now, since a template that leaves the tools out has been refused for that.
        format = prompts.response_format
        if may_call and not (required or (format and format.calls)):
            raise KvsiftError(
                "kvsift cannot tell how this model's chat template writes a tool call. Set "
                'tool_choice to "required" or to a function, or start the server with '
                "--chat-template FILE."
            )
        start = None
        if chat and (format or chat.continue_final_message):
            start = prompts.turn_start(messages_of(chat))
        stops = asked.stop_token_ids + ([] if asked.ignore_eos and not matcher else self._ends)

        def choice(index: int, prompt: ServedPrompt, nth: int) -> Choice:
            texts, ids = stop_texts(asked.stop), prompt.layout.plain
            stream = (
                ChatStream(prompts, texts, start=start, accepts=strict.accepts)
                if chat
                else OutputStream(prompts.tokenizer, texts, None, ids)
            )
            kinds = {"is_a_call": bool(required), "may_call": may_call}
            grammar = (
                Grammar(matcher, stream, vocabulary=self._vocabulary, **kinds) if matcher else None
            )
            params = _sampling_params(asked, nth, most, has_grammar=bool(matcher))
            made = Choice(index, prompt, params, stops, stream, grammar, self._metrics, tell)
            made.sampler.constraint = strict.constraint(stream, grammar, self._vocabulary)
            made.writes = asked.max_tokens != 0
            made.ends_at_a_call = bool(chat and not chat.parallel_tool_calls)
            # Clients that score a prompt by `echo` count its tokens back from the last one written.
            if not (isinstance(asked, CompletionRequest) and asked.echo):
                made.text_scores = TextScores(stream, self._special_tokens)
            return made

        defaults, choices = self._defaults, list[Choice]()
        reuse = (asked.reuse or defaults.reuse) if self._engine.capabilities.cuts else "none"
        apart = defaults.reuse_documents if asked.reuse_documents is None else asked.reuse_documents
        for prompt, (_, before_question) in zip(served, turns, strict=True):
            document = prompt.document(before_question) if apart else []
            policy, document, reserved = self._admission.reserve(
                plan.policy, prompt, document, most
            )
            for nth in range(asked.n):
                choices.append(made := choice(len(choices), prompt, nth))
                made.policy, made.document, made.reserved_bytes = policy, document, reserved
                made.settings, made.reuse = (plan, prompt.tools, asked.cache_salt), reuse
        return choices

    def _plan(self, asked: Generation) -> Plan:
        plan = self._defaults.overridden(asked.policy, asked.budget, asked.repeat)
        if plan.evicts or (asked.budget is not None and asked.policy != "full"):
            self._engine.capabilities.require_cuts(". Use the policy full")
        self._engine.require(plan.policy)
        return plan

    def _most_tokens(self, asked: Generation) -> int:
        usual = (
            _COMPLETION_TOKENS if isinstance(asked, CompletionRequest) else self._limits.new_tokens
        )
        return max(
            1, min(self._limits.new_tokens, usual if asked.max_tokens is None else asked.max_tokens)
        )

    def _prompt(self, asked: Generation, said: Turn, prompts: Prompts, plan: Plan) -> ServedPrompt:
        layout = (repeater := self._repeater(plan.method)).planner.lay_out(said)
        turn = ServedPrompt(repeater, layout, quotes=Quotes.of(asked.keep, asked.focus))
        if isinstance(asked, ChatRequest) and plan.evicts:
            turn.tools = tool_span(prompts, messages_of(asked), layout.plain)
        if isinstance(asked, CompletionRequest) and asked.echo and asked.logprobs is not None:
            if plan.method.repeats or plan.policy.mode.chunk:
                raise KvsiftError(
                    "A prompt's logprobs need it read whole, with no chunks or repeat."
                )
            turn.likeliest = asked.logprobs
        if plan != self._defaults.plan:
            self._admission.require_allowed(plan.policy, turn.most_tokens)
        return turn


def _sampling_params(asked: Generation, nth: int, most: int, has_grammar: bool) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=most,
        min_tokens=0 if has_grammar else asked.min_tokens,  # A schema says where it ends.
        temperature=asked.temperature,
        top_k=asked.top_k if asked.top_k > 0 else None,
        top_p=None if asked.top_p == 1 else max(asked.top_p, _SMALLEST_TOP_P),
        min_p=asked.min_p,
        seed=None if asked.seed is None else (asked.seed + nth) % 2**64,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        repetition_penalty=asked.repetition_penalty,
        logit_bias={int(token): bias for token, bias in asked.logit_bias},
        logprobs=asked.likeliest,
    )
