"""Runs `kvsift ask` on the 3B model in fresh processes, for its speed and its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from transformers import AutoTokenizer

from benchmarks.baseline import environment_of
from benchmarks.gguf.files import LARGE, gguf_of
from benchmarks.gguf.speed import BUDGET, CHUNK, QUESTION, Figures
from benchmarks.in_process import prose

RELEASE = "ca1c415"


def _ask(
    name: str, tokens: int, *options: str, environment: Mapping[str, str] = os.environ
) -> Figures:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as text:
        text.write(prose(AutoTokenizer.from_pretrained(LARGE), tokens))
        text.flush()
        command = [sys.executable, "-m", "kvsift", "ask", text.name, QUESTION, "--no-thinking"]
        command += ["--json", f"--budget={BUDGET}", *options]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        assert process.stdout is not None
        answer, (_, _, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
    figures = {field: answer[field] for field in ("tokens_per_s", "read_tokens", "new_tokens")}
    figures["peak_mib"] = usage.ru_maxrss / 1024
    return {f"{name}_{field}": value for field, value in figures.items()}


def against_the_release(is_reversed: bool) -> Figures:
    figures: Figures = {}
    with environment_of(RELEASE) as released:
        runs = [
            ("released", [f"--model={LARGE}"], released),
            ("ours", [f"--model={gguf_of(LARGE)}"], dict(os.environ)),
            ("compiled", [f"--model={LARGE}", "--compile"], released),
        ]
        for name, options, environment in runs[:: -1 if is_reversed else 1]:
            figures |= _ask(name, 200, "--max-new-tokens=49", *options, environment=environment)
    return figures


def peak_in_chunks() -> Figures:
    options = f"--model={gguf_of(LARGE)}", f"--chunk={CHUNK}", "--max-new-tokens=32"
    return _ask("short", 2000, *options) | _ask("long", 20_000, *options)
