import base64
import json
from pathlib import Path

import pytest

from kvsift import KvsiftError, Reader
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from support.models import tiny, tokens


def test_a_tokenizer_that_is_only_tekken_json(tmp_path):
    vocabulary = [
        {"rank": at, "token_bytes": base64.b64encode(bytes([at])).decode(), "token_str": None}
        for at in range(256)
    ]
    config = {"pattern": r"\w+|\W", "num_vocab_tokens": 256, "version": "v3"}
    config |= {"default_vocab_size": 296, "default_num_special_tokens": 40}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    tiny("mistral", vocab_size=296).save_pretrained(tmp_path)
    checkpoint = TransformersCheckpoint.open(str(tmp_path), device="cpu")
    prompt = checkpoint.prompts.tokenizer.decode(checkpoint.prompts.question("Tide.", "When?"))
    assert prompt.endswith("[INST]Tide.\n\nWhen?[/INST]")
    reader = Reader(checkpoint.load_module(), checkpoint.prompts.tokenizer, budget=32)
    assert reader.ask("High tide. " * 9, "When?", max_new_tokens=2).prompt_tokens > 99


def test_int16_is_within_a_hundredth_of_float32_and_is_only_for_it(quantisable_model):
    name = str(quantisable_model)
    exact, found = (
        TransformersCheckpoint.open(name, device="cpu", quantize=own)
        .load_module()(tokens(37))
        .logits
        for own in (None, "int16")
    )
    assert 0 < (found - exact).norm() / exact.norm() < 0.01
    with pytest.raises(KvsiftError, match="float32"):
        TransformersCheckpoint.open(name, device="cpu", dtype="bfloat16", quantize="int16")


@pytest.mark.parametrize(
    ("model", "flag", "message"),
    [
        ("model.gguf", "--device=cpu", "needs the 'llama-cpp' extra"),
        ("owner/repo:Q4_K_M", "--device=cpu", "pip install llama-cpp-python==0.3.38"),
        ("./Model-GGUF", "--device=cpu", "For a GGUF model, name one of its files"),
        (".", "--gpu-layers=3", "--gpu-layers is only for a GGUF model"),
        (".", "--no-flash-attention", "--flash-attention is only for a GGUF model"),
    ],
)
def test_a_gguf_model_and_its_flags_are_told_from_others(
    command, monkeypatch, model, flag, message
):
    monkeypatch.setattr("kvsift.integrations.loading.installed", lambda _: False)
    Path("Model-GGUF").mkdir()
    status, _, error = command("plan", "--tokens=9", "--model", model, flag)
    assert (status, message in error) == (1, True), error
