"""The handle of a GGUF model."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch

from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions, Engine, Extension
from kvsift.engine.model import Description, Model
from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.identity.fingerprint import Fingerprint
from kvsift.identity.model import Identity
from kvsift.llama_cpp.engine import LlamaEngine, refuse_hunch
from kvsift.llama_cpp.memory import CPU
from kvsift.llama_cpp.runner import Runner
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.support import Context
from kvsift.probe.flops import Flops
from kvsift.text.prompts import Prompts


class GgufModel(Model):
    def __init__(
        self, runner: Runner, prompts: Prompts, context: Context, identity: Callable[[], Identity]
    ) -> None:
        self.runner, self.prompts, self.context, self._identity = runner, prompts, context, identity
        self._file, self.vocabulary = runner.weights.file, runner.weights.vocabulary
        self.name, self.architecture = self._file.name, self._file.architecture

    def engine(
        self,
        policy: Policy = KEEP_ALL,
        must_cut: bool = False,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> Engine[Any]:
        if options.compile:
            raise KvsiftError("A GGUF model runs on llama.cpp's kernels. Leave out compile.")
        engine = LlamaEngine(self.runner, policy, self.context, self.prompts)
        if must_cut:
            engine.require_cuts()
        return engine

    @property
    def device(self) -> torch.device:
        return CPU  # Logits and scores are on the host, wherever llama.cpp runs.

    @property
    def stop_tokens(self) -> list[int]:
        return list(self.prompts.tokenizer.stop_tokens)

    def in_use(self) -> AbstractContextManager[object]:
        return self.runner.weights.lock

    def activations(self, ids: list[int], capture: CaptureSpec) -> Activations:
        job = Extension(Prompt(ids, is_partial=True, capture=capture))
        activations = self.engine().extend([job])[0].activations
        assert activations is not None
        return activations

    @contextmanager
    def counting_work(
        self, on_work: Callable[[int], None], passes: int, tokens: int
    ) -> Iterator[int]:
        self.runner.on_work = on_work
        try:
            yield tokens * max(1, len(self.runner.geometry().calls))
        finally:
            self.runner.on_work = None

    @cached_property
    def flops(self) -> Flops:
        file, geometry = self._file, self.runner.geometry()
        experts, per_token = max(1, file.setting("expert_used_count")), [0] * file.layers
        attends = [False] * file.layers
        for name, tensor in file.tensors.items():
            kind, layer, part, *_ = *name.split("."), "", ""
            if kind == "blk" and int(layer) < file.layers and tensor.shape[1] > 1:
                per_token[int(layer)] += (
                    2 * math.prod(tensor.shape[:2]) * min(experts, tensor.shape[2])
                )
                attends[int(layer)] |= part == "attn_output"
        first, width = next(iter(geometry.layers), None), file.setting("embedding_length")
        query_width = first.query_heads * first.key_dim if first else width
        calls, window = iter(geometry.calls), self.runner.weights.window or None
        return Flops(
            per_token=per_token,
            per_pair=[4 * query_width * attention for attention in attends],
            windows=[window if a and next(calls, 0) is None else None for a in attends],
            # llama.cpp cannot stop a chunk at the last layer's keys, but it skips that layer's MLP.
            qkv_projection=2
            * width
            * (query_width + (2 * first.heads * first.key_dim if first else 0)),
            head=2 * width * self.vocabulary,
        )

    def identity(self, with_tokenizer: bool = True) -> Identity:
        return self._identity()

    @property
    def adapter(self) -> str | None:
        return None

    def eviction_gate_checksum(self) -> str:
        refuse_hunch()

    def describe(self) -> Description:
        weights = self.runner.weights
        device = (
            f"llama.cpp ({self._file.quantisation}) on a {'GPU' if weights.gpu_layers else 'CPU'}"
        )
        return Description(self.identity(), self._file.digest, weights.dtype, device)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(
            identity=self.identity(),
            rotary={},
            quantisation={"gguf": self._file.quantisation},
            dtype=self.runner.weights.dtype,
            adapter=[],
            scales=[],
            weights=[self._file.digest],
            settings={},
        )

    def difference_from(self, fingerprint: Fingerprint) -> str | None:
        ours = self.fingerprint()
        if "gguf" not in fingerprint.quantisation:
            return "transformers, not llama.cpp"
        for field in "quantisation", "dtype":
            if (theirs := getattr(fingerprint, field)) != getattr(ours, field):
                return f"{field} {theirs}, not {getattr(ours, field)}"
        if fingerprint.weights != ours.weights:
            return "other weights or settings"
        return fingerprint.identity.difference(ours.identity)

    def watch(self) -> Callable[[str], None]:
        return lambda _: None  # Nothing can change weights that llama.cpp has loaded.
