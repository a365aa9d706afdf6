"""Defines `kvsift chat`."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.groups import Without
from kvsift.cli.terminal import say, verdict, write, write_reasoning
from kvsift.engine.sampling_params import Options, Reuse, require_reuse
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size

if TYPE_CHECKING:
    from kvsift import Chat

_FILES_HELP = "What to talk about, if anything: files, a folder or one saved document."
_HOLD_HELP = "Evict while decoding too. On wherever a policy evicts and its budget allows it."


def chat(
    files: Annotated[list[str] | None, Argument(metavar="FILE", help=_FILES_HELP)] = None,
    *,
    model: shared.ModelIfNeeded = None,
    system: shared.System = None,
    eviction: Annotated[shared.Eviction, Without("hold")],
    hold: Annotated[bool | None, Option("--hold/--no-hold", help=_HOLD_HELP)] = None,
    repeat: shared.Repeat = None,
    reuse: shared.Reuse = "wide",
    storing: shared.Storing,
    decoding: shared.Decoding,
    sampling: Annotated[shared.Sampling, Without("num_beams")],
    loading: shared.Loading,
) -> None:
    """Hold a conversation, a line a turn. /reset starts again; /exit ends."""
    require_reuse(reuse)
    source = None
    if files:
        if "-" in files:
            raise KvsiftError("Standard input carries the conversation, so it cannot be a FILE.")
        shared.require_no_system(system)
        source = shared.read_source(files, loading, system)

    from kvsift.cli import opening
    from kvsift.reader.chat import Chat
    from kvsift.reader.document import Document

    # An explicit --hold turns eviction on. By default, hold is on only if a policy evicts.
    eviction = dataclasses.replace(eviction, hold=bool(hold))
    plan, options = opening.plan_of(eviction, repeat, source).holding(hold), decoding.options()
    stored = storing.open(plan)
    if source is not None:
        checkpoint = opening.checkpoint_for(source, loading)
        # A text that stays in the store is cut afresh for each question.
        can_recall = plan.can_recall and plan.policy.scorer is not None and not plan.method.partrep
        if recalls := can_recall and reuse == "wide" and isinstance(source, str):
            stored = stored._replace(is_asked_for=True)
        document = opening.document_of(source, plan, checkpoint, options, stored, recalls)
        start_chat = Document(document).chat
    else:
        pipeline = opening.pipeline_of(
            opening.load(loading.open(plan.evicts), plan), plan, options, stored
        )
        start_chat = partial(Chat, pipeline, system, document=None)
    _converse(partial(start_chat, reuse=cast(Reuse, reuse)), sampling.options())


def _converse(start_chat: "Callable[[], Chat]", options: Options) -> None:
    """Answers each line. A failed turn is skipped on a terminal, and ends a piped conversation."""
    conversation = start_chat()
    for line in _lines():
        if line == "/exit":
            return
        if line == "/reset":
            conversation = start_chat()
            continue
        try:
            answer = conversation.ask(line, on_text=write, on_reasoning=write_reasoning, **options)
        except (KvsiftError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            write("\n")
            say(f"{str(error) or 'Interrupted.'} This turn is forgotten.")
            continue
        write("\n")
        stats = conversation.stats()
        wide = f", and {size(stats.wide_bytes)} on disk" if stats.wide_bytes else ""
        say(
            f"[{stats.kept_tokens[0]:,.0f} of {stats.seen_tokens[0]:,} tokens kept, "
            f"{size(stats.cache_bytes)}{wide}]"
        )
        if answer.check is not None:
            say(verdict(answer.check))


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        texts = (line.decode("utf-8-sig", "replace").strip() for line in sys.stdin.buffer)
        yield from filter(None, texts)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` its editing and history.
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> ").strip():
                yield line
