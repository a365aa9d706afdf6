import collections

import pytest
import torch

import kvsift
from kvsift import KvsiftError, Reader
from kvsift.engine.sampler import SamplerState, sample
from kvsift.engine.sampling_params import SamplingParams
from kvsift.text.output_stream import Detokenizer
from kvsift.text.prompts import Prompts
from support.models import generate, tiny, using
from support.watch import fingerprint

TEXT = "Sphinx of black quartz, judge my vow. The five boxing wizards jump quickly. " * 2
POLICY, SHORT = "graphkv:snapkv(window=8)", {"max_new_tokens": 8}


@pytest.fixture
def reader(model, tokenizer):
    return Reader(model, tokenizer, POLICY, budget=32)


def prompt(tokenizer, text=TEXT, question="Who?"):
    return torch.tensor([Prompts(tokenizer).question(text, question)])


@pytest.mark.parametrize("beams", [1, 3])
def test_an_answer_is_what_generate_gives_and_states_its_cost(reader, model, tokenizer, beams):
    before, pieces, ids = fingerprint(model), [], prompt(tokenizer)
    answer = reader.ask(TEXT, "Who?", on_text=pieces.append, num_beams=beams, **SHORT)
    assert fingerprint(model) == before
    with kvsift.sift(model, POLICY, budget=32) as cache:
        expected = generate(model, ids, cache, new=8, num_beams=beams)[0][0, -8:]
    with kvsift.sift(model, POLICY, budget=32) as cache:
        generate(model, ids, cache, new=1, num_beams=beams)
    assert answer.token_ids == tuple(expected.tolist())
    assert str(answer) == "".join(pieces) == tokenizer.decode(expected, skip_special_tokens=True)
    assert (answer.prompt_tokens, answer.kept_tokens, answer.finish_reason) == (
        ids.shape[1],
        32,
        "length",
    )
    assert answer.cache_bytes == cache.stats().cache_bytes
    assert answer.full_cache_bytes == cache.stats().full_cache_bytes
    assert min(answer.ttft_s, answer.tokens_per_s) > 0


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "seed": 3}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("ahead", [False, True])
def test_a_batch_gives_each_solo_answer_as_rows_stop(reader, model, options, ahead):
    pairs = [(TEXT, "Who?"), ("Hi.", "What?"), (TEXT * 2, "Where, and when?")]
    model.generation_config.eos_token_id = [reader.ask(*pairs[0], **options, **SHORT).token_ids[2]]
    solo = [reader.ask(*pair, **options, **SHORT) for pair in pairs]
    reader._pipeline.engine.overlaps_steps = ahead
    batch = reader.ask_many(pairs, **options, **SHORT)
    for field in ("token_ids", "text", "finish_reason", "cache_bytes"):
        assert [getattr(a, field) for a in batch] == [getattr(a, field) for a in solo]
    if "num_beams" not in options:
        assert {answer.finish_reason for answer in batch} == {"stop", "length"}


def test_sampling_follows_its_seed(reader):
    first, again, other = (reader.ask(TEXT, "Who?", top_p=0.95, seed=s, **SHORT) for s in (1, 1, 2))
    assert first.token_ids == again.token_ids != other.token_ids
    greedy = reader.ask(TEXT, "Who?", **SHORT).token_ids
    for narrow in ({"top_k": 1}, {"temperature": 1e-300}, {"temperature": 0}, {"top_p": 1e-9}):
        assert reader.ask(TEXT, "Who?", **narrow, **SHORT).token_ids == greedy


def test_sampling_draws_from_the_tempered_distribution():
    torch.manual_seed(0)
    rows = [SamplerState(SamplingParams(temperature=0.5, top_k=3))] * 4000
    drawn = collections.Counter(
        sample(torch.tensor([1.0, 2, 3, 4]).log().expand(4000, 4), rows).tolist()
    )
    assert [drawn[token] / 4000 for token in range(4)] == pytest.approx(
        [0, 4 / 29, 9 / 29, 16 / 29], abs=0.025
    )


