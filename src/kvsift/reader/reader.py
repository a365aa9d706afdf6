"""The reader: text in, answers out."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Unpack

from kvsift.engine.batch import Batch, empty_batch
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.engine.sampling_params import Options, SamplingParams
from kvsift.engine.warm_up import warm_up
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.models.prompts import Prompts, Turn, user_message
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText, Request, answer
from kvsift.reader.chat import Chat, message_of
from kvsift.reader.document import Document
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import Method
from kvsift.repeat.repeater import Repeater
from kvsift.repeat.selectors import Scores


class Reader:
    """Answers questions about text, with part of it repeated, or from a cache cut to `budget`.

    The policy and the budget default to "auto" and 512, but `repeat` with neither of them
    evicts nothing. `chunk`, `hold`, `renumber` and `cache_bits` are as for `sift`.

    Every `ask` is greedy unless given `temperature`, `top_k`, `top_p` or `num_beams`, and takes
    `max_new_tokens` and `seed`. `on_text` is called with each piece of the answer as it comes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        policy: PolicyLike | None = None,
        *,
        budget: int | float | str | None = None,
        repeat: str | Method | None = None,
        compile: bool = False,
        chunk: int | None = None,
        hold: bool = False,
        renumber: bool = False,
        cache_bits: int | None = None,
    ) -> None:
        mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
        self._begin(model, tokenizer, Plan.of(policy, budget, repeat, mode), compile)

    def _begin(self, model: Any, tokenizer: Any, plan: Plan, compile: bool) -> None:
        self._tokenizer = tokenizer
        self._prompts = Prompts(tokenizer)
        self._empty = empty_batch(model, plan.policy, compile, plan.evicts, self._prompts)
        self._repeater = Repeater(plan.method, self._empty.model, self._prompts, plan.policy.mode)

    @classmethod
    def _of(cls, model: Any, tokenizer: Any, plan: Plan, compile: bool) -> "Reader":
        reader = cls.__new__(cls)
        reader._begin(model, tokenizer, plan, compile)
        return reader

    def ask(
        self, text: str, question: str, *, on_text: OnText = None, **options: Unpack[Options]
    ) -> Answer:
        """Read `text` with the question in view, which tells the policy what matters."""
        requests = self._questions([(text, question)], self._prompts)
        return self._answer(self._empty.fork(), requests, options, on_text)[0]

    def ask_many(
        self, pairs: Iterable[tuple[str, str]], **options: Unpack[Options]
    ) -> list[Answer]:
        """`ask` for each (text, question), decoded as one batch."""
        return self._answer(self._empty.fork(), self._questions(pairs, self._prompts), options)

    def complete(
        self, prompt: str, *, ending: str = "", on_text: OnText = None, **options: Unpack[Options]
    ) -> Answer:
        """Go on from `prompt`, with no chat template. A repetition comes before the `ending`."""
        request = self._request(self._prompts.raw_turn(prompt, ending))
        return self._answer(self._empty.fork(), [request], options, on_text)[0]

    def read(self, text: str) -> Document:
        """Read and cut `text` once, for questions that are not yet known."""
        prompts = self._prompts.on(datetime.now())
        ids, batch = prompts.before_question(text), self._empty.fork()
        batch.context.require_fits(len(ids))
        scores: list[Scores | None] = []

        def draft(prefill_start: PrefillStart) -> Prompt:
            scores.append(self._repeater.score_opening(prefill_start, ids))
            return Prompt.document(ids)

        with batch.open():
            batch.read([draft])
        return Document(self, text, batch, scores[0], prompts)

    def chat(self, system: str | None = None) -> Chat:
        """Start a conversation, whose cache is cut to the budget at each turn."""
        opening = [] if system is None else [message_of("system", system)]
        return Chat(self, opening, self._empty.fork(), self._prompts.on(datetime.now()))

    def warm_up(self) -> float:
        """Compile now, where the first answer otherwise would. Returns the seconds it took."""
        return warm_up(self._empty)

    def _questions(
        self, pairs: Iterable[tuple[str, str]], prompts: Prompts, earlier: Scores | None = None
    ) -> list[Request]:
        return [
            self._request(prompts.turn([user_message(text, question)]), earlier, question)
            for text, question in pairs
        ]

    def _request(
        self, turn: Turn, earlier: Scores | None = None, question: str | None = None
    ) -> Request:
        asking = None if question is None else self._prompts.question_tokens(question)
        return Request(self._repeater, self._repeater.planner.lay_out(turn), earlier, asking)

    def _answer(
        self, batch: Batch, requests: Sequence[Request], options: Options, on_text: OnText = None
    ) -> list[Answer]:
        settings = SamplingParams.of(options)
        if not requests:
            return []
        with batch.open():
            return answer(batch, self._tokenizer, requests, settings, on_text)
