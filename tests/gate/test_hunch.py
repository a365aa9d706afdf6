"""Training the gate of `hunch`, and evicting by it."""

import json
import random
import string

import pytest

import kvsift
from support.evaluating import write_lines
from support.models import assert_equal, generate, tiny, tokens
from support.oracle import every_cut, masked_logits


def test_with_no_gate_it_names_the_command_that_trains_one(model):
    with pytest.raises(kvsift.KvsiftError, match="--for hunch"), kvsift.sift(model, "hunch"):
        pass


def test_a_trained_gate_beats_chance_is_found_and_equals_the_oracle(command, saved_model):
    draws = random.Random(0)
    texts = ("".join(draws.choices(string.ascii_letters + " " * 9, k=250)) for _ in range(24))
    write_lines("c.jsonl", [{"text": text} for text in texts])
    status, out, err = command(
        "gate", "train", "c.jsonl", "--model", saved_model, "--for=hunch", "--json"
    )
    assert status == 0, err
    figures = json.loads(out)["figures"]
    assert figures["recall"] > 1.5 * figures["chance"]
    model = tiny("llama")
    with every_cut() as cuts, kvsift.sift(model, "hunch", budget=24, chunk=50, hold=True) as cache:
        ids, logits = generate(model, tokens(140), cache, new=20)
    assert len(cuts) > 3
    assert_equal(logits, masked_logits(model, ids[:, :-1], cuts)[:, -20:])
