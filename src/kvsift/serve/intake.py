"""Turns an HTTP request into choices for the scheduler, after every check that needs no model."""

from collections.abc import Iterable
from functools import lru_cache

from kvsift.engine.model import Model
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import ServingScheduler
from kvsift.errors import KvsiftError
from kvsift.protocol.bodies import unsupported
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from kvsift.reader.marking import Quotes
from kvsift.reader.plan import Plan
from kvsift.reader.tools import tool_span
from kvsift.repeat.repeater import Repeater
from kvsift.serve.admission import Admission
from kvsift.serve.choice import Choice, Send
from kvsift.serve.grammar import Grammar, Grammars, StrictTools
from kvsift.serve.logprobs import TextLogprobs
from kvsift.serve.metrics import Metrics
from kvsift.serve.placement import Placement
from kvsift.serve.prompts import ServedPrompt, chat_turn, completion_turns
from kvsift.serve.settings import Defaults, Limits
from kvsift.store.store import Store
from kvsift.text.output_stream import ChatStream, OutputStream, stop_texts
from kvsift.text.prompts import Prompts, Turn

_COMPLETION_TOKENS = 16  # OpenAI's default.
_TOKENS_WITHOUT_A_CONTEXT = 2**15  # Otherwise nothing might end an answer that never stops.
_SMALLEST_TOP_P = 1e-9  # OpenAI's 0 means the likeliest token alone.


