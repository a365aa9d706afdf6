"""Makes the GGUF files that the demo, the tests and the benchmarks use.

They are converted from the original models by llama.cpp's own tools, so that they match its build.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.records import ROOT
from kvsift.llama_cpp.library import api, logged_error

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
_TYPES = {SMALL: "Q8_0", LARGE: "Q4_K_M"}


def gguf_of(model: str) -> Path:
    kind = _TYPES[model]
    path = ROOT / "build" / "gguf" / f"{model.partition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    print(f"Converting {model} to {kind}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = snapshot_download(
        model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"], ignore_patterns="*/*"
    )
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    converted = path.with_suffix(".converted")
    # The converter itself writes Q8_0. Other types are quantised from 16 bits.
    first_kind = "q8_0" if kind == "Q8_0" else "f16"
    command: list[str | Path] = [
        sys.executable,
        converter,
        folder,
        f"--outtype={first_kind}",
        f"--outfile={converted}",
    ]
    if (conversion := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(conversion.stderr[-3000:])
    return (converted if kind == "Q8_0" else _quantised(converted, kind)).replace(path)


def _quantised(source: Path, kind: str) -> Path:
    target, params = source.with_suffix(".quantised"), api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        sys.exit(logged_error())
    source.unlink()
    return target


if __name__ == "__main__":
    print(gguf_of(SMALL))
