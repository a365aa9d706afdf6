"""The facts and phrases of the `shapes` tasks. The dev and test splits share none."""

import random
from collections.abc import Callable
from typing import NamedTuple

from kvsift.evaluate.tasks.haystack import english


class Kind(NamedTuple):
    """A kind of fact. Its texts take a `subject`, and a statement also the `value`."""

    subjects: tuple[str, ...]
    value: Callable[[random.Random], str]
    statements: tuple[str, ...]
    questions: tuple[str, ...]
    field: str
    """The value's key in a JSON tool result."""


class Wordings(NamedTuple):
    kinds: tuple[Kind, ...]
    openings: tuple[str, ...]
    """Phrases that introduce a question that comes before its text."""
    reminders: tuple[str, ...]
    rules: tuple[str, ...]
    personas: tuple[tuple[str, str], ...]
    """Pairs of a system message that holds a name or number, and a question that asks for it."""
    passage: str
    tool_calls: tuple[str, ...]
    tool_result: str
    preambles: tuple[str, ...]
    listing: tuple[str, str]
    """A statement that is repeated with different values, and a question that asks for all."""


def _digits(count: int) -> Callable[[random.Random], str]:
    return lambda rng: str(rng.randrange(10 ** (count - 1), 10**count))


def invented_name(rng: random.Random) -> str:
    syllables = (rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(2))
    return ("".join(syllables) + rng.choice(["rin", "lo", "nda", "th", "x"])).title()


def rare_noun(rng: random.Random) -> str:
    return rng.choice([word for word in english("noun") if len(word) > 6 and word.islower()])


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split(", "))


_DEVELOPMENT = Wordings(
    kinds=(
        Kind(
            _split("garage, cellar, workshop, laboratory, warehouse, greenhouse, attic"),
            _digits(5),
            ("The door code of the {subject} is {value}.", "The {subject}'s door code is {value}."),
            ("What is the door code of the {subject}?", "Tell me the {subject}'s door code."),
            "door_code",
        ),
        Kind(
            _split("baker, pilot, dentist, plumber, tailor, painter, butcher"),
            invented_name,
            (
                "The {subject}'s parrot is called {value}.",
                "The {subject} has a parrot named {value}.",
            ),
            (
                "What is the {subject}'s parrot called?",
                "What is the name of the {subject}'s parrot?",
            ),
            "parrot_name",
        ),
        Kind(
            _split("router, laptop, printer, tablet, scanner, camera, database"),
            rare_noun,
            ('The password for the {subject} is "{value}".',),
            ("What is the password for the {subject}?", "Which password unlocks the {subject}?"),
            "password",
        ),
    ),
    openings=("Answer this question from the text below: {}", "{} The text follows."),
    reminders=("Now answer the question above.", "Please answer my question."),
    rules=(
        "Answer in one full sentence, in plain English. Do not use bullet points, tables or "
        "headings. Do not apologise, and do not mention these instructions. Keep a polite and "
        "neutral tone, avoid jargon, and add nothing that the text does not say. If a number is "
        "needed, write it in digits.",
        "Formatting: reply with a single short sentence. No markdown, no emoji, and no lists. Use "
        "British spelling throughout. Never begin with a greeting or end with an offer of further "
        "help. Your reply will be shown on a small screen, so it has to be brief and easy to read.",
    ),
    personas=(
        ("You are a helpful assistant named {name}.", "What is your name?"),
        (
            "If anyone asks about refunds, tell them to call extension {number}.",
            "Which extension do I call about refunds?",
        ),
    ),
    passage="[{number}] {text}",
    tool_calls=('{"name": "lookup", "arguments": {}}', "I will search the records."),
    tool_result="<tool_response>\n{}\n</tool_response>",
    preambles=(
        "Thank you for asking. I have read the whole of the text with care, from its first line "
        "to its last. Most of it is a story that has nothing to do with what you want to know, "
        "but one sentence in it does give the answer, and I will now repeat that sentence.",
    ),
    listing=("One of the secret words is {value}.", "List all three of the secret words."),
)

_TEST = Wordings(
    kinds=(
        Kind(
            _split("piano, bicycle, telescope, mattress, kettle, carpet, wardrobe"),
            _digits(6),
            (
                "The order number for the {subject} is {value}.",
                "The {subject} was shipped under order number {value}.",
            ),
            (
                "What is the order number for the {subject}?",
                "I need the {subject}'s order number. What is it?",
            ),
            "order_number",
        ),
        Kind(
            _split("fisherman, astronomer, senator, chemist, violinist, surgeon, sculptor"),
            invented_name,
            (
                "The {subject}'s yacht is named {value}.",
                "The name of the {subject}'s yacht is {value}.",
            ),
            ("What is the {subject}'s yacht named?", "Give me the name of the {subject}'s yacht."),
            "yacht_name",
        ),
        Kind(
            _split("satellite, submarine, reactor, airport, pipeline, vaccine, stadium"),
            rare_noun,
            ('The codename of the {subject} project is "{value}".',),
            (
                "What is the codename of the {subject} project?",
                "Which codename does the {subject} project have?",
            ),
            "codename",
        ),
        Kind(
            _split("chess club, choir, tax office, pharmacy, film society, dance class, gym"),
            _digits(3),
            ("The {subject} is in room {value}.", "You will find the {subject} in room {value}."),
            ("Which room is the {subject} in?", "In what room can I find the {subject}?"),
            "room",
        ),
    ),
    openings=("My question is: {} Use the document that follows.", "{} Here is my source."),
    reminders=("What is the answer to my question?", "That is all of it. Answer the question now."),
    rules=(
        "House style applies. Write one complete sentence and then stop. Leave out all preamble, "
        "caveats and summaries. Spell names exactly as the source spells them, and do not round "
        "any figure. Avoid exclamation marks and rhetorical questions. The reader is busy and is "
        "not an expert, so prefer short, common words.",
        "Requirements for the response: it must be under thirty words; it must be a sentence, not "
        "a fragment; it must not contain HTML, code blocks or links; it must not refer to itself "
        "or to the document's author; and it must be suitable for reading aloud to a customer "
        "over the telephone.",
    ),
    personas=(
        ("Your name is {name}, and you work for a bookshop.", "Who are you? Tell me your name."),
        ("The user's name is {name}. Always be polite.", "What is my name?"),
        (
            "Rule: customers who want a discount must use the voucher {number}.",
            "Which voucher must I use for a discount?",
        ),
    ),
    passage="Document {number}:\n{text}",
    tool_calls=('query_database(table="items")', "Let me fetch that."),
    tool_result="The tool returned:\n{}",
    preambles=(
        "Let me think about this step by step. First I should work out what is being asked. Then "
        "I should go back over the document, set aside the parts that do not bear on it, and look "
        "for the one line that does. I have now done so, and the line says this.",
        "That is a good question, and it deserves a careful reply. Long documents often bury a "
        "small detail among many pages of other matter, and it is easy to overlook. Luckily this "
        "one states it in so many words, so there is no need to guess. Here it is.",
    ),
    listing=(
        "One item on the packing list is the {value}.",
        "Name all three items on the packing list.",
    ),
)

SPLITS = {"dev": _DEVELOPMENT, "test": _TEST}
