"""A saved document answers as it did, and only on its own model."""

import io
import json
import sys
from datetime import datetime
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

import kvsift
from kvsift import Document, KvsiftError, Reader
from kvsift.eviction.names import built_in_policy, parse_policy, policy_text
from kvsift.eviction.scorers import BUILT_IN
from kvsift.reader.saved import DOCUMENT
from support.models import CHATML, byte_tokenizer, sentencepiece_tokenizer, tiny

TEXT = "The spare key is under the blue pot. Le café brûle <|end|> pellets. " * 3
SHORT = {"max_new_tokens": 8}
FORMAT_1 = Path(__file__).parents[1] / "formats" / "document-1.kvsift"
FORMAT_2 = FORMAT_1.with_name("document-2.kvsift")


def asked(document, model):
    """Every logit of an answer, and how many tokens were read for it."""
    logits, read = [], []
    document._prefilled.pipeline.engine.warm_up()
    with (
        model.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0, -1])),
        model.get_input_embeddings().register_forward_hook(lambda *c: read.append(c[2].shape[1])),
    ):
        document.ask("Where?", **SHORT)
    return torch.stack(logits), sum(read)


@pytest.fixture
def path(tmp_path, model, tokenizer):
    Reader(model, tokenizer, budget=48).read(TEXT).save(tmp_path / "doc.kvsift")
    return tmp_path / "doc.kvsift"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma2", {"policy": "graphkv(rounds=2):snapkv(window=4,pooling=max)", "budget": "25%"}),
        ("llama", {"policy": "kvzip", "chunk": 60}),
        ("llama", {"policy": "ada:h2o(window=4)", "budget": "5KiB", "cache_bits": 8, "hold": True}),
        ("llama", {"renumber": True, "chunk": 60}),
        ("llama", {"policy": "full"}),
        ("llama", {"repeat": "partrep(selector=surprisal)"}),
    ],
)
def test_a_loaded_document_gives_the_same_logits_and_reads_no_more(
    tmp_path, tokenizer, family, options
):
    model, again = tiny(family), tiny(family)
    document = Reader(model, tokenizer, **{"budget": 48} | options).read(TEXT)
    document.save(tmp_path / "doc")
    loaded = Document.load(tmp_path / "doc", again, tokenizer, repeat=options.get("repeat"))
    (before, read), (after, read_after) = asked(document, model), asked(loaded, again)
    assert torch.equal(before, after)
    assert read == read_after < len(TEXT)
    assert loaded.stats() == document.stats()


def test_sixteen_bits_survive(tmp_path, model, tokenizer):
    document = Reader(model.bfloat16(), tokenizer, budget=48).read(TEXT)
    document.save(tmp_path / "doc")
    loaded = Document.load(tmp_path / "doc", model, tokenizer)
    assert torch.equal(asked(document, model)[0], asked(loaded, model)[0])


def test_format_1_still_opens(model, tokenizer):
    loaded = Document.load(FORMAT_1, model, tokenizer)
    fresh = Reader(model, tokenizer, "recital", budget=24).read(TEXT)
    torch.testing.assert_close(asked(loaded, model), asked(fresh, model), atol=1e-3, rtol=0)


def test_format_2_still_opens_and_answers_as_it_did_in_its_release(model, tokenizer):
    loaded = Document.load(FORMAT_2, model, tokenizer)
    assert loaded.stats().kept_tokens == (80,)
    assert loaded.ask("Where?", **SHORT).token_ids == (105, 207, 253, 246, 27, 70, 253, 32)


def test_a_template_that_states_the_date_still_fits_on_another_day(tmp_path, model, monkeypatch):
    dated = byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)
    clock = type("Clock", (), {"now": lambda: datetime(2001, 2, 3)})
    monkeypatch.setattr("kvsift.reader.document.datetime", clock)
    Reader(model, dated, budget=48).read(TEXT).save(tmp_path / "doc")
    assert asked(Document.load(tmp_path / "doc", model, dated), model)[1] < 40


def adapted(seed=0, alpha=8):
    model = tiny("llama")
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, lora_alpha=alpha)
    return peft.get_peft_model(model, config)


def tuned():
    model = tiny("llama")
    model.model.layers[1].mlp.up_proj.weight[40:] += 0.001
    return model


