"""Drives an engine of either kind, and llama.cpp with no kvsift at all."""

from contextlib import contextmanager
from unittest import mock

import llama_cpp
import torch

from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.llama_cpp import cut
from kvsift.text.prompts import Prompts
from llama_engine.tiny_files import reference
from support.models import byte_tokenizer, tokens


def ids_of(count, seed=0):
    return tokens(count, seed)[0].tolist()


def engine_of(files, name, policy="full", budget=48, settings=None, **mode):
    model, _ = files.load(name, **settings or {})
    return model.engine(Policy.of(policy, budget, Mode(**mode)))


def paged_engine(name, policy, budget=48, **mode):
    model = TransformersModel(reference(name), Prompts(byte_tokenizer()))
    return model.engine(Policy.of(policy, budget, Mode(**mode)))


def run(engine, ids, answer=(), parents=(), **prompt):
    """Prefills `ids` and feeds `answer`. Returns the sequence and the logits after each."""
    job = Extension(Prompt(ids, **prompt), list(parents), answer_tokens=len(answer))
    ((sequence, output, *_),) = engine.extend([job])
    steps = [engine.feed([sequence], [token]) for token in answer]
    return sequence, torch.cat([output.logits[0], *steps])


def held(engine, sequence):
    return [layer.dense().positions.tolist() for layer in engine.export(sequence).layers]


@contextmanager
def every_cut():
    """Gives a list that grows by (length, each global layer's kept positions) at each cut."""
    cuts, finish = [], cut._Gathered.finish

    def noting(self, *arguments):
        finish(self, *arguments)
        kept = self._sequence.kept
        cuts.append((kept.length, [list(map(set, layer.tolist())) for layer in kept.positions]))

    with mock.patch.object(cut._Gathered, "finish", noting):
        yield cuts


def plain_llama_cpp(path, **options):
    return llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options)
