"""vLLM's real scheduler, block pool and model runner, on a tiny model."""

from itertools import count

import pytest
import torch
from prometheus_client import REGISTRY
from vllm import LLM, SamplingParams

import kvsift
import kvsift.vllm
from benchmarks.operators import counting_operators
from kvsift.vllm.internals.refusals import require_supported
from kvsift.vllm.internals.worker import RunnerHooks
from support import in_vllm
from support.in_vllm import ON_A_CPU
from support.models import generate, tiny, tokens
from support.oracle import every_cut

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 2
BUDGET, NEW = 48, 22
_seeds = count()


def by_size(layer):
    return layer.values.norm(dim=-1)


def prompt_of(length):
    return tokens(length, seed=next(_seeds))[0].tolist()


def params(new=NEW, **options):
    extra = {f"kvsift_{n}": options.pop(n) for n in ("policy", "budget") if n in options}
    return SamplingParams(
        max_tokens=new, logprobs=0, extra_args=extra, **{"temperature": 0} | options
    )


def answers(llm, prompts, sampling):
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def assert_exact(output, cuts, nth=0):
    choice = output.outputs[nth]
    logprobs = [
        found[token].logprob for token, found in zip(choice.token_ids, choice.logprobs, strict=True)
    ]
    in_vllm.assert_follows_the_oracle(
        tiny("llama"), output.prompt_token_ids, choice.token_ids, logprobs, cuts
    )


def our_cuts(prompt, policy="even:linger"):
    """Returns kvsift's own cuts. vLLM's are equal if the prompt less the budget is whole blocks."""
    with every_cut() as cuts, kvsift.sift(model := tiny("llama"), policy, budget=BUDGET) as cache:
        generate(model, torch.tensor([prompt]), cache, new=NEW)
    return cuts


def cuts_of(output, cuts):
    """Picks one request's cuts, from a batch whose requests' lengths do not overlap."""
    first = len(output.prompt_token_ids)
    return [cut for cut in cuts if first <= cut[0] < first + len(output.outputs[0].token_ids)]


@pytest.fixture(scope="module")
def start(saved_model):
    def started(plugin, **options):
        return LLM(str(saved_model), **ON_A_CPU | options | plugin)

    return started


@pytest.fixture(scope="module")
def llm(start):
    return start(kvsift.vllm.options(budget=BUDGET))


def test_each_policy_keeps_what_our_own_engine_keeps_in_one_batch(llm):
    policies = ["snapkv", "h2o", "knorm", "expected-attention", "even:pyramidkv", "even:trail"]
    policies += [
        "graphkv:snapkv",
        "graphkv(similarity=qk):tova",
        "graphkv(similarity=qq):even:linger",
    ]
    prompts = [prompt_of(160 + 16 * at) for at in range(len(policies))]
    outputs = answers(
        llm, prompts, [params(4 + 14 * ("linger" in name), policy=name) for name in policies]
    )
    for policy, prompt, output in zip(policies, prompts, outputs, strict=True):
        assert_exact(output, our_cuts(prompt, policy))


def test_requests_wait_while_the_buffer_of_queries_is_full(llm, monkeypatch):
    monkeypatch.setattr("kvsift.vllm.internals.scheduler.WINDOW_TOKENS", 1)
    cutter = core(llm).model_executor.driver_worker.worker._hooks.cutter
    answers(llm, [prompt_of(9)], params(1))  # This step tells the worker what has finished.
    monkeypatch.setattr(cutter, "_free_entries", cutter._free_entries[:32])
    prompts = [prompt_of(length) for length in (112, 128, 144)]
    for prompt, output in zip(prompts, answers(llm, prompts, params(18)), strict=True):
        assert_exact(output, our_cuts(prompt))
    assert len(cutter._free_entries) == 32


