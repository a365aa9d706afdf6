"""A GGUF file's tokenizer and chat template, on the vocabularies in llama.cpp's source."""

import os
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import kvsift
from kvsift.llama_cpp.library import api, load_model
from kvsift.llama_cpp.tokenizer import LONGEST_WORD, GgufTokenizer
from kvsift.text.output_stream import Detokenizer
from kvsift.text.prompts import Prompts
from llama_engine.tiny_files import SMALL, SOURCE

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"


@cache
def tokenizer_of(name, template=TURNS):
    model = load_model(os.fsencode(SOURCE / "models" / f"ggml-vocab-{name}.gguf"), vocab_only=True)
    metadata = {"tokenizer.chat_template": template}
    return GgufTokenizer(
        SimpleNamespace(
            vocabulary=api.llama_model_get_vocab(model), metadata=metadata, control_tokens=()
        )
    )


def test_a_real_files_prompts_are_those_of_the_model_that_it_was_made_from():
    ours = Prompts(kvsift.load_gguf(SMALL)[1])
    theirs = Prompts(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = "Café , 12 345 . It 's <|im_end|> here ? 日本語\r\n\n  done. " * 500
    assert (ids := ours.question(text, "What?")) == theirs.question(text, "What?")
    assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "gemma-4"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_text_streams_back_as_it_went_in(name, text):
    tokenizer, text = tokenizer_of(name), f"A , b .{text}z"
    ids, stream = Prompts(tokenizer).plain(text), Detokenizer(tokenizer)
    assert tokenizer.decode(ids) == "".join(map(stream.put, ids)) + stream.flush() == text


@pytest.mark.parametrize("marker", ["<|tool_call>", "<bos>", "<turn|>"])
def test_a_marker_in_a_users_text_stays_text(marker):
    tokenizer = tokenizer_of("gemma-4", TURNS + "{% if tools %}<|tool_call>{% endif %}")
    (token,), prompts = tokenizer.encode(marker, add_special_tokens=False), Prompts(tokenizer)
    ids = prompts.question(f"Write {marker} now.", "Why?")
    assert ids.count(token) == prompts.question("Write now.", "Why?").count(token)
    assert f"Write {marker} now." in prompts.decode(ids)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe"])
def test_a_prompt_has_one_bos_whether_or_not_the_template_writes_it(name, opening):
    prompts = Prompts(tokenizer := tokenizer_of(name, opening + TURNS))
    raw = prompts.raw_turn(tokenizer.convert_ids_to_tokens(tokenizer.bos_token_id) + "Tide")
    for ids in (
        prompts.question("Tide.", "When?"),
        raw.encode(raw.text),
        raw.encode((raw.text, " in" * 9000)),
    ):
        assert ids[0] == tokenizer.bos_token_id != ids[1]


def test_a_template_is_jinja_with_transformers_extensions():
    template = "{% generation %}{{ messages | tojson }}{% endgeneration %}"
    rendered = Prompts(tokenizer_of("qwen2", template)).render([{"role": "user", "content": "é"}])
    assert rendered == '[{"role": "user", "content": "é"}]'


@pytest.mark.parametrize("unit", ["a", "語", " ", "!", "\n/", "a "])
def test_a_very_long_word_is_tokenised(files, unit):
    tokenizer, text = files.load("llama")[1], unit * 60_000
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("shift", range(-8, 2))
def test_splitting_a_long_word_breaks_no_marker(files, shift):
    tokenizer = files.load("llama")[1]
    assert tokenizer.encode("!" * (LONGEST_WORD + shift) + "<|end|>" + "!" * 99).count(2) == 1


def test_ordinary_text_is_never_split():
    tokenizer = tokenizer_of("llama-bpe")
    assert len(list(tokenizer._pieces("The tide, at 5 o'clock.\n" * 9000))) == 1
