"""In float32 with flash attention off, llama.cpp keeps and computes what the paged engine does."""

from unittest import mock

import pytest
import torch

from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.eviction.options import Marks
from kvsift.eviction.scorer import Scorer
from kvsift.eviction.unequal import Even
from kvsift.llama_cpp.workspace import Workspace
from kvsift.models.capture import CaptureSpec
from llama_engine.driving import engine_of, every_cut, held, ids_of, paged_engine, run
from llama_engine.tiny_files import reference
from support.models import assert_equal
from support.oracle import attention_modules, cached_layers, masked_logits

PROMPT, ANSWER = ids_of(200), ids_of(40, seed=1)
POLICIES = [
    *("snapkv", "h2o", "knorm", "tova", "keydiff", "streaming", "random", "expected-attention"),
    *(f"even:{name}" for name in ("linger", "trail", "pyramidkv", "cake", "kvzip", "recital")),
    *(f"graphkv:{name}" for name in ("snapkv", "h2o", "even:pyramidkv", "even:cake")),
    # Copies of one token have equal norms in the first layer. Strong edges break that tie, which
    # rounding would otherwise break differently in each engine.
    "graphkv(coefficient=1):knorm",
    "graphkv(similarity=qk):snapkv",
    "graphkv(similarity=vv):snapkv",
]
MODES = {"whole": {}, "chunks": {"chunk": 50}, "hold": {"hold": True}}
# llama.cpp takes GELU from a table of 16-bit numbers.
TOLERANCES = {"gemma2": 5e-3, "gemma3": 5e-3, "gemma4": 2e-2, "alibi": 2e-2}
FLASH_TOLERANCE = 0.05


def oracle(name, ids, cuts):
    """Returns transformers' logits, with the tokens that were cut hidden in the global layers."""
    model = reference(name)
    kinds = [getattr(m, "layer_type", None) or _kind(model, m) for m in attention_modules(model)]
    is_global = dict(
        zip(cached_layers(model), (k != "sliding_attention" for k in kinds), strict=True)
    )

    def for_every_layer(length, kept):
        remaining = iter(kept)
        return length, [next(remaining) if g else [set(range(length))] for g in is_global.values()]

    return masked_logits(model, torch.tensor([ids]), [for_every_layer(*cut) for cut in cuts])[0]


def _kind(model, module):
    kinds = getattr(model.config, "layer_types", None)
    return kinds and kinds[module.layer_idx]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_keeps_the_paged_engines_tokens_and_gives_the_oracles_logits(files, policy, mode):
    if mode == "hold" and policy in ("even:kvzip", "even:recital"):
        pytest.skip("A replay cannot hold.")
    ours, paged = (
        engine_of(files, "llama", policy, **MODES[mode]),
        paged_engine("llama", policy, **MODES[mode]),
    )
    with every_cut() as cuts:
        sequence, logits = run(ours, PROMPT, ANSWER)
    assert held(ours, sequence) == held(paged, run(paged, PROMPT, ANSWER)[0])
    assert sequence.held <= 48 + len(ANSWER) * (mode != "hold")
    assert_equal(logits, oracle("llama", PROMPT + ANSWER, cuts)[len(PROMPT) - 1 :])


@pytest.mark.parametrize(("is_document", "equal"), [(False, "even:linger"), (True, "even:recital")])
def test_auto_is_its_choice_with_equal_heads(files, is_document, equal):
    ours, paged = engine_of(files, "llama", "auto"), paged_engine("llama", equal)
    answer = [] if is_document else ANSWER
    expected = held(paged, run(paged, PROMPT, answer)[0])
    assert held(ours, run(ours, PROMPT, answer, is_document=is_document)[0]) == expected


def test_a_scorer_of_ones_own_sees_the_same_layers(files):
    class Heavy(Scorer):
        window, sinks = 4, 2

        def score(self, layer):
            return layer.attention.amax(dim=(1, 2)) * layer.values.norm(dim=-1)

    ours, paged = engine_of(files, "llama", Heavy()), paged_engine("llama", Even(Heavy()))
    assert held(ours, run(ours, PROMPT)[0]) == held(paged, run(paged, PROMPT)[0])