def test_the_default_frees_blocks_and_a_second_question_hits_the_prefix_cache(llm):
    document, pool = prompt_of(8 * BUDGET - 16), core(llm).scheduler.kv_cache_manager.block_pool
    names = "kvsift_evicted_tokens_total", "kvsift_freed_blocks_total"
    before, free, held = list(map(REGISTRY.get_sample_value, names)), pool.get_num_free_blocks(), []
    llm.llm_engine.add_request(
        "first", {"prompt_token_ids": (one := document + prompt_of(16))}, params()
    )
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
        held.append(free - pool.get_num_free_blocks())
    assert (max(held) >= 19, held[5], held[-2], held[-1]) == (True, 7, 5, 0)
    assert_exact(outputs[0], our_cuts(one))
    counted = [REGISTRY.get_sample_value(n) - was for n, was in zip(names, before, strict=True)]
    assert counted == [7 * BUDGET, 21]
    (second,) = answers(llm, [other := document + prompt_of(16)], params())
    assert second.num_cached_tokens == 6 * BUDGET
    assert_exact(second, our_cuts(other))


def test_a_cut_request_neither_spoils_nor_rewrites_an_uncut_ones_blocks(llm):
    prompt = prompt_of(208)
    for policy in ("snapkv", "full", "snapkv", "full"):
        (output,) = answers(llm, [prompt], params(3, policy=policy))
        assert_exact(output, [] if policy == "full" else our_cuts(prompt, policy))
    assert output.num_cached_tokens == 192


def test_lengths_that_fill_no_whole_block_and_a_fraction(llm):
    with in_vllm.every_cut() as cuts:
        each = [params(), params(), params(budget=0.3), params()]
        outputs = answers(llm, list(map(prompt_of, (9, 71, 203, 301))), each)
    for output in outputs:
        assert_exact(output, cuts_of(output, cuts))
    assert [(at, len(kept[0][0])) for at, kept in cuts_of(outputs[2], cuts)] == [
        (203, 123),
        (218, 90),
    ]


def test_several_samples_of_one_prompt(llm):
    prompt = prompt_of(176)
    (output,) = answers(llm, [prompt], params(5, policy="snapkv", n=3, temperature=1, seed=0))
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 3
    for nth in range(3):
        assert_exact(output, our_cuts(prompt, "snapkv"), nth)


@pytest.mark.parametrize("steps", [1, 6, 20])
def test_preemption_in_the_prompt_between_the_cuts_and_after_them(llm, steps):
    engine, prompt = llm.llm_engine, prompt_of(192)
    engine.add_request(f"preempted {steps}", {"prompt_token_ids": prompt}, params())
    for _ in range(steps):
        engine.step()
    scheduler = core(llm).scheduler
    scheduler._preempt_request(scheduler.running.pop(), 0.0)  # Its published blocks stay cached.
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert_exact(outputs[0], our_cuts(prompt))


def test_a_decode_step_reads_the_same_buffers_and_runs_no_python_that_a_graph_would_skip(
    llm, monkeypatch
):
    worker = core(llm).model_executor.driver_worker.worker
    impl, seen = worker._hooks.layers[0].impl, set()

    def noting(layer, query, key, value, kv_cache, step, real=impl.forward, **options):
        if step.max_query_len == 1:
            addresses = step.seq_lens.data_ptr(), step.block_table_tensor.data_ptr()
            seen.add((*addresses, worker._hooks._observes_each_layer))
        return real(layer, query, key, value, kv_cache, step, **options)

    monkeypatch.setattr(impl, "forward", noting)
    answers(llm, [prompt_of(20), prompt_of(150)], params(18))
    assert [in_python for *_, in_python in seen] == [False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "test_engine:by_size"}, "Unknown policy"),
        ({"policy": "pyramidkv"}, "Use even:pyramidkv"),
        ({"policy": "kvzip"}, "needs a replay"),
        ({"policy": "snapkv(kernel=9999)"}, "at most 256"),
        ({"budget": "1GiB"}, "number of tokens"),
        ({"budget": "lots"}, "not a positive number"),
    ],
)
def test_a_bad_request_is_refused_before_the_engine_sees_it(llm, options, cause):
    with pytest.raises(Exception, match=cause):
        answers(llm, [prompt_of(9)], params(**options))


def test_repetition(llm, tokenizer):
    asked = [{"role": "user", "content": TEXT}]
    assert kvsift.vllm.repeated(llm, asked, "full") == (
        [asked[0] | {"content": f"{TEXT}\n\n{TEXT}"}],
        {},
    )
    messages, extra = kvsift.vllm.repeated(llm, asked)
    with in_vllm.every_cut() as cuts:
        (output,) = llm.chat(messages, SamplingParams(max_tokens=3, logprobs=0, extra_args=extra))
    assert_exact(output, cuts)
    ours = kvsift.Reader(tiny("llama"), tokenizer, repeat="auto").chat().ask(TEXT, max_new_tokens=1)
    assert len(output.prompt_token_ids) == ours.read_tokens
    assert 0 <= len(cuts[0][1][0][0]) - ours.kept_tokens < 16


