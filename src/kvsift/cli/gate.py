"""Defines `kvsift gate train` and `kvsift gate show`."""

import dataclasses
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.groups import Without
from kvsift.cli.terminal import progress, say, write
from kvsift.errors import KvsiftError, require_choice
from kvsift.gate.corpus import Corpus
from kvsift.gate.recipe import HUNCH_RECIPE, KINDS, Recipe, checked_layers
from kvsift.io.disk import cache_folder, held, require_folder

if TYPE_CHECKING:
    from kvsift.io.tensor_file import Kind

_CORPUS_HELP = "Text, JSONL or Parquet files, folders of them, or a dataset on the Hub."
_OUTPUT_HELP = "A .safetensors file, or a folder. By default, your folder of gates."
_LAYER_HELP = "From 1; the middle one by default. Several (12,15,18) are swept, and the best kept."
_TOKENS_HELP = f"The most to train on: {Recipe.tokens:,}, or for hunch {HUNCH_RECIPE.tokens:,}."
_EPOCHS_HELP = f"The most epochs: {Recipe.epochs}, or for hunch {HUNCH_RECIPE.epochs}."
_WORK_HELP = "Keep the hidden states in this folder, for further gates."


def train(
    sources: Annotated[list[str], Argument(metavar="CORPUS...", help=_CORPUS_HELP)],
    *,
    model: shared.Model,
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    purpose: Annotated[str, Option("--for", help="partrep, or the policy hunch.")] = "partrep",
    tokens: Annotated[int | None, Option(help=_TOKENS_HELP)] = None,
    layer: Annotated[str | None, Option(help=_LAYER_HELP)] = None,
    tau: Annotated[float, Option(help="The share of tokens that are positive.")] = Recipe.tau,
    kind: Annotated[str, Option(help=f"{', '.join(KINDS)}.")] = Recipe.kind,
    keys: Annotated[int, Option(help="The gate's learned keys.")] = Recipe.keys,
    epochs: Annotated[int | None, Option(help=_EPOCHS_HELP)] = None,
    seed: Annotated[int, Option(help="For sequence lengths, weights and order.")] = Recipe.seed,
    curve: Annotated[bool, Option("--curve", help="Also fit 1/8 to 1/2 of the tokens.")] = False,
    work: Annotated[Path | None, Option(help=_WORK_HELP)] = None,
    column: Annotated[str, Option(help="The field that holds a row's text.")] = Corpus.column,
    subset: Annotated[str | None, Option(help="A Hub dataset's configuration.")] = None,
    split: Annotated[str, Option(help="A Hub dataset's split.")] = Corpus.split,
    credit: Annotated[str | None, Option(help="The corpus's authors, for the description.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the description as JSON.")] = False,
    loading: Annotated[shared.Loading, Without("thinking", "template_args")],
    cluster: shared.Cluster,
) -> None:
    """Train a gate for a model. After an interruption, the same command goes on from there."""
    require_choice("--for", purpose, ("partrep", "hunch"))
    evicts, recipe = purpose == "hunch", Recipe(tau=tau, kind=kind, keys=keys)
    if evicts and (recipe != Recipe() or layer or curve):
        raise KvsiftError("--layer, --tau, --kind, --keys and --curve are only for partrep's gate.")
    sizes: dict[str, Any] = {
        name: n for name, n in (("tokens", tokens), ("epochs", epochs)) if n is not None
    }
    recipe = dataclasses.replace(HUNCH_RECIPE if evicts else recipe, seed=seed, **sizes)
    if layer is not None and not re.fullmatch(r"\s*-?\d+\s*(,\s*-?\d+\s*)*", layer):
        raise KvsiftError(f"The layer {layer!r} is not a number (15) or a list (12,15,18).")
    corpus = Corpus(sources=sources, column=column, subset=subset, split=split)
    corpus.require_text()

    import torch

    from kvsift.eviction.options import DEFAULT_BUDGET
    from kvsift.eviction.policy import Policy
    from kvsift.gate import file
    from kvsift.gate.eviction_training import train_eviction_gate
    from kvsift.gate.shards import split_corpus
    from kvsift.gate.training import Training, train_partrep_gate
    from kvsift.identity.model import Identity
    from kvsift.probe import eviction_gate
    from kvsift.workers.local import open_workers

    checkpoint, adapter = loading.open(evicts), loading.adapter
    if evicts:
        checkpoint.require(Policy.of("hunch", DEFAULT_BUDGET))
    weights = {"revision": loading.revision, "adapter": adapter, "quantize": loading.quantize}
    layers = checked_layers(
        [int(n) for n in layer.split(",")] if layer else [], checkpoint.layer_types
    )
    # One relative path names different files in different folders, so the digest resolves it.
    local_paths = [
        str(Path(n).resolve()) for n in (model, adapter, *sources) if n and Path(n).exists()
    ]
    request = f"{model} {weights} {corpus} {recipe} {layers} {local_paths}"
    digest = hashlib.sha256(request.encode()).hexdigest()
    store, kind_of_file = (
        (eviction_gate, eviction_gate.EVICTION_GATE) if evicts else (file, file.GATE)
    )
    slug = re.sub(r"[^\w.-]+", "-", Path(model).name).strip(".-") or "model"
    name = f"{slug}-{digest[:8]}"
    target = output or store.user_gate_folder() / f"{name}.safetensors"
    if is_folder := target.suffix != ".safetensors" or target.is_dir():
        target /= file.FILE_NAME
    if target.exists():
        kind_of_file.require_replaceable(target)
        if is_folder:
            _require_same_model(kind_of_file, target, checkpoint.name, adapter)
    folder = work or cache_folder() / "training" / name
    require_folder(target.parent)
    require_folder(folder)

    with (
        held(folder, "training"),
        open_workers(checkpoint, cluster.ray, cluster.workers) as labellers,
        progress() as show,
    ):
        say("Tokenising the corpus")
        context = checkpoint.context.length
        splits = split_corpus(corpus, checkpoint.prompts.tokenizer, context, recipe, folder)
        say(f"Loading {model}. Work is kept in {folder}, so this command resumes if it is stopped.")
        device = checkpoint.device or torch.device("cuda")
        training = Training(labellers, device, splits, recipe, show, target)
        network, description = (
            train_eviction_gate(training) if evicts else train_partrep_gate(training, layers, curve)
        )
        description["data"] |= {"sources": corpus.names, "credit": credit}
        description["training"] |= weights
        store.save(target, network, description)
    if work is None:
        shutil.rmtree(folder, ignore_errors=True)
    say(f"Saved {target}")
    show_gate(str(target), as_json)
    if output is None:
        trained_for = Identity(**description["model"]), description["comparison"]["adapter"]
        best = store.candidates(*trained_for).best()
        if best.source == str(target):
            say(f"{purpose} will use this gate.")
        else:
            remedy = "remove that one" if evicts else "name it with --gate"
            say(
                f"This gate was not shown to be better, so {purpose} will use {best.source}. "
                f"To use this one, {remedy}."
            )


