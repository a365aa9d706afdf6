"""The needle grid: one number or sentence in a haystack, at each length and depth."""

import dataclasses
import random
from functools import partial

from kvsift.errors import require_choice, require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import Prose, checked_length, sized
from kvsift.evaluate.tasks.ruler import Needles
from kvsift.evaluate.tasks.source import Source

_NUMBER_TOKENS = 16  # The answer has seven digits, each perhaps a token. The rest is slack.
_SENTENCE_TOKENS = 32
_TOWNS = ("Lisbon", "Osaka", "Quebec", "Nairobi", "Bergen", "Valencia", "Hobart", "Krakow")
_OCCASIONS = ("a free morning", "a long weekend", "a birthday", "a day off", "a first visit")
# A sentence takes one phrase from each group, so that no model can guess it.
_PHRASES = (
    ("rent a green bicycle", "borrow a wooden canoe", "hire an old tram", "pack a wicker basket",
     "buy a paper kite", "bring a brass telescope", "carry a folding stool", "find a quiet bench"),
    ("and share roasted chestnuts", "and sketch fishing boats", "and sip ginger lemonade",
     "and count passing swallows", "and play dominoes", "and taste smoked cheese",
     "and write postcards", "and feed hungry ducks"),
    ("beside the northern lighthouse", "behind the flower market", "under the railway bridge",
     "near the ruined windmill", "inside the botanical garden", "opposite the clock tower"),
    ("before sunrise", "during light rain", "until the bells ring", "while the fog lifts",
     "after the ferry leaves", "in early autumn"),
)  # fmt: skip


def _number(seed: str, prose: Prose, depth: float, words: int) -> Example:
    example = Needles().example(seed, prose, words, depth)
    return dataclasses.replace(example, max_new_tokens=_NUMBER_TOKENS)


def _sentence(seed: str, prose: Prose, depth: float, words: int) -> Example:
    """Returns the GraphKV paper's kind of needle, whose answer earns credit word by word."""
    rng = random.Random(seed)
    subject = f"nicest way to spend {rng.choice(_OCCASIONS)} in {rng.choice(_TOWNS)}"
    answer = " ".join(map(rng.choice, _PHRASES))
    text = prose.around([(depth, f"The {subject} is to {answer}.")], words, rng.random())
    return Example(
        context=f"Read this text, and then answer a question about it.\n{text}\n",
        question=f"According to the text, what is the {subject}?",
        prefix=f"The {subject} is to",
        answers=(answer,),
        metric="share-of-words",
        max_new_tokens=_SENTENCE_TOKENS,
        stops_at_newline=True,
    )


_KINDS = {"number": _number, "sentence": _sentence}


def needle(
    source: Source,
    length: int | None = None,
    lengths: int = 4,
    depths: int = 5,
    haystack: str | None = None,
    kind: str = "number",
) -> list[Example]:
    """Returns a grid of examples: `lengths` lengths up to `length`, at `depths` needle depths."""
    length = checked_length(source, length)
    require_count("lengths", lengths, 1)
    require_count("depths", depths, 1)
    require_choice("kind of needle", kind, _KINDS)
    prose, examples = Prose.of(source, haystack), []
    percents = [100 * n // (depths - 1) for n in range(depths)] if depths > 1 else [50]
    cells = [(length * n // lengths, depth) for n in range(1, lengths + 1) for depth in percents]
    source.rng("needle").shuffle(cells)  # Otherwise a small sample would be all short prompts.
    for number in range(source.samples or len(cells)):
        tokens, depth = cells[number % len(cells)]
        build = partial(_KINDS[kind], f"{source.seed} needle {number}", prose, depth / 100)
        example = sized(source, build, tokens, "needle")
        examples.append(dataclasses.replace(example, facets={"length": tokens, "depth": depth}))
    return examples
