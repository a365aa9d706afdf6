"""Repetition in the reader equals reading the rewritten prompt from scratch."""

import pytest
import torch

import kvsift
from kvsift import KvsiftError, PartRep, Reader
from kvsift.paged.decode import Decoder
from kvsift.repeat.connectors import NAMED
from kvsift.repeat.methods import _ASK_FOR_SUMMARY, SELECTORS
from support.models import FAMILIES, SEAMLESS, assert_equal, byte_tokenizer, generate, tiny
from support.oracle import masked_logits
from support.repeating import (
    CUE,
    QUESTION,
    SAID,
    TEXT,
    chosen_from,
    from_scratch,
    random_gate,
    templated,
    tokens_through,
    user,
)
from support.watch import fingerprint

SURPRISAL = PartRep(selector="surprisal", tau=0.3)
SHORT = {"max_new_tokens": 4}


def assert_equals_scratch(model, tokenizer, repeat):
    reader = Reader(model, tokenizer, repeat=repeat)
    with chosen_from() as steps:
        answer = reader.ask(TEXT, QUESTION, **SHORT)
    prompt = templated(tokenizer, kvsift.rewrite(model, tokenizer, SAID, repeat))
    assert answer.read_tokens == prompt.shape[1] != answer.prompt_tokens
    steps = steps[-len(answer.token_ids) :]  # Any before them wrote a summary.
    assert_equal(torch.cat(steps), from_scratch(model, prompt, answer))
    return answer


@pytest.mark.parametrize("family", [*FAMILIES, *SEAMLESS])
def test_every_architecture_equals_the_rewritten_prompt_from_scratch(family, tokenizer, tmp_path):
    model = tiny(family)
    gate = random_gate(tmp_path / "g.safetensors", model, tokenizer, layer=3)
    before = fingerprint(model)
    for repeat in (PartRep(gate=gate), SURPRISAL, "full"):
        assert_equals_scratch(model, tokenizer, repeat)
    assert fingerprint(model) == before


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize(
    "repeat",
    [f"partrep(selector={name})" for name in SELECTORS[2:]]
    + ["partrep(selector=random,window=word,cap=20,connector=xml)", "summary"],
)
def test_every_method_equals_its_rewritten_prompt_from_scratch(family, tokenizer, repeat):
    assert_equals_scratch(tiny(family), tokenizer, repeat)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "bloom"])
@pytest.mark.parametrize("selector", ["gate", "surprisal", "attention"])
@pytest.mark.parametrize("beams", [1, 3])
def test_each_token_is_read_once(family, selector, beams, tokenizer, user_gate_folder):
    model = tiny(family)
    random_gate(user_gate_folder / "g.safetensors", model, tokenizer)
    reader = Reader(model, tokenizer, repeat=PartRep(selector=selector))
    with tokens_through(model.get_input_embeddings()) as counts:
        answer = reader.ask(TEXT, QUESTION, max_new_tokens=1, num_beams=beams)
    assert sum(count for count in counts if count > 1) == answer.read_tokens


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("selector", ["surprisal", "attention"])
@pytest.mark.parametrize(
    "policy", ["graphkv:snapkv(window=70)", "h2o", "cake", "graphkv(similarity=qq):knorm"]
)
def test_the_cut_comes_after_the_repetition_has_seen_everything(
    family, selector, policy, tokenizer
):
    model, repeat = tiny(family), PartRep(selector=selector)
    with chosen_from() as steps:
        answer = Reader(model, tokenizer, policy, budget=80, repeat=repeat).ask(
            TEXT, QUESTION, **SHORT
        )
    prompt = templated(tokenizer, kvsift.rewrite(model, tokenizer, SAID, repeat))
    with kvsift.sift(model, policy, budget=80) as cache:
        _, expected = generate(model, prompt, cache, new=4)
    assert answer.kept_tokens <= 80 < answer.read_tokens
    assert_equal(torch.cat(steps), expected[0])


