"""The whole engine on a GPU, against the oracle and the CPU."""

from unittest import mock

import pytest
import torch

import kvsift
from kvsift.attention.backend import TORCH
from kvsift.attention.checked import backend_for
from kvsift.paged.graphs import CapturedStep
from support.models import FAMILIES, assert_equal, generate, tiny, tokens
from support.oracle import every_cut, masked_logits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("error:Attending with torch"),
]
TEXT = " ".join(map(str, range(120)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("setting", [{}, {"policy": "h2o", "chunk": 70, "hold": True}])
def test_every_family_equals_the_oracle(family, setting):
    model = tiny(family).cuda()
    with kvsift.sift(model, budget=64, **setting) as cache, every_cut() as cuts:
        sequence, logits = generate(model, tokens(250).cuda(), cache, new=40)
    oracle = masked_logits(tiny(family), sequence[:, :-1].cpu(), cuts)
    assert_equal(logits.cpu(), oracle[:, 249:])
    if torch.cuda.get_device_capability() >= (8, 0):
        backend = backend_for(model.device)
        assert backend is not TORCH
        assert not backend.failed
        assert any(method == "decode" for method, _ in backend._passed)


def test_a_replay_and_a_packed_batch_answer_as_on_the_cpu(model, tokenizer):
    def token_ids(device):
        reader = kvsift.Reader(model.to(device), tokenizer, budget=64)
        many = reader.ask_many([(TEXT[:n], "Why?") for n in (5, 90, 300)], max_new_tokens=9)
        answers = [*many, reader.read(TEXT).ask("Why?", max_new_tokens=9)]
        return [answer.token_ids for answer in answers]

    assert token_ids("cuda") == token_ids("cpu")


def test_a_full_device_is_a_clear_error_and_loses_nothing(model):
    model = model.cuda()
    with kvsift.sift(model, budget=64) as cache:
        history = generate(model, tokens(250).cuda(), cache)[0]
        expected = generate(model, history, cache.fork())[1]
        hook = model.model.layers[1].register_forward_hook(lambda *c: c[2].new_empty(2**40))
        with pytest.raises(kvsift.KvsiftError, match="Out of memory"):
            generate(model, history, cache)
        hook.remove()
        assert_equal(generate(model, history, cache)[1], expected)


@pytest.mark.filterwarnings("error:.*(uncompiled|without CUDA graphs)")
def test_compiled_layers_in_a_graph_give_the_eager_logits(model):
    model, results = model.cuda(), []
    for fast in (False, True):
        spy = mock.patch.object(
            CapturedStep, "__call__", autospec=True, side_effect=CapturedStep.__call__
        )
        with spy as replay, kvsift.sift(model, budget=40, compile=fast, cuda_graphs=fast) as cache:
            results.append(generate(model, tokens(64).cuda(), cache, new=100)[1])
        assert replay.called == fast
    assert_equal(*results)
