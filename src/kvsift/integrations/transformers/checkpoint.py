"""Loads a transformers model: first its configuration and tokenizer, then its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

from kvsift.engine.checkpoint import Checkpoint
from kvsift.errors import KvsiftError, first_line, installed, require_choice, require_extra
from kvsift.eviction.policy import Policy
from kvsift.identity.model import Identity
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.io import hub
from kvsift.models import support
from kvsift.native.int16 import Int16Linear, convertible, require_int16
from kvsift.paged.memory_plan import Sizes, weight_bytes
from kvsift.text.prompts import Prompts
from kvsift.text.tokenizer import convert_mistral_tokenizer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BITSANDBYTES = ("8bit", "4bit")
QUANTIZERS = (*_BITSANDBYTES, "int16")


@dataclass(frozen=True, kw_only=True)
class TransformersCheckpoint(Checkpoint):
    dtype: torch.dtype
    config: Any

    @classmethod
    def open(
        cls,
        name: str,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        quantize: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        evicts: bool = True,
        thinking: bool | None = None,
        template_args: dict[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> "TransformersCheckpoint":
        require_choice("dtype", dtype, ["auto", *DTYPES])
        if quantize is not None:
            require_choice("quantisation", quantize, QUANTIZERS)
        if quantize in _BITSANDBYTES:
            require_extra("--quantize", "quantize", "bitsandbytes", "accelerate")
        placement = _placement(device)
        suffix = f" at revision {revision!r}" if revision else ""
        with _loading("model", name, suffix):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        if (model_class := support.model_class_of(config)) is None:
            raise KvsiftError(f"{name!r} is a {config.model_type}, not a causal language model.")
        support.require_decoder_only(config)
        if evicts:
            support.require_supported(config, model_class)
        with _loading("tokenizer of", name, suffix):
            tokenizer = convert_mistral_tokenizer(
                AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
            )
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise KvsiftError("it has no tokenizer files.")
        if chat_template is not None:
            tokenizer.chat_template = chat_template
        if adapter is not None:
            require_extra("--adapter", "adapters", "peft")
            from peft import PeftConfig

            with _loading("adapter", adapter):
                PeftConfig.from_pretrained(adapter)
        # Most CPUs prefill several times slower in 16 bits.
        on_cpu = placement is not None and placement.type == "cpu"
        default_dtype = torch.float32 if on_cpu else config.dtype or torch.float32
        if quantize == "int16":
            require_int16(placement, DTYPES.get(dtype, default_dtype))
        return cls(
            name=name,
            revision=revision,
            commit=_commit(name, revision),
            adapter=adapter,
            quantize=quantize,
            device=placement,
            dtype=DTYPES.get(dtype, default_dtype),
            config=config,
            prompts=Prompts(tokenizer, thinking, template_args),
            context=support.Context.of(config),
            asked={"device": device, "dtype": dtype},
            chat_template=chat_template,
        )

    @property
    def identity(self) -> Identity:
        return Identity.of(self.config, self.prompts.tokenizer)

    @property
    def layer_types(self) -> list[str]:
        text = self.config.get_text_config()
        return getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers

    @property
    def precision(self) -> str:
        return self.quantize or str(self.dtype).removeprefix("torch.")

    def weight_bytes(self) -> int:
        return weight_bytes(self.config, self.dtype, self.quantize)

    def memory(self) -> Sizes | None:
        return Sizes.of(self.config, self.dtype, self.device or torch.device("cuda"))

    def require(self, policy: Policy) -> None:
        if sizes := self.memory():
            sizes.schedule(policy, self.context.length).require_possible()

    def load(self) -> TransformersModel:
        return TransformersModel(self.load_module(), self.prompts)

    def load_module(self) -> Any:
        options: dict[str, Any] = {"revision": self.revision, "dtype": self.dtype}
        if self.quantize in _BITSANDBYTES:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_8bit=self.quantize == "8bit",
                load_in_4bit=self.quantize == "4bit",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.dtype,
            )
        if installed("accelerate"):
            options["device_map"] = self.device or "auto"
        with _loading("weights of", self.name):
            model: Any = support.auto_class_of(self.config).from_pretrained(self.name, **options)
            if "device_map" not in options:
                model.to(self.device)
        linears = convertible(model)  # Listed first, so that an adapter's layers are left out.
        if self.adapter is not None:
            from peft import PeftModel

            with _loading("adapter", self.adapter):
                model = PeftModel.from_pretrained(model, self.adapter)
        if self.quantize == "int16":
            for linear in linears:
                Int16Linear.convert(linear)
            model.config.quantization_config = {"quant_method": "int16"}
            # A model that reads a layer's weight itself fails here, and not in the first answer.
            with _loading("int16 weights of", self.name), torch.no_grad():
                model(input_ids=torch.zeros(1, 2, dtype=torch.long))
        return model.eval()


def _commit(name: str, revision: str | None) -> str | None:
    if Path(name).exists():
        return None
    path = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(path).parent.name if isinstance(path, str) else None


def _placement(name: str) -> torch.device | None:
    if name == "auto":
        if torch.cuda.device_count() > 1 and installed("accelerate"):
            return None
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend reports its absence in its own way.
        reason = first_line(error).split(". ")[0]
        raise KvsiftError(
            f"Cannot use the device {name!r} ({reason}). Try auto, cpu or cuda."
        ) from error
    return device


@contextmanager
def _loading(what: str, name: str, suffix: str = "") -> Iterator[None]:
    if name.startswith(("/", ".", os.sep)) and not Path(name).exists():
        raise KvsiftError(f"Cannot load the {what} {name!r}: there is no such folder.")
    with hub.failing_as(f"Cannot load the {what} {name!r}{suffix}", is_local=Path(name).exists()):
        yield
