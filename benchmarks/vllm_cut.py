"""Counts the operators and the peak memory of the vLLM plugin's cuts, for Llama-3-8B's shape.

It runs the plugin's cutter over a paged cache of meta tensors, so it needs neither vLLM nor a GPU.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.operators import counting_operators
from benchmarks.tables import table
from kvsift.attention.params import AttentionParams
from kvsift.cache.rope import Rope
from kvsift.cache.spec import LayerSpec
from kvsift.eviction.in_place import CacheShape, InPlaceCutter, Span
from kvsift.vllm.cuts import BlockCache, CutMemory, CutPlan
from kvsift.vllm.settings import Settings

LLAMA_3_8B = CacheShape(layers=32, heads=8, group=4, dim=128, dtype=torch.bfloat16)
BLOCK_SIZE, ANSWER = 16, 64
META = torch.device("meta")


class Requests:
    """Stands in for a vLLM worker that runs one batch. The caller supplies the queries."""

    def __init__(
        self,
        settings: Settings,
        prompts: Sequence[int],
        shape: CacheShape,
        memory: CutMemory,
        device: torch.device = META,
    ) -> None:
        plans = [CutPlan(settings, prompt, prompt + ANSWER, BLOCK_SIZE) for prompt in prompts]
        self.sequences, self.shape, self.device = [plan.start() for plan in plans], shape, device
        blocks = len(prompts) * -(-(max(prompts) + ANSWER) // BLOCK_SIZE)
        sizes = shape.layers, blocks, shape.heads, BLOCK_SIZE, 2 * shape.dim
        layers = torch.zeros(sizes, dtype=shape.dtype, device=device)
        block_table = torch.arange(blocks, device=device).flip(0).view(-1, len(prompts)).T
        self.cache = BlockCache(layers.__getitem__, lambda: block_table, BLOCK_SIZE, shape.dim)
        self.cutter = InPlaceCutter(self.cache, shape, device, blocks * BLOCK_SIZE, *memory)
        copying = torch.linspace(0, 1, shape.heads, device=device)
        spec = LayerSpec(
            device=device,
            heads=shape.heads,
            key_dim=shape.dim,
            value_dim=shape.dim,
            bytes_per_token=layers[0, 0, :, 0].nbytes,
            window=None,
            rope=Rope(tuple(0.8**pair for pair in range(shape.dim // 2)), interleaved=False),
            copying=lambda: copying,
            gate=lambda _: None,
        )
        self.cutter.specs = [spec] * shape.layers
        self.cutter.params = [AttentionParams(shape.dim**-0.5)] * shape.layers

    def step(self, lengths: Sequence[int], queries: Tensor) -> None:
        """Brings each request to its length. Each has an equal share of the queries' tokens."""
        new = queries.shape[1] // len(lengths)
        spans = [
            Span(sequence, row, range(row * new, (row + 1) * new), length)
            for row, (sequence, length) in enumerate(zip(self.sequences, lengths, strict=True))
        ]
        self.cutter.begin_pass(spans)
        for layer, layer_queries in enumerate(queries.split(1) if new > 1 else [queries]):
            self.cutter.observe(layer, layer_queries)
        self.cutter.end_pass()

    def run_to_next_cut(self, new: int, on_meta: "OnMeta | None" = None) -> None:
        """Runs the steps, of `new` blank tokens for each request, that cover the cut's window."""
        cuts = [sequence.due for sequence in self.sequences if sequence.due]
        layers, heads, group, dim, dtype = self.shape
        sizes = layers, len(cuts) * new, heads * group, dim
        queries = torch.empty(sizes, dtype=dtype, device=self.device)
        with on_meta or nullcontext():
            for remaining in reversed(range(0, max(1, len(cuts[0].window)), new)):
                self.step([cut.length - remaining for cut in cuts], queries)


class OnMeta(TorchDispatchMode):
    """Records the peak bytes allocated on the meta device. Any value read from there is 1."""

    held = peak = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        if operator is aten._local_scalar_dense.default and args[0].is_meta:  # noqa: SLF001
            return 1
        is_copy = operator is aten._to_copy.default  # noqa: SLF001
        if is_copy and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones((), dtype=args[0].dtype).expand(args[0].shape)
        result = operator(*args, **kwargs)
        inputs = _meta_storages((args, kwargs))
        for key, storage in _meta_storages(result).items():
            if key not in inputs:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _meta_storages(tree: Any) -> dict[int, Any]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}


@contextmanager
def _without_autocast() -> Iterator[None]:
    """`torch.autocast` refuses the meta device, even to switch itself off."""
    with mock.patch("torch.autocast", return_value=nullcontext()):
        yield


def late_cut_operators(requests: int, shape: CacheShape = LLAMA_3_8B) -> tuple[int, int]:
    """Returns the operators of `auto`'s late cut, and those of the decode step before it."""
    prompts = [4096 + 37 * index for index in range(requests)]
    memory = CutMemory.of(shape, None, 8192, requests)
    batch = Requests(Settings.checked("auto", 1024, False), prompts, shape, memory)
    for sequence in batch.sequences:
        sequence.advance()
    with _without_autocast(), counting_operators(Requests, "step") as counts:
        batch.run_to_next_cut(1, OnMeta())
    return counts[-1] - counts[-2], counts[-2]


def peak_bytes(
    policy: str,
    budget: int | float,
    prompts: Sequence[int],
    max_length: int,
    shape: CacheShape = LLAMA_3_8B,
    new: int = 256,
) -> tuple[int, int]:
    """Returns the peak while the prompts' last tokens are seen and cut, and what was reserved."""
    memory = CutMemory.of(shape, None, max_length, len(prompts))
    batch = Requests(Settings.checked(policy, budget, False), prompts, shape, memory)
    with _without_autocast():
        batch.run_to_next_cut(new, on_meta := OnMeta())
    return on_meta.peak, memory.reserved


def main() -> None:
    rows = [[str(n), *map(str, late_cut_operators(n))] for n in (1, 16)]
    print(table(["Requests", "Operators in the late cut", "In another decode step"], rows))
    rows = []
    for requests, prompt in (1, 2**13), (1, 2**15), (1, 2**17), (64, 2**12):
        sizes = peak_bytes("auto", 1024, [prompt] * requests, prompt, new=32)
        rows.append([f"{requests} x {prompt}", *(f"{size / 2**30:.2f}" for size in sizes)])
    print(table(["Prompts", "Peak of the first cut, GiB", "Reserved, GiB"], rows))


if __name__ == "__main__":
    main()
