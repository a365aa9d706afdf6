"""Cuts inside another engine's cache: batched, in bounded memory, and the same as one by one."""

import pytest
import torch

from benchmarks.vllm_cut import LLAMA_3_8B, Requests, late_cut_operators, peak_bytes
from kvsift import KvsiftError
from kvsift.eviction.in_place import CacheShape
from kvsift.eviction.scorers import BUILT_IN
from kvsift.vllm.cuts import WINDOW_TOKENS, CutMemory
from kvsift.vllm.settings import Settings

TINY = CacheShape(layers=2, heads=3, group=2, dim=8, dtype=torch.float32)
AMPLE = 2**30
REFUSED = ("auto", "kvzip", "recital", "hunch")
ALLOWED = ["auto", *(f"even:{name}" for name in BUILT_IN if name not in REFUSED)]
ALLOWED += ["graphkv:snapkv", "graphkv(similarity=qk):even:linger", "graphkv(similarity=kv):tova"]


def negative_in_the_last_layer(layer):
    return layer.keys.norm(dim=-1) * (1 - 2 * layer.index)


def kept_tokens(policy, budget, prompts, workspace=AMPLE, hold=False):
    """Prefills 40 tokens and decodes 16. Returns [layers, heads, tokens, dim] for each prompt."""
    settings, cpu = Settings.checked(policy, budget, hold), torch.device("cpu")
    batch = Requests(settings, prompts, TINY, CutMemory(workspace, 32 * len(prompts)), cpu)
    heads, layers, queries = torch.arange(TINY.heads)[:, None], range(TINY.layers), []
    for row, prompt in enumerate(prompts):
        generator = torch.Generator().manual_seed(prompt)
        slots = batch.cache.slots(torch.tensor(row), torch.arange(prompt + 16))
        for layer in layers:
            kv = torch.randn(2, TINY.heads, prompt + 16, TINY.dim, generator=generator)
            batch.cache.write(layer, slots, heads, *kv)
        sizes = TINY.layers, 56, TINY.heads * TINY.group, TINY.dim
        queries.append(3 * torch.randn(sizes, generator=generator))
    for start, stop in (0, 20), (20, 40), *((n, n + 1) for n in range(40, 56)):
        step = torch.cat([of_prompt[:, start:stop] for of_prompt in queries], dim=1)
        batch.step([prompt + stop - 40 for prompt in prompts], step)
    results = []
    for row, (prompt, sequence) in enumerate(zip(prompts, batch.sequences, strict=True)):
        assert sequence.last.evicted
        slots = batch.cache.slots(torch.tensor(row), torch.arange(prompt + 16))
        held = [torch.cat(batch.cache.read(layer, slots, heads), dim=-1) for layer in layers]
        results.append(torch.stack(held).tolist())  # The freed slots may be shared, so they count.
    return results


@pytest.mark.parametrize(
    ("policy", "budget", "hold"),
    [("auto", 40, False), ("auto", 0.3, False), ("even:trail", 40, True), ("tova", 40, False)],
)
def test_each_request_keeps_what_it_keeps_alone(policy, budget, hold):
    prompts = [150, 137, 230, 121, 199]
    alone = [kept_tokens(policy, budget, [prompt], hold=hold)[0] for prompt in prompts]
    assert kept_tokens(policy, budget, prompts, hold=hold) == alone
    two_rows = 2 * TINY.heads * TINY.scoring_bytes(230, 32)
    assert kept_tokens(policy, budget, prompts, two_rows, hold) == alone


@pytest.mark.parametrize("policy", ALLOWED)
def test_a_small_workspace_changes_no_kept_token(policy):
    assert kept_tokens(policy, 40, [150], workspace=1) == kept_tokens(policy, 40, [150])


def test_a_bad_score_is_reported():
    with pytest.raises(KvsiftError, match="negative or non-finite score in layer 1"):
        kept_tokens(f"{__name__}:negative_in_the_last_layer", 40, [150])


def test_sixteen_requests_take_under_three_times_the_operators_of_one():
    one, sixteen = (late_cut_operators(n, LLAMA_3_8B._replace(layers=2)) for n in (1, 16))
    assert 0 < sixteen[0] <= 3 * one[0]
    assert 0 < sixteen[1] == one[1]


@pytest.mark.parametrize(
    ("policy", "budget", "length"),
    [
        *((policy, 64, 2**17) for policy in ALLOWED),
        ("graphkv(similarity=qk):tova", 64, 2**17),
        ("graphkv(sources=64,similarity=kv):even:cake(window=256)", 256, 2**15),
        ("even:cake(window=256)", 0.95, 2**17),
        ("tova", 0.95, 2**17),
        ("auto", 1024, 2**13),
        ("h2o", 1024, 2**13),
    ],
)
def test_a_long_prompt_is_cut_within_what_was_reserved(policy, budget, length):
    new = length // 2 if length == 2**13 else 256
    peak, reserved = peak_bytes(
        policy, budget, [length], length, LLAMA_3_8B._replace(layers=1), new
    )
    assert reserved / 16 < peak <= reserved < 3 * 2**30


@pytest.mark.parametrize(
    ("policy", "budget", "length", "window"),
    [("auto", 1024, 4096, 32), ("auto", 32, 96, 32), ("even:cake(window=256)", 256, 512, 256)],
)
def test_many_prompts_are_cut_within_what_was_reserved(policy, budget, length, window):
    prompts = [length - index % 16 for index in range(WINDOW_TOKENS // window)]
    peak, reserved = peak_bytes(
        policy, budget, prompts, 4096, LLAMA_3_8B._replace(layers=1), window
    )
    assert 0 < peak <= reserved == 1.25 * 2**30


def test_the_peak_does_not_grow_with_the_layers():
    one, four = (
        peak_bytes("auto", 0.4, [2**13], 2**13, LLAMA_3_8B._replace(layers=n))[0] for n in (1, 4)
    )
    assert four < 1.001 * one
