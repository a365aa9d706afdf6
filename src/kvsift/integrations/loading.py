"""Opens a model of either kind: a transformers model, or a GGUF file for llama.cpp."""

import copy
import os
from typing import Any

import torch
import transformers

from kvsift.engine.checkpoint import Checkpoint
from kvsift.engine.model import Model
from kvsift.errors import KvsiftError, installed, require_count
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.io import hub
from kvsift.llama_cpp import VERSION
from kvsift.llama_cpp.files import names_a_gguf
from kvsift.text.prompts import Prompts

_ONLY_FOR_GGUF = ("gpu_layers", "flash_attention")


def open_checkpoint(name: str, *, threads: int | None = None, **options: Any) -> Checkpoint:
    """Checks a model and its options. `options` are those of either kind's `open`."""
    if threads is not None:
        require_count("threads", threads, 1)
        torch.set_num_threads(min(threads, os.cpu_count() or threads))
    if names_a_gguf(name):
        return _open_gguf(name, threads=threads, **options)
    for option in _ONLY_FOR_GGUF:
        if options.pop(option, None) is not None:
            raise KvsiftError(f"--{option.replace('_', '-')} is only for a GGUF model.")
    try:
        return TransformersCheckpoint.open(name, **options)
    except KvsiftError as error:
        if "gguf" not in os.path.basename(name).lower():
            raise
        advice = "one of its files" if os.path.isdir(name) else f"its type, as in {name}:Q4_K_M"
        raise KvsiftError(f"{error} For a GGUF model, name {advice}.") from error


def load_gguf(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
    flash_attention: bool | None = None,
    dtype: str = "auto",
) -> tuple[Any, Any]:
    """Loads a GGUF file, or `owner/repo:Q4_K_M` from the Hub. Returns (model, tokenizer).

        reader = kvsift.Reader(*kvsift.load_gguf("model.gguf"), budget=512)

    By default it uses every physical core, puts as many layers on a GPU as fit, and uses flash
    attention wherever that is the faster. `dtype` is the KV cache's: float16 or float32.
    """
    checkpoint = _open_gguf(
        os.fspath(model),
        revision=revision,
        threads=threads,
        gpu_layers=gpu_layers,
        flash_attention=flash_attention,
        dtype=dtype,
    )
    return checkpoint.load(), checkpoint.prompts.tokenizer


def handle_of(model: Any, prompts: Prompts) -> Model:
    """Returns the handle of a transformers model, or of what `load_gguf` returned."""
    if not isinstance(model, Model):
        return TransformersModel(model, prompts)
    handle = copy.copy(model)
    handle.prompts = prompts
    return handle


def _open_gguf(name: str, **options: Any) -> Checkpoint:
    if not installed("llama_cpp"):
        raise KvsiftError(
            f"A GGUF model, such as {name!r}, needs the 'llama-cpp' extra. Install it with: "
            f"pip install llama-cpp-python=={VERSION}"
        )
    from kvsift.llama_cpp.checkpoint import GgufCheckpoint

    return GgufCheckpoint.open(name, **options)


def quieten(progress_bars: bool) -> None:
    """Keeps the Hub's logs off standard error, except for retries and warnings on weights."""
    hub.log_only_waits()
    if not progress_bars:
        transformers.logging.disable_progress_bar()
