"""Tries a file in another process first, since llama.cpp aborts on some damaged ones.

The trial reads the header, builds the vocabulary and runs two tokens. It only maps the
weights, which the real load then finds in the page cache.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.llama_cpp.library import api, load_model, logged_error

_REFUSED = 3
_SAMPLE = "Text, 1 \n\N{SNOWMAN}\U0010fffd".encode()  # The last two need tokens for bytes.


def require_loadable(path: Path, name: str) -> None:
    # Otherwise ggml starts a debugger to print its stack.
    environment = os.environ | {"GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    trial = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    if trial.returncode == _REFUSED:
        reason = trial.stdout.strip()
    elif trial.returncode:
        last_line = (trial.stderr.strip().splitlines() or ["it crashed"])[-1]
        reason = last_line.rpartition(".cpp:")[2].lstrip("0123456789: ")
    else:
        return
    advice = "The file may be damaged, or newer than this llama.cpp."
    if path.name.startswith("sha256-"):
        advice = "Ollama writes some models in a form of its own. Use a GGUF file from the Hub."
    raise KvsiftError(f"llama.cpp cannot load {name!r}: {reason}. {advice}")


def _refusal(path: bytes) -> str | None:
    model = load_model(path, use_extra_bufts=False, n_gpu_layers=0)
    if model is None:
        return logged_error()
    params = api.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = 32
    if (context := api.llama_init_from_model(model, params)) is None:
        return logged_error()
    is_unusual = api.llama_model_has_encoder(model) or api.llama_model_is_diffusion(model)
    if is_unusual or not api.llama_get_memory(context):
        return "it is not a causal language model"
    vocabulary = api.llama_model_get_vocab(model)
    if api.llama_vocab_type(vocabulary) == api.LLAMA_VOCAB_TYPE_NONE:
        return "it has no tokenizer"
    api.llama_tokenize(vocabulary, _SAMPLE, len(_SAMPLE), None, 0, True, True)
    tokens = (ctypes.c_int32 * 2)()
    api.llama_decode(context, api.llama_batch_get_one(tokens, len(tokens)))
    return None


if __name__ == "__main__" and (refusal := _refusal(os.fsencode(sys.argv[1]))):
    print(refusal.encode("ascii", "backslashreplace").decode())
    sys.exit(_REFUSED)