def quantised():
    model = tiny("llama")
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    return model


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: tiny("qwen3"), "architecture llama, not qwen3"),
        (lambda: tiny("llama", num_hidden_layers=2), "layers 3, not 2"),
        (lambda: tiny("llama").bfloat16(), "dtype float32, not bfloat16"),
        (lambda: tiny("llama", rope_theta=500.0), "rotary settings .*10000.*, not .*500"),
        (lambda: tiny("llama", rms_norm_eps=0.1), "rms_norm_eps 1e-06, not 0.1"),
        (lambda: tiny("llama", hidden_act="gelu"), "hidden_act silu, not gelu"),
        (lambda: tiny("llama", sliding_window=16), "sliding_window None, not 16"),
        (quantised, "quantisation none, not .*gptq"),
        (tuned, "other weights"),
        (adapted, "no adapter"),
    ],
)
def test_another_model_is_refused_by_name(path, tokenizer, other, cause):
    with pytest.raises(KvsiftError, match=f"doc.kvsift does not fit .* with {cause}"):
        Document.load(path, other(), tokenizer)


def test_settings_that_change_nothing_are_no_reason_to_refuse(path, tokenizer):
    inert = {"attention_dropout": 0.1, "use_cache": False, "eos_token_id": 2, "exported_by": "me"}
    other = tiny("llama", max_position_embeddings=4096, transformers_version="5.0.0", **inert)
    assert Document.load(path, other, tokenizer).stats().kept_tokens == (48,)


def test_format_2_still_knows_its_adapter_and_scale(model, tokenizer):
    path = FORMAT_2.with_name("document-2-adapter.kvsift")
    assert Document.load(path, adapted(alpha=3), tokenizer).stats().kept_tokens == (16,)
    for other, cause in [(model, "an adapter"), (adapted(), "the adapter at another scale")]:
        with pytest.raises(KvsiftError, match=f"with {cause}"):
            Document.load(path, other, tokenizer)


def test_a_scale_that_differs_in_one_layer_is_refused(tmp_path, tokenizer):
    Reader(model := adapted(), tokenizer, budget=40).read(TEXT).save(tmp_path / "doc")
    model.base_model.model.model.layers[0].self_attn.k_proj.scale_layer(2)
    with pytest.raises(KvsiftError, match="the adapter at another scale"):
        Document.load(tmp_path / "doc", model, tokenizer)


def test_another_tokenizer_or_template_is_refused(path, model):
    for tokenizer in (sentencepiece_tokenizer(), byte_tokenizer("Hello " + CHATML)):
        with pytest.raises(KvsiftError, match="another tokenizer"):
            Document.load(path, model, tokenizer)


def test_an_adapter_must_be_the_same_and_a_disabled_one_is_none(path, model, tokenizer):
    with (lora := adapted()).disable_adapter():
        assert Document.load(path, lora, tokenizer).stats().kept_tokens == (48,)
    Reader(lora, tokenizer, budget=40).read(TEXT).save(path)
    assert Document.load(path, adapted(), tokenizer).stats().kept_tokens == (40,)
    for other, cause in [(model, "an"), (adapted(1), "another"), (adapted(alpha=4), "the")]:
        with pytest.raises(KvsiftError, match=f"with {cause} adapter"):
            Document.load(path, other, tokenizer)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
        lambda data: data.replace(b'\\"48\\"', b'\\"49\\"'),
        lambda data: b"",
        lambda data: b"Only text.",
    ],
    ids=["short", "bit", "header", "empty", "text"],
)
def test_damage_is_refused_by_name(path, model, tokenizer, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(KvsiftError, match=r"doc\.kvsift is damaged"):
        Document.load(path, model, tokenizer)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 4}, "Upgrade kvsift"), ({"policy": "os:abort"}, "Unknown policy")],
)
def test_a_later_format_or_a_module_in_the_file_is_refused(path, model, tokenizer, change, cause):
    with DOCUMENT.reading(path, path) as content:
        DOCUMENT.write(path, content.description | change, content.tensors)
    with pytest.raises(KvsiftError, match=cause):
        Document.load(path, model, tokenizer)


def test_a_scorer_of_ones_own_must_be_given_again(tmp_path, model, tokenizer):
    scorer = kvsift.GraphKV(lambda layer: layer.values.norm(dim=-1))
    (document := Reader(model, tokenizer, scorer, budget=48).read(TEXT)).save(tmp_path / "doc")
    with pytest.raises(KvsiftError, match="scorer of your own"):
        Document.load(tmp_path / "doc", model, tokenizer)
    loaded = Document.load(tmp_path / "doc", model, tokenizer, policy=scorer)
    assert torch.equal(asked(document, model)[0], asked(loaded, model)[0])


@pytest.mark.parametrize(
    "text", [*BUILT_IN, "global(floor=0.5):graphkv(sources=1.0,clip=true):cake"]
)
def test_a_policy_survives_being_spelled_out(text):
    assert built_in_policy(policy_text(parse_policy(text))) == parse_policy(text)


