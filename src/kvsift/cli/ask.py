"""`kvsift ask`"""

import dataclasses
import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import aside, kept, say, write
from kvsift.engine.sampling_params import DEFAULT_MAX_NEW_TOKENS, Options, SamplingParams
from kvsift.eviction.budget import Budget
from kvsift.eviction.mode import Mode
from kvsift.io.documents import is_saved, read_documents
from kvsift.io.sizes import size

if TYPE_CHECKING:
    from kvsift import Answer


def ask(
    arguments: shared.FilesAndQuestions,
    model: shared.ModelIfNeeded = None,
    system: shared.System = None,
    policy: shared.Policy = None,
    budget: shared.Budget = None,
    chunk: shared.Chunk = None,
    hold: shared.Hold = False,
    renumber: shared.Renumber = False,
    cache_bits: shared.CacheBits = None,
    keep: shared.Keep = None,
    focus: shared.Focus = None,
    repeat: Annotated[str | None, Option(help=shared.REPEAT_HELP)] = None,
    tau: shared.Tau = None,
    selector: shared.Selector = None,
    gate: shared.GateName = None,
    window: shared.Window = None,
    cap: shared.Cap = None,
    connector: shared.Connector = None,
    compile: shared.Compile = False,
    cuda_graphs: shared.CudaGraphs = True,
    as_json: Annotated[bool, Option("--json", help="Print one object, with the costs.")] = False,
    max_new_tokens: shared.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    num_beams: Annotated[int, Option(help="Search with this many beams.")] = 1,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
) -> None:
    """Answer questions about files, or about a saved document."""
    options = Options(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        num_beams=num_beams,
    )
    files, questions = shared.files_and_questions(arguments)
    # The checks run from the cheapest to the dearest, and all before the weights load.
    SamplingParams.of(options)
    templating = shared.templating(thinking, template_args)
    mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
    if budget is not None:
        Budget.parse(budget)
    method = shared.method_of(
        repeat, cap, tau=tau, selector=selector, gate=gate, window=window, connector=connector
    )
    from_saved = len(files) == 1 and is_saved(files[0])
    if from_saved:
        shared.require_saved_settings(files[0], budget, mode)
        shared.require_no_system(system)
    else:
        shared.required_model(model)
        text = read_documents(files)

    from kvsift.cli import opening
    from kvsift.paged.decode import DecodeOptions
    from kvsift.reader.document import Document
    from kvsift.reader.marking import AskOptions
    from kvsift.reader.saved import Saved

    loading = opening.Loading(model, revision, adapter, quantize, device, dtype, **templating)
    decoding = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
    bar: AbstractContextManager[None] = nullcontext()
    marks: dict[str, Any] = {"keep": keep or (), "focus": focus, "stop": stop or ()}
    asking = cast(AskOptions, options | marks | {"on_reasoning": None if as_json else aside})
    if from_saved:
        saved = Saved.read(Path(files[0]))
        document = opening.load_document(saved, loading, policy, method, decoding)
        pipeline = document.pipeline
    else:
        plan = opening.plan_of(policy, budget, method, mode)
        checkpoint = loading.open(plan.evicts)
        pipeline, bar = opening.pipeline_for(
            text, max(questions, key=len), plan, checkpoint, decoding, system
        )
    warmup_s = pipeline.engine.warm_up() if num_beams == 1 else 0.0
    on_text = None if as_json else write
    for question in questions:
        if len(questions) > 1 and not as_json:
            write(f"> {question}\n")
        with bar:
            if from_saved:
                answer = Document(document).ask(question, on_text=on_text, **asking)
            else:
                answer = pipeline.ask(text, question, system, asking, on_text)
        answer = dataclasses.replace(answer, warmup_s=warmup_s + answer.warmup_s)
        write(_as_json(question, answer) + "\n" if as_json else "\n")
        _report(answer)
        bar, warmup_s = nullcontext(), 0.0


def _as_json(question: str, answer: "Answer") -> str:
    fields = dataclasses.asdict(answer)
    named = {"answer": fields.pop("text"), "new_tokens": len(fields.pop("token_ids"))}
    return json.dumps(named | fields | {"question": question})


def _report(answer: "Answer") -> None:
    if answer.reasoning and not answer.text:
        say("The model did not finish thinking. Raise --max-new-tokens, or use --no-thinking.")
    elif answer.finish_reason == "length":
        say("The answer was cut short by --max-new-tokens or by the end of the model's context.")
    if answer.repeated_tokens:
        say(f"Repeated {answer.repeated_tokens:,} tokens of a prompt of {answer.prompt_tokens:,}.")
    say(kept(answer.kept_tokens, answer.read_tokens, answer.cache_bytes, answer.full_cache_bytes))
    if answer.held_bytes > answer.cache_bytes:
        say(f"For the answer's first tokens it held {size(answer.held_bytes)}.")
    mode = f"compiled (warm-up {answer.warmup_s:.1f} s)" if answer.compiled else "uncompiled"
    say(
        f"First token after {answer.ttft_s:.2f} s, then {answer.tokens_per_s:.1f} tokens/s, {mode}."
    )
