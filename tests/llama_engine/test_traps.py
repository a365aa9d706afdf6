"""What llama.cpp would abort on, or get wrong in silence."""

import ctypes
import gc
import os
import signal
import threading
import weakref

import llama_cpp
import pytest
import torch

import kvsift
from kvsift import KvsiftError, Reader
from kvsift.cache.rope import differs
from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.eviction.policy import KEEP_ALL
from kvsift.llama_cpp import layouts, runner, weights
from kvsift.llama_cpp.context import ContextSpec, LlamaContext, NoRoomError, Token
from kvsift.llama_cpp.library import api
from llama_engine.driving import engine_of, held, ids_of, plain_llama_cpp, run
from llama_engine.tiny_files import SMALL, reference
from support.models import assert_equal

PROMPT = ids_of(200)
FLOAT16 = {"dtype": "float16"}


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
def test_with_no_budget_the_logits_are_llama_cpps_to_the_bit(files, name):
    ids, answer = ids_of(700), ids_of(20, seed=1)
    plain = plain_llama_cpp(
        files[name], n_ctx=1024, flash_attn=True, swa_full=False, kv_unified=True
    )
    expected = []
    for tokens in [ids, *([token] for token in answer)]:
        plain.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(plain.ctx, -1)
        expected.append(torch.tensor(logits[: plain.n_vocab()]))
    engine = engine_of(files, name, settings=FLOAT16 | {"threads": 1})
    logits, expected = run(engine, ids, answer)[1], torch.stack(expected)
    assert torch.equal(logits.argmax(dim=1), expected.argmax(dim=1))
    # A sliding cache is a ring, whose size sets the order of a sum.
    torch.testing.assert_close(logits, expected, atol=5e-3 * (name == "gemma3"), rtol=0)


def test_a_real_model_with_no_budget_answers_as_llama_cpp_does():
    text, question = "The boiler burns pellets. The key is under the blue pot.", "Where is the key?"
    answer = Reader(*kvsift.load_gguf(SMALL)).ask(text, question, max_new_tokens=24)
    messages = [{"role": "user", "content": f"{text}\n\n{question}"}]
    reply = plain_llama_cpp(SMALL, flash_attn=True).create_chat_completion(
        messages, temperature=0, max_tokens=24
    )
    assert answer.text == reply["choices"][0]["message"]["content"]
    assert answer.prompt_tokens == reply["usage"]["prompt_tokens"]
    assert "blue pot" in answer.text


@pytest.mark.parametrize("policy", ["full", "snapkv"])
def test_an_exception_within_a_prefill_is_raised_and_harms_no_parent(files, policy):
    engine, longer = engine_of(files, "gemma3", policy), PROMPT + ids_of(300, seed=1)
    parent, _ = run(engine, PROMPT)
    _, expected = run(engine, longer, parents=[parent])

    def pause():
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        engine.extend([Extension(Prompt(longer), [parent])], pause)
    assert_equal(run(engine, longer, parents=[parent])[1], expected)


