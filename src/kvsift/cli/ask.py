"""`kvsift ask`"""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import layer_progress, say, write
from kvsift.keep.budget import Budget
from kvsift.keep.mode import Mode
from kvsift.reader.settings import DEFAULT_MAX_NEW_TOKENS, Options, Settings
from kvsift.text_files import read_text
from kvsift.units import size

if TYPE_CHECKING:
    from kvsift import Answer


def ask(
    file: Annotated[str, Argument(metavar="FILE", help="A text file, or - for standard input.")],
    question: Annotated[str, Argument(metavar="QUESTION")],
    model: shared.Model,
    policy: shared.Policy = None,
    budget: shared.Budget = None,
    chunk: shared.Chunk = None,
    hold: shared.Hold = False,
    renumber: shared.Renumber = False,
    cache_bits: shared.CacheBits = None,
    repeat: Annotated[str | None, Option(help=shared.REPEAT_HELP)] = None,
    tau: shared.Tau = None,
    selector: shared.Selector = None,
    gate: shared.GateName = None,
    window: shared.Window = None,
    cap: shared.Cap = None,
    connector: shared.Connector = None,
    compile: Annotated[bool, Option("--compile", help="Decode with torch.compile.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one object, with the costs.")] = False,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float | None, Option(help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None,
    num_beams: Annotated[int, Option(help="Search with this many beams.")] = 1,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
) -> None:
    """Answer a question about a text file."""
    options = Options(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        num_beams=num_beams,
    )
    # The checks run from the cheapest to the dearest, and all before the weights load.
    Settings.of(options)
    mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
    if budget is not None:
        Budget.parse(budget)
    method = shared.method_of(
        repeat, cap, tau=tau, selector=selector, gate=gate, window=window, connector=connector
    )
    text = read_text(file)

    from kvsift.reader.plan import Plan

    with shared.scorers_here():
        plan = Plan.of(policy, budget, method, mode)

    from kvsift import Reader
    from kvsift.cli.checks import check_policy, check_prompt
    from kvsift.cli.fitting import chunked_if_need_be
    from kvsift.hf.chunks import chunk_stops
    from kvsift.hf.prompts import Prompts, user_message
    from kvsift.hf.tuning import decoder_layers

    message = user_message(text, question)
    checkpoint = shared.open_checkpoint(
        model,
        revision=revision,
        adapter=adapter,
        quantize=quantize,
        device=device,
        dtype=dtype,
        evicts=plan.evicts,
    )
    tokens = check_prompt(checkpoint, plan.method, lambda prompts: prompts.turn([message]), mode)
    check_policy(checkpoint, plan.policy)

    say(f"Loading {model}")
    loaded = checkpoint.load()
    if mode.chunk is None and repeat is None:
        mode = chunked_if_need_be(checkpoint, loaded, plan.policy, tokens)
    reader = Reader(
        loaded,
        checkpoint.tokenizer,
        plan.policy.scorer or "full",
        budget=budget,
        repeat=plan.method,
        compile=compile,
        **dataclasses.asdict(mode),
    )
    if compile:
        say("Compiling the decode step (cached on disk for the next run)")
    warmup_s = reader.warm_up() if num_beams == 1 else 0.0
    asking = Prompts(checkpoint.tokenizer).question_tokens(question)
    calls = 1 + len(chunk_stops(0, tokens, asking, dataclasses.replace(plan.policy, mode=mode)))
    with layer_progress(f"Reading {tokens:,} tokens", decoder_layers(loaded), calls):
        answer = reader.ask(text, question, on_text=None if as_json else write, **options)
    answer = dataclasses.replace(answer, warmup_s=warmup_s + answer.warmup_s)
    write(_as_json(answer) + "\n" if as_json else "\n")
    _report(answer)


def _as_json(answer: "Answer") -> str:
    fields = dataclasses.asdict(answer)
    named = {"answer": fields.pop("text"), "new_tokens": len(fields.pop("token_ids"))}
    return json.dumps(named | fields)


def _report(answer: "Answer") -> None:
    if answer.finish_reason == "length":
        say("The answer was cut short by --max-new-tokens or by the end of the model's context.")
    if answer.repeated_tokens:
        say(f"Repeated {answer.repeated_tokens:,} tokens of a prompt of {answer.prompt_tokens:,}.")
    say(
        f"Kept {answer.kept_tokens:,} of {answer.read_tokens:,} tokens: "
        f"{size(answer.cache_bytes)} of cache, against {size(answer.full_cache_bytes)} in full."
    )
    mode = f"compiled (warm-up {answer.warmup_s:.1f} s)" if answer.compiled else "uncompiled"
    say(
        f"First token after {answer.ttft_s:.2f} s, then {answer.tokens_per_s:.1f} tokens/s, {mode}."
    )
