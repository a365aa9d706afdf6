"""Tasks for each common layout of a prompt: a planted fact to find, or prose to continue."""

import json
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kvsift.errors import require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import Prose, checked_length, sized
from kvsift.evaluate.tasks.shape_wordings import SPLITS, Kind, Wordings, invented_name, rare_noun
from kvsift.evaluate.tasks.source import Source

_ANSWER_TOKENS = 32
_PASSAGES = 8
_WORDS_PER_RECORD = 16
_LEAD_WORDS, _CONTINUED_WORDS, _CONTINUED_TOKENS = 8, 32, 48


class _Fact(NamedTuple):
    subject: str
    value: str
    statement: str
    question: str


class _Case:
    """Builds one example. Each public method is a shape, and `words` sets the filler's length."""

    def __init__(self, wordings: Wordings, prose: Prose, seed: str, words: int) -> None:
        # The random choices must not depend on `words`, so that `sized` can vary it alone.
        self._wordings, self._prose, self._words = wordings, prose, words
        self._rng = random.Random(seed)
        self._kind, other = self._rng.sample(wordings.kinds, 2)
        self._target, self._other = self._fact(self._kind), self._fact(other)

    def question_last(self) -> Example:
        return self._example(f"{self._text()}\n\n", self._target.question)

    def question_first(self) -> Example:
        opening = self._rng.choice(self._wordings.openings).format(self._target.question)
        return self._example(f"{opening}\n\n{self._text()}\n\n", self._reminder())

    def question_middle(self) -> Example:
        facts, half = [self._target.statement, self._other.statement], self._words // 2
        self._rng.shuffle(facts)
        before, after = (self._around([fact], half) for fact in facts)
        text = f"{before}\n\nQuestion: {self._target.question}\n\n{after}\n\n"
        return self._example(text, self._reminder())

    def format_rules(self) -> Example:
        rules = self._rng.choice(self._wordings.rules)
        return self._example(f"{self._text()}\n\n{self._target.question}\n\n", rules)

    def system_short(self) -> Example:
        system, question, value = self._persona()
        return self._example(f"{self._text()}\n\n", question, value, history=(("system", system),))

    def system_long(self) -> Example:
        statement, question, value = self._persona()
        system = self._around([statement, self._other.statement], self._words)
        return self._example("", question, value, history=(("system", system),))

    def later_turn(self) -> Example:
        first = f"{self._text()}\n\n{self._other.question}"
        history = ("user", first), ("assistant", self._other.statement)
        return self._example("", self._target.question, history=history)

    def passages(self) -> Example:
        facts = [[self._target.statement], [self._other.statement], *[[]] * (_PASSAGES - 2)]
        self._rng.shuffle(facts)
        texts = (self._around(statements, self._words // _PASSAGES) for statements in facts)
        shown = (self._wordings.passage.format(number=n, text=t) for n, t in enumerate(texts, 1))
        return self._example("\n\n".join([*shown, ""]), self._target.question)

    def tool_json(self) -> Example:
        call, depth = self._rng.choice(self._wordings.tool_calls), self._rng.random()
        records: list[dict[str, Any]] = [
            {"id": number, "note": self._around([], _WORDS_PER_RECORD)}
            for number in range(self._words // _WORDS_PER_RECORD)
        ]
        target_record = {"name": self._target.subject, self._kind.field: self._target.value}
        records.insert(int(depth * len(records)), target_record)
        result = self._wordings.tool_result.format(json.dumps(records, ensure_ascii=False))
        history = ("user", self._target.question), ("assistant", call)
        return self._example(result, "", history=history)

    def late_fact(self) -> Example:
        lead = self._rng.choice(self._wordings.preambles)
        return self._example(f"{self._text()}\n\n", self._target.question, lead=lead)

    def several_facts(self) -> Example:
        statement, question = self._wordings.listing
        values = [rare_noun(self._rng) for _ in range(3)]
        text = self._around([statement.format(value=value) for value in values], self._words)
        return Example(
            context=f"{text}\n\n",
            question=question,
            answers=tuple(values),
            metric="share-found",
            max_new_tokens=2 * _ANSWER_TOKENS,
        )

    def _example(self, context: str, question: str, value: str = "", **more: Any) -> Example:
        return Example(
            context=context,
            question=question,
            answers=(value or self._target.value,),
            max_new_tokens=_ANSWER_TOKENS,
            **more,
        )

    def _fact(self, kind: Kind) -> _Fact:
        subject, value = self._rng.choice(kind.subjects), kind.value(self._rng)
        statement = self._rng.choice(kind.statements).format(subject=subject, value=value)
        question = self._rng.choice(kind.questions).format(subject=subject)
        return _Fact(subject, value, statement, question)

    def _persona(self) -> tuple[str, str, str]:
        statement, question = self._rng.choice(self._wordings.personas)
        name, number = invented_name(self._rng), str(self._rng.randrange(1000, 9999))
        answer = name if "{name}" in statement else number
        return statement.format(name=name, number=number), question, answer

    def _reminder(self) -> str:
        return self._rng.choice(self._wordings.reminders)

    def _text(self) -> str:
        return self._around([self._target.statement, self._other.statement], self._words)

    def _around(self, statements: list[str], words: int) -> str:
        # Avoid the very end, which every policy keeps.
        placed = [(0.9 * self._rng.random(), statement) for statement in statements]
        return self._prose.around(placed, words, self._rng.random())


SHAPES: dict[str, Callable[[_Case], Example]] = {
    name.replace("_", "-"): method for name, method in vars(_Case).items() if name[0] != "_"
}


def shape(
    source: Source, name: str, length: int = 1600, split: str = "test", haystack: str | None = None
) -> list[Example]:
    require_choice("split", split, SPLITS)
    length, prose = checked_length(source, length), Prose.of(source, haystack)

    def build(number: int, words: int) -> Example:
        seed = f"{source.seed} {name} {split} {number}"
        return SHAPES[name](_Case(SPLITS[split], prose, seed, words))

    return [sized(source, partial(build, number), length, name) for number in source.numbers]


def continuation(
    source: Source, length: int | None = None, haystack: str | None = None
) -> list[Example]:
    """Asks the model to continue plain prose. `question` is the prompt's last few words."""
    length, prose = checked_length(source, length), Prose.of(source, haystack)

    def build(number: int, context_words: int) -> Example:
        offset = source.rng("continuation", number).random()
        words = prose.around([], context_words + _LEAD_WORDS + _CONTINUED_WORDS, offset).split()
        return Example(
            context=" ".join(words[:context_words]),
            question=" " + " ".join(words[context_words:-_CONTINUED_WORDS]),
            chat=False,
            answers=(" ".join(words[-_CONTINUED_WORDS:]),),
            metric="rouge-l",
            max_new_tokens=_CONTINUED_TOKENS,
        )

    return [sized(source, partial(build, n), length, "continuation") for n in source.numbers]