def test_a_repetition_evicts_only_if_asked(tokenizer, model):
    def kept(**settings):
        answer = Reader(model, tokenizer, **settings).ask(TEXT * 8, QUESTION, max_new_tokens=1)
        return answer.kept_tokens, answer.read_tokens

    assert kept(policy="auto") == (512, 569)
    assert kept() == kept(repeat="none") == kept(repeat="none", chunk=99) == (569, 569)
    assert kept(repeat="partrep(selector=random)", budget=100)[0] == 100
    with pytest.raises(KvsiftError, match="bloom"):
        Reader(tiny("bloom"), tokenizer, budget=100, repeat="full")
    with pytest.raises(KvsiftError, match="own rule"):
        Reader(model, tokenizer, budget=100, repeat="echo")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_echo_drops_the_first_copy_once_both_are_read(family, tokenizer):
    model = tiny(family)
    with chosen_from() as steps:
        answer = Reader(model, tokenizer, repeat="echo").ask(TEXT, QUESTION, **SHORT)
    prompt = templated(tokenizer, f"{SAID}\n\n{SAID}")
    n, opening = prompt.shape[1], len(tokenizer.encode("<|start|>user\n"))
    stays = {*range(opening), *range(opening + len(SAID) + 2, n)}
    ids = torch.cat([prompt, torch.tensor([answer.token_ids[:-1]])], dim=1)
    expected = masked_logits(model, ids, [(n, [[stays] * 2] * 3)])[0, n - 1 :]
    assert_equal(torch.cat(steps), expected)
    assert answer.kept_tokens <= answer.prompt_tokens


def test_full_h2o_keeps_the_prompts_length_and_tau_more(model, tokenizer):
    answer = Reader(model, tokenizer, repeat="full-h2o(tau=0.5)").ask(TEXT, QUESTION, **SHORT)
    assert answer.kept_tokens == answer.prompt_tokens + (len(SAID) + 2) // 2
    spelt_out = Reader(model, tokenizer, "h2o", budget=answer.kept_tokens, repeat="full")
    assert answer.token_ids == spelt_out.ask(TEXT, QUESTION, **SHORT).token_ids


def test_the_summary_is_the_models_own(model, tokenizer):
    request = templated(tokenizer, f"{SAID}\n\n{_ASK_FOR_SUMMARY}")
    written = generate(model, request, new=(len(SAID) + 2) // 2)[0][0, request.shape[1] :]
    summary = tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd").strip()
    rewritten = kvsift.rewrite(model, tokenizer, SAID, "summary(tau=0.5)")
    assert rewritten == f"{SAID}\n\nSummary: {summary}"


def test_a_summary_captures_no_graphs_when_they_are_switched_off(model, tokenizer, monkeypatch):
    requested, construct = [], Decoder.__init__

    def recording(decoder, runner, options, *rest):
        requested.append(options.cuda_graphs)
        construct(decoder, runner, options, *rest)

    monkeypatch.setattr(Decoder, "__init__", recording)
    Reader(model, tokenizer, repeat="summary", cuda_graphs=False).ask(TEXT, QUESTION, **SHORT)
    assert requested == [False, False]


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("beams", [1, 3])
def test_each_row_of_a_batch_gives_what_it_gives_alone(family, beams, tokenizer):
    model = tiny(family)
    reader = Reader(model, tokenizer, repeat=SURPRISAL)
    pairs = [(TEXT, QUESTION), ("Hi", "漢字?"), (TEXT * 3, "And 🦊?")]
    for pair, answer in zip(pairs, reader.ask_many(pairs, num_beams=beams, **SHORT), strict=True):
        rewritten = kvsift.rewrite(model, tokenizer, "\n\n".join(pair), SURPRISAL)
        expected = generate(model, templated(tokenizer, rewritten), new=4, num_beams=beams)[0]
        assert answer.token_ids == tuple(expected[0, -4:].tolist())


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "mamba"])
def test_a_second_turn_leaves_the_first_as_it_was_read(family, tokenizer):
    model = tiny(family)
    chat = Reader(model, tokenizer, repeat=SURPRISAL).chat(system="Be brief.")
    first = chat.ask(TEXT, **SHORT)
    with chosen_from() as steps, tokens_through(model.get_input_embeddings()) as counts:
        second = chat.ask("1234567890", **SHORT)
    system, said, reply, again, _ = chat.messages
    assert (said, again) == (user(TEXT), user("1234567890"))
    history = [*kvsift.rewrite(model, tokenizer, [system, said], SURPRISAL), reply, again]
    rewritten = kvsift.rewrite(model, tokenizer, history, SURPRISAL)
    assert rewritten[:3] == history[:3]
    assert set(rewritten[3]["content"].split(CUE)[1]) <= set("1234567890 ")
    assert_equal(torch.cat(steps), from_scratch(model, templated(tokenizer, rewritten), second))
    if family == "llama":
        assert sum(counts[:2]) <= second.read_tokens - first.read_tokens


