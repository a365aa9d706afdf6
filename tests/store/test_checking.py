"""`report` finds the first token that the full cache would not write, and `exact` writes none."""

import pytest
import torch

from kvsift import KvsiftError, Reader
from kvsift.attention.backend import TORCH
from kvsift.attention.params import AttentionParams
from kvsift.attention.stored import MappedSegments, attend_to_segments
from kvsift.cache.layer import DenseKV
from kvsift.engine import full_cache
from kvsift.native.layers import layers
from kvsift.store.segments import LayerShape, SegmentLayout
from support.models import FAMILIES, UNUSUAL, assert_equal, tiny
from support.storing import NEW, TEXT, entries, first_difference, passes

LONG = {"max_new_tokens": 40}


def difference(answer):
    return answer.check.position, answer.check.token_id, answer.check.full_token_id


def assert_checks(model, tokenizer, options, text=TEXT, **ask):
    """Compares both checks with a reader that has no budget. Returns the two answers."""
    full = Reader(model, tokenizer).ask(text, "Who?", **ask).token_ids
    reader = Reader(model, tokenizer, **options)
    plain, report, exact = (
        reader.ask(text, "Who?", check=c, **ask) for c in (None, "report", "exact")
    )
    assert (plain.check, report.token_ids) == (None, plain.token_ids)
    assert difference(report) == first_difference(plain.token_ids, full)
    assert report.check.same == (plain.token_ids == full)
    assert (exact.token_ids, exact.check.same) == (full, True)
    return report, exact


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_every_family_is_checked(tokenizer, family):
    _, exact = assert_checks(tiny(family), tokenizer, {"budget": 36}, **NEW)
    assert exact.kept_tokens <= 36
    assert exact.check.passes > 0


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "h2o", "budget": 48},
        {"policy": "kvzip", "budget": 48},
        {"policy": "knorm", "budget": 1},
        {"budget": 48, "hold": True},
        {"budget": 0.1, "cache_bits": 8},
        {"budget": "20KiB"},
        {"cache_bits": 4},
        {"budget": 48, "store": False},
    ],
    ids=str,
)
def test_any_policy_is_checked(model, tokenizer, options):
    report, _ = assert_checks(model, tokenizer, options, **LONG)
    assert not report.check.same


@pytest.mark.parametrize("sampling", [{"temperature": 0.3}, {"top_k": 4}, {"top_p": 0.5}], ids=str)
def test_a_seeded_answer_is_compared_with_the_full_caches_own_draws(model, tokenizer, sampling):
    report, exact = assert_checks(model, tokenizer, {"budget": 200}, seed=3, **sampling, **LONG)
    assert not report.check.same
    assert 0 < exact.check.repairs < 39


def test_an_unseeded_answer_takes_the_draws_that_the_full_cache_would(model, tokenizer):
    answers = set()
    for seed in range(3):
        torch.manual_seed(seed)
        full = Reader(model, tokenizer).ask(TEXT, "Who?", temperature=1, **NEW)
        torch.manual_seed(seed)
        exact = Reader(model, tokenizer, budget=48).ask(
            TEXT, "Who?", temperature=1, check="exact", **NEW
        )
        assert exact.token_ids == full.token_ids
        answers.add(exact.token_ids)
    assert len(answers) == 3


def test_without_the_kernel_the_checks_hold(model, tokenizer, torch_backend):
    assert_checks(model, tokenizer, {"budget": 48}, **LONG)


def test_a_prompt_shorter_than_a_segment_is_checked(model, tokenizer):
    assert not assert_checks(model, tokenizer, {"budget": 36}, TEXT[:150], **LONG)[0].check.same


@pytest.mark.parametrize("new", [1, 2, 3])
def test_the_shortest_answers_are_checked(model, tokenizer, new):
    assert_checks(model, tokenizer, {"budget": 36}, max_new_tokens=new)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_long_answer_is_checked_to_its_end_and_leaves_no_entry(tokenizer, tmp_path, family):
    """So little is lost in 8 bits that whole drafts stand, and the first difference comes late."""
    model = tiny(family, initializer_range=0.03)
    options = {"cache_bits": 8, "store": tmp_path}
    report, exact = assert_checks(model, tokenizer, options, TEXT[:420], max_new_tokens=400)
    assert report.check.passes > 1
    assert exact.check.passes < 400
    assert len(entries(tmp_path)) == 1


