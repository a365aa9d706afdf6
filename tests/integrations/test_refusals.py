"""What cannot work is refused by name, and failures leave the model and the cache as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvsift
from kvsift import KvsiftError
from kvsift.models.support import Context
from support.models import assert_equal, config_of, generate, padded, tiny, tokens, using
from support.watch import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:Nothing was evicted")


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "bypasses"),
        ("mpt", {}, "bypasses"),
        ("gpt_neo", {}, "bypasses"),
        ("mamba", {}, "recurrent"),
        ("deepseek_v32", {}, "indexed_attention|sparse_attention"),
    ],
)
def test_architectures_are_refused_without_their_weights(family, changes, reason):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **changes))
    with pytest.raises(KvsiftError, match=f"{family} models.*({reason})"), kvsift.sift(model):
        pass


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3_text", {"use_bidirectional_attention": True}), ("diffllama", {}), ("doge", {})],
)
def test_a_trial_run_catches_what_the_configuration_hides(family, changes):
    model = tiny(family, **changes)
    with pytest.raises(KvsiftError, match=f"{family} models"), kvsift.sift(model):
        pass


def test_a_model_without_a_head_or_with_dropout_on():
    with pytest.raises(KvsiftError, match="AutoModelForCausalLM"), kvsift.sift(tiny("llama").model):
        pass
    with pytest.raises(KvsiftError, match=r"model\.eval"), kvsift.sift(tiny("gpt2").train()):
        pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, c: generate(m, tokens(20), c, prompt_lookup_num_tokens=3), "Assisted"),
        (lambda m, c: generate(m, tokens(20), c, assistant_model=tiny("llama")), "Assisted"),
        (lambda m, c: generate(m, tokens(20), c, output_attentions=True), "output_attentions"),
        (lambda m, c: generate(m, {"inputs_embeds": torch.ones(1, 5, 64)}, c), "inputs_embeds"),
        (lambda m, c: generate(m, tokens(1025), c), "1,025 tokens.*context of 1,024"),
        (lambda m, c: generate(m, padded([tokens(5), tokens(0)]), c), "no tokens"),
        (lambda m, c: m(tokens(5), labels=tokens(5), **using(c)), "labels"),
        (lambda m, c: m(tokens(5), token_type_ids=tokens(5), **using(c)), "token_type_ids"),
        (lambda m, c: m(tokens(5), position_ids=tokens(5), **using(c)), "position_ids"),
        (lambda m, c: m(tokens(5), torch.zeros(1, 1, 5, 5), **using(c)), "attention_mask"),
    ],
)
def test_calls_are_refused_before_any_work(model, call, message):
    with kvsift.sift(model) as cache:
        model.model.layers[0].register_forward_hook(lambda *_: pytest.fail("the model ran"))
        with pytest.raises(KvsiftError, match=message):
            call(model, cache)


def test_the_context_counts_rope_scaling():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert Context.of(config_of("llama", rope_parameters=rope)).length == 4096


def test_a_cache_outside_its_block_or_on_another_model(model):
    other = tiny("llama")
    with (
        kvsift.sift(model) as cache,
        kvsift.sift(other),
        pytest.raises(KvsiftError, match="another model"),
    ):
        generate(other, tokens(5), cache)
    with pytest.raises(KvsiftError, match="inside a sift block"):
        generate(model, tokens(5), cache)


def test_a_call_without_the_cache_is_stock_and_the_block_says_so(model):
    def forget_the_cache():
        with kvsift.sift(model, "knorm", budget=4):
            return generate(model, tokens(40))[1]

    with pytest.warns(UserWarning, match="Nothing was evicted"):
        assert torch.equal(forget_the_cache(), generate(model, tokens(40))[1])


def fail_once(model, error, after_calls):
    calls = []

    def hook(*_):
        calls.append(1)
        if len(calls) > after_calls:
            handle.remove()
            raise error

    handle = model.model.layers[1].register_forward_hook(hook)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("after_calls", [0, 1, 3], ids=["trial run", "prompt", "decoding"])
def test_an_interruption_leaves_the_model_as_it_was(model, error, after_calls):
    expected, before = generate(model, tokens(40))[1], fingerprint(model)
    fail_once(model, error(), after_calls)
    with pytest.raises((error, KvsiftError)), kvsift.sift(model, "knorm", budget=8) as cache:
        generate(model, tokens(40), cache)
    assert fingerprint(model) == before
    assert torch.equal(generate(model, tokens(40))[1], expected)


@pytest.mark.parametrize("new", [1, 9], ids=["step", "prompt"])
def test_running_out_of_memory_is_clear_and_loses_nothing(model, new):
    with kvsift.sift(model, "cake(window=4)", budget=8) as cache:
        model(tokens(40), **using(cache))
        expected = model(tokens(new), **using(cache.fork())).logits
        greedy = model.model.layers[1].register_forward_hook(
            lambda *_: torch.empty(2**60, dtype=torch.int8)
        )
        with pytest.raises(KvsiftError, match="Out of memory") as caught:
            model(tokens(new, 5), **using(cache))
        assert isinstance(caught.value, torch.OutOfMemoryError)
        greedy.remove()
        assert_equal(model(tokens(new), **using(cache)).logits, expected)


def run_alone(model, budget):
    if budget is None:
        return generate(model, tokens(40), new=12)[1]
    with kvsift.sift(model, "knorm", budget=budget) as cache:
        return generate(model, tokens(40), cache, new=12)[1]


def test_nested_blocks_each_equal_their_solo_run(model):
    expected, before = [run_alone(model, budget) for budget in (8, 20)], fingerprint(model)
    with kvsift.sift(model, "knorm", budget=8) as outer:
        assert_equal(run_alone(model, 20), expected[1])
        assert_equal(generate(model, tokens(40), outer, new=12)[1], expected[0])
    assert fingerprint(model) == before


def test_threads_each_equal_their_solo_run(model):
    budgets = [8, 20, None, 8, None, 20]
    expected, before = [run_alone(model, budget) for budget in budgets], fingerprint(model)
    with kvsift.sift(model), ThreadPoolExecutor(3) as pool:
        assert_equal(list(pool.map(lambda budget: run_alone(model, budget), budgets)), expected)
    with ThreadPoolExecutor(3) as pool:
        assert_equal(
            list(pool.map(lambda budget: run_alone(model, budget), [8, 20] * 3)), expected[:2] * 3
        )
    assert fingerprint(model) == before


def test_a_stock_call_overtaken_by_a_block_in_another_thread_fails_clearly(model):
    entered, inside, finished = (threading.Event() for _ in range(3))

    def meet(*_):
        if threading.current_thread() is threading.main_thread():
            inside.set()
            finished.wait(30)
        else:
            entered.set()
            inside.wait(30)

    model.model.layers[0].register_forward_hook(meet)
    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(model, tokens(5))
        stock.add_done_callback(lambda _: finished.set())
        entered.wait(30)
        run_alone(model, 8)
    with pytest.raises(KvsiftError, match="Another thread"):
        stock.result()
