"""The handle of a transformers model, which runs on the paged engine or else the stock one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions, Engine, Extension
from kvsift.engine.model import Description, Model
from kvsift.engine.prompt import Prompt
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.identity.fingerprint import Fingerprint
from kvsift.identity.gate_search import adapter_digest
from kvsift.identity.model import Identity, weights_digest
from kvsift.identity.stamp import Stamp
from kvsift.integrations.transformers.generate_hooks import hooked
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.runner import ModelRunner
from kvsift.models.running import input_device, unwrap
from kvsift.models.support import CannotEvictError, Context, require_decoder_only
from kvsift.models.tuning import decoder_layers
from kvsift.paged.engine import PagedEngine
from kvsift.probe.eviction_gate import gate_for
from kvsift.probe.flops import Flops
from kvsift.stock import StockEngine
from kvsift.text.prompts import Prompts


class TransformersModel(Model):
    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.module, self.prompts = unwrap(model), prompts
        config = self.module.config
        require_decoder_only(config)
        self.name, self.architecture = config.name_or_path, config.model_type
        self.context, self.vocabulary = Context.of(config), config.get_text_config().vocab_size

    def engine(
        self,
        policy: Policy = KEEP_ALL,
        must_cut: bool = False,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> Engine[Any]:
        try:
            return PagedEngine(self.module, policy, self.prompts, options)
        except CannotEvictError as error:
            if must_cut:
                raise
            if options.compile:
                warnings.warn(f"This model decodes uncompiled, because {error}", stacklevel=4)
            return StockEngine(self.module)

    @property
    def device(self) -> torch.device:
        return input_device(self.module)

    @property
    def stop_tokens(self) -> list[int]:
        configured = self.module.generation_config.eos_token_id
        stops = [*configured] if isinstance(configured, list | tuple) else [configured]
        return [stop for stop in [*stops, self.prompts.tokenizer.eos_token_id] if stop is not None]

    def in_use(self) -> AbstractContextManager[object]:
        return hooked(self.module)

    def activations(self, ids: list[int], capture: CaptureSpec) -> Activations:
        if not capture.attention:
            return StockEngine(self.module).activations(ids, capture)
        # The paged engine sums attention without a tokens x tokens matrix.
        with self.in_use():
            job = Extension(Prompt(ids, is_partial=True, capture=capture))
            activations = self.engine().extend([job])[0].activations
        assert activations is not None
        return activations

    @contextmanager
    def counting_work(
        self, on_work: Callable[[int], None], passes: int, tokens: int
    ) -> Iterator[int]:
        with ExitStack() as hooks:
            for layer in (layers := decoder_layers(self.module)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: on_work(1)))
            yield passes * len(layers)

    @cached_property
    def flops(self) -> Flops:
        return Flops.of(self.module)

    def identity(self, with_tokenizer: bool = True) -> Identity:
        tokenizer = self.prompts.tokenizer if with_tokenizer else None
        return Identity.of(self.module.config, tokenizer, self.module)

    @property
    def adapter(self) -> str | None:
        return adapter_digest(self.module)

    def eviction_gate_checksum(self) -> str:
        return gate_for(ModelRunner.of(self.module)).checksum

    def describe(self) -> Description:
        dtype = str(self.module.dtype).removeprefix("torch.")
        return Description(self.identity(), weights_digest(self.module), dtype, self.device.type)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.module, self.prompts.tokenizer)

    def difference_from(self, fingerprint: Fingerprint) -> str | None:
        return fingerprint.difference(self.module, self.prompts.tokenizer)

    def watch(self) -> Callable[[str], None]:
        return Stamp(self.module).require_current