def test_saving_replaces_only_a_saved_document(path, model, tokenizer):
    document, weights = Document.load(path, model, tokenizer), path.with_name("model.safetensors")
    safetensors.torch.save_file({"weight": torch.ones(1)}, weights)
    with pytest.raises(KvsiftError, match="exists and is not a saved document"):
        document.save(weights)
    with pytest.raises(KvsiftError, match="lacks the scores"):
        Document.load(path, model, tokenizer, repeat="partrep(selector=surprisal)")
    with pytest.raises(KvsiftError, match="bloom models, nor save"):
        Reader(tiny("bloom"), tokenizer, "full").read(TEXT).save(path)


@pytest.fixture
def compressed(command, saved_model):
    Path("notes.txt").write_text(TEXT)
    status, _, said = command("compress", "notes.txt", "--model", saved_model, "--budget=64")
    assert (status, "Kept 64 of" in said) == (0, True), said
    Path("notes.txt").unlink()
    return "notes.kvsift"


def test_the_commands_compress_and_then_ask_with_no_model_named(
    command, compressed, model, tokenizer
):
    status, printed, said = command("ask", compressed, "Where?", "--json", "--max-new-tokens=8")
    assert status == 0, said
    expected = Reader(model, tokenizer, budget=64).read(TEXT).ask("Where?", **SHORT)
    assert json.loads(printed)["answer"] == expected.text


def test_the_command_refuses_before_the_weights_load(command, compressed, tokenizer, request):
    request.getfixturevalue("no_weights")
    tiny("qwen3").save_pretrained("other")
    tokenizer.save_pretrained("other")
    Path("a.txt").write_text("Text.")
    for arguments, cause in [
        (("ask", compressed, "Why?", "--model=other"), "architecture llama, not qwen3"),
        (("ask", compressed, "Why?", "--budget=99"), "takes no --budget"),
        (("ask", compressed, "Why?", "--policy=h2o"), "keeps its own policy"),
        (("ask", compressed, "a.txt", "Why?", "--model=other"), "cannot be joined"),
        (("ask", "absent.kvsift", "Why?"), "no such file"),
        (("compress", "a.txt", "--model=other", "-o", "a.txt"), "exists and is not"),
    ]:
        status, _, said = command(*arguments)
        assert (status, cause in said) == (1, True), said


def typed(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_chat_holds_its_budget_and_starts_again(
    command, saved_model, monkeypatch, model, tokenizer
):
    typed(monkeypatch, "Tell me a story.\n\nGo on.\n/reset\nTell me a story.\n/exit\nUnread.\n")
    status, printed, said = command(
        "chat", "--model", saved_model, "--budget=64", "--max-new-tokens=70"
    )
    chat = Reader(model, tokenizer, budget=64, hold=True).chat()
    first, second = (chat.ask(m, max_new_tokens=70).text for m in ("Tell me a story.", "Go on."))
    assert (status, printed) == (0, f"{first}\n{second}\n{first}\n")
    kept = [int(line[1:].split()[0]) for line in said.splitlines() if line.startswith("[")]
    assert len(kept) == 3
    assert max(kept) <= 64


def test_chat_goes_on_from_a_saved_document(command, compressed, monkeypatch, model, tokenizer):
    typed(monkeypatch, "Where?\nWhy?\n")
    status, printed, said = command("chat", compressed, "--no-hold", "--max-new-tokens=8")
    chat = Reader(model, tokenizer, budget=64).read(TEXT).chat()
    expected = "".join(chat.ask(question, **SHORT).text + "\n" for question in ("Where?", "Why?"))
    assert (status, printed) == (0, expected), said
    assert chat.messages[0]["content"].startswith(TEXT)
    typed(monkeypatch, "Where?\n")
    assert (
        int(command("chat", compressed, "--max-new-tokens=70")[2].split("[")[-1].split()[0]) <= 64
    )


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ("ada(floor=0.2):graphkv(rounds=2):knorm", "ada:graphkv(rounds=2,combine=product):knorm"),
        ("graphkv(combine=product):knorm", "graphkv(coefficient=1):knorm"),
        (policy_text(parse_policy("graphkv:knorm")), "graphkv(coefficient=0.1):knorm"),
    ],
    ids=["format 1", "format 2", "today"],
)
def test_a_document_keeps_its_reading_of_graphkv(saved, meant, model, tokenizer, tmp_path):
    Reader(model, tokenizer, meant, budget=30).read(TEXT).save(path := tmp_path / "saved")
    with DOCUMENT.reading(path, path) as content:
        DOCUMENT.write(path, content.description | {"policy": saved}, content.tensors)
    loaded = Document.load(path, model, tokenizer)._prefilled
    assert loaded.pipeline.engine.policy.scorer == parse_policy(meant)
