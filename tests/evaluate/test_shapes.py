"""The `shapes` suite, and what it asks of a sweep: earlier turns, and answers that start late."""

import pytest
import torch

import kvsift
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.sweep import Conditions, Sweep
from kvsift.evaluate.tasks.shape_wordings import SPLITS
from kvsift.evaluate.tasks.shapes import SHAPES, shape
from kvsift.evaluate.tasks.source import Source
from kvsift.eviction.options import Mode
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.text.prompts import Prompts
from kvsift.workers.local import Loaded
from support.oracle import every_cut

TEXT = " ".join(map(str, range(100)))
SETTINGS = [Setting("linger", "40"), Setting("trail", "40")]


def texts_in(value):
    if isinstance(value, tuple):
        return set().union(*map(texts_in, value))
    return {value} if isinstance(value, str) else set()


def test_the_splits_share_no_wording():
    assert texts_in(SPLITS["dev"]).isdisjoint(texts_in(SPLITS["test"]))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", SHAPES)
def test_each_answer_is_planted_once_in_a_prompt_of_the_length(tokenizer, name, split):
    source = Source(prompts=Prompts(tokenizer), context=None, samples=3)
    for example in shape(source, name, 3000, split, "noise"):
        turn = example.turn(source.prompts)
        ids = turn.encode(turn.text)
        assert 2800 < len(ids) <= 3000
        assert all(tokenizer.decode(ids).count(answer) == 1 for answer in example.answers)


@pytest.mark.parametrize(
    "more",
    [
        {"context": TEXT, "lead": "Let me think about that."},
        {"context": "", "history": (("system", "Hi."), ("user", TEXT), ("assistant", "Yes."))},
    ],
)
def test_sharing_a_prefill_changes_no_outcome(model, tokenizer, more):
    example = Example(question="Why?", max_new_tokens=20, **more)
    shared, alone = (
        Sweep(
            Loaded(TransformersModel(model, Prompts(tokenizer))), Conditions(), example, SETTINGS
        ).run(share)
        for share in (True, False)
    )
    for label, outcome in shared.items():
        assert outcome == pytest.approx(alone[label], abs=1e-4)
    assert shared["linger@40"]["held_bytes"] > shared["linger@40"]["cache_bytes"]


@pytest.mark.parametrize(
    ("policy", "mode"), [("linger", {}), ("trail", {}), ("h2o", {}), ("linger", {"chunk": 50})]
)
def test_a_later_turn_is_cut_as_a_chat_cuts_it(model, tokenizer, policy, mode):
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcdefgh"))] *= 30
    chat = kvsift.Reader(model, tokenizer, policy, budget=40, **mode).chat()
    # An answer ends with a token that the history lacks, as it would at an end-of-turn marker.
    said = chat.ask(TEXT, max_new_tokens=5).text[:-1]
    chat.messages[1]["content"] = said
    with every_cut() as in_chat:
        chat.ask("Why?", max_new_tokens=20)
    assert in_chat
    history = ("user", TEXT), ("assistant", said)
    setting = Setting(policy, "40", mode=Mode(**mode))
    example = Example(context="", question="Why?", history=history, max_new_tokens=20)
    with every_cut() as in_sweep, torch.no_grad():
        Sweep(
            Loaded(TransformersModel(model, Prompts(tokenizer))), Conditions(), example, [setting]
        ).run()
    assert all(cut in in_sweep for cut in in_chat)


def test_a_run_folder_never_mixes_two_meanings_of_auto(evaluate, command, monkeypatch):
    assert evaluate("--budget=40")[0] == 0
    monkeypatch.setattr("kvsift.eviction.scorers.Auto.stands_for", "trail")
    for budget in (40, 48):
        status, _, said = evaluate(f"--budget={budget}")
        assert (status > 0, "in which auto was linger" in said) == (True, True)
    assert evaluate("--budget=40", "--policy=linger")[0] == command("report", "run")[0] == 0
