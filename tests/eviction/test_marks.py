"""What a user marks stays, and a marked question scores the rest."""

from itertools import chain

import pytest

import kvsift
from kvsift import Reader
from kvsift.reader.marking import Quotes
from kvsift.text.prompts import Prompts
from support.models import assert_equal, generate, tokens, using
from support.oracle import every_cut, masked_logits

TEXT = "Le café brûle. " + " ".join(map(str, range(100)))


def in_every_head(cut, positions):
    return all(head.issuperset(positions) for head in chain(*cut[1]))


@pytest.mark.parametrize("policy", ["auto", "linger", "pyramidkv", "ada:knorm", "cake"])
@pytest.mark.parametrize("mode", [{}, {"chunk": 70, "hold": True}])
def test_marked_tokens_survive_every_cut_within_the_budget(model, policy, mode):
    marks = {"keep": [range(3, 9), range(7, 12)], "focus": range(20, 26)}
    with kvsift.sift(model, policy, budget=70, **marks, **mode) as cache, every_cut() as cuts:
        sequence, logits = generate(model, tokens(250), cache, new=36)
    assert all(in_every_head(cut, [*range(3, 12), *range(20, 26)]) for cut in cuts)
    assert cache.stats().kept_tokens[0] <= 70 + 35 * (not mode)
    assert_equal(logits, masked_logits(model, sequence[:, :-1], cuts)[:, 249:])


def test_the_focus_is_prefilled_again_and_its_queries_score(model):
    seen = []

    class Spy(kvsift.Scorer):
        window = 32

        def score(self, layer):
            seen.append(layer.attention[..., -1, :].sum())
            return layer.attention.amax(dim=(1, 2))

    ids, fed = tokens(250), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0]))
    with kvsift.sift(model, Spy(), budget=60, focus=range(5, 15)) as cache:
        logits = model(ids, **using(cache)).logits
    assert fed[-1][0].tolist() == ids[0, [*range(250), *range(5, 15), *range(242, 250)]].tolist()
    assert all(total < 8 for total in seen)  # Some of each head's attention fell on the guide.
    assert cache.stats().seen_tokens == (250,)
    assert_equal(logits, model(ids).logits)


@pytest.mark.parametrize("quote", ["é brû", "Le", "98 99", " 5 6 "])
def test_a_quotation_covers_just_its_own_tokens(tokenizer, quote):
    prompts = Prompts(tokenizer)
    ids = prompts.question(TEXT, "Why?")
    (span,) = Quotes.of(quote).found_in(ids, prompts).keep
    assert prompts.decode(ids[span.start : span.stop]) == quote.strip()


def test_a_document_that_lost_a_marked_part_is_prefilled_again(model, tokenizer):
    document = Reader(model, tokenizer, "streaming", budget=40).read(TEXT)
    with every_cut() as cuts:
        document.ask("Why?", keep="café", max_new_tokens=2)
    start = len(Prompts(tokenizer).opening) + 3
    assert in_every_head(cuts[-1], range(start, start + 5))


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"keep": "absent"}, "does not hold the marked text 'absent'"),
        ({"focus": " "}, "focus"),
        ({"keep": TEXT[:30]}, "marked tokens.*do not fit"),
        ({"keep": ["1"] * 33}, "At most 32"),
    ],
)
def test_bad_marks_are_refused(model, tokenizer, marks, message):
    with pytest.raises(kvsift.KvsiftError, match=message):
        Reader(model, tokenizer, budget=40).ask(TEXT, "Why?", **marks)


def test_the_command_takes_marks(command, saved_model, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    with every_cut() as cuts:
        ask = "ask", "a.txt", "Why?", "--model", saved_model, "--budget=60", "--max-new-tokens=2"
        assert command(*ask, "--keep=Le caf", "--focus=0 1 2")[0] == 0
    assert in_every_head(cuts[-1], [*range(6, 12), *range(23, 28)])