@pytest.mark.parametrize("policy", ["full", "snapkv"])
def test_ctrl_c_stops_a_forward_pass_where_it_is(policy, monkeypatch):
    model, _ = kvsift.load_gguf(SMALL)
    reader, statuses, decode = Reader(model, model.prompts.tokenizer, policy), [], api.llama_decode

    def interrupted(*arguments):
        # The timer's thread can run only once the C call has let go of the interpreter.
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        statuses.append(decode(*arguments))
        return statuses[-1]

    monkeypatch.setattr(api, "llama_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reader.ask("The tide comes in. " * 300, "When?")
    assert statuses in ([2], [0] * (policy != "full"))  # A watched pass that stops reports success.
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_watched_pass_stops_at_the_node_that_raised(files):
    model, _ = files.load("llama")
    spec = ContextSpec(cells=64, type=api.GGML_TYPE_F16, is_watched=True)
    context, seen = LlamaContext(model.runner.weights, spec, layouts.StateFormat()), []

    def interrupt():
        seen.append(1)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        context.run([Token(5, 0, 0, True)], lambda node: interrupt if node.is_attention else None)
    assert seen == [1]


def test_a_full_context_and_a_failed_restore_are_errors(files):
    model, _ = files.load("llama")
    geometry = model.runner.geometry()
    small = ContextSpec(cells=256, batch_tokens=200, type=geometry.type, flash_attention=False)
    context = LlamaContext(model.runner.weights, small, geometry.format)
    context.run([Token(id, n) for n, id in enumerate(PROMPT)])
    with pytest.raises(NoRoomError):
        context.run([Token(id, 200 + n) for n, id in enumerate(PROMPT)])
    with pytest.raises(NoRoomError):
        context.restore(0, run(model.engine(), ids_of(300))[0].on_host().state)


@pytest.mark.parametrize("token", [-1, 260, 2**31 - 1])
def test_a_token_out_of_range_is_refused(files, token):
    model, tokenizer = files.load("llama")
    for call in tokenizer.decode, lambda ids: run(model.engine(), ids):
        with pytest.raises(KvsiftError, match=f"no token {token}"):
            call([5, token])


def test_more_rows_than_llama_cpp_has_slots_are_divided(files):
    engine = engine_of(files, "llama")
    sequence, _ = run(engine, PROMPT[:5], [7])
    logits = engine.feed([sequence.fork() for _ in range(260)], list(range(260)))
    assert_equal(
        logits[[0, 259]], torch.cat([engine.feed([sequence.fork()], [n]) for n in (0, 259)])
    )


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_step_that_fails_in_its_second_pass_leaves_no_row_a_token_ahead(files, name):
    engine = engine_of(files, name, "snapkv", settings=FLOAT16)
    jobs = [Extension(Prompt(PROMPT), policy=policy) for policy in (None, KEEP_ALL)]
    cut, uncut = (result.sequence for result in engine.extend(jobs))
    expected = engine.feed([cut.fork()], [7])
    with pytest.raises(KvsiftError, match="no token 999"):
        engine.feed([cut, uncut], [7, 999])
    assert cut.length == len(PROMPT)
    if name == "llama":
        assert_equal(engine.feed([cut], [7]), expected)
    else:
        with pytest.raises(KvsiftError, match="cache was lost"):
            engine.feed([cut], [7])


def test_nothing_runs_past_the_trained_context(files):
    reader = Reader(*files.load("llama"), budget=48)
    with pytest.raises(
        KvsiftError, match=r"past the model's context of 1,024\. Shorten it, or use"
    ):
        reader.ask("tide " * 300, "When?")
    answer = reader.ask("tide " * 198, "When?", max_new_tokens=99)
    assert answer.prompt_tokens + len(answer.token_ids) - 1 <= 1024
    with pytest.raises(KvsiftError, match="past the model's context"):
        run(engine_of(files, "llama"), ids_of(1023), [5, 6])


@pytest.mark.parametrize("budget", [None, 48])
def test_a_cache_that_will_not_fit_is_refused_before_it_is_made(files, budget, monkeypatch):
    reader = Reader(*files.load("llama"), budget=budget)
    monkeypatch.setattr(runner, "free_bytes", lambda _: 1000)
    monkeypatch.setattr(api, "llama_init_from_model", None)
    with pytest.raises(KvsiftError, match=r"tokens needs about .* and 1.0 KiB is free"):
        reader.ask("tide " * 100, "When?")


def test_a_cache_that_llama_cpp_cannot_make_is_an_error(files):
    model, _ = files.load("llama")
    spec = ContextSpec(cells=64, type=api.GGML_TYPE_Q8_0, flash_attention=False)
    with pytest.raises(KvsiftError, match="cannot make a cache of 64 tokens: quantized V cache"):
        LlamaContext(model.runner.weights, spec, layouts.StateFormat())


def test_longrope_has_the_same_factors_in_contexts_of_every_size(files):
    # A chunk's context is under the 300 tokens at which llama.cpp would change its factors.
    ids, answer = ids_of(400), ids_of(5, seed=1)
    expected = reference("phi3")(torch.tensor([ids + answer])).logits[0]
    assert_equal(run(engine_of(files, "phi3"), ids[:20], ids[20:23])[1], expected[19:23])
    assert_equal(run(engine_of(files, "phi3"), ids, answer)[1], expected[399:])


@pytest.mark.parametrize(("bits", "overlap"), [(8, 0.95), (4, 0.7)])
@pytest.mark.parametrize("policy", ["auto", "expected-attention"])
def test_scorers_see_a_quantised_cache_without_its_hadamard_transform(files, policy, bits, overlap):
    plain, small = (
        engine_of(files, "wide", policy, 48, FLOAT16, cache_bits=b) for b in (None, bits)
    )
    assert small.token_bytes == plain.token_bytes * {8: 34, 4: 18}[bits] // 64
    assert small._geometry.cells.rotations == (64, 64)
    (exact, expected), (rounded, logits) = (run(e, PROMPT, PROMPT[:20]) for e in (plain, small))
    pairs = [
        p
        for layers in zip(held(plain, exact), held(small, rounded), strict=True)
        for p in zip(*layers, strict=True)
    ]
    assert sum(len({*a} & {*b}) for a, b in pairs) >= overlap * sum(len(a) for a, _ in pairs)
    assert (logits - expected).abs().mean() < 0.2 * expected.abs().mean()


def test_quantised_rows_decode_to_the_keys_and_values(files):
    engines = [engine_of(files, "wide", "full", 1, FLOAT16, cache_bits=bits) for bits in (None, 8)]
    found = []
    for engine in engines:
        cells, vectors = run(engine, PROMPT)[0].on_host().state.cells, engine._geometry.vectors
        found.append(torch.cat([vectors(0, cells.keys[0]), vectors(0, cells.values[0], True)]))
    assert not differs(found[1], found[0])


def test_sliding_layers_get_a_cache_of_their_window_and_not_of_the_context(files):
    model, _ = files.load("gemma3")
    spec = ContextSpec(cells=4096, batch_tokens=8, type=api.GGML_TYPE_F16, is_watched=True)
    context = LlamaContext(model.runner.weights, spec, layouts.StateFormat())
    context.run([Token(5, 0)])
    cells = {name: node._shape[1] for name, node in context._watcher.caches.items()}
    assert (cells[b"cache_k_l0"], cells[b"cache_k_l5"]) == (256, 4096)


def test_a_tensor_layout_that_has_changed_is_a_clear_error(files, monkeypatch):
    monkeypatch.setattr(layouts, "_name_address", lambda address: address + 8)
    with pytest.raises(
        KvsiftError, match="lays out its tensors in a way that kvsift does not know"
    ):
        kvsift.load_gguf(files["llama"])


def test_a_state_layout_that_has_changed_is_a_clear_error(files, monkeypatch):
    read = LlamaContext.state_bytes

    def with_another_word(self, *arguments):
        data = read(self, *arguments)
        return torch.cat([data[:8], data[:4], data[8:]])

    monkeypatch.setattr(LlamaContext, "state_bytes", with_another_word)
    with pytest.raises(KvsiftError, match="lays out a sequence's state in a way"):
        kvsift.load_gguf(files["llama"])


def test_queries_that_are_read_wrongly_stop_eviction(files, monkeypatch):
    read = layouts.Node.queries
    monkeypatch.setattr(layouts.Node, "queries", lambda node: read(node).flip(0))
    with pytest.raises(KvsiftError, match="cannot evict from llama models"):
        Reader(*kvsift.load_gguf(files["llama"]), budget=48)


def test_a_context_is_freed_with_its_last_sequence_and_needs_no_collector(files):
    gc.disable()
    try:
        for policy in "full", "auto":
            sequence, _ = run(engine_of(files, "llama", policy), PROMPT, PROMPT[:20])
            context = weakref.ref(sequence.place[0].context)
            del sequence
            assert context() is None
    finally:
        gc.enable()


def test_as_many_layers_go_to_a_gpu_as_fit():
    assert [weights.layers_that_fit(31, 800, free) for free in (0, 500, 1000, 9000)] == [
        0,
        16,
        32,
        32,
    ]


def test_the_declared_functions_have_ggmls_own_signatures():
    assert layouts.row_bytes(api.GGML_TYPE_Q4_0, 64) == 36
    layouts._yarn_range(64, 4096, 10_000, 32, 1, True, bounds := (ctypes.c_float * 2)())
    assert list(bounds) == [10, 23]
