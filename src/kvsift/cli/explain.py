"""Defines `kvsift explain`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from kvsift.cli import options as shared
from kvsift.cli.groups import Without
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError
from kvsift.io.disk import require_folder, write_atomically
from kvsift.repeat.methods import PartRep

if TYPE_CHECKING:
    from kvsift.engine.checkpoint import Checkpoint

# The title identifies a page that this command wrote, since it precedes all the user's text.
_PAGE_TITLE = b"<title>kvsift: what was kept</title>"
_HEAD_BYTES = 1024


def explain(
    arguments: shared.FilesAndQuestions,
    *,
    model: shared.ModelIfNeeded = None,
    output: Annotated[Path, Option("--output", "-o", help="The page.")] = Path("kept.html"),
    policy: Annotated[str | None, Option(help="As for ask, but auto by default.")] = None,
    budget: shared.ComparedBudget = None,
    system: shared.System = None,
    eviction: Annotated[shared.Eviction, Without("renumber")],
    quotes: shared.Quotes,
    max_new_tokens: shared.MaxNewTokens = 64,
    layer: Annotated[int | None, Option(help="To plot, from 1; by default the middle.")] = None,
    head: Annotated[int, Option(help="The KV head to plot, from 1.")] = 1,
    repeat: Annotated[str, Option(help="partrep, with any options in brackets.")] = "partrep",
    repetition: Annotated[shared.Repetition, Without("connector")],
    loading: shared.Loading,
) -> None:
    """Write a page of what is kept of a prompt, what GraphKV swaps, and what PartRep repeats."""
    shared.require_eval_extra("explain")
    method = repetition.method()
    if not isinstance(method, PartRep):
        raise KvsiftError("Only partrep picks tokens, so explain takes no other repetition.")
    files, (question, *others) = shared.files_and_questions(arguments)
    if others:
        raise KvsiftError("A page explains one question.")
    source = shared.read_source(files, loading, system)
    _require_replaceable(output, files)
    require_folder(output.parent)

    from kvsift.cli import opening
    from kvsift.cli.checks import check_method, check_prompt
    from kvsift.evaluate import explanation
    from kvsift.reader.marking import AskOptions
    from kvsift.report.explain_page import explain_page
    from kvsift.text.prompts import question_messages

    if isinstance(source, str) or source.is_full:
        # The page compares a cut cache with the full one, so it evicts even when not asked to.
        eviction = dataclasses.replace(eviction, policy="auto" if policy is None else policy)
        name = eviction.policy
    else:
        name = policy or source.policy
    text = source if isinstance(source, str) else source.text
    plan = opening.plan_of(eviction, None, source)
    if plan.policy.scorer is None:
        raise KvsiftError("The policy full keeps everything, which leaves nothing to explain.")
    checkpoint = opening.checkpoint_for(source, loading)
    messages = question_messages(text, question, system)
    plotted = _plotted_head(checkpoint, layer, head)
    check_prompt(checkpoint, method, lambda prompts: prompts.turn(messages))
    check_method(checkpoint, method)
    if isinstance(source, str):
        pipeline = opening.pipeline_of(opening.load(checkpoint, plan), plan)
        prompts, document = pipeline.prompts, None
    else:
        document = opening.document_of(source, plan, checkpoint)
        pipeline, prompts = document.pipeline, document.prompts
    turn = pipeline.turn(prompts.turn(messages), question=question)
    ask_options = cast(AskOptions, quotes.options() | {"max_new_tokens": max_new_tokens})
    explained = explanation.explain(pipeline, turn, document, ask_options, method, plotted)
    heading = f"{checkpoint.name}, with {name} at a budget of {plan.policy.budget}."
    write_atomically(output, explain_page(explained, plotted, heading, question))
    say(f"Wrote {output}")


def _require_replaceable(output: Path, files: list[str]) -> None:
    """Refuses to replace an input, or any file but a page that this command wrote."""
    if not output.exists():
        return
    if output.is_dir() or any(Path(file).exists() and output.samefile(file) for file in files):
        raise KvsiftError(f"--output {output} is a folder, or the file to explain. Name a page.")
    if output.is_file():
        with output.open("rb") as page:
            if _PAGE_TITLE in page.read(_HEAD_BYTES):
                return
    raise KvsiftError(
        f"{output} exists and is not a page that explain wrote. Remove it, or choose another "
        "--output."
    )


def _plotted_head(checkpoint: "Checkpoint", layer: int | None, head: int) -> tuple[int, int]:
    """Returns the layer and KV head to plot, counted from 0 among the layers that cache keys."""
    from kvsift.gate.recipe import checked_layers

    (chosen,) = checked_layers([] if layer is None else [layer], checkpoint.layer_types)
    if (sizes := checkpoint.memory()) is None:
        return chosen - 1, head - 1
    if chosen > len(sizes.kv_heads) and layer is not None:
        raise KvsiftError(f"Only {len(sizes.kv_heads)} of the model's layers keep keys.")
    chosen = min(chosen, len(sizes.kv_heads))
    if not 1 <= head <= (heads := sizes.kv_heads[chosen - 1]):
        raise KvsiftError(f"The model has no KV head {head}: its KV heads are 1 to {heads}.")
    return chosen - 1, head - 1