@pytest.mark.parametrize("mode", MODES)
def test_marks_stay_and_the_question_scores_the_rest(files, mode):
    marks, options = Marks((range(10, 16),), range(70, 78)), {"budget": 64, **MODES[mode]}
    engines = (
        engine_of(files, "llama", "auto", **options),
        paged_engine("llama", "even:linger", **options),
    )
    ours, paged = (held(engine, run(engine, PROMPT, ANSWER, marks=marks)[0]) for engine in engines)
    assert ours == paged
    assert all({*range(10, 16), *range(70, 78)} <= set(head) for layer in ours for head in layer)


@pytest.mark.parametrize("policy", ["snapkv", "keydiff", "h2o", "even:kvzip"])
def test_a_later_turn_continues_the_cut_cache_and_leaves_its_parent_alone(files, policy):
    results = []
    for engine in engine_of(files, "llama", policy), paged_engine("llama", policy):
        parent, _ = run(engine, PROMPT, ANSWER[:10])
        before, later = held(engine, parent), PROMPT + ANSWER[:5] + ids_of(60, seed=2)
        child, logits = run(engine, later, ANSWER[:3], [parent])
        assert held(engine, parent) == before
        results.append((held(engine, child), logits))
    assert results[0][0] == results[1][0]
    assert_equal(results[0][1], results[1][1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["qwen3", "gemma2", "gemma3", "gemma4", "gpt_oss", "lfm2", "qwen3_5"]
)
def test_other_architectures_evict_from_their_global_layers_alone(files, name, mode):
    engine, later = engine_of(files, name, "auto", **MODES[mode]), ids_of(30, seed=2)
    with every_cut() as cuts:
        sequence, logits = run(engine, PROMPT, ANSWER)
        sequence.can_be_continued = True
        # The next turn drops the answer's last tokens, which sliding and recurrent layers saw.
        _, next_logits = run(
            engine,
            ids := PROMPT + ANSWER[: None if mode == "hold" else -3] + later,
            parents=[sequence],
        )
    assert len(cuts) >= 3
    tolerance = {"atol": TOLERANCES.get(name, 2e-4), "rtol": 1e-4}
    expected = oracle(name, PROMPT + ANSWER, cuts[:-1])[len(PROMPT) - 1 :]
    torch.testing.assert_close(logits, expected, **tolerance)
    torch.testing.assert_close(next_logits, oracle(name, ids, cuts)[-1:], **tolerance)


@pytest.mark.parametrize("settings", [None, {"dtype": "float16", "flash_attention": True}])
@pytest.mark.parametrize("mode", MODES)
def test_a_sliding_window_may_be_far_longer_than_the_budget(files, mode, settings):
    engine, ids = engine_of(files, "long_window", "auto", 48, settings, **MODES[mode]), ids_of(800)
    with every_cut() as cuts:
        sequence, logits = run(engine, ids, ANSWER)
    expected = oracle("long_window", ids + ANSWER, cuts)[len(ids) - 1 :]
    # A near tie between two experts can part in 16 bits, so a few steps may differ.
    errors = (logits - expected).abs().amax(dim=1)
    assert errors.median() < FLASH_TOLERANCE if settings else errors.max() < 2e-4
    rows = engine.feed([sequence.fork() for _ in range(3)], [7, 7, 7])
    torch.testing.assert_close(rows[0], rows[2], atol=FLASH_TOLERANCE, rtol=0)


@pytest.mark.parametrize("policy", ["even:linger", "h2o", "even:recital"])
@pytest.mark.parametrize("name", ["qwen3", "lfm2", "qwen3_5"])
def test_other_architectures_keep_the_paged_engines_tokens(files, name, policy):
    ours, paged = engine_of(files, name, policy), paged_engine(name, policy)
    assert held(ours, run(ours, PROMPT, ANSWER)[0]) == held(paged, run(paged, PROMPT, ANSWER)[0])


@pytest.mark.parametrize("flash_attention", [None, True])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_with_flash_attention_both_hold_within_a_tolerance(files, name, flash_attention):
    settings = {"dtype": "float16", "flash_attention": flash_attention}
    engine, exact = (engine_of(files, name, "auto", 64, s, chunk=90) for s in (settings, None))
    with every_cut() as cuts:
        sequence, logits = run(engine, PROMPT, ANSWER)
    expected = oracle(name, PROMPT + ANSWER, cuts)[len(PROMPT) - 1 :]
    torch.testing.assert_close(logits, expected, atol=FLASH_TOLERANCE, rtol=0)
    ours, theirs = held(engine, sequence), held(exact, run(exact, PROMPT, ANSWER)[0])
    pairs = [
        pair for layers in zip(ours, theirs, strict=True) for pair in zip(*layers, strict=True)
    ]
    assert sum(len({*a} & {*b}) for a, b in pairs) >= 0.95 * sum(len(a) for a, _ in pairs)


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
@pytest.mark.parametrize("policy", ["full", "auto"])
def test_rows_that_join_leave_and_fork_decode_as_they_would_alone(files, name, policy):
    engine, prompts = engine_of(files, name, policy), [ids_of(n, n) for n in (5, 130, 9, 200, 7)]
    alone = [run(engine, prompt, ANSWER)[1] for prompt in prompts]
    jobs = [Extension(Prompt(prompt), answer_tokens=len(ANSWER)) for prompt in prompts]
    rows = {n: (n, result.sequence) for n, result in enumerate(engine.extend(jobs))}
    for step in range(len(ANSWER)):
        if step in (3, 20):
            rows[10 + step] = rows[3][0], rows[3][1].fork()
        if step in (8, 25):
            del rows[step % 2]
        batch = [row for key, row in rows.items() if (key + step) % 4][:: 1 - 2 * (step % 2)]
        done = [sequence.length - len(prompts[n]) for n, sequence in batch]
        logits = engine.feed([sequence for _, sequence in batch], [ANSWER[count] for count in done])
        expected = torch.stack(
            [alone[n][count + 1] for (n, _), count in zip(batch, done, strict=True)]
        )
        torch.testing.assert_close(logits, expected, atol=TOLERANCES.get(name, 1e-4), rtol=1e-4)


def test_a_late_cut_takes_the_queries_of_the_steps_that_stand_and_needs_no_pass(files):
    engine, paged = engine_of(files, "llama", "auto"), paged_engine("llama", "even:linger")
    job = Extension(Prompt(PROMPT), answer_tokens=len(ANSWER))
    ((sequence, *_),) = engine.extend([job])
    for token in ANSWER[:4] + ids_of(9, seed=2):
        engine.feed([sequence], [token])
    sequence.truncate(len(PROMPT) + 4)
    with mock.patch.object(Workspace, "run", side_effect=AssertionError):
        for token in ANSWER[4:]:
            engine.feed([sequence], [token])
    assert held(engine, sequence) == held(paged, run(paged, PROMPT, ANSWER)[0])


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2", "latent", "mamba", "alibi"])
def test_an_uncut_answer_can_outgrow_its_context_and_be_continued(files, name):
    engine, answer = engine_of(files, name), ids_of(620, seed=1)
    sequence, logits = run(engine, PROMPT, answer)
    later = PROMPT + answer[:100] + ids_of(20, seed=2)
    _, next_logits = run(engine, later, parents=[sequence])
    model, tolerance = reference(name), {"atol": TOLERANCES.get(name, 1e-3), "rtol": 1e-4}
    expected = model(torch.tensor([PROMPT + answer])).logits[0, len(PROMPT) - 1 :]
    torch.testing.assert_close(logits, expected, **tolerance)
    torch.testing.assert_close(
        next_logits, model(torch.tensor([later])).logits[0, -1:], **tolerance
    )


@pytest.mark.parametrize("policy", ["full", "auto", "snapkv"])
@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("fed", [0, 4])
def test_the_logits_after_a_sequence_are_those_of_decoding(files, name, policy, fed):
    engine, answer = engine_of(files, name, policy), ids_of(150, seed=1)
    job = Extension(Prompt(PROMPT), answer_tokens=len(answer))
    sequence = engine.extend([job])[0].sequence
    for token in answer[:fed]:
        engine.feed([sequence], [token])
    assert_equal(
        engine.logits_after(sequence, answer[fed:]), run(engine, PROMPT, answer)[1][1 + fed :]
    )
    assert sequence.length == len(PROMPT) + fed


@pytest.mark.parametrize("layers", [(1,), (2, 3)])
@pytest.mark.parametrize("losses", [False, True])
def test_activations_are_the_paged_engines(files, layers, losses):
    spec, ids = CaptureSpec(layers=layers, losses=losses, attention=True), ids_of(600)
    job = Extension(Prompt(ids, is_partial=True, capture=spec))
    ours, paged = (
        e.extend([job])[0] for e in (engine_of(files, "llama"), paged_engine("llama", "full"))
    )
    assert_equal(ours.output.logits, paged.output.logits)
    for name in "states", "losses", "next_losses", "attention":
        pair = getattr(ours.activations, name), getattr(paged.activations, name)
        torch.testing.assert_close(*pair, atol=1e-3, rtol=1e-4)
