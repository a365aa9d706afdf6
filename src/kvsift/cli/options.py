"""The flags and arguments that several commands share, and their checks.

Each dataclass here is a group of flags: see `kvsift.cli.groups`.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, BadParameter, Option

from kvsift.engine.sampling_params import (
    DEFAULT_MAX_NEW_TOKENS,
    CheckMode,
    Options,
    SamplingParams,
    require_check,
)
from kvsift.errors import KvsiftError, require_extra
from kvsift.eviction.options import Mode, parse_store_limit
from kvsift.io.documents import is_a_file_name, is_saved, read_documents
from kvsift.io.texts import require_text
from kvsift.repeat.connectors import NAMED
from kvsift.repeat.methods import METHODS, SELECTORS, WINDOWS, Method, parse_method

if TYPE_CHECKING:
    from kvsift.engine.checkpoint import Checkpoint
    from kvsift.engine.engine import DecodeOptions
    from kvsift.reader.plan import Plan
    from kvsift.reader.saved import Saved
    from kvsift.reader.storing import StoreSettings

FILES_HELP = "Text, PDF, HTML, Word, Excel or a folder; - is standard input."
MODEL_HELP = "A name on the Hub, a folder, a GGUF file, or owner/repo:Q4_K_M for one on the Hub."
REPEAT_HELP = f"{', '.join(METHODS)}. Options go in brackets, or in the flags below."
_POLICY_HELP = (
    "auto, full, linger, trail, recital, hunch, snapkv, pyramidkv, h2o, knorm, cake, tova, "
    "keydiff, expected-attention, kvzip, streaming, random or module:scorer, alone or behind "
    "graphkv:, ada:, global:, even: or module:refinement:. Options go in brackets: "
    "'snapkv(window=64)'. With a budget, the default is auto."
)
_BUDGET_HELP = "Tokens per KV head (512), a fraction of the prompt (0.25) or bytes (256MiB)."
_NO_BUDGET_HELP = (
    "Without one nothing is evicted, unless --policy, --chunk, --hold or --renumber is given. "
    "Those default to 512."
)
_CHUNK_HELP = "Evict after each so many tokens, to bound memory."
_REUSE_HELP = (
    "What a later turn continues: wide, the uncut cache in the store; cut, the cut one; or none."
)
_STORE_HELP = "Keep prompts' uncut caches in this folder, so that no later run reads them again."
_LIMIT_HELP = "The store's size, as 8GiB. By default, a quarter of the free disk. 0 uses no disk."
_CHECK_HELP = "report: say if the full cache would answer otherwise. exact: give its very tokens."
_THINKING_HELP = "For a model that reasons. By default, as it comes."
_GRAPHS_HELP = "On a GPU, replay decode steps as CUDA graphs."
_GPU_LAYERS_HELP = "For a GGUF model. By default, as many as fit."
_FLASH_HELP = "For a GGUF model. By default, wherever it is the faster."
_SELECTOR_HELP = f"What picks the tokens: {', '.join(SELECTORS)}, or module:selector."
_WINDOW_HELP = f"What a token brings along: {', '.join(WINDOWS)}."
_CAP_HELP = "The most to repeat: tokens (300) or a fraction (0.4)."
_CONNECTOR_HELP = f"{', '.join(NAMED)}, or your own text with {{}}."
_RAY_HELP = "Spread the work over a Ray cluster."
_WORKERS_HELP = "With --ray. By default, one for each GPU or node."

Model = Annotated[str, Option(help=MODEL_HELP)]
ModelIfNeeded = Annotated[str | None, Option(help=f"{MODEL_HELP} A saved document knows its own.")]
Questions = Annotated[
    Path | None, Option(help="About the documents, a line each. By default the model writes some.")
]
FilesAndQuestions = Annotated[
    list[str],
    Argument(metavar="FILE... QUESTION...", help=f"{FILES_HELP} Or one saved document."),
]
ComparedBudget = Annotated[str | None, Option(help=f"{_BUDGET_HELP} The default is 512.")]
Hold = Annotated[bool, Option("--hold", help="Evict while decoding too, to hold the budget.")]
Renumber = Annotated[bool, Option("--renumber", help="Read past the model's context, in chunks.")]
Reuse = Annotated[str, Option(help=_REUSE_HELP)]
System = Annotated[str | None, Option(help="A system message.")]
MaxNewTokens = Annotated[int, Option(help="The longest answer.")]
ChatTemplate = Annotated[
    str | None, Option(metavar="FILE", help="A Jinja chat template to use in place of the model's.")
]
NumBeams = Annotated[int, Option(help="Search with this many beams.")]
Repeat = Annotated[str | None, Option(help=f"{', '.join(METHODS)}. Options go in brackets.")]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """The model to load, and how. Each field but `model` is an argument of `open_checkpoint`."""

    model: ModelIfNeeded = None
    thinking: Annotated[bool | None, Option("--thinking/--no-thinking", help=_THINKING_HELP)] = None
    template_args: Annotated[
        list[str] | None,
        Option(
            "--template-arg", metavar="NAME=VALUE", help="For the chat template, as JSON or text."
        ),
    ] = None
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:1 and so on.")] = "auto"
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto"
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None
    adapter: Annotated[str | None, Option(help="A PEFT adapter's name or folder.")] = None
    quantize: Annotated[str | None, Option(help="8bit or 4bit, or on a CPU int16.")] = None
    threads: Annotated[int | None, Option(help="By default, one for each physical core.")] = None
    gpu_layers: Annotated[int | None, Option(help=_GPU_LAYERS_HELP)] = None
    flash_attention: Annotated[
        bool | None, Option("--flash-attention/--no-flash-attention", help=_FLASH_HELP)
    ] = None

    def __post_init__(self) -> None:
        _parse_template_args(self.template_args)  # A mistake is reported before torch is imported.

    def require_model(self) -> str:
        if self.model is None:
            raise BadParameter(
                "name a model on the Hub, a folder or a GGUF file.", param_hint="'--model'"
            )
        return self.model

    def open(self, evicts: bool, chat_template: str | None = None) -> "Checkpoint":
        from kvsift.integrations.loading import open_checkpoint, quieten

        quieten(progress_bars=sys.stderr.isatty())
        options = asdict(self)
        options["template_args"] = _parse_template_args(self.template_args)
        del options["model"]
        return open_checkpoint(
            self.require_model(), evicts=evicts, chat_template=chat_template, **options
        )


@dataclass(frozen=True, kw_only=True)
class Eviction:
    policy: Annotated[str | None, Option(help=_POLICY_HELP)] = None
    budget: Annotated[str | None, Option(help=f"{_BUDGET_HELP} {_NO_BUDGET_HELP}")] = None
    chunk: Annotated[int | None, Option(help=_CHUNK_HELP)] = None
    hold: Hold = False
    renumber: Renumber = False
    cache_bits: Annotated[int | None, Option(help="Store what is kept in 8 or 4 bits.")] = None

    def __post_init__(self) -> None:
        self.mode()  # A mistake is reported before torch is imported.

    def mode(self) -> Mode:
        return Mode(
            chunk=self.chunk, hold=self.hold, renumber=self.renumber, cache_bits=self.cache_bits
        )


@dataclass(frozen=True, kw_only=True)
class Decoding:
    compile: Annotated[bool, Option("--compile", help="Compile the decode step.")] = False
    cuda_graphs: Annotated[bool, Option(help=_GRAPHS_HELP)] = True

    def options(self) -> "DecodeOptions":
        from kvsift.engine.engine import DecodeOptions

        return DecodeOptions(**asdict(self))


@dataclass(frozen=True, kw_only=True)
class Storing:
    store: Annotated[str | None, Option(metavar="DIR", help=_STORE_HELP)] = None
    store_limit: Annotated[str | None, Option(help=_LIMIT_HELP)] = None
    check: Annotated[str | None, Option(help=_CHECK_HELP)] = None

    def __post_init__(self) -> None:
        require_check(self.check)
        if self.store_limit is not None:
            parse_store_limit("--store-limit", self.store_limit)

    def open(self, plan: "Plan", num_beams: int = 1) -> "StoreSettings":
        from kvsift.engine.checking import require_checkable
        from kvsift.reader.storing import StoreSettings

        if self.check:
            require_checkable(plan.policy, num_beams)
        return StoreSettings.of(self.store, self.store_limit, cast(CheckMode | None, self.check))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: MaxNewTokens = DEFAULT_MAX_NEW_TOKENS
    temperature: Annotated[float | None, Option(help="Sample, at this temperature.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None
    num_beams: NumBeams = 1

    def __post_init__(self) -> None:
        SamplingParams.of(self.options())

    def options(self) -> Options:
        return cast(Options, asdict(self))


@dataclass(frozen=True, kw_only=True)
class Quotes:
    """The texts that mark tokens of the prompt, or that end the answer."""

    keep: Annotated[list[str] | None, Option(help="Quote a part of the prompt that must stay.")] = (
        None
    )
    focus: Annotated[str | None, Option(help="Quote the question, if it is in the text.")] = None
    stop: Annotated[list[str] | None, Option(help="End the answer before this text.")] = None

    def options(self) -> dict[str, Any]:
        return {"keep": self.keep or (), "focus": self.focus, "stop": self.stop or ()}


@dataclass(frozen=True, kw_only=True)
class Repetition:
    repeat: Annotated[str | None, Option(help=REPEAT_HELP)] = None
    tau: Annotated[float | None, Option(help="The share of the prompt to repeat (0.15).")] = None
    selector: Annotated[str | None, Option(help=_SELECTOR_HELP)] = None
    gate: Annotated[str | None, Option(help="A gate's file, folder or name on the Hub.")] = None
    window: Annotated[str | None, Option(help=_WINDOW_HELP)] = None
    cap: Annotated[str | None, Option(help=_CAP_HELP)] = None
    connector: Annotated[str | None, Option(help=_CONNECTOR_HELP)] = None

    def method(self) -> Method | None:
        flags = asdict(self)
        repeat, cap = flags.pop("repeat"), flags.pop("cap")
        try:
            if cap is not None:
                flags["cap"] = int(cap) if cap.isdecimal() else float(cap)
        except ValueError:
            raise KvsiftError(f"The cap {cap!r} is not tokens (300) or a fraction (0.4).") from None
        if repeat is not None:
            return parse_method(repeat, **flags)
        if given := [name for name, value in flags.items() if value is not None]:
            raise KvsiftError(f"--{given[0]} is an option of a repetition. Add --repeat partrep.")
        return None


@dataclass(frozen=True, kw_only=True)
class Cluster:
    ray: Annotated[str | None, Option(metavar="ADDRESS", help=_RAY_HELP)] = None
    workers: Annotated[int | None, Option(help=_WORKERS_HELP)] = None


def _parse_template_args(items: list[str] | None) -> dict[str, Any]:
    arguments = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (equals and name.isidentifier()):
            raise KvsiftError(f"--template-arg takes NAME=VALUE, not {item!r}.")
        try:
            arguments[name] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except (ValueError, RecursionError):
            arguments[name] = value
    return arguments


def files_and_questions(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments into files and then questions, with at least one of each."""
    if len(arguments) < 2:
        raise BadParameter("name a file, and then a question.", param_hint="'QUESTION'")
    count = 1
    while count < len(arguments) - 1 and _names_a_file(arguments[count]):
        count += 1
    return arguments[:count], [require_text("question", text) for text in arguments[count:]]


def _names_a_file(text: str) -> bool:
    """Returns whether `text` is or looks like a path, so a typo is not taken for a question."""
    looks_like_path = is_a_file_name(text) or re.fullmatch(r"\S*(/\S*[^?]|\.\w+)", text)
    return text == "-" or os.path.exists(text) or bool(looks_like_path)


def read_source(files: list[str], loading: Loading, system: str | None) -> "str | Saved":
    """Returns the files' text, or a saved document. Refuses flags that do not apply."""
    if len(files) > 1 or not is_saved(files[0]):
        loading.require_model()
        return read_documents(files)
    require_no_system(system)
    from kvsift.reader.saved import Saved

    return Saved(Path(files[0]))


def require_no_system(system: str | None) -> None:
    if system is not None:
        raise KvsiftError("A document is read with no system message. Leave out --system.")


def require_eval_extra(command: str) -> None:
    packages = "matplotlib", "pydantic", "scipy", "rouge", "wonderwords"
    require_extra(f"kvsift {command}", "eval", *packages)


@contextmanager
def own_code_here() -> Iterator[None]:
    """Lets `module:name` import from the working folder, but only inside the block.

    Otherwise a folder there named `datasets` would pass for that package.
    """
    sys.path.append(here := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(here)
