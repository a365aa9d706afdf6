"""What would stall a GPU is counted, and must not grow with the layers, rows or steps."""

from collections import Counter
from unittest import mock

import pytest
import torch

from kvsift.cache.block_pool import BlockPool
from kvsift.cache.slots import KVSlots
from kvsift.engine import sampler
from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction import ranking
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.models.runner import ModelRunner
from kvsift.paged.engine import PagedEngine
from kvsift.paged.host_waits import host_waits
from support.models import assert_equal, tiny, tokens
from support.watch import Operations

pytestmark = pytest.mark.usefixtures("torch_backend")  # Its writes can be counted.
SLOT_BYTES = 2 * 8 * 4 + 4  # A key, a value and a position.
HEADS = 3 * 2


def costs_of(work):
    costs, write, forward = Counter(), KVSlots.write, ModelRunner.forward
    read = BlockPool.read

    def counted_write(self, indices, source):
        costs["bytes written"] += sum(part.nbytes for part in source.tensors)
        write(self, indices, source)

    def uncounted_read(*args):  # The torch backend gathers the blocks that it attends to.
        with mock.patch.object(KVSlots, "write", write):
            return read(*args)

    def counted_forward(*args, **kwargs):
        costs["forward calls"] += 1
        return forward(*args, **kwargs)

    with (
        mock.patch.object(KVSlots, "write", counted_write),
        mock.patch.object(BlockPool, "read", uncounted_read),
        mock.patch.object(ModelRunner, "forward", counted_forward),
        # These two go through numpy only on a CPU, so each is given a GPU's way.
        mock.patch.object(ranking, "_top_on_cpu", ranking.top_by_ranks),
        mock.patch.object(sampler, "_likeliest", lambda logits: logits.argmax(dim=-1)),
        host_waits() as waits,
    ):
        work()
    costs["host waits"] = len(waits)
    return costs


def scheduler_of(policy="trail", layers=3, budget=48, **mode):
    model = tiny("llama", num_hidden_layers=layers)
    return Scheduler(PagedEngine(model, Policy.of(policy, budget, Mode(**mode))))


def requests_of(rows, length=100, new=500, **sampling):
    params = SamplingParams(max_new_tokens=new, **sampling)
    return [Request(Prompt(tokens(length, row)[0].tolist()), params) for row in range(rows)]


def steps(scheduler, count):
    return costs_of(lambda: [scheduler.decode() for _ in range(count)])


@pytest.mark.parametrize(
    "policy",
    [
        "auto",
        "linger",
        "snapkv",
        "pyramidkv",
        "h2o",
        "ada:snapkv",
        "graphkv:snapkv",
        "expected-attention",
    ],
)
@pytest.mark.parametrize(("layers", "rows"), [(1, 1), (6, 1), (3, 5)])
def test_a_prefill_waits_once_for_the_counts_and_once_for_the_tokens(policy, layers, rows):
    scheduler, requests = scheduler_of(policy, layers, cache_bits=8), requests_of(rows)
    scheduler.engine.warm_up()
    assert costs_of(lambda: scheduler.start(requests))["host waits"] == 2


@pytest.mark.parametrize(("layers", "rows"), [(1, 1), (6, 1), (3, 5)])
def test_a_step_is_one_forward_call_and_one_wait_and_writes_only_its_tokens(layers, rows):
    scheduler = scheduler_of(layers=layers)
    scheduler.start(requests_of(rows, temperature=0.8, top_k=5))
    written = 70 * rows * layers * 2 * SLOT_BYTES  # Past the first growth.
    expected = {"forward calls": 70, "host waits": 70, "bytes written": written}
    assert steps(scheduler, 70) == expected


def test_joining_leaving_and_one_rows_eviction_copy_no_other_row():
    def extra_bytes(others):
        scheduler = scheduler_of()
        scheduler.start(requests_of(others))
        holding = Policy.of("trail", 48, Mode(hold=True))
        prompt = Prompt(tokens(200)[0].tolist())
        scheduler.waiting.append(Request(prompt, SamplingParams(max_new_tokens=20), policy=holding))
        costs = costs_of(lambda: [scheduler.step() for _ in range(25)])
        assert costs["forward calls"] == 25 + 1 + 2  # Its prefill, and two evictions.
        return costs["bytes written"] - 25 * others * HEADS * SLOT_BYTES

    assert extra_bytes(1) == extra_bytes(6)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("policy", ["auto", "pyramidkv", "full"])
def test_short_prompts_share_a_forward_call_and_equal_their_solo_runs(family, policy):
    engine = PagedEngine(tiny(family), Policy.of(policy, 40))
    jobs = [Extension(Prompt(tokens(n, n)[0].tolist())) for n in (1, 70, 12, 150, 40, 41)]
    together = []
    engine.warm_up()
    costs = costs_of(lambda: together.extend(engine.extend(jobs)))
    assert costs["forward calls"] == (1 if policy == "full" else 2)  # Those that evict, the rest.
    for job, (sequence, output, *_) in zip(jobs, together, strict=True):
        ((alone, expected, *_),) = engine.extend([job])
        assert_equal(output.logits, expected.logits)
        for layer in range(3):
            assert_equal(sequence.kv.gather(layer).dense(), alone.kv.gather(layer).dense())


def test_nothing_is_computed_in_float64_which_apple_gpus_lack():
    scheduler = scheduler_of("graphkv:snapkv", hold=True, renumber=True)
    scheduler.waiting += requests_of(2, new=20, top_p=0.9)
    with Operations() as operations:
        scheduler.run()
    assert torch.float32 in operations.dtypes
    assert torch.float64 not in operations.dtypes
