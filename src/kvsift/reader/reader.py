"""Defines `Reader`, which takes text and questions, and returns answers."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from kvsift.engine.engine import DecodeOptions
from kvsift.engine.sampling_params import CheckMode, Reuse
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.loading import handle_of
from kvsift.reader.answering import Answer, OnText, Pipeline
from kvsift.reader.chat import Chat
from kvsift.reader.document import Document, read_document
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.reader.storing import StoreLike, StoreSettings
from kvsift.repeat.methods import Method
from kvsift.text.prompts import Prompts


class Reader:
    """Answers questions about text. It can repeat part of it, and cut the cache to `budget`.

    `model` and `tokenizer` come from transformers, or from `load_gguf`.
    As under `sift`, nothing is evicted unless an option asks for it. `repeat` names a repetition.
    `thinking` switches a model's reasoning on or off, and `template_args` go to its chat template.
    `store` is a folder that keeps prompts' uncut caches, so that none is prefilled twice. True is a
    private one, and False keeps even chats off the disk. `store_limit` is its size, as "8GiB".
    The other options are as for `sift`.

    Every `ask` is greedy unless given `temperature`, `top_k`, `top_p` or `num_beams`, and takes
    `max_new_tokens`, `seed` and `stop` texts. `on_text` is called with each piece of the answer as
    it comes, and `on_reasoning` with each piece of the reasoning before it.
    `keep` quotes parts of the prompt that no cut may evict, and `focus` quotes its question.
    `check`, here or in an `ask`, is "report" or "exact": see `Check`.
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
        cuda_graphs: bool = True,
        chunk: int | None = None,
        hold: bool = False,
        renumber: bool = False,
        cache_bits: int | None = None,
        thinking: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        store: StoreLike = None,
        store_limit: int | str | None = None,
        check: CheckMode | None = None,
    ) -> None:
        mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
        options = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
        plan = Plan.of(policy, budget, repeat, mode)
        prompts = Prompts(tokenizer, thinking, template_args)
        storing = StoreSettings.of(store, store_limit, check)
        self._pipeline = Pipeline(handle_of(model, prompts), plan, options, storing)

    def ask(
        self,
        text: str,
        question: str,
        *,
        system: str | None = None,
        on_text: OnText = None,
        **options: Unpack[AskOptions],
    ) -> Answer:
        """Answers a question about `text`. The policy sees the question when it cuts the cache."""
        return self._pipeline.ask(text, question, system, options, on_text)

    def ask_many(
        self,
        pairs: Iterable[tuple[str, str]],
        *,
        system: str | None = None,
        **options: Unpack[AskOptions],
    ) -> list[Answer]:
        """Answers each (text, question) pair, as one batch."""
        turns = self._pipeline.questions(pairs, self._pipeline.prompts, system=system)
        return self._pipeline.answer(turns, [], options).answers

    def complete(
        self,
        prompt: str,
        *,
        ending: str = "",
        on_text: OnText = None,
        **options: Unpack[AskOptions],
    ) -> Answer:
        """Continues `prompt` with no chat template. Any repetition comes before `ending`."""
        turn = self._pipeline.turn(self._pipeline.prompts.raw_turn(prompt, ending))
        return self._pipeline.answer([turn], [], options, on_text).answers[0]

    def read(self, text: str) -> Document:
        """Prefills and cuts `text` once, for questions that are not yet known."""
        return Document(read_document(self._pipeline, text))

    def chat(self, system: str | None = None, *, reuse: Reuse = "wide") -> Chat:
        """Starts a conversation. If there is a budget, the cache is cut to it at each turn."""
        return Chat(self._pipeline, system, reuse, document=None)

    def warm_up(self) -> float:
        """Compiles and captures graphs ahead of the first answer. Returns the seconds taken."""
        return self._pipeline.engine.warm_up()