class Intake:
    def __init__(
        self,
        scheduler: ServingScheduler,
        model: Model,
        defaults: Defaults,
        limits: Limits,
        store: Store,
    ) -> None:
        self._scheduler, self._defaults, self._limits = scheduler, defaults, limits
        self._engine, self._prompts = scheduler.engine, model.prompts
        self._vocabulary, self._stop_tokens = model.vocabulary, model.stop_tokens
        self._admission, self.metrics = Admission(self._engine, limits, store), Metrics(scheduler)
        self._placement = Placement(self._engine, self._admission, defaults, store)
        tokenizer, mode = model.prompts.tokenizer, defaults.plan.policy.mode
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {id for id, token in added.items() if token.special}
        self._grammars = Grammars(model.prompts, self._vocabulary, self._stop_tokens)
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

    def choices(self, request: ChatRequest | CompletionRequest, send: Send) -> list[Choice]:
        self.require_tokens("logit_bias", (int(token) for token, _ in request.logit_bias))
        self.require_tokens("stop_token_ids", request.stop_token_ids)
        plan, context, vocabulary = self._plan(request), self._engine.context, self._vocabulary
        max_tokens = self._max_tokens(request)
        chat = request if isinstance(request, ChatRequest) else None
        prompts = chat.prompts(self._prompts) if chat else self._prompts
        required, tools = (chat.required_tools(), chat.callable_tools()) if chat else ([], [])
        may_call = bool(chat and not required and prompts.arguments.get("tools"))
        matcher = self._grammars.matcher(request, required)
        if matcher and chat and chat.continue_final_message:
            what = "continue_final_message with a response_format or a required call"
            raise unsupported(what, "continue_final_message")
        strict = StrictTools(self._grammars, [] if required else tools)
        if isinstance(request, ChatRequest):
            turns = [chat_turn(request, prompts, context)]
        else:
            for prompt_ids in request.prompt:
                self.require_tokens("prompt", prompt_ids if isinstance(prompt_ids, list) else [])
            turns = completion_turns(request, prompts, context, plan.method.repeats)
        served = [self._prompt(request, turn, prompts, plan) for turn, _ in turns]
        # This check comes late, so that a template which shows no tools is refused for that first.
        format = prompts.response_format
        if may_call and not (format and format.calls):
            raise KvsiftError(
                "kvsift cannot tell how this model's chat template writes a tool call. Set "
                'tool_choice to "required" or to a function, or start the server with '
                "--chat-template FILE."
            )
        start = None
        if chat and (format or chat.continue_final_message):
            start = prompts.turn_start(chat.for_template())
        ignores_eos = request.ignore_eos and not matcher
        stops = request.stop_token_ids + ([] if ignores_eos else self._stop_tokens)

        def make_choice(index: int, prompt: ServedPrompt, nth: int) -> Choice:
            texts, ids = stop_texts(request.stop), prompt.layout.plain
            chat_stream = grammar = None
            if chat:
                chat_stream = ChatStream(prompts, texts, start=start, accepts=strict.accepts)
            stream = chat_stream or OutputStream(prompts.tokenizer, texts, None, ids)
            if matcher:
                copy = matcher.deep_copy()  # The compiled matcher is cached and shared.
                grammar = Grammar(copy, chat_stream, vocabulary, bool(required), may_call)
            params = _sampling_params(request, nth, max_tokens, has_grammar=bool(matcher))
            choice = Choice(index, prompt, params, stops, stream, grammar, self.metrics, send)
            choice.sampler.constraint = strict.constraint(chat_stream, grammar)
            choice.generates = request.max_tokens != 0
            choice.stops_after_one_call = bool(chat and not chat.parallel_tool_calls)
            # With `echo` every token is sent, since clients find the prompt's by counting back.
            if not (isinstance(request, CompletionRequest) and request.echo):
                choice.text_logprobs = TextLogprobs(stream, self._special_tokens)
            return choice

        choices = list[Choice]()
        for prompt, (_, before_question) in zip(served, turns, strict=True):
            group = [make_choice(len(choices) + nth, prompt, nth) for nth in range(request.n)]
            self._placement.place(group, request, plan, before_question)
            choices += group
        return choices

    def _plan(self, request: GenerationRequest) -> Plan:
        plan = self._defaults.overridden(request.policy, request.budget, request.repeat)
        if plan.evicts or (request.budget is not None and request.policy != "full"):
            self._engine.capabilities.require_cuts(". Use the policy full")
        self._engine.require(plan.policy)
        return plan

    def _max_tokens(self, request: GenerationRequest) -> int:
        limit, asked = self._limits.new_tokens, request.max_tokens
        if asked is None and isinstance(request, CompletionRequest):
            asked = _COMPLETION_TOKENS
        elif asked is None:
            asked = limit or self._engine.context.length or _TOKENS_WITHOUT_A_CONTEXT
        return max(1, min(asked, limit or asked))

    def _prompt(
        self, request: GenerationRequest, turn: Turn, prompts: Prompts, plan: Plan
    ) -> ServedPrompt:
        layout = (repeater := self._repeater(plan.method)).planner.lay_out(turn)
        prompt = ServedPrompt(repeater, layout, quotes=Quotes.of(request.keep, request.focus))
        if isinstance(request, ChatRequest) and plan.evicts:
            prompt.tools = tool_span(prompts, request.for_template(), layout.plain)
        if isinstance(request, CompletionRequest) and request.echo and request.logprobs is not None:
            if plan.method.repeats or plan.policy.mode.chunk:
                message = "A prompt's logprobs need it read whole, with no chunks or repeat."
                raise KvsiftError(message)
            prompt.num_logprobs = request.logprobs
        if plan != self._defaults.plan:
            self._admission.require_allowed(plan.policy, prompt.max_length)
        return prompt


def _sampling_params(
    request: GenerationRequest, nth: int, max_tokens: int, has_grammar: bool
) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=max_tokens,
        min_tokens=0 if has_grammar else request.min_tokens,  # A grammar decides the length.
        temperature=request.temperature,
        top_k=request.top_k if request.top_k > 0 else None,
        top_p=None if request.top_p == 1 else max(request.top_p, _SMALLEST_TOP_P),
        min_p=request.min_p,
        seed=None if request.seed is None else (request.seed + nth) % 2**64,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias={int(token): bias for token, bias in request.logit_bias},
        logprobs=request.num_logprobs,
    )
