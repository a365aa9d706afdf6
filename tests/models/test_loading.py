import base64
import json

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