def test_a_document_is_read_once_and_questions_a_b_a_each_equal_a_fresh_run(
    reader, model, tokenizer
):
    document, read = reader.read(TEXT), []
    before = document.stats()
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: read.append(x[0].numel())
    )
    answers = [document.ask(question, **SHORT) for question in ("Who?", "When?", "Who?")]
    hook.remove()
    assert max(read) < 30
    assert document.stats() == before
    assert before.kept_tokens == (32,)
    for answer, question in zip(answers, ("Who?", "When?", "Who?"), strict=True):
        ids = prompt(tokenizer, question=question)
        with kvsift.sift(model, POLICY, budget=32) as cache:
            model(ids[:, : before.seen_tokens[0]], **using(cache))
            assert list(answer.token_ids) == generate(model, ids, cache, new=8)[0][0, -8:].tolist()
    together = document.ask_many(["Who?", "When?", "Who?"], **SHORT)
    assert [a.token_ids for a in together] == [a.token_ids for a in answers]


def test_a_chat_reads_only_what_is_new_and_holds_its_budget(reader, model):
    chat, read = reader.chat(system="Be brief.", reuse="cut"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel()))
    chat.ask(TEXT, **SHORT)
    for message in ("And then?", "Why?"):
        read.clear()
        answer = chat.ask(message, **SHORT)
        assert read[0] < 60 < len(TEXT) < answer.prompt_tokens
        assert (answer.kept_tokens, chat.stats().kept_tokens) == (32, (32 + 7,))
    assert [m["role"] for m in chat.messages] == ["system", *["user", "assistant"] * 3]


@pytest.mark.parametrize("edited", [0, 1], ids=["the question", "the answer"])
def test_a_chat_whose_history_changed_equals_stock(model, tokenizer, edited):
    chat = Reader(model, tokenizer, "full").chat()
    chat.ask(TEXT, **SHORT)
    chat.messages[edited]["content"] = "Something else."
    answer = chat.ask("Why?", **SHORT)
    inputs = tokenizer.apply_chat_template(
        chat.messages[:-1], add_generation_prompt=True, return_tensors="pt"
    )
    assert list(answer.token_ids) == generate(model, inputs, new=8)[0][0, -8:].tolist()


def test_an_interrupted_turn_leaves_the_chat_as_it_was(reader):
    def interrupt(_):
        raise KeyboardInterrupt

    chats = [reader.chat(), reader.chat()]
    for chat in chats:
        chat.ask(TEXT, **SHORT)
    with pytest.raises(KeyboardInterrupt):
        chats[0].ask("Never mind.", on_text=interrupt)
    assert chats[0].ask("Why?", **SHORT).token_ids == chats[1].ask("Why?", **SHORT).token_ids


def test_the_answer_ends_with_the_context(tokenizer):
    n = prompt(tokenizer).shape[1]
    answer = Reader(tiny("gpt2", max_position_embeddings=n + 3), tokenizer).ask(TEXT, "Who?")
    assert (len(answer.token_ids), answer.finish_reason) == (4, "length")


def test_the_reader_crosses_phi3s_original_context_as_generate_does(tokenizer):
    ids = prompt(tokenizer)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny("phi3", original_max_position_embeddings=ids.shape[1] + 2, rope_parameters=rope)
    with kvsift.sift(model, POLICY, budget=32) as cache:
        expected = generate(model, ids, cache, new=8)[0][0, -8:].tolist()
    assert (
        list(Reader(model, tokenizer, POLICY, budget=32).ask(TEXT, "Who?", **SHORT).token_ids)
        == expected
    )


def test_text_streams_in_whole_characters(tokenizer):
    stream = Detokenizer(tokenizer)
    pieces = map(stream.put, tokenizer.encode("a<|end|> 漢😀é"))
    assert list(filter(None, pieces)) == ["a", " ", "漢", "😀", "é"]
    assert stream.flush() == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.ask(" ", "Who?"), "document is empty"),
        (lambda r: r.ask(TEXT, ""), "question is empty"),
        (lambda r: r.ask(TEXT.encode(), "Who?"), "must be a str"),
        (lambda r: r.ask(TEXT, "Wh\udce9?"), "not valid Unicode"),
        (lambda r: r.read(TEXT * 10), "past the model's context"),
        (lambda r: r.read(TEXT).ask_many("Who?"), "list of questions"),
        (lambda r: r.ask(TEXT, "Who?", max_tokens=3), "Did you mean 'max_new_tokens'"),
        (lambda r: r.ask(TEXT, "Who?", top_p=1.5), "top_p must be"),
        (lambda r: r.ask(TEXT, "Who?", temperature=1, num_beams=2), "Beam search"),
    ],
)
def test_bad_input(reader, call, message):
    with pytest.raises(KvsiftError, match=message):
        call(reader)
