"""Defines `kvsift plan`."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvsift.cli import options as shared
from kvsift.cli.groups import Without
from kvsift.cli.terminal import aligned, inert, write
from kvsift.engine.sampling_params import DEFAULT_MAX_NEW_TOKENS
from kvsift.errors import KvsiftError, require_count
from kvsift.eviction.options import DEFAULT_CHUNK
from kvsift.io.documents import read_documents
from kvsift.io.sizes import size


def plan(
    *,
    model: shared.Model,
    files: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help=shared.FILES_HELP)
    ] = None,
    tokens: Annotated[int | None, Option(help="The prompt's length, in place of files.")] = None,
    budget: shared.ComparedBudget = None,
    eviction: shared.Eviction,
    max_new_tokens: Annotated[int, Option(help="The answer's length.")] = DEFAULT_MAX_NEW_TOKENS,
    as_json: Annotated[bool, Option("--json", help="Print one object, in bytes.")] = False,
    loading: Annotated[shared.Loading, Without("thinking", "template_args", "adapter")],
) -> None:
    """Predict the peak memory of one prompt and its answer. No weights are loaded."""
    if bool(files) == (tokens is not None):
        raise BadParameter("give either files or the prompt's length.", param_hint="'--tokens'")
    if tokens is not None:
        require_count("--tokens", tokens, 1)
    text = read_documents(files) if files else ""
    require_count("--max-new-tokens", max_new_tokens, 1)
    policy, mode = eviction.policy, eviction.mode()

    from kvsift.cli.checks import check_prompt
    from kvsift.eviction.policy import DEFAULT_POLICY, Policy
    from kvsift.repeat.methods import NoRepetition
    from kvsift.text.prompts import question_messages

    with shared.own_code_here():
        requested = Policy.requested(DEFAULT_POLICY if policy is None else policy, budget, mode)
    checkpoint = loading.open(evicts=True)
    if tokens is None:
        messages = question_messages(text, "?")
        tokens = check_prompt(checkpoint, NoRepetition(), lambda p: p.turn(messages), mode)
    checkpoint.context.under(mode).require_fits(tokens)
    checkpoint.require(requested)
    if (sizes := checkpoint.memory()) is None:
        raise KvsiftError(f"The configuration of {model} does not tell what it caches.")
    policies = {"asked": requested, "full": Policy.of("full", 1)}
    if mode.chunk is None and requested.scorer:
        in_chunks = dataclasses.replace(mode, chunk=DEFAULT_CHUNK)
        policies["chunked"] = dataclasses.replace(requested, mode=in_chunks)
    footprints = {name: sizes.footprint(p, tokens, max_new_tokens) for name, p in policies.items()}
    weights = checkpoint.weight_bytes()
    if as_json:
        parts = {name: f._asdict() | {"peak": weights + f.peak} for name, f in footprints.items()}
        write(json.dumps({"tokens": tokens, "weights": weights} | parts) + "\n")
        return
    titles = {"asked": "As asked", "full": "Full cache", "chunked": f"--chunk {DEFAULT_CHUNK}"}
    rows = [["", "Cache", "Held at first", "Reading", "Decoding", "With weights"]]
    for name, memory in footprints.items():
        rows.append([titles[name], *map(size, (*memory[:-1], weights + memory.peak))])
    heading = (
        f"{model}: {size(weights)} of weights, {checkpoint.precision}, on {sizes.device.type}."
    )
    heading += f" The prompt has {tokens:,} tokens."
    if sizes.state_bytes:
        heading += f" Layers that are never cut carry {size(sizes.state_bytes)} for each sequence."
    write(inert(f"{heading}\n{aligned(rows)}") + "\n")