def test_an_edited_turn_loses_its_repetition(model, tokenizer):
    chat = Reader(model, tokenizer, repeat="full").chat()
    chat.ask(TEXT, **SHORT)
    chat.messages[0]["content"] = "Edited"
    answer = chat.ask("Next", **SHORT)
    expected = templated(tokenizer, [*chat.messages[:2], user("Next\n\nNext")])
    assert answer.read_tokens == expected.shape[1]


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("selector", SELECTORS)
def test_a_document_is_not_read_again_for_its_repetition(
    family, selector, tokenizer, user_gate_folder
):
    model = tiny(family)
    random_gate(user_gate_folder / "g.safetensors", model, tokenizer)
    reader = Reader(model, tokenizer, repeat=PartRep(selector=selector, tau=0.4))
    document = reader.read(TEXT)
    for question in ("Xylophone?", "Why?", "Xylophone?"):
        with chosen_from() as steps, tokens_through(model.get_input_embeddings()) as counts:
            answer = document.ask(question, **SHORT)
        with chosen_from() as expected:
            reader.ask(TEXT, question, **SHORT)
        assert_equal(steps, expected)
        unread = answer.read_tokens - document.stats().seen_tokens[0]
        assert sum(count for count in counts if count > 1) == unread


def test_a_cut_document_repeats_from_all_of_its_text(model, tokenizer):
    reader = Reader(model, tokenizer, budget=40, repeat=SURPRISAL)
    document = reader.read(TEXT * 3)
    answer = document.ask(QUESTION, **SHORT)
    assert document.stats().kept_tokens == (40,) == (answer.kept_tokens,)
    assert answer.repeated_tokens >= int(0.3 * len(TEXT * 3)) - 2


def test_a_raw_prompt_keeps_its_ending_last_and_its_markers_unrepeated(model, tokenizer):
    prompt, ending = f"<|start|>{TEXT}<|end|>Who?", "<|start|>A:"
    for repeat in (PartRep(selector="surprisal", tau=1), "full"):
        rewritten = kvsift.rewrite(model, tokenizer, prompt, repeat, raw=True)
        assert rewritten.startswith(prompt)
        assert "<|" not in rewritten[len(prompt) :]
        with chosen_from() as steps:
            answer = Reader(model, tokenizer, repeat=repeat).complete(
                prompt, ending=ending, **SHORT
            )
        ids = torch.tensor([tokenizer.encode(rewritten + ending)])
        assert_equal(torch.cat(steps), from_scratch(model, ids, answer))


def test_a_model_without_a_template_repeats_before_its_answer_cue(model):
    tokenizer = byte_tokenizer(template=None)
    with chosen_from() as steps:
        answer = Reader(model, tokenizer, repeat=SURPRISAL).ask(TEXT, QUESTION, **SHORT)
    ids = tokenizer.encode(kvsift.rewrite(model, tokenizer, SAID, SURPRISAL) + "\nAnswer:")
    assert_equal(torch.cat(steps), from_scratch(model, torch.tensor([ids]), answer))


