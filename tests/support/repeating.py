"""Gates to test with, and a view of what the reader really computes."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import torch

from kvsift.engine import scheduler
from kvsift.gate import file
from kvsift.gate.file import GateNetwork
from kvsift.identity.model import Identity

TEXT = "Jackdaws love my big sphinx of quartz; 1984 waltzing nymphs vex Bud."
QUESTION = "Who?"
SAID = f"{TEXT}\n\n{QUESTION}"
CUE = "\n\nPay attention to these key tokens: "


def random_gate(path, model, tokenizer, layer=2, kind="mlp", seed=0):
    torch.manual_seed(seed)
    identity = Identity.of(model.config, tokenizer, model)
    network = GateNetwork(identity.width, kind, 64)
    path.parent.mkdir(parents=True, exist_ok=True)
    described = {"model": dataclasses.asdict(identity), "layer": layer, "kind": kind, "keys": 64}
    file.save(path, network, described)
    return path


def user(text):
    return {"role": "user", "content": text}


def templated(tokenizer, messages):
    """[1, tokens], by the tokenizer alone."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return torch.tensor([ids])


@contextmanager
def chosen_from():
    """Gives a list that fills with the [rows, vocabulary] logits of each answer token."""
    steps, choose = [], scheduler.sample

    def recording(logits, rows):
        steps.append(logits.clone())
        return choose(logits, rows)

    with mock.patch.object(scheduler, "sample", recording):
        yield steps


@contextmanager
def tokens_through(module):
    """Gives a list that fills with the number of tokens in each call of `module`."""
    counts = []
    with module.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1])):
        yield counts


def from_scratch(model, prompt, answer):
    """[answer tokens, vocabulary]: stock transformers, with no cache."""
    ids = torch.cat([prompt, torch.tensor([answer.token_ids[:-1]], dtype=torch.long)], dim=1)
    return model(ids, use_cache=False).logits[0, prompt.shape[1] - 1 :]
