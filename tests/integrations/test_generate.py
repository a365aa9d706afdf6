"""Batches, beams, sampling, streaming and later turns, through transformers' own calls."""

import copy
import threading

import pytest
import torch
from transformers import TextIteratorStreamer, pipeline

import kvsift
from support.models import assert_equal, generate, padded, tiny, tokens, using
from support.oracle import masked_logits, snapshot

POLICY = "graphkv:snapkv(window=4)"


def alone(model, ids, policy=POLICY, budget=16, **options):
    with kvsift.sift(model, policy, budget=budget) as cache:
        return generate(model, ids, cache, **options)


def count_tokens_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    return counts


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
@pytest.mark.parametrize(
    ("policy", "budget"),
    [("graphkv:snapkv", 64), ("cake", 64), ("pyramidkv(window=4)", 0.3), ("random", "20KiB")],
)
def test_a_row_of_a_batch_gives_what_it_gives_alone(family, policy, budget):
    model, rows = tiny(family), [tokens(5), tokens(40, 1), tokens(200, 2)]
    logits = alone(model, padded(rows), policy, budget)[1]
    assert_equal(logits, torch.cat([alone(model, row, policy, budget)[1] for row in rows]))


def test_right_padding_is_exact(model):
    rows = [tokens(9), tokens(40, 1)]
    logits = alone(model, padded(rows, side="right"))[1]
    assert_equal(logits, torch.cat([alone(model, row)[1] for row in rows]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_forward_call_lays_out_logits_and_hidden_states_as_stock_does(model, side):
    batch = padded([tokens(9), tokens(40, 1)], side) | {"output_hidden_states": True}
    with kvsift.sift(model, POLICY, budget=16) as cache:
        ours = model(**batch, **using(cache))
    stock, real = model(**batch), batch["attention_mask"].bool()
    assert_equal(ours.logits[real], stock.logits[real])
    assert_equal(ours.hidden_states[2][real], stock.hidden_states[2][real])


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}],
    ids=["beams", "sampling"],
)
def test_beams_and_sampling_equal_stock_when_nothing_is_evicted(model, options):
    batch = padded([tokens(9), tokens(40, 1)])
    torch.manual_seed(1)
    stock = generate(model, batch, **options)[0]
    torch.manual_seed(1)
    assert torch.equal(alone(model, batch, "full", **options)[0], stock)


def test_each_beams_score_is_the_oracles(model):
    beams = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "max_new_tokens": 40}
    with kvsift.sift(model, "pyramidkv(window=4)", budget=16) as cache:
        read = count_tokens_read(model)
        output = model.generate(
            tokens(50), **using(cache), **beams, output_scores=True, return_dict_in_generate=True
        )
    assert read[0] == 50, "the beams share one reading of their prompt"
    assert read[1] == 3
    for beam, score in zip(output.sequences, output.sequences_scores, strict=True):
        logits = masked_logits(model, beam[None, :-1], [snapshot(model, cache, 50)])[0, 49:]
        assert_equal(logits.log_softmax(-1).gather(1, beam[50:, None]).sum(), score)


def test_beam_search_from_a_filled_cache_equals_beam_search_from_the_start(model):
    ids = tokens(50)
    with kvsift.sift(model, POLICY, budget=64) as cache:
        model(ids[:, :40], **using(cache))
        read = count_tokens_read(model)
        filled = generate(model, ids, cache, num_beams=3)
    assert read[0] == 10
    assert torch.equal(filled[0], generate(model, ids, num_beams=3)[0])


def test_beam_search_from_a_cut_cache_equals_a_cache_cut_for_each_beam(model):
    ids, results = tokens(50), []
    for rows in (1, 3):
        with kvsift.sift(model, POLICY, budget=16) as cache:
            model(ids[:, :40].expand(rows, -1), **using(cache))
            results.append(generate(model, ids, cache, num_beams=3)[1])
    assert_equal(*results)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(
    "policy", [POLICY, "graphkv(similarity=qk):cake(window=4)", "h2o(window=4)"]
)
@pytest.mark.parametrize("turn_length", [1, 20])
def test_three_turns_read_only_new_tokens_and_are_cut_each_time(family, policy, turn_length):
    model, history, cuts = tiny(family), tokens(50), []
    with kvsift.sift(model, policy, budget=16) as cache:
        read = count_tokens_read(model)
        for turn in range(3):
            n = history.shape[1]
            read.clear()
            history, logits = generate(model, history, cache)
            assert read[0] == (turn_length + 1 if turn else 50)
            assert cache.stats().kept_tokens[0] <= 16 + 5
            cuts.append(snapshot(model, cache, n))
            assert_equal(logits, masked_logits(model, history[:, :-1], cuts)[:, n - 1 :])
            history = torch.cat([history, tokens(turn_length, turn + 1)], dim=1)


