"""Options that several commands share."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.io.documents import is_a_file_name
from kvsift.io.texts import require_text
from kvsift.repeat.connectors import NAMED
from kvsift.repeat.methods import METHODS, SELECTORS, WINDOWS, Method, parse_method

if TYPE_CHECKING:
    from kvsift.models.loading import Checkpoint

FILES_HELP = "Text, PDF, HTML, Word, Excel or a folder; - is standard input."

Model = Annotated[str, Option(help="A name on the Hugging Face Hub, or a folder.")]
ModelIfNeeded = Annotated[
    str | None, Option(help="A name on the Hub, or a folder. A saved document knows its own.")
]
Files = Annotated[list[str], Argument(metavar="FILE", help=FILES_HELP)]
Questions = Annotated[
    Path | None, Option(help="About the documents, a line each. By default the model writes some.")
]
FilesAndQuestions = Annotated[
    list[str],
    Argument(metavar="FILE... QUESTION...", help=f"{FILES_HELP} Or one saved document."),
]
Keep = Annotated[list[str] | None, Option(help="Quote a part of the prompt that must stay.")]
Focus = Annotated[str | None, Option(help="Quote the question, if it is in the text.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 and so on.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit.")]
Adapter = Annotated[str | None, Option(help="A PEFT adapter's name or folder.")]
Quantize = Annotated[str | None, Option(help="8bit or 4bit, or on a CPU int16.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over a Ray cluster.")]
WorkerCount = Annotated[
    int | None, Option(help="With --ray. By default, one for each GPU or node.")
]

_POLICY_HELP = (
    "auto, full, linger, trail, recital, hunch, snapkv, pyramidkv, h2o, knorm, cake, tova, "
    "keydiff, expected-attention, kvzip, streaming, random or module:scorer, alone or behind "
    "graphkv:, ada:, global: or even:. Options go in brackets: 'snapkv(window=64)'. With a budget, "
    "the default is auto."
)
_BUDGET_HELP = "Tokens per KV head (512), a fraction of the prompt (0.25) or bytes (256MiB)."
_NO_BUDGET_HELP = (
    "Without one nothing is evicted, unless --policy, --chunk, --hold or --renumber is given. "
    "Those default to 512."
)
Policy = Annotated[str | None, Option(help=_POLICY_HELP)]
Budget = Annotated[str | None, Option(help=f"{_BUDGET_HELP} {_NO_BUDGET_HELP}")]
ComparedBudget = Annotated[str | None, Option(help=f"{_BUDGET_HELP} The default is 512.")]
Chunk = Annotated[int | None, Option(help="Evict after each so many tokens, to bound memory.")]
Hold = Annotated[bool, Option("--hold", help="Evict while decoding too, to hold the budget.")]
Renumber = Annotated[bool, Option("--renumber", help="Read past the model's context, in chunks.")]
CacheBits = Annotated[int | None, Option(help="Store what is kept in 8 or 4 bits.")]
_REUSE_HELP = (
    "What a later turn continues: the wide cache from before the answer, the cut one, or none."
)
Reuse = Annotated[str, Option(help=_REUSE_HELP)]

Thinking = Annotated[
    bool | None,
    Option("--thinking/--no-thinking", help="For a model that reasons. By default, as it comes."),
]
TemplateArgs = Annotated[
    list[str] | None,
    Option("--template-arg", metavar="NAME=VALUE", help="For the chat template, as JSON or text."),
]
System = Annotated[str | None, Option(help="A system message.")]
Stop = Annotated[list[str] | None, Option(help="End the answer before this text.")]

Compile = Annotated[bool, Option("--compile", help="Compile the decode step.")]
CudaGraphs = Annotated[bool, Option(help="On a GPU, replay decode steps as CUDA graphs.")]
MaxNewTokens = Annotated[int, Option(help="The longest answer.")]
Temperature = Annotated[float | None, Option(help="Sample, at this temperature.")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, Option(help="Sample within this much probability.")]
Seed = Annotated[int | None, Option(help="Make sampling repeatable.")]

Repeat = Annotated[str | None, Option(help=f"{', '.join(METHODS)}. Options go in brackets.")]
REPEAT_HELP = f"{', '.join(METHODS)}. Options go in brackets, or in the flags below."
Tau = Annotated[float | None, Option(help="The share of the prompt to repeat (0.15).")]
Selector = Annotated[str | None, Option(help=f"What picks the tokens: {', '.join(SELECTORS)}.")]
GateName = Annotated[str | None, Option(help="A gate's file, folder or name on the Hub.")]
Window = Annotated[str | None, Option(help=f"What a token brings along: {', '.join(WINDOWS)}.")]
Cap = Annotated[str | None, Option(help="The most to repeat: tokens (300) or a fraction (0.4).")]
Connector = Annotated[str | None, Option(help=f"{', '.join(NAMED)}, or your own text with {{}}.")]


def method_of(repeat: str | None, cap: str | None, **flags: Any) -> Method | None:
    if cap is not None:
        try:
            flags["cap"] = int(cap) if cap.isdecimal() else float(cap)
        except ValueError:
            raise KvsiftError(f"The cap {cap!r} is not tokens (300) or a fraction (0.4).") from None
    if repeat is not None:
        return parse_method(repeat, **flags)
    if given := [name for name, value in flags.items() if value is not None]:
        raise KvsiftError(f"--{given[0]} is an option of a repetition. Add --repeat partrep.")
    return None


def templating(thinking: bool | None, template_args: list[str] | None) -> dict[str, Any]:
    """As `Checkpoint.open` takes them."""
    arguments = {}
    for name, is_, value in (item.partition("=") for item in template_args or ()):
        if not (is_ and name.isidentifier()):
            raise KvsiftError(f"--template-arg takes NAME=VALUE, not {name + is_ + value!r}.")
        try:
            arguments[name] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except (ValueError, RecursionError):
            arguments[name] = value
    return {"thinking": thinking, "template_args": arguments}


def files_and_questions(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The first is a file and the last a question. Between them, files come first."""
    if len(arguments) < 2:
        raise BadParameter("name a file, and then a question.", param_hint="'QUESTION'")
    count = 1
    while count < len(arguments) - 1 and _names_a_file(arguments[count]):
        count += 1
    return arguments[:count], [require_text("question", own) for own in arguments[count:]]


def _names_a_file(text: str) -> bool:
    """Or a misspelt name would be asked as a question."""
    looks_so = is_a_file_name(text) or re.fullmatch(r"\S*(/\S*[^?]|\.\w+)", text)
    return text == "-" or os.path.exists(text) or bool(looks_so)


def required_model(model: str | None) -> str:
    if model is None:
        raise BadParameter("name a model on the Hub, or a folder.", param_hint="'--model'")
    return model


def require_saved_settings(file: str, budget: str | None, mode: Mode) -> None:
    if given := ["budget"] * (budget is not None) + mode.in_use:
        raise KvsiftError(
            f"{file} keeps the settings that it was compressed with, so it takes no "
            f"--{given[0].replace('_', '-')}."
        )


def require_no_system(system: str | None) -> None:
    if system is not None:
        raise KvsiftError("A document is read with no system message. Leave out --system.")


@contextmanager
def scorers_here() -> Iterator[None]:
    """Import from the current folder, but briefly, or a `datasets` in it passes for that."""
    sys.path.append(here := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(here)


def open_checkpoint(name: str, **options: Any) -> "Checkpoint":
    from kvsift.models.loading import Checkpoint, quieten

    quieten(progress_bars=sys.stderr.isatty())
    return Checkpoint.open(name, **options)
