"""A cache in memory is used only by the model that filled it."""

import peft
import pytest
import torch

from kvsift import Document, KvsiftError, Reader

TEXT = "The spare key is under the blue pot. " * 3
SHORT = {"max_new_tokens": 3}


def lora(target="k_proj"):
    return peft.LoraConfig(target_modules=[target], init_lora_weights=False)


@pytest.fixture
def adapted(model):
    adapted = peft.get_peft_model(model, lora(), "first")
    adapted.add_adapter("second", lora())
    return adapted.eval()


def first_layer(adapted):
    return adapted.base_model.model.model.layers[0].self_attn.k_proj


def swap_weights(adapted):
    weights = peft.get_peft_model_state_dict(adapted, adapter_name="second")
    peft.set_peft_model_state_dict(adapted, weights, "first")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.set_adapter("second"), "the adapter 'first', not the adapter 'second'"),
        (lambda m: m.base_model.disable_adapter_layers(), "the adapter 'first', not no adapter"),
        (lambda m: m.merge_adapter(), "the adapter 'first', not the merged adapter 'first'"),
        (lambda m: m.unload(), "the adapter 'first', not no adapter"),
        (lambda m: first_layer(m).scale_layer(2), "the adapter 'first' at scale 1.0, not 2.0"),
        (swap_weights, "other weights in the adapter 'first'"),
        (lambda m: setattr(m.config, "sliding_window", 9), "sliding_window None, not 9"),
    ],
)
def test_a_document_and_a_chat_refuse_a_changed_model(adapted, tokenizer, tmp_path, change, cause):
    reader = Reader(adapted, tokenizer, budget=48)
    (document := reader.read(TEXT)).save(tmp_path / "before")
    loaded = Document.load(tmp_path / "before", adapted, tokenizer)
    about_it, chat = document.chat(), reader.chat()
    chat.ask("Hello.", **SHORT)
    change(adapted)
    for use in (
        lambda: document.ask("Where?", **SHORT),
        lambda: document.ask_many(["Where?"], **SHORT),
        lambda: document.save(tmp_path / "after"),
        document.chat,
        lambda: loaded.ask("Where?", **SHORT),
        lambda: about_it.ask("Where?", **SHORT),
        lambda: chat.ask("Go on.", **SHORT),
    ):
        with pytest.raises(KvsiftError, match=f"The model has changed .*: it had {cause}"):
            use()
    assert not (tmp_path / "after").exists()
    assert len(chat.messages) == 2


def test_an_adapter_added_after_the_reading_is_noticed_even_once_merged(model, tokenizer):
    document = Reader(model, tokenizer, budget=48).read(TEXT)
    expected = document.ask("Where?", **SHORT).token_ids
    adapted = peft.get_peft_model(model, lora()).eval()
    with pytest.raises(KvsiftError, match="no adapter, not the adapter 'default'"):
        document.ask("Where?", **SHORT)
    with adapted.disable_adapter():
        assert document.ask("Where?", **SHORT).token_ids == expected
    adapted.merge_and_unload()
    with pytest.raises(KvsiftError, match="other weights"):
        document.ask("Where?", **SHORT)


def test_a_document_answers_again_once_the_model_is_changed_back(adapted, tokenizer):
    document = Reader(adapted, tokenizer, budget=48).read(TEXT)
    expected = document.ask("Where?", **SHORT).token_ids
    adapted.add_adapter("third", lora("v_proj"))
    adapted.set_adapter("third")
    adapted.set_adapter("first")
    with torch.no_grad():
        adapted.merge_adapter()
        adapted.unmerge_adapter()
    assert document.ask("Where?", **SHORT).token_ids == expected


def test_a_chat_that_holds_no_cache_follows_the_model(adapted, tokenizer):
    reader = Reader(adapted, tokenizer, budget=48)
    unused, rereading = reader.chat(), reader.chat(reuse="none")
    rereading.ask("Hello.", **SHORT)
    adapted.set_adapter("second")
    rereading.ask("Go on.", **SHORT)
    assert unused.ask("Hello.", **SHORT).token_ids == reader.chat().ask("Hello.", **SHORT).token_ids
