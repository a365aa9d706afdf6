"""Defines `kvsift ask`."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import kept, say, verdict, write, write_reasoning
from kvsift.eviction.options import Budget
from kvsift.io.sizes import size

if TYPE_CHECKING:
    from kvsift import Answer


def ask(
    arguments: shared.FilesAndQuestions,
    *,
    model: shared.ModelIfNeeded = None,
    system: shared.System = None,
    eviction: shared.Eviction,
    storing: shared.Storing,
    quotes: shared.Quotes,
    repetition: shared.Repetition,
    decoding: shared.Decoding,
    as_json: Annotated[bool, Option("--json", help="Print one object, with the costs.")] = False,
    sampling: shared.Sampling,
    loading: shared.Loading,
) -> None:
    """Answer questions about files, or about a saved document."""
    # The checks run from the cheapest to the slowest, and all before the weights load.
    files, questions = shared.files_and_questions(arguments)
    if eviction.budget is not None:
        Budget.parse(eviction.budget)
    method = repetition.method()
    source = shared.read_source(files, loading, system)

    from kvsift.cli import opening
    from kvsift.reader.document import Document
    from kvsift.reader.marking import AskOptions

    plan, options = opening.plan_of(eviction, method, source), decoding.options()
    stored = storing.open(plan, sampling.num_beams)
    if len(questions) > 1 and isinstance(source, str):
        stored = stored._replace(is_asked_for=True)
    bar: AbstractContextManager[None] = nullcontext()
    ask_options = cast(AskOptions, sampling.options() | quotes.options())
    showing = ExitStack()

    def after_the_bar(show: Callable[[str], None]) -> Callable[[str], None] | None:
        def on_piece(piece: str) -> None:
            showing.close()  # A prompt that is recalled takes fewer passes than the bar counts on.
            show(piece)

        return None if as_json else on_piece

    ask_options["on_reasoning"] = after_the_bar(write_reasoning)
    if isinstance(source, str):
        checkpoint, longest = loading.open(plan.evicts), max(questions, key=len)
        pipeline, bar = opening.pipeline_for(
            source, longest, plan, checkpoint, options, stored, system
        )
    else:
        checkpoint = opening.checkpoint_for(source, loading)
        document = opening.document_of(source, plan, checkpoint, options, stored)
        pipeline = document.pipeline
    warmup_s = pipeline.engine.warm_up() if sampling.num_beams == 1 else 0.0
    on_text = after_the_bar(write)
    for question in questions:
        if len(questions) > 1 and not as_json:
            write(f"> {question}\n")
        with showing:
            showing.enter_context(bar)
            if isinstance(source, str):
                answer = pipeline.ask(source, question, system, ask_options, on_text)
            else:
                answer = Document(document).ask(question, on_text=on_text, **ask_options)
        answer = dataclasses.replace(answer, warmup_s=warmup_s + answer.warmup_s)
        write(_as_json(question, answer) + "\n" if as_json else "\n")
        _say_costs(answer)
        bar, warmup_s = nullcontext(), 0.0


def _as_json(question: str, answer: "Answer") -> str:
    fields = dataclasses.asdict(answer)
    renamed = {"answer": fields.pop("text"), "new_tokens": len(fields.pop("token_ids"))}
    return json.dumps(renamed | fields | {"question": question})


def _say_costs(answer: "Answer") -> None:
    if answer.reasoning and not answer.text:
        say("The model did not finish thinking. Raise --max-new-tokens, or use --no-thinking.")
    elif answer.finish_reason == "length":
        say("The answer was cut short by --max-new-tokens or by the end of the model's context.")
    if answer.repeated_tokens:
        say(f"Repeated {answer.repeated_tokens:,} tokens of a prompt of {answer.prompt_tokens:,}.")
    if answer.recalled_tokens:
        say(f"Recalled {answer.recalled_tokens:,} tokens from the store.")
    say(kept(answer.kept_tokens, answer.read_tokens, answer.cache_bytes, answer.full_cache_bytes))
    if answer.held_bytes > answer.cache_bytes:
        say(f"For the answer's first tokens it held {size(answer.held_bytes)}.")
    mode = f"compiled (warm-up {answer.warmup_s:.1f} s)" if answer.compiled else "uncompiled"
    say(
        f"First token after {answer.ttft_s:.2f} s, then {answer.tokens_per_s:.1f} tokens/s, {mode}."
    )
    if answer.check is not None:
        say(verdict(answer.check))