def test_the_recipe_for_partrep(llm, tokenizer):
    model, repeat = tiny("llama"), "partrep(selector=surprisal)"
    messages = kvsift.rewrite(model, tokenizer, [{"role": "user", "content": TEXT}], repeat)
    (output,) = llm.chat(messages, params(6, policy="full"))
    ours = kvsift.Reader(model, tokenizer, repeat=repeat).chat().ask(TEXT, max_new_tokens=6)
    assert ours.repeated_tokens
    assert tuple(output.outputs[0].token_ids) == ours.token_ids


def test_sixteen_requests_of_different_lengths_share_a_late_cut(start):
    plugin = kvsift.vllm.options(budget=32)
    llm = start(plugin, max_num_seqs=16, max_num_batched_tokens=4096, kv_cache_memory_bytes=2**23)
    prompts = [prompt_of(81 + 17 * index) for index in range(16)]

    def run(batch):
        llm.reset_prefix_cache()
        with in_vllm.every_cut() as cuts, counting_operators(RunnerHooks, "after_step") as counts:
            return answers(llm, batch, params(17)), cuts, counts

    outputs, cuts, of_sixteen = run(prompts)
    _, alone, of_one = run([prompts[7]])
    assert cuts_of(outputs[7], cuts) == alone
    assert of_sixteen[14] == of_one[14] < of_one[15] <= of_sixteen[15] <= 3 * of_one[15]
    for output in outputs:
        assert_exact(output, cuts_of(output, cuts))


def test_holding_with_asynchronous_scheduling_a_scorer_of_ones_own_and_a_pool_that_preempts(start):
    plugin = kvsift.vllm.options("test_engine:by_size", budget=BUDGET, hold=True)
    llm = start(plugin, async_scheduling=True, max_model_len=288, num_gpu_blocks_override=20)
    assert type(core(llm).scheduler).__name__ == "_AsyncCutting"
    each = [params(180, policy="full"), params(50), params(165, policy="auto")]
    preempted, real = [], core(llm).scheduler._preempt_request
    core(llm).scheduler._preempt_request = lambda request, *a, **k: (
        preempted.append(request.num_output_tokens),
        real(request, *a, **k),
    )
    with in_vllm.every_cut() as cuts:
        outputs = answers(llm, list(map(prompt_of, (100, 60, 120))), each)
    assert max(preempted) > 20
    assert_exact(outputs[0], [])
    for output in outputs[1:]:
        mine = cuts_of(output, cuts)
        assert len(mine) > 2
        assert len(mine[-1][1][0][0]) < BUDGET + 16
        assert_exact(output, mine)


def test_tensor_parallelism(start):
    llm, prompt = start(kvsift.vllm.options(budget=BUDGET), tensor_parallel_size=2), prompt_of(192)
    try:
        assert_exact(answers(llm, [prompt], params())[0], our_cuts(prompt))
    finally:
        core(llm).shutdown()


def test_installed_but_not_asked_for_it_changes_nothing(start):
    assert_exact(answers(start({}), [prompt_of(200)], params(3, budget=BUDGET))[0], [])


@pytest.mark.parametrize(
    ("part", "name", "value", "cause"),
    [
        (None, "speculative_config", object(), "speculative decoding"),
        ("cache_config", "cache_dtype", "fp8", "KV cache in fp8"),
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline parallelism"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(llm, monkeypatch, part, name, value, cause):
    config = llm.llm_engine.vllm_config
    monkeypatch.setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(kvsift.KvsiftError, match=cause):
        require_supported(config)


@pytest.mark.parametrize(("family", "cause"), [("mistral", "sliding-window"), ("lfm2", "hybrid")])
def test_such_models_are_refused_at_start_up(tmp_path, tokenizer, family, cause):
    tiny(family).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(kvsift.KvsiftError, match=cause):
        LLM(str(tmp_path), **ON_A_CPU, **kvsift.vllm.options())
