"""From scores to repeated text: whole characters, windows, the cap and connectors."""

import random

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import kvsift
from kvsift import KvsiftError, PartRep, Reader
from kvsift.repeat.connectors import NAMED
from kvsift.repeat.methods import WINDOWS, parse_method
from kvsift.repeat.picker import Picker, Splitter
from support.models import byte_tokenizer, sentencepiece_tokenizer, tiny
from support.repeating import CUE, TEXT

CHARACTERS = [
    "a",
    "Z",
    "7",
    " ",
    "\n",
    "(",
    "漢",
    "字",
    "é",
    "e\u0301",
    "👩‍👩‍👧",
    "👍🏽",
    "🇯🇵",
    "कि",
    "ع",
]
TEXTS = (
    st.lists(st.sampled_from(CHARACTERS), min_size=1, max_size=25).map("".join).filter(str.strip)
)


def selection_of(tokenizer, text, window):
    ids = tokenizer.encode(text)
    return Picker(Splitter(tokenizer, set()).split(ids, range(len(ids))), window), ids


def repeated(tokenizer, marked, window):
    """Picks the tokens that begin each character with a ^ before it."""
    text, *_ = parts = marked.split("^")
    wanted = set()
    for part in parts[1:]:
        wanted.add(len(tokenizer.encode(text)))
        text += part
    selection, ids = selection_of(tokenizer, text, window)
    order = selection.best([at in wanted for at in range(len(ids))], 1)
    return selection.text(order[: len(wanted)])


@pytest.mark.parametrize(
    ("marked", "none", "word", "neighbours"),
    [
        ("one two th^ree four five", "r", "three", "two three four"),
        ("^one two three four fiv^e", "o e", "one five", "one two four five"),
        ("a b^c ^d^e f g", "c de", "bc de", "a bc de f"),
        ("so, it ^isn't well-kn^own. Yes", "i o", "isn't well-known", "it isn't well-known. Yes"),
        ("pay 1,2^34.50 by 19^84 or", "3 8", "1,234.50 1984", "pay 1,234.50 by 1984 or"),
        ("x = f^(my_arg) + 1", "(", "(", "f(my_arg"),
        ("春眠不^觉晓处处闻^啼鸟", "觉啼", "觉啼", "不觉晓闻啼鸟"),
        ("go see ^👩‍👩‍👧 now then", "👩‍👩‍👧", "👩‍👩‍👧", "see 👩‍👩‍👧 now"),
    ],
)
def test_windows(tokenizer, marked, none, word, neighbours):
    assert [repeated(tokenizer, marked, window) for window in WINDOWS] == [none, word, neighbours]


@given(TEXTS, st.sampled_from(WINDOWS), st.floats(0.01, 1), st.randoms(use_true_random=False))
def test_what_is_repeated_is_whole_characters_in_order(tokenizer, text, window, tau, draws):
    selection, ids = selection_of(tokenizer, text, window)
    result = selection.text(selection.best([draws.random() for _ in ids], tau))
    remaining = iter(regex.findall(r"\X", text))
    assert all(c in remaining for c in regex.findall(r"\X", result) if c != " ")


def test_tau_counts_tokens_in_any_script(tokenizer):
    draws = random.Random(0)
    selection, ids = selection_of(tokenizer, "春眠不觉晓" * 20, "none")
    assert len(selection.text(selection.best([draws.random() for _ in ids], 0.15)).encode()) == 45


def test_ties_go_to_the_earlier_token_and_one_is_always_picked(tokenizer):
    selection, _ = selection_of(tokenizer, "abcdefghij", "none")
    assert [selection.text(selection.best([1] * 10, tau)) for tau in (0.3, 0.01)] == ["abc", "a"]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_a_tau_of_one_repeats_the_text_and_nothing_of_the_template(model, make):
    everything = PartRep(selector="random", tau=1)
    assert kvsift.rewrite(model, make(), TEXT, everything) == TEXT + CUE + TEXT


def test_the_cap_holds_after_the_windows(tokenizer):
    model = tiny("llama")

    @given(TEXTS, st.sampled_from(WINDOWS), st.integers(1, 30))
    def check(text, window, cap):
        method = PartRep(selector="random", tau=0.5, window=window, cap=cap)
        answer = Reader(model, tokenizer, repeat=method).chat().ask(text, max_new_tokens=1)
        added = answer.read_tokens - answer.prompt_tokens
        # The connector's last space counts as part of the first repeated token.
        assert added in (0, len(CUE) - 1 + answer.repeated_tokens)
        assert answer.repeated_tokens <= cap

    check()


def test_a_cap_drops_the_worst_windows_and_keeps_the_rest_whole(model, tokenizer):
    def words(cap):
        method = PartRep(selector="surprisal", tau=0.3, window="word", cap=cap)
        return kvsift.rewrite(model, tokenizer, TEXT, method).split(CUE)[1]

    assert len(words(None)) > len(TEXT) / 2 >= len(words(0.5)) > 20 >= len(words(20)) > 0
    assert set(regex.findall(r"\w+", words(20))) < set(regex.findall(r"\w+", words(None)))


@pytest.mark.parametrize(
    ("connector", "added"),
    [
        ("natural", "Pay attention to these key tokens: hi"),
        ("chatml", "<|im_end|>\n<|im_start|>user\nhi"),
        ("both", "<|im_end|>\n<|im_start|>user\nPay attention to these key tokens: hi"),
        ("none", "hi"),
        ("xml", "<key_tokens>hi</key_tokens>"),
        ("Once more:", "Once more: hi"),
        ("{0} [{}] {x}", "{0} [hi] {x}"),
    ],
)
def test_connectors(model, tokenizer, connector, added):
    method = PartRep(selector="random", tau=1, connector=connector)
    assert kvsift.rewrite(model, tokenizer, "hi", method) == f"hi\n\n{added}"
    assert len(set(NAMED.values())) == 6


def test_a_text_names_a_method():
    text = "PartRep( tau=0.3, window=word, cap=40, connector='Again, (slowly): {}' )"
    expected = PartRep(tau=0.3, window="word", cap=40, connector="Again, (slowly): {}")
    assert parse_method(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"partrep(tau={tau})", "tau must be") for tau in (0, -1, 1.01, "nan", "much", "true")),
        ("summary(tau=2)", "tau must be"),
        ("partrap", "Did you mean 'partrep'"),
        ("surprisal", r"partrep\(selector=surprisal\)"),
        ("partrep(selector=suprisal)", "Did you mean 'surprisal'"),
        ("partrep(window=neighbors)", "Did you mean 'neighbours'"),
        ("partrep(connector=xlm)", "Unknown connector 'xlm'"),
        ("partrep(connector='{} {}')", "only once"),
        ("partrep(connector=' ')", "connector is empty"),
        ("partrep(cap=0)", "cap must be"),
        ("partrep(cap=1.5)", "as a fraction"),
        ("partrep(selector=random,gate=x)", "takes no gate"),
        ("full(tau=0.3)", "Unknown full option 'tau'"),
        ("partrep(tau=0.3", "Cannot read"),
    ],
)
def test_a_bad_method_is_named(text, message):
    with pytest.raises(KvsiftError, match=message):
        parse_method(text)