def test_a_second_turn_of_a_batch_whose_rows_stopped_at_different_times(model):
    rows = [tokens(30), tokens(50, 1)]
    stop = int(alone(model, rows[0])[0][0, 31])

    def two_turns(rows):
        with kvsift.sift(model, POLICY, budget=16) as cache:
            first = generate(model, padded(rows), cache, eos_token_id=stop)[0]
            histories = [torch.cat([row[row != 0][None], tokens(7, 9)], dim=1) for row in first]
            return generate(model, padded(histories), cache)[1]

    assert_equal(two_turns(rows), torch.cat([two_turns([row]) for row in rows]))


@pytest.mark.parametrize("rows", [[tokens(30)], [tokens(30), tokens(9, 1)]])
def test_only_the_new_tokens_with_the_whole_mask(model, rows):
    batch, more = padded(rows), tokens(5, 3).expand(len(rows), -1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(more)], dim=1)
    with kvsift.sift(model, POLICY, budget=16) as cache:
        model(**batch, **using(cache))
        whole = {"input_ids": torch.cat([batch["input_ids"], more], dim=1), "attention_mask": mask}
        expected = generate(model, whole, cache.fork())[1]
        assert_equal(generate(model, whole | {"input_ids": more}, cache)[1], expected)


def test_a_different_history_is_reread_and_never_continued(model):
    edited = torch.cat([tokens(60), tokens(9, 1)], dim=1)
    edited[0, 3] += 1
    with kvsift.sift(model, POLICY, budget=16) as cache:
        for ids in (tokens(60), edited, tokens(20, 5), tokens(20, 5)):
            assert_equal(generate(model, ids, cache)[1], alone(model, ids)[1])


@pytest.mark.parametrize("fork", [kvsift.Cache.fork, copy.deepcopy])
def test_questions_a_b_a_on_forks_each_equal_a_fresh_run(model, fork):
    def fresh(ids):
        with kvsift.sift(model, POLICY, budget=16) as cache:
            model(tokens(60), **using(cache))
            return generate(model, ids, cache)[1]

    with kvsift.sift(model, POLICY, budget=16) as document:
        model(tokens(60), **using(document))
        for seed in (1, 2, 1):
            ids = torch.cat([tokens(60), tokens(8, seed)], dim=1)
            assert_equal(generate(model, ids, fork(document))[1], fresh(ids))
    assert document.stats().seen_tokens == (60,)


def test_forks_decode_apart_and_in_a_later_block(model):
    with kvsift.sift(model, POLICY, budget=16) as cache:
        generate(model, tokens(60), cache)
    twin = cache.fork()
    with kvsift.sift(model, cache):
        expected = model(tokens(1, 1), **using(cache)).logits
        model(tokens(1, 2), **using(cache))
        assert_equal(model(tokens(1, 1), **using(twin)).logits, expected)


def test_rows_can_be_repeated_selected_and_reordered(model):
    with kvsift.sift(model, POLICY, budget=16) as cache:
        model(**padded([tokens(9), tokens(40, 1)]), **using(cache))
        expected = model(torch.full((2, 1), 7), **using(cache.fork())).logits
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([1, 2]))
        cache.reorder_cache(torch.tensor([1, 0]))
        assert_equal(model(torch.full((2, 1), 7), **using(cache)).logits, expected.flip(0))


def test_streaming_from_another_thread(model, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with kvsift.sift(model, POLICY, budget=16) as cache:
        worker = threading.Thread(
            target=generate, args=(model, tokens(60), cache), kwargs={"streamer": streamer}
        )
        worker.start()
        text = "".join(streamer)
        worker.join()
    assert text == tokenizer.decode(alone(model, tokens(60))[0][0, 60:])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_pipeline(model, tokenizer, batch_size):
    texts = ["The quick brown fox jumps over the lazy dog.", "Pack my box with five dozen jugs."]
    pipe = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 6, "do_sample": False, "return_tensors": True}
    with kvsift.sift(model, POLICY, budget=16) as cache:
        outputs = pipe(texts, batch_size=batch_size, **options, **using(cache))
    assert cache.stats().kept_tokens[0] == 16 + 5
    for text, (output,) in zip(texts, outputs, strict=True):
        expected = alone(model, torch.tensor([tokenizer.encode(text)]))[0][0, -6:]
        assert output["generated_token_ids"][-6:] == expected.tolist()


def test_inference_mode_and_a_model_saved_without_use_cache(model):
    expected = alone(model, tokens(60))[1]
    model.generation_config.use_cache = False
    with kvsift.sift(model, POLICY, budget=16) as cache:
        with torch.inference_mode():
            assert_equal(generate(model, tokens(60), cache)[1], expected)
        assert model(tokens(1), **using(cache)).logits.isfinite().all()
