"""Has the model write questions about a text, and keeps those that the text answers."""

import random
import re
from collections.abc import Sequence

from kvsift.evaluate.words import terms
from kvsift.reader.answering import Pipeline
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.text.chat_template import thinking_switches
from kvsift.workers.local import Loaded

_PASSAGE_CHARACTERS, _BATCH_SIZE, _TRIES_PER_QUESTION = 400, 16, 6
_INSTRUCTION = (
    "Write one short question about a fact that this text states. Write only the question."
)
# A full stop does not begin a new question, since it may be that of "U.S." or "Mr.".
_QUESTION = re.compile(
    r"(?m)^(?:[^?\n]*?:\** )?[^\w\n¿]*(?:\d+[.)] [^\w\n¿]*)?(?P<question>[\w¿].*?[?\uff1f\u061f])"
)
_SENTENCE_END = re.compile(r"(?<=\w{3})[.!]\s|\u3002")
_LIST_NUMBER = re.compile(r"(?m)^\d+[.)] ")
_MIN_WORDS = 3
_STEM_LETTERS = 4


def write_questions(
    loaded: Loaded, text: str, existing: list[str], count: int, seed: int
) -> list[str]:
    """Returns at most `count` questions: `existing`, then new ones about random passages."""
    no_thinking = dict.fromkeys(thinking_switches(loaded.model.prompts.tokenizer), False)
    prompts = loaded.model.prompts.with_arguments(no_thinking)
    rng = random.Random(repr((seed, len(existing))))
    pipeline = Pipeline(loaded.model, Plan.of("full", None, None))
    pipeline.prompts = prompts

    def ask(pairs: Sequence[tuple[str, str]], options: AskOptions) -> list[str]:
        if not pairs:
            return []
        answers = pipeline.answer(pipeline.questions(pairs, prompts), [], options).answers
        return [answer.text for answer in answers]

    questions = {tuple(terms(question)): question for question in existing}
    for _ in range(_TRIES_PER_QUESTION * (count - len(existing)) // _BATCH_SIZE + 1):
        if len(questions) >= count:
            break
        passages = [_passage(text, rng) for _ in range(_BATCH_SIZE)]
        sampling = AskOptions(max_new_tokens=32, temperature=0.7, seed=rng.getrandbits(32))
        written = ask([(passage, _INSTRUCTION) for passage in passages], sampling)
        candidates = [
            (passage, question)
            for passage, question in zip(passages, map(question_in, written), strict=True)
            if question and is_about(passage, question)
        ]
        answers = ask(candidates, AskOptions(max_new_tokens=48))
        for (passage, question), answer in zip(candidates, answers, strict=True):
            if is_taken_from(passage, question, answer):
                questions.setdefault(tuple(terms(question)), question)
    return list(questions.values())[:count]


def question_in(written: str) -> str | None:
    """Returns the first question in what the model wrote, without its label or number."""
    match = _QUESTION.search(written)
    return match["question"] if match and len(terms(match["question"])) >= _MIN_WORDS else None


def is_about(passage: str, question: str) -> bool:
    """Returns whether the passage has at least a third of the question's content words."""
    words = _content_words(question)
    return 3 * len(words & _content_words(passage)) >= max(1, len(words))


def is_taken_from(passage: str, question: str, answer: str) -> bool:
    """Returns whether the passage has most of the new words in the answer's first sentence.

    If the text does not answer a question, a model restates it, declines, or draws on its own
    knowledge. None of those depends on the cache, so each would flatter every budget.
    """
    sentence = _SENTENCE_END.split(_LIST_NUMBER.sub("", answer))[0]
    added = _content_words(sentence) - _content_words(question)
    invented = added - _content_words(passage)
    return 2 * len(invented) < len(added) and not any(map(_is_a_number, invented))


def _content_words(text: str) -> set[str]:
    """Returns the numbers of `text`, and the stems of all but its short words."""
    return {
        term if _is_a_number(term) else term[:_STEM_LETTERS]
        for term in terms(text)
        if len(term) > 3 or _is_a_number(term) or (term.isalpha() and not term.isascii())
    }


def _is_a_number(term: str) -> bool:
    return any(map(str.isdecimal, term))


def _passage(text: str, rng: random.Random) -> str:
    """Returns a passage centred on a random position, so that the text's ends are sampled too."""
    while True:
        start = max(0, rng.randrange(len(text)) - _PASSAGE_CHARACTERS // 2)
        if (passage := text[start : start + _PASSAGE_CHARACTERS]).strip():
            return passage
