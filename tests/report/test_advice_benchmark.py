"""The benchmark that checks tune's advice on questions that it did not see."""

from benchmarks import advice


def record(is_same):
    full = {"output": "a", "cut_short": False, "kept_tokens": 9, "cache_bytes": 9, "held_bytes": 9}
    cut = full | {"output": "a" if is_same else "b", "kept_tokens": 4, "cache_bytes": 4}
    return {"question": "?", "outcomes": {"full": full, "auto@4": cut}}


def test_advice_is_checked_on_the_other_half():
    # Of these questions half keep their answers, so a half that shows more leaves fewer.
    counts = advice.held_out([record(number % 2) for number in range(8)], {"auto@4": "4"})
    assert not counts[0.9]
    assert counts[0.5]["advised"] > counts[0.5]["held"] == 0
    assert not advice.held_out([record(False)] * 60, {"auto@4": "4"})[0.3]
    always = advice.held_out([record(True)] * 44, {"auto@4": "4"})
    assert always[0.9] == {"advised": advice.SPLITS, "held": advice.SPLITS}
