"""Lets vLLM's CUDA wheel run on a CPU, with Triton interpreted and attention in plain torch."""

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda _: None

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "plain_attention.Backend"

    @classmethod
    def check_and_update_config(cls, config):
        """vLLM's own turns off asynchronous scheduling, and gives one worker its own process."""
        scheduling, parallel = config.scheduler_config, config.parallel_config
        asked = scheduling.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(config)
        scheduling.async_scheduling, parallel.distributed_executor_backend = asked
