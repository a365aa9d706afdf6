"""The manual's recipe, against a real llama.cpp server."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvsift import Reader
from support.gguf_file import write_gguf
from support.serving import launched

RECIPE = Path(__file__).parents[2] / "examples" / "llama_cpp.sh"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = 'The boiler burns "wood" pellets. The spare key is kept under the blue pot, by the café.'
QUESTION = "Where is the spare key kept?"


@pytest.mark.download
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_llama_cpp_reads_the_repetition_and_answers_as_kvsift_does(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    tokenizer, text = AutoTokenizer.from_pretrained(SMALL), tmp_path / "notes.txt"
    write_gguf(weights := tmp_path / "model.gguf", model, tokenizer)
    text.write_text(TEXT, "utf-8")
    command = "llama-server", "--model", weights, "--host", "127.0.0.1", "--port", 0, "--threads", 1
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with launched(tmp_path, command, re.compile(r"is listening on (http://\S+)")) as (url, *_):
        printed = subprocess.check_output(
            [RECIPE, text, QUESTION, SMALL, url], env=os.environ | path
        )
    weights.unlink()
    reply = json.loads(printed)
    own = Reader(model, tokenizer, repeat="partrep").ask(TEXT, QUESTION, max_new_tokens=32)
    assert reply["usage"]["prompt_tokens"] == own.read_tokens > own.prompt_tokens
    assert reply["choices"][0]["message"]["content"] == own.text
    assert "blue pot" in own.text
