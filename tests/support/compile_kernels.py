"""Compiles every Triton kernel for a GPU that is not there. Prints what each needs, as JSON.

It is a program of its own, since a process either interprets Triton or compiles it.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvsift.attention.kernels import decode, prefill, rope
from kvsift.attention.trials import Trial
from kvsift.attention.triton_backend import TritonBackend


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0


def compile_only(kernel, grid, *args, **options):
    built = kernel.warmup(*args, grid=grid, **options)
    ptx = built.asm["ptx"]
    report = {
        "kernel": built.name,
        "capability": built.metadata.target.arch,
        "binary": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "wide_loads": "ld.global.v4" in ptx or "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
    }
    print(json.dumps(report))


decode.launch = prefill.launch = rope.launch = compile_only
cpu = torch.device("cpu")
llama = Trial(cpu, torch.bfloat16, 8, 4, 128, 128)
everything = Trial(cpu, torch.float16, 2, 3, 96, 64, 128, 30.0, sinks=True, bits=8)
for capability in sys.argv[1:]:
    triton.runtime.driver.set_active(AbsentDriver(int(capability)))
    for method in ("decode", "prefill", "strongest_attention", "rotate"):
        getattr(llama, method)(TritonBackend())
    llama._replace(bits=4).decode(TritonBackend())
    everything.decode(TritonBackend())
    everything.prefill(TritonBackend())
