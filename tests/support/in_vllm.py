"""Running vLLM on a CPU, and holding its answers to the oracle."""

import torch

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


def assert_follows_the_oracle(model, prompt, written, logprobs, cuts):
    """Also that the cuts mattered, so that an engine which evicts nothing fails."""
    ids = torch.tensor([[*prompt, *written]])

    def expected(own):
        chances = masked_logits(model, ids[:, :-1], own)[0, -len(written) :].log_softmax(-1)
        return chances.gather(1, ids[:, -len(written) :].T)[:, 0]

    torch.testing.assert_close(torch.tensor(logprobs), expected(cuts), atol=1e-4, rtol=0)
    assert not cuts or not torch.allclose(torch.tensor(logprobs), expected([]), atol=1e-3)
