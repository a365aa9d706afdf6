import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsift import KvsiftError
from kvsift.models.prompts import Prompts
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
