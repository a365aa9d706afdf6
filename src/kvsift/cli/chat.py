"""`kvsift chat`"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import aside, say, write
from kvsift.engine.reuse import Reuse, require_reuse
from kvsift.engine.sampling_params import DEFAULT_MAX_NEW_TOKENS, Options, SamplingParams
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.io.documents import is_saved, read_documents
from kvsift.io.sizes import size

if TYPE_CHECKING:
    from kvsift import Chat

_FILES_HELP = "What to talk about, if anything: text, PDF or HTML, or one saved document."
_HOLD_HELP = "Evict while decoding too. On wherever a policy evicts and its budget allows it."


def chat(
    files: Annotated[list[str] | None, Argument(metavar="FILE", help=_FILES_HELP)] = None,
    model: shared.ModelIfNeeded = None,
    system: shared.System = None,
    policy: shared.Policy = None,
    budget: shared.Budget = None,
    chunk: shared.Chunk = None,
    hold: Annotated[bool | None, Option("--hold/--no-hold", help=_HOLD_HELP)] = None,
    renumber: shared.Renumber = False,
    cache_bits: shared.CacheBits = None,
    repeat: shared.Repeat = None,
    reuse: shared.Reuse = "wide",
    compile: shared.Compile = False,
    cuda_graphs: shared.CudaGraphs = True,
    max_new_tokens: shared.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    seed: shared.Seed = None,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
) -> None:
    """Hold a conversation, a line a turn. /reset starts again; /exit ends."""
    options = Options(
        max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    SamplingParams.of(options)
    templating = shared.templating(thinking, template_args)
    require_reuse(reuse)
    files, mode = files or [], Mode(chunk=chunk, renumber=renumber, cache_bits=cache_bits)
    if "-" in files:
        raise KvsiftError("Standard input carries the conversation, so it cannot be a FILE.")
    if files:
        shared.require_no_system(system)
    from_saved = len(files) == 1 and is_saved(files[0])
    text = read_documents(files) if files and not from_saved else None

    from kvsift.cli import opening
    from kvsift.paged.decode import DecodeOptions
    from kvsift.reader.chat import new_chat
    from kvsift.reader.document import Document
    from kvsift.reader.saved import Saved

    loading = opening.Loading(model, revision, adapter, quantize, device, dtype, **templating)
    decoding = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
    if from_saved:
        shared.require_saved_settings(files[0], budget, mode)
        saved = Saved.read(Path(files[0]))
        with shared.scorers_here():
            plan = opening.saved_plan(saved, policy, repeat)
        saved = dataclasses.replace(saved, mode=plan.holding(hold).policy.mode)
        begin = Document(opening.load_document(saved, loading, policy, repeat, decoding)).chat
    else:
        # Only a --hold that the user typed asks for eviction.
        mode = dataclasses.replace(mode, hold=bool(hold))
        plan = opening.plan_of(policy, budget, repeat, mode).holding(hold)
        if text is None:
            checkpoint = loading.open(plan.evicts)
            loaded = opening.load(checkpoint, plan)
            begin = partial(
                new_chat, opening.pipeline_of(loaded, checkpoint, plan, decoding), system
            )
        else:
            begin = Document(opening.prefill_document(text, plan, loading, decoding)[0]).chat
    _converse(partial(begin, reuse=cast(Reuse, reuse)), options)


def _converse(begin: "Callable[[], Chat]", options: Options) -> None:
    """At a terminal a turn that fails is only skipped. From a pipe it ends the command."""
    conversation = begin()
    for line in _lines():
        if line == "/exit":
            return
        if line == "/reset":
            conversation = begin()
            continue
        try:
            conversation.ask(line, on_text=write, on_reasoning=aside, **options)
        except (KvsiftError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            write("\n")
            say(f"{str(error) or 'Interrupted.'} This turn is forgotten.")
            continue
        write("\n")
        stats = conversation.stats()
        wide = f", and {size(stats.wide_bytes)} for the next turn" if stats.wide_bytes else ""
        say(
            f"[{stats.kept_tokens[0]:,.0f} of {stats.seen_tokens[0]:,} tokens kept, "
            f"{size(stats.cache_bytes)}{wide}]"
        )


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
