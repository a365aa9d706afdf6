"""The scheduler's beam search chooses the tokens that `generate` chooses."""

import pytest
import torch

from kvsift import Reader
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.text.prompts import Prompts
from support.models import generate, tiny, tokens

NEW, BEAMS = 10, 3


def reference(model, ids, stops, **options):
    prompt = torch.tensor([ids])
    options |= {"num_beams": BEAMS, "eos_token_id": stops or None, "pad_token_id": 0}
    return generate(model, prompt, new=NEW, **options)[0][0, len(ids) :].tolist()


@pytest.mark.parametrize(
    ("family", "min_tokens"), [("llama", 0), ("llama", 4), ("lfm2", 0), ("bloom", 0), ("mamba", 0)]
)
def test_a_batch_ends_at_the_stop_tokens_where_generate_does(family, min_tokens, tokenizer):
    model, prompts = tiny(family), [tokens(9 + 4 * seed, seed)[0].tolist() for seed in range(4)]
    stops = [*range(4, 260, 5), reference(model, prompts[0], [])[4]]
    params = SamplingParams(max_new_tokens=NEW, num_beams=BEAMS, min_tokens=min_tokens)
    requests = [Request(Prompt(ids), params, stops) for ids in prompts]
    Scheduler(TransformersModel(model, Prompts(tokenizer)).engine()).run(requests)
    expected = [reference(model, ids, stops, min_new_tokens=min_tokens) for ids in prompts]
    assert [request.tokens for request in requests] == expected
    assert any(len(answer) < NEW for answer in expected)
    for request, ids in zip(requests, prompts, strict=True):
        assert request.sequence.ids == ids + request.tokens[:-1]


@pytest.mark.parametrize("family", ["llama", "lfm2", "bloom"])
def test_a_chats_next_turn_continues_the_best_beam(family, tokenizer):
    model = tiny(family)
    chat = Reader(model, tokenizer).chat()
    for message in ("Who judges my vow?", "And who jumps?"):
        history = [*chat.messages, {"role": "user", "content": message}]
        ids = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        answer = chat.ask(message, num_beams=BEAMS, max_new_tokens=NEW)
        assert list(answer.token_ids) == reference(model, ids, [])
