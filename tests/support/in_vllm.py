"""Running vLLM on a CPU, and holding its answers to the oracle."""

from contextlib import contextmanager
from unittest import mock

import torch

from kvsift.eviction.in_place import InPlaceCutter
from support.oracle import masked_logits

ON_A_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**21,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 100,
    "async_scheduling": False,
}


@contextmanager
def every_cut():
    """Gives a list that grows at each cut, by its length and the positions that each head keeps."""
    cuts, end_pass = [], InPlaceCutter.end_pass

    def recording(cutter):
        spans = cutter._spans
        end_pass(cutter)
        for span in spans:
            if (cut := span.sequence.last).length == span.length:
                places = torch.arange(cut.evicted, cut.length)
                kept = cutter._positions[:, cutter._cache.slots(torch.tensor(span.row), places)]
                cuts.append((cut.length, [list(map(set, layer)) for layer in kept.mT.tolist()]))

    with mock.patch.object(InPlaceCutter, "end_pass", recording):
        yield cuts


def assert_follows_the_oracle(model, prompt, written, logprobs, cuts):
    """Also checks that the cuts mattered, so that an engine which evicts nothing fails."""
    ids = torch.tensor([[*prompt, *written]])

    def expected(applied):
        chances = masked_logits(model, ids[:, :-1], applied)[0, -len(written) :].log_softmax(-1)
        return chances.gather(1, ids[:, -len(written) :].T)[:, 0]

    torch.testing.assert_close(torch.tensor(logprobs), expected(cuts), atol=1e-4, rtol=0)
    assert not cuts or not torch.allclose(torch.tensor(logprobs), expected([]), atol=1e-3)