def test_drafts_that_stand_save_passes(model, tokenizer):
    model.lm_head.weight *= 20  # It makes the model sure of each token.
    _, exact = assert_checks(model, tokenizer, {"budget": 600}, **LONG)
    assert exact.check.passes < 15


def test_the_report_spells_both_tokens(model, tokenizer):
    check = Reader(model, tokenizer, budget=36, check="report").ask(TEXT, "Who?", **NEW).check
    assert not check.same
    spelled = [tokenizer.decode([token]) for token in (check.token_id, check.full_token_id)]
    assert [check.token, check.full_token] == spelled


@pytest.mark.parametrize("options", [{}, {"budget": 1000}], ids=str)
def test_an_answer_from_the_full_cache_needs_no_pass(model, tokenizer, options):
    for answer in assert_checks(model, tokenizer, options, **NEW):
        assert (answer.check.same, answer.check.passes) == (True, 0)


def test_exact_streams_only_the_full_caches_text_and_stops_at_its_stop(model, tokenizer):
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcdefgh"))] *= 30
    whole, pieces = Reader(model, tokenizer).ask(TEXT, "Who?", **LONG).text, []
    reader = Reader(model, tokenizer, budget=36, check="exact")
    answer = reader.ask(TEXT, "Who?", on_text=pieces.append, stop=whole[20:26], **LONG)
    assert answer.check.repairs > 0
    assert "".join(pieces) == answer.text == whole.partition(whole[20:26])[0]
    assert reader.ask(TEXT, "Who?", check=None, **LONG).text != whole


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_rows_of_a_batch_are_checked_apart(tokenizer, family):
    model, pairs = tiny(family), [(TEXT, "Who?"), (TEXT[:300], "Why?"), ("Short.", "How?")]
    full = [answer.token_ids for answer in Reader(model, tokenizer).ask_many(pairs, **NEW)]
    reader = Reader(model, tokenizer, budget=48)
    assert [a.token_ids for a in reader.ask_many(pairs, check="exact", **NEW)] == full
    for answer, tokens in zip(reader.ask_many(pairs, check="report", **NEW), full, strict=True):
        assert difference(answer) == first_difference(answer.token_ids, tokens)


def test_checks_hold_when_the_host_reads_tokens_a_step_late(model, tokenizer):
    full, reader = (
        Reader(model, tokenizer).ask(TEXT, "Who?", **LONG),
        Reader(model, tokenizer, budget=48),
    )
    reader._pipeline.engine.overlaps_steps = True  # As on a GPU.
    assert reader.ask(TEXT, "Who?", check="exact", **LONG).token_ids == full.token_ids
    report = reader.ask(TEXT, "Who?", check="report", **LONG)
    assert difference(report) == first_difference(report.token_ids, full.token_ids)


def test_a_cut_document_is_checked_against_its_whole_text(model, tokenizer):
    document = Reader(model, tokenizer, budget=40).read(TEXT)
    full, plain = Reader(model, tokenizer).ask(TEXT, "Who?", **NEW), document.ask("Who?", **NEW)
    report = document.ask("Who?", check="report", **NEW)
    assert report.token_ids == plain.token_ids != full.token_ids
    assert difference(report) == first_difference(plain.token_ids, full.token_ids)
    exact = document.ask("Who?", check="exact", **NEW)
    assert (exact.token_ids, exact.recalled_tokens) == (full.token_ids, 512)


@pytest.mark.parametrize("repeat", ["echo", "full-h2o", "partrep(selector=surprisal)"])
def test_the_full_cache_of_a_repetition_holds_the_repeated_prompt(model, tokenizer, repeat):
    cuts = repeat.startswith(("echo", "full"))
    reader = Reader(model, tokenizer, repeat=repeat, budget=None if cuts else 48)
    full = Reader(model, tokenizer, repeat="full" if cuts else repeat).ask(
        TEXT[:300], "Who?", **NEW
    )
    exact, report = (reader.ask(TEXT[:300], "Who?", check=c, **NEW) for c in ("exact", "report"))
    assert (exact.read_tokens, exact.token_ids) == (full.read_tokens, full.token_ids)
    assert difference(report) == first_difference(report.token_ids, full.token_ids)


