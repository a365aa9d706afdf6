"""Compiles every Triton kernel for a GPU that is not there. Prints what each needs, as JSON.

It is a separate program, since a process either interprets Triton or compiles it.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvsift.attention.checked import KernelCheck
from kvsift.attention.kernels import decode, prefill, rope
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
        "triton": triton.__version__,
        "hash": built.hash,
        "capability": built.metadata.target.arch,
        "binary": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "wide_loads": "ld.global.v4" in ptx or "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
    }
    reports.append(report)


reports = []
decode.launch = prefill.launch = rope.launch = compile_only
triton.runtime.driver.set_active(AbsentDriver(int(sys.argv[1])))
cpu, backend = torch.device("cpu"), TritonBackend()
llama = KernelCheck(cpu, torch.bfloat16, 8, 4, 128, 128)
everything = KernelCheck(cpu, torch.float16, 2, 3, 96, 64, 128, 30.0, sinks=True, bits=8)
for method in ("decode", "prefill", "strongest_attention", "rotate"):
    getattr(llama, method)(backend)
llama._replace(bits=4).decode(backend)
everything.decode(backend)
everything.prefill(backend)

first, reports = reports, []
for heads in (1, 2, 3, 16, 40):
    llama._replace(heads=heads, seed=heads).prefill(backend)
    llama._replace(heads=heads, seed=heads).strongest_attention(backend)
print(json.dumps({"built": first, "with other head counts": reports}))
