"""Defines `kvsift repeat`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import say, write
from kvsift.errors import KvsiftError, require_choice
from kvsift.io.rows import parsed_json
from kvsift.io.text_files import name_of, read_text

_FILE_HELP = "A prompt as text, messages as .json, or - for standard input."
_FORMS = ("text", "messages", "template")
_FORM_HELP = "text: the user's turn. messages: JSON. template: the whole prompt, in its template."


def repeat(
    file: Annotated[str, Argument(metavar="FILE", help=_FILE_HELP)],
    *,
    model: shared.Model,
    question: Annotated[
        str | None, Argument(metavar="[QUESTION]", help="Follows the text.")
    ] = None,
    repeat: Annotated[str, Option(help=shared.REPEAT_HELP)] = "partrep",
    repetition: shared.Repetition,
    messages: Annotated[bool, Option("--messages", help="FILE is JSON, by any name.")] = False,
    raw: Annotated[bool, Option("--raw", help="FILE is a prompt with no chat template.")] = False,
    form: Annotated[str | None, Option("--format", help=_FORM_HELP)] = None,
    loading: shared.Loading,
) -> None:
    """Print a prompt with its repetition, for any engine."""
    method = repetition.method()
    messages = messages or file.lower().endswith(".json")
    form = form or ("messages" if messages else "text")
    require_choice("format", form, _FORMS)
    if raw and (messages or form != "text"):
        raise KvsiftError("--raw reads and prints plain text, with no messages and no template.")
    if messages and question is not None:
        raise KvsiftError("A QUESTION goes with a text. Put it in the last of the messages.")
    text = read_text(file)
    body = _parsed(text, name_of(file)) if messages else None

    from kvsift.cli.checks import check_method, check_prompt
    from kvsift.repeat.repeater import Repeater
    from kvsift.repeat.rewrite import rewritten, text_method, turn_of, with_text
    from kvsift.text.prompts import user_message

    method = text_method(method or "none")
    if question is not None:
        text = user_message(text, question)["content"]
    given_messages = body["messages"] if isinstance(body, dict) else body
    history: Any = [{"role": "user", "content": text}] if given_messages is None else given_messages
    prompt = text if raw else history
    checkpoint = loading.open(evicts=False)
    tokens = check_prompt(checkpoint, method, lambda prompts: turn_of(prompts, prompt, raw))
    check_method(checkpoint, method)
    say(f"Loading {model}")
    repeater = Repeater(method, checkpoint.load())
    result = rewritten(repeater, prompt, raw)
    printed = "".join(result.parts)
    history = with_text(history, printed)
    if form == "messages":
        whole = body | {"messages": history} if isinstance(body, dict) else history
        printed = json.dumps(whole, indent=2) + "\n"
    elif form == "template":
        printed = checkpoint.prompts.render(history)
    write(printed, exact=True)
    say(f"Repeated {result.repeated_tokens:,} tokens of a prompt of {tokens:,}.")


def _parsed(text: str, name: str) -> Any:
    """Parses a JSON list of messages, or a request body that holds one."""
    body = parsed_json(text, name)
    if not isinstance(body.get("messages") if isinstance(body, dict) else body, list):
        raise KvsiftError(f'{name} must hold a list of messages, or an object with "messages".')
    return body