@pytest.mark.parametrize("reuse", ["wide", "cut", "none"])
def test_every_turn_of_an_exact_chat_is_the_full_caches(model, tokenizer, reuse):
    exact = Reader(model, tokenizer, budget=48, check="exact").chat(reuse=reuse)
    full = Reader(model, tokenizer).chat()
    for message in TEXT, "Which pier?", "And the boat?":
        assert exact.ask(message, **NEW).token_ids == full.ask(message, **NEW).token_ids


@pytest.mark.parametrize(
    ("options", "ask", "message"),
    [
        ({"chunk": 100}, {"check": "report"}, "With chunk the prompt is cut as it is read"),
        ({"renumber": True}, {"check": "exact"}, "With renumber"),
        ({}, {"check": "exact", "num_beams": 2}, "Beam search cannot be checked"),
        ({}, {"check": "exakt"}, "Did you mean 'exact'"),
        ({}, {"check": True}, "Choose from: report, exact"),
    ],
)
def test_what_cannot_be_checked_is_refused_unread(model, tokenizer, options, ask, message):
    reader = Reader(model, tokenizer, budget=48, **options)
    with passes(model) as lengths, pytest.raises(KvsiftError, match=message):
        reader.ask(TEXT, "Who?", **ask)
    assert lengths == []


def test_longrope_is_checked_on_either_side_of_its_switch_but_not_across(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny("phi3", original_max_position_embeddings=400, rope_parameters=rope)
    for text in TEXT[:300], TEXT:
        assert_checks(model, tokenizer, {"budget": 48}, text, **NEW)
    with pytest.raises(KvsiftError, match="changes past 400 tokens"):
        Reader(model, tokenizer, budget=48).ask(TEXT[:300], "Who?", check="exact")


def test_with_no_budget_what_does_not_fit_is_answered_exactly(tokenizer, monkeypatch):
    model = tiny("llama", num_hidden_layers=40, num_key_value_heads=8, max_position_embeddings=4096)
    reader, short = Reader(model, tokenizer), {"max_new_tokens": 6}
    full = reader.ask(TEXT * 5, "Who?", **short)
    monkeypatch.setattr(full_cache, "free_bytes", lambda _: 60 * 2**20)
    document = reader.read(TEXT * 5)
    for answer in reader.ask(TEXT * 5, "Who?", **short), document.chat().ask("Who?", **short):
        assert (answer.token_ids, answer.check.same) == (full.token_ids, True)
        assert answer.kept_tokens == 512 < answer.recalled_tokens
    with pytest.raises(KvsiftError, match="is free"):
        reader.ask(TEXT * 5, "Who?", num_beams=2)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("segments", "tail", "new", "group"),
    [(0, 5, 5, 1), (1, 1, 1, 3), (3, 33, 7, 4), (2, 300, 64, 3), (5, 40, 17, 2)],
)
def test_the_kernel_attends_to_segments_as_torch_does(segments, tail, new, group):
    if layers() is None:
        pytest.skip("needs a C++ compiler")
    torch.manual_seed(0)
    layout, stored = SegmentLayout([LayerShape(2, 24, 16, torch.float32)] * 2), 256 * segments
    keys, values = 3 * torch.randn(1, 2, stored + tail, 24), torch.randn(1, 2, stored + tail, 16)
    kv, queries = (
        DenseKV.of_new_tokens(keys, values, 0, torch.float32),
        torch.randn(2, group, new, 24),
    )
    rows = layout.packed(1, *kv.span(0, stored)[:2]) if segments else []
    mapped = MappedSegments(layout, [torch.cat([torch.zeros_like(row), row]) for row in rows])
    output = attend_to_segments(queries, *kv.span(stored)[:2], AttentionParams(0.3), mapped, 1)
    assert_equal(output, TORCH.prefill(queries, kv, AttentionParams(0.3)))
