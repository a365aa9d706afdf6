from pydoc_data.topics import topics
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from kvsift import KvsiftError
from kvsift.text.prompts import Prompts
from kvsift.text.tokenizer import PIECE, Piecewise
from support.models import CHATML, byte_tokenizer, sentencepiece_tokenizer


def unflagged_marker_tokenizer():
    tokenizer = byte_tokenizer(CHATML.replace("<|start|>", "<turn>"))
    tokenizer.add_tokens(["<turn>"])
    return tokenizer


PIECES = st.sampled_from(
    ["<|end|>", "<|start|>", "<turn>", "<|", "end|>", "\n", " ", "a", "{{ m }}"]
)


@pytest.mark.parametrize(
    "make", [byte_tokenizer, sentencepiece_tokenizer, unflagged_marker_tokenizer]
)
def test_markers_in_a_document_stay_text(make):
    tokenizer = make()
    prompts, markers = Prompts(tokenizer), tokenizer.added_tokens_decoder
    of_the_template = [token for token in prompts.question("x", "y") if token in markers]
    assert len(of_the_template) == 3

    @given(st.lists(PIECES, max_size=8).map("".join))
    def check(text):
        ids = prompts.question(f"x{text}", "<|end|>?")
        assert [token for token in ids if token in markers] == of_the_template
        messages = [{"role": "user", "content": f"x{text}\n\n<|end|>?"}]
        rendered = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        assert tokenizer.decode(ids) == rendered

    check()


def test_ordinary_text_gets_the_tokenizers_own_ids(tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " 漢 é\n"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Prompts(tokenizer).conversation(messages) == expected


def test_a_model_without_a_template_gets_a_plain_prompt():
    tokenizer = byte_tokenizer(template=None)
    ids = Prompts(tokenizer).question("Text<|end|>", "Why?")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "Text<|end|>\n\nWhy?\nAnswer:"


def test_a_template_that_raises_is_a_clear_error():
    prompts = Prompts(byte_tokenizer("{{ raise_exception('System role not supported') }}"))
    with pytest.raises(KvsiftError, match="System role not supported"):
        prompts.question("Text", "Why?")


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = "".join(topics.values())[:60_000] + "1234567" * 3000 + "漢字の文書。" * 3000 + " \n" * 99
    assert Piecewise(tokenizer).encode(text, True) == tokenizer.encode(text, verbose=False)


def test_a_late_turn_of_a_long_chat_tokenises_no_more_than_an_early_one(tokenizer):
    prompts, costs = Prompts(tokenizer), []
    for turns in (150, 500):
        messages = [
            {"role": "user", "content": f"Turn {n}. " + "Some words. " * 9} for n in range(turns)
        ]
        prompts.conversation(messages[:-1])
        with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            ids = prompts.conversation(messages)
        costs.append(sum(len(call.args[0]) for call in encode.call_args_list))
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert max(costs) < 2 * PIECE < len(ids) / 3
