"""A task of continuing plain prose, with no question and no chat template."""

from functools import partial

from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import Prose, checked_length, sized
from kvsift.evaluate.tasks.source import GENERATED_SAMPLES, Source

_LEAD_WORDS, _ANSWER_WORDS, _ANSWER_TOKENS = 8, 32, 48


def continuation(
    source: Source, length: int | None = None, haystack: str | None = None
) -> list[Example]:
    """Returns examples whose `question` is the prompt's last few words."""
    length, prose = checked_length(source, length), Prose.of(source, haystack)

    def build(offset: float, context_words: int) -> Example:
        words = prose.around([], context_words + _LEAD_WORDS + _ANSWER_WORDS, offset).split()
        return Example(
            context=" ".join(words[:context_words]),
            question=" " + " ".join(words[context_words:-_ANSWER_WORDS]),
            chat=False,
            answers=(" ".join(words[-_ANSWER_WORDS:]),),
            metric="rouge-l",
            max_new_tokens=_ANSWER_TOKENS,
        )

    count = source.samples or GENERATED_SAMPLES
    offsets = (source.rng("continuation", number).random() for number in range(count))
    return [sized(source, partial(build, start), length, "continuation") for start in offsets]