def _require_same_model(kind: "Kind", gate: Path, model: str, adapter: str | None) -> None:
    """Refuses to replace another model's gate, when only its folder was named."""
    with kind.reading(gate, gate) as (description, _, _):
        owner = description["model"]["name"], description["training"]["adapter"]
    if owner != (model, adapter):
        raise KvsiftError(
            f"{gate} is a gate for {' with '.join(filter(None, owner))}. Choose another --output, "
            "or name this file to replace it."
        )


def show_gate(
    gate: Annotated[str, Argument(metavar="GATE", help="A file, a folder or a name on the Hub.")],
    as_json: Annotated[bool, Option("--json", help="Print the description as JSON.")] = False,
) -> None:
    """Print what a gate was trained on, and how well it does."""
    from kvsift.gate import file
    from kvsift.probe import eviction_gate

    if eviction_gate.EVICTION_GATE.holds(path := file.located(gate)):
        description, summary = eviction_gate.load(path).description, _hunch_summary
    else:
        description, summary = file.load(gate).description, _partrep_summary
    write((json.dumps(description) if as_json else "\n".join(summary(description))) + "\n")


def _comparisons(gate: dict[str, Any]) -> list[str]:
    return [
        f"Against {rival['name']} on the same tokens: {rival['recall']:.3f} to "
        f"{rival['rival_recall']:.3f}, {'better' if rival['beaten'] else 'not shown to be better'}"
        for rival in gate.get("comparison", {}).get("rivals", ())
    ]


def _hunch_summary(gate: dict[str, Any]) -> list[str]:
    figures, data = gate["figures"], gate["data"]
    return [
        f"Gate of hunch for {gate['model']['name']}",
        f"Trained on {data['tokens']['train']:,} tokens of {', '.join(data['sources'])}",
        f"Recall of recital's top eighth, on {data['tokens']['test']:,} held-out tokens:",
        f"  gate              {figures['recall']:.3f}",
        f"  each head's mean  {figures['heads_alone']:.3f}",
        f"  chance            {figures['chance']:.3f}",
        *_comparisons(gate),
    ]


def _partrep_summary(gate: dict[str, Any]) -> list[str]:
    from kvsift.gate.file import GateNetwork

    figures, data = gate["figures"], gate["data"]
    interval = figures["recall_interval"]
    flops = GateNetwork(gate["model"]["width"], gate["kind"], gate["keys"]).flops(1)
    return [
        f"Gate for {gate['model']['name']}: {gate['kind']}, {gate['keys']} keys, "
        f"layer {gate['layer']} of {gate['model']['layers']}, {flops:,} FLOPs a token",
        f"Trained on {data['tokens']['train']:,} tokens of {', '.join(data['sources'])}",
        f"Recall of the true top {gate['tau'] * 100:g}%, on {data['tokens']['test']:,} tokens "
        f"of {data['documents']['test']:,} held-out documents:",
        f"  gate             {figures['recall']:.3f}"
        + (f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""),
        f"  frequency table  {figures['frequency_table']:.3f}",
        f"  chance           {figures['chance']:.3f}",
        *_comparisons(gate),
        "Layer      Tokens  Best epoch  Validation recall",
        *(
            f"{fit['layer']:5}  {fit['tokens']:10,}  {fit['best_epoch']:10}  "
            f"{fit['validation_recall']:17.3f}"
            for fit in figures["fits"]
        ),
    ]
