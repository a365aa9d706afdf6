"""A selector of one's own, in Python and on the command line."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import kvsift
from kvsift import Document, KvsiftError, PartRep, Reader
from support.evaluating import records
from support.repeating import CUE, QUESTION, SAID, TEXT, templated, tokens_through

MODULE = """
def digits(tokens, sign=1):
    return [sign * text.isdigit() for text in tokens.texts]

def by_loss(tokens, sign=1):
    return sign * tokens.losses

by_loss.needs = ("losses",)
"""


class Declared:
    def __init__(self, score, **declarations):
        vars(self).update(declarations, score=score)

    def __call__(self, tokens):
        return self.score(tokens)


BY_LOSS = Declared(lambda tokens: tokens.losses, needs=("losses",))


def picked(model, tokenizer, selector, tau=0.2):
    return kvsift.rewrite(model, tokenizer, TEXT, PartRep(selector=selector, tau=tau)).split(CUE)[1]


@pytest.fixture
def module(evaluate):
    Path("my_selectors.py").write_text(MODULE)
    yield
    sys.modules.pop("my_selectors", None)


def test_a_plain_function_picks_with_no_pass_of_the_model(model, tokenizer):
    def digits(tokens):
        return [text.isdigit() for text in tokens.texts]

    with tokens_through(model.model.layers[0].mlp) as counts:
        assert picked(model, tokenizer, digits, tau=0.06) == "1984"
    assert not counts


def test_it_is_given_what_the_built_in_selectors_use(model, tokenizer):
    by_attention = Declared(lambda tokens: tokens.attention, needs=("attention",))
    assert picked(model, tokenizer, BY_LOSS) == picked(model, tokenizer, "surprisal")
    assert picked(model, tokenizer, by_attention) == picked(model, tokenizer, "attention")


def test_it_sees_the_users_text_with_its_hidden_states(model, tokenizer):
    seen = []
    selector = Declared(lambda tokens: seen.append(tokens) or tokens.positions, layers=(2,))
    Reader(model, tokenizer, repeat=PartRep(selector=selector)).ask(
        TEXT, QUESTION, max_new_tokens=1
    )
    (tokens,), ids = seen, templated(tokenizer, f"{SAID}\n\n")
    assert "".join(tokens.texts).strip() == SAID
    assert tokens.ids.tolist() == ids[0, tokens.positions].tolist()
    expected = model(ids, output_hidden_states=True).hidden_states[2][0, tokens.positions]
    torch.testing.assert_close(tokens.states[2], expected)


def test_a_saved_document_keeps_its_scores_for_that_selector_alone(model, tokenizer, tmp_path):
    def by_loss(tokens, signs):
        return signs[0] * tokens.losses

    def method_with(sign):
        (selector := partial(by_loss, signs=(sign,))).needs = ("losses",)
        return PartRep(selector=selector)

    method, path = method_with(1), tmp_path / "saved"
    Reader(model, tokenizer, repeat=method).read(TEXT).save(path)
    answer = Document.load(path, model, tokenizer, repeat=method).ask(QUESTION, max_new_tokens=8)
    reader = Reader(model, tokenizer, repeat="partrep(selector=surprisal)")
    assert answer.token_ids == reader.ask(TEXT, QUESTION, max_new_tokens=8).token_ids
    with pytest.raises(KvsiftError, match="lacks the scores"):
        Document.load(path, model, tokenizer, repeat=method_with(-1))


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (lambda tokens: tokens.losses, "must set needs"),
        (lambda tokens: tokens.states, "must set layers"),
        (lambda tokens: [1, 2], r"numbers, one for each token, not a shape of \[2\]"),
        (lambda tokens: None, "not NoneType"),
        (lambda tokens: tokens.ids * torch.nan, "NaN"),
        (lambda tokens, more: 0, "is not a selector"),
        (Declared(len, needs="losses"), "must be a tuple"),
        (Declared(len, needs=("loses",)), "Did you mean 'losses'"),
        (Declared(len, layers=(9,)), "no layer 9"),
        ("suprisal", "Did you mean 'surprisal'"),
        ("random(seed=1)", "takes no options"),
        ("no_such_module:pick", "Cannot load the selector"),
    ],
)
def test_a_selector_is_held_to_its_contract(model, tokenizer, selector, message):
    with pytest.raises(KvsiftError, match=message):
        picked(model, tokenizer, selector)


def test_the_command_takes_an_import_path(command, saved_model, module):
    Path("text.txt").write_text(TEXT)
    options = "--model", saved_model, "--tau=0.06", "--selector=my_selectors:digits(sign=2)"
    assert command("repeat", "text.txt", *options)[1].endswith(f"{CUE}1984")


def test_eval_sweeps_its_options_and_notices_an_edit(evaluate, module):
    own = "partrep(selector=my_selectors:by_loss(sign={}),tau=0.3)"
    options = f"--repeat={own.format('1|-1')},partrep(selector=surprisal|low-loss,tau=0.3)"
    status, _, err = evaluate(options, "--samples=1")
    assert status == 0, err
    kl = {label: outcome["kl"] for label, outcome in records()[0]["outcomes"].items()}
    expected = [kl[f"repeat:partrep(selector={n},tau=0.3)"] for n in ("surprisal", "low-loss")]
    assert [kl[f"repeat:{own.format(sign)}"] for sign in (1, -1)] == pytest.approx(expected)
    assert expected[0] != pytest.approx(expected[1])
    Path("my_selectors.py").write_text(f"{MODULE}\nEDITED = True\n")
    assert "selector whose code has since changed" in evaluate(options, "--samples=1")[2]