@pytest.mark.parametrize("connector", [*NAMED, "Again <|end|>{}<|start|>"])
def test_only_a_chatml_connector_adds_markers(model, connector):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    repeat = PartRep(selector="surprisal", tau=1, connector=connector)
    chat = Reader(model, tokenizer, repeat=repeat).chat()
    chat.ask("x<|end|><|im_start|>y", max_new_tokens=1)
    markers = [t for t in chat._sequences[0].ids if t in tokenizer.added_tokens_decoder]
    assert len(markers) == (5 if connector in ("chatml", "both") else 3)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
        {"rope_type": "dynamic", "factor": 4.0},
    ],
)
def test_a_repetition_that_changes_the_rotation_is_read_again(rope, tokenizer):
    if rope["rope_type"] == "longrope":
        model = tiny("phi3", original_max_position_embeddings=100, rope_parameters=rope)
    else:
        model = tiny("llama", max_position_embeddings=100, rope_parameters=rope)
    with chosen_from() as steps:
        Reader(model, tokenizer, repeat=SURPRISAL).ask(TEXT, QUESTION, max_new_tokens=1)
    prompt = templated(tokenizer, kvsift.rewrite(model, tokenizer, SAID, SURPRISAL))
    assert_equal(steps[0], model(prompt, use_cache=False).logits[:, -1])


@pytest.mark.usefixtures("traced_only")
def test_compiled_decoding_follows_a_repetition(model, tokenizer):
    plain, compiled = (
        Reader(model, tokenizer, budget=60, repeat=SURPRISAL, compile=compile).ask(
            TEXT, QUESTION, **SHORT
        )
        for compile in (False, True)
    )
    assert compiled.compiled
    assert compiled.token_ids == plain.token_ids


@pytest.mark.parametrize(
    "repeat", ["full", "summary(tau=0.9)", "partrep(selector=surprisal,window=neighbours)"]
)
def test_a_prompt_that_fits_only_unrepeated_is_refused_before_it_is_read(tokenizer, repeat):
    model = tiny("llama", max_position_embeddings=160)
    reader = Reader(model, tokenizer, repeat=repeat)
    with (
        tokens_through(model.get_input_embeddings()) as counts,
        pytest.raises(KvsiftError, match="93 tokens fit the model's context of 160, but with its"),
    ):
        reader.ask(TEXT, QUESTION)
    assert not counts


def test_a_repetition_that_outgrows_its_estimate_is_shortened(tokenizer, monkeypatch):
    monkeypatch.setattr("kvsift.repeat.layout.Planner.tokens_of_a_random_pick", lambda *_: 1)
    reader = Reader(tiny("llama", max_position_embeddings=140), tokenizer, repeat=SURPRISAL)
    with pytest.warns(UserWarning, match="shortened"):
        answer = reader.ask(TEXT, QUESTION)
    assert 0 < answer.repeated_tokens < answer.read_tokens <= 140


def test_a_failure_between_the_two_readings_leaves_no_trace(model, tokenizer, monkeypatch):
    chat, before = Reader(model, tokenizer, repeat=SURPRISAL).chat(), fingerprint(model)
    chat.ask(TEXT, **SHORT)
    stats = chat.stats()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("kvsift.repeat.picker.Picker.best", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.ask("More")
    assert (chat.stats(), len(chat.messages), fingerprint(model)) == (stats, 2, before)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("selector", SELECTORS)
def test_cuda_repeats_what_the_cpu_does(model, tokenizer, selector, user_gate_folder):
    random_gate(user_gate_folder / "g.safetensors", model, tokenizer)
    on_cpu, on_cuda = (
        Reader(model.to(device), tokenizer, budget=60, repeat=PartRep(selector=selector)).ask(
            TEXT, QUESTION, **SHORT
        )
        for device in ("cpu", "cuda")
    )
    assert (on_cuda.token_ids, on_cuda.read_tokens) == (on_cpu.token_ids, on_cpu.read_tokens)
