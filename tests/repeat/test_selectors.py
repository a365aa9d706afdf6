"""Each selector picks what a plain reading of its formula picks."""

import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import kvsift
from kvsift import KvsiftError, PartRep, Reader
from kvsift.models import capture
from support.models import byte_tokenizer, tiny
from support.repeating import CUE, random_gate, templated, tokens_through
from support.watch import Operations

# Distinct signs, so that each picked token shows, and no space is put between two.
SIGNS = "!#$%&()*+,-./:;=?@[]^`{}~"
OPENING = 6  # <|start|>user\n


def picked(model, tokenizer, **options):
    return kvsift.rewrite(model, tokenizer, SIGNS, PartRep(tau=0.2, **options)).split(CUE)[1]


def top_five(scores):
    best = sorted(range(len(SIGNS)), key=lambda at: -scores[OPENING + at])[:5]
    return "".join(SIGNS[at] for at in sorted(best))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 8.0}),
        ("gemma4_text", {}),
        ("mamba", {}),
    ],
)
def test_surprisal_is_the_models_true_loss(family, changes, tokenizer, monkeypatch):
    monkeypatch.setattr(capture, "_LOGITS_PER_CPU_BLOCK", 7 * 260)
    model, ids = tiny(family, **changes), templated(tokenizer, SIGNS)
    logits = model(ids).logits[0]
    losses = [0] + [-logits[t - 1].log_softmax(0)[ids[0, t]] for t in range(1, ids.shape[1])]
    assert picked(model, tokenizer, selector="surprisal") == top_five(losses)
    assert picked(model, tokenizer, selector="low-loss") == top_five([-loss for loss in losses])


@pytest.mark.parametrize("selector", ["surprisal", "attention"])
def test_no_matrix_of_the_prompt_by_the_vocabulary_or_by_itself(selector, tokenizer, monkeypatch):
    monkeypatch.setattr(capture, "_LOGITS_PER_CPU_BLOCK", 16 * 4000)
    monkeypatch.setattr("kvsift.attention.torch_prefill._WEIGHTS_PER_BLOCK", {"cpu": 2**16})
    model = tiny("llama", vocab_size=4000)
    reader = Reader(model, tokenizer, repeat=PartRep(selector=selector))
    with Operations() as operations:
        answer = reader.ask(SIGNS * 30, "?", max_new_tokens=1)
    assert operations.largest < 4 * answer.prompt_tokens**2


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text", "bloom"])
def test_attention_is_what_a_token_receives_over_all_layers(family, tokenizer):
    model = tiny(family)
    ids = templated(tokenizer, SIGNS + "\n\n")[:, : OPENING + len(SIGNS) + 2]
    weights = model(ids, output_attentions=True).attentions
    received = sum(layer[0].mean(dim=0).sum(dim=0) for layer in weights)
    model.config._attn_implementation = "eager" if family == "bloom" else "sdpa"
    assert picked(model, tokenizer, selector="attention") == top_five(received)


def test_attention_is_refused_where_there_is_none(tokenizer):
    with pytest.raises(KvsiftError, match="mamba models show no attention"):
        picked(tiny("mamba"), tokenizer, selector="attention")


def test_random_follows_its_seed_and_runs_no_layer(model, tokenizer):
    with tokens_through(model.get_input_embeddings()) as counts:
        draws = [picked(model, tokenizer, selector="random", seed=seed) for seed in (0, 1, 0)]
    assert draws[0] == draws[2] != draws[1]
    assert len(draws[0]) == 5
    assert not counts


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("kind", ["mlp", "linear"])
def test_the_gate_is_the_papers_formula_on_its_layer(family, kind, tokenizer, tmp_path):
    model = tiny(family)
    path = random_gate(tmp_path / "g.safetensors", model, tokenizer, layer=2, kind=kind)
    stored, scores = load_file(path), []
    for h in model(templated(tokenizer, SIGNS), output_hidden_states=True).hidden_states[2][0]:
        q = stored["first.weight"] @ h
        q = stored["second.weight"] @ F.silu(q) if kind == "mlp" else q
        shares = (stored["keys"] @ q / math.sqrt(64)).softmax(0)
        scores.append(torch.sigmoid(stored["values"] @ shares))
    assert picked(model, tokenizer, gate=path) == top_five(scores)


def test_rewriting_with_a_gate_stops_at_its_layer(model, tokenizer, tmp_path):
    gate = random_gate(tmp_path / "g.safetensors", model, tokenizer, layer=2, kind="transformer")
    second, third = model.model.layers[1:]
    with tokens_through(second.mlp) as reached, tokens_through(third.mlp) as beyond:
        picked(model, tokenizer, gate=gate)
    assert (len(reached), beyond) == (1, [])


def test_with_no_gate_partrep_says_so_once_and_uses_surprisal(model, tokenizer, user_gate_folder):
    random_gate(user_gate_folder / "other.safetensors", tiny("qwen3"), tokenizer)
    with pytest.warns(UserWarning, match="surprisal.*kvsift gate train CORPUS --model") as said:
        assert picked(model, tokenizer) == picked(model, tokenizer, selector="surprisal")
    assert len(said) == 1
    with pytest.raises(KvsiftError, match=r"No gate fits.*kvsift gate train"):
        picked(model, tokenizer, selector="gate")


def test_the_first_token_of_all_is_never_picked_for_its_loss(model):
    tokenizer = byte_tokenizer(template=None)
    for selector in ("surprisal", "low-loss"):
        rewritten = kvsift.rewrite(model, tokenizer, SIGNS, PartRep(selector=selector, tau=0.97))
        assert rewritten == SIGNS + CUE + SIGNS[1:]
