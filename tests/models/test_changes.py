"""A model that is changed between decode steps gives stock's logits on every fast path."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import kvsift
from kvsift.models import runner
from kvsift.native.tape import Tape
from support.models import FAMILIES, UNUSUAL, assert_equal, generate, multimodal, tiny, tokens


def last(model):
    """Returns the last layer. A change after its key and value projections stales no cache."""
    return model.model.layers[-1]


def strided_bias(model):
    last(model).mlp.down_proj.bias = nn.Parameter(torch.linspace(-9, 9, 128).sin()[::2])


def broadcast_bias(model):
    last(model).mlp.down_proj.bias = nn.Parameter(torch.linspace(3, 9, 64)[:1])


def transposed_weight(model):
    weight = last(model).self_attn.o_proj.weight
    weight.data = weight.data.T


def expanded_norm_weight(model):
    weight = model.model.norm.weight
    weight.data = weight.data[:1].expand(64)


def scaling(model):
    last(model).self_attn.scaling *= 3


def epsilon(model):
    model.model.norm.variance_epsilon = 5.0


def config_setting(model):
    model.config.logits_scaling = 0.5


def tensor_attribute(model):
    model.model.norm.steering = torch.ones(64)


def list_item(model):
    model.model.norm.gains[0] = 2.0


def new_attribute(model):
    model.model.norm.offset = 1.0


class SteeredNorm(nn.LayerNorm):
    offset = 0.0

    def __init__(self):
        super().__init__(64)
        self.steering, self.gains = torch.zeros(64), [1.0]

    def forward(self, hidden):
        self.latest = super().forward(hidden)
        return self.latest * self.gains[0] + self.steering + self.offset


OF_A_LAYER = [strided_bias, broadcast_bias, transposed_weight, scaling]
OF_THE_STOCK_NORM = [expanded_norm_weight, epsilon]
OF_THE_STEERED_NORM = [tensor_attribute, list_item, new_attribute]


def assert_follows(change, compile):
    model, ids = tiny("granite"), tokens(24)
    model.model.norm.weight.normal_()
    if change in OF_THE_STEERED_NORM:
        model.model.norm = SteeredNorm()
    unchanged = model(ids).logits[:, -1]
    with kvsift.sift(model, "full", compile=compile) as cache:
        for part in ids[:, :-1].split([21, 1, 1], dim=1):
            model(part, past_key_values=cache)
        change(model)
        logits = model(ids[:, -1:], past_key_values=cache).logits[:, -1]
    assert cache.stats().compiled == compile
    assert_equal(logits, model(ids).logits[:, -1])
    assert (logits - unchanged).abs().max() > 0.01


@pytest.fixture
def replays():
    with mock.patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay) as spy:
        yield spy


@pytest.mark.compiles
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "change", [*OF_A_LAYER, *OF_THE_STOCK_NORM, *OF_THE_STEERED_NORM, config_setting]
)
def test_the_kernels_and_the_tape_follow_a_change(change, compile, replays):
    assert_follows(change, compile)
    # Each of the two tapes is replayed once as a check, and there are three steps.
    assert replays.call_count == (2 + 3) * compile


@pytest.mark.parametrize("change", [transposed_weight, scaling])
def test_compiled_layers_follow_a_change(change, traced_only):
    assert_follows(change, compile=True)


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL, "qwen3_vl"])
def test_generating_is_not_a_change(family):
    model = multimodal(family) if family == "qwen3_vl" else tiny(family)
    with mock.patch.object(runner, "Prepared", side_effect=runner.Prepared) as prepare:
        for _ in range(2):
            with kvsift.sift(model, "full") as cache:
                generate(model, tokens(9), cache, new=2)
            generate(model, tokens(9), new=1)
    assert prepare.call_count == 1


def test_the_snapshot_does_not_keep_a_model_alive():
    model = tiny("llama")
    model.forward = model.forward
    with kvsift.sift(model, "full") as cache:
        generate(model, tokens(9), cache, new=2)
    reference = weakref.ref(model)
    del model, cache
    gc.collect()
    assert reference() is None
