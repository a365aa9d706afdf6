"""vLLM sizes its KV cache around the memory that cuts need.

The extensible KV cache needs the CUDA or ROCm driver's virtual memory, so vLLM refuses it on a CPU.
These tests start the plugin's real worker on a CPU, and run the GPU worker's sizing code at the
points where it runs on a GPU, against a simulated device.
"""

import weakref
from types import SimpleNamespace

import pytest
import torch
from vllm import LLM
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import extensible_kv_cache, gpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker

import kvsift.vllm
from support.in_vllm import ON_A_CPU

TOTAL, BLOCK_BYTES = 2**34, 2**21
CPU = torch.device("cpu")


@pytest.fixture
def used(monkeypatch):
    """Simulates a device that holds every live result of `torch.empty`. Gives its used bytes."""
    storages, empty = weakref.WeakSet(), torch.empty

    def recording(*args, **kwargs):
        storages.add((tensor := empty(*args, **kwargs)).untyped_storage())
        return tensor

    def used(*_):
        return sum(storage.nbytes() for storage in storages)

    monkeypatch.setattr(torch, "empty", recording)
    for name in "synchronize", "empty_cache", "reset_peak_memory_stats":
        monkeypatch.setattr(torch.accelerator, name, lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: {})
    monkeypatch.setattr(torch.accelerator, "memory_reserved", used)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (TOTAL - used(), TOTAL))
    monkeypatch.setattr(
        "vllm.utils.mem_utils.device_memory_info", torch.accelerator.get_memory_info
    )
    return used


def start(model, **options):
    """Returns the engine too, since dropping it frees the worker's cache."""
    llm = LLM(str(model), **ON_A_CPU | options, **kvsift.vllm.options(budget=48))
    return llm, llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def test_vllm_refuses_the_extensible_cache_on_a_cpu(saved_model):
    with pytest.raises(ValueError, match="only supported on CUDA and ROCm"):
        start(saved_model, enable_extensible_kv_cache=True, kv_cache_memory_bytes=None)


def test_the_extensible_cache_leaves_room_under_the_allocators_cap(saved_model, used, monkeypatch):
    cache = object.__new__(extensible_kv_cache.ExtensibleKVCache)
    cache.buffer = SimpleNamespace(physical_bytes=0, granularity=BLOCK_BYTES, device=CPU)
    cache.bytes_per_block, cache.segment_strides = BLOCK_BYTES, [BLOCK_BYTES]
    cache.capacity_blocks = TOTAL // BLOCK_BYTES
    cache.reserved_headroom_bytes = cache.torch_reserve_growth_bytes = 0
    warm_up, blocks = CPUWorker.compile_or_warm_up_model, []

    def warm_up_and_measure(worker):
        times = warm_up(worker)
        blocks.append(
            extensible_kv_cache.measure_kv_cache_blocks(
                cache, worker.vllm_config, CPU, init_free_memory=TOTAL, requested_memory=TOTAL
            )
        )
        return times

    platform = SimpleNamespace(free_device_memory=lambda _: TOTAL - used())
    monkeypatch.setattr(extensible_kv_cache, "current_platform", platform)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *_: None)
    monkeypatch.setattr(CPUWorker, "compile_or_warm_up_model", warm_up_and_measure)
    _llm, worker = start(saved_model)
    reserved = worker._memory.reserved
    margin = extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES
    free = TOTAL - used() - blocks[0] * BLOCK_BYTES
    assert free - margin == pytest.approx(reserved, abs=2 * BLOCK_BYTES)
    assert cache.torch_memory_limit - used() > reserved


def test_a_profiled_pool_leaves_room(saved_model, used, monkeypatch):
    requested = 2**30 + 2**28 + 2**26

    def profile(worker):
        worker.requested_memory, worker.init_snapshot = requested, snapshot
        monkeypatch.setattr(worker.model_runner, "profile_run", lambda **_: None)
        return gpu_worker.Worker.determine_available_memory(worker)

    snapshot = MemorySnapshot(device=CPU)
    monkeypatch.setattr(CPUWorker, "determine_available_memory", profile)
    _llm, worker = start(saved_model, kv_cache_memory_bytes=None, gpu_memory_utilization=0.1)
    cutter, pool = (
        worker._hooks.cutter,
        sum(layer.kv_cache.nbytes for layer in worker._hooks.layers),
    )
    # The model and vLLM's own buffers are what profiling saw, apart from the reservation.
    others = worker.total_consumed - worker._memory.reserved
    assert 0 < others < 2**26
    needed = pool + cutter._positions.nbytes + cutter._queries.nbytes + worker._memory.reserved
    assert requested - 2**17 < others + needed <= requested
