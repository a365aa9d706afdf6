"""The prompts of a request, before they are tokenised."""

from typing import NamedTuple

from kvsift.errors import KvsiftError
from kvsift.io.texts import Markup
from kvsift.models.support import Context
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.formatted import turn_within
from kvsift.serve.conversation import messages_of
from kvsift.serve.protocol import MOST_CHOICES, ChatRequest, CompletionRequest
from kvsift.text.prompts import Prompts, Turn, last_user_turn


class Asked(NamedTuple):
    turn: Turn
    before_question: str
    """The start of its text, up to where a question would begin."""


def chat_turn(asked: ChatRequest, prompts: Prompts, context: Context) -> Asked:
    messages = messages_of(asked)
    context.require_not_far_past(
        [own["content"] for own in messages if own["role"] != "assistant"], prompts
    )
    turn, parts = prompts.turn(messages), asked.messages[last_user_turn(messages)].content
    if len(parts) > 1:
        return Asked(turn, turn.text.removesuffix(parts[-1].text))
    return Asked(turn, _before_last_paragraph(turn.text))


def completion_turns(
    asked: CompletionRequest, prompts: Prompts, context: Context, repeats: bool
) -> list[Asked]:
    if len(asked.prompt) * asked.n > MOST_CHOICES:
        raise KvsiftError(f"A request may ask for at most {MOST_CHOICES} choices in all.")

    def of(prompt: str | list[int]) -> Asked:
        if isinstance(prompt, list):
            if repeats:
                raise KvsiftError("Token ids are read as they are. Send text, or repeat: none.")
            return Asked(Turn(Markup(""), lambda _: list(prompt)), "")
        turn = prompts.raw_turn(prompt)
        if repeats:
            context.require_not_far_past([prompt], prompts)
            turn = turn_within(prompts, turn.encode(turn.text)) or turn
        return Asked(turn, _before_last_paragraph(turn.text))

    return list(map(of, asked.prompt))


def _before_last_paragraph(text: str) -> str:
    document, gap, _ = text.rstrip().rpartition(BLANK_LINE)
    return document + gap
