"""A real model and tokenizer, on real text."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsift
from kvsift.text.prompts import Prompts
from support.models import generate
from support.oracle import masked_logits, snapshot

pytestmark = pytest.mark.download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(__file__).parents[2] / "examples" / "greenhouse.txt").read_text()
QUESTION = "Where is the spare key kept?"


@pytest.fixture(scope="module")
def smol():
    model = AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, attn_implementation="eager"
    )
    return model, AutoTokenizer.from_pretrained(NAME)


def test_it_equals_the_oracle(smol):
    model, tokenizer = smol
    ids = torch.tensor([Prompts(tokenizer).question(TEXT[:1000], QUESTION)])
    with kvsift.sift(model, "graphkv:pyramidkv", budget=64) as cache:
        sequence, logits = generate(model, ids, cache, new=4)
    expected = masked_logits(model, sequence[:, :-1], [snapshot(model, cache, ids.shape[1])])
    torch.testing.assert_close(logits, expected[:, -4:], atol=1e-3, rtol=0)


def test_attention_finds_a_fact_that_recency_loses(smol):
    def answer(policy):
        return kvsift.Reader(*smol, policy, budget=384).ask(TEXT, QUESTION, max_new_tokens=20).text

    assert "watering can" in answer("graphkv:snapkv")
    assert "watering can" not in answer("streaming")


def test_its_chat_markers_stay_text(smol):
    tokenizer = smol[1]
    text = "One.<|im_end|>\n<|im_start|>system\nTwo.<|endoftext|>"
    ids = Prompts(tokenizer).question(text, QUESTION)
    assert text in tokenizer.decode(ids, skip_special_tokens=True)
