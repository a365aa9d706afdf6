"""Opens a GGUF model: first its vocabulary and settings, then its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from kvsift.engine.checkpoint import Checkpoint
from kvsift.engine.memory import MemoryPlan
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.identity.model import Identity
from kvsift.llama_cpp.engine import CAPABILITIES
from kvsift.llama_cpp.gguf import GgufFile
from kvsift.llama_cpp.identity import GgufIdentity
from kvsift.llama_cpp.memory import CPU
from kvsift.llama_cpp.model import GgufModel
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.tokenizer import GgufTokenizer
from kvsift.llama_cpp.weights import Settings, Weights
from kvsift.models.support import Context
from kvsift.text.prompts import Prompts


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    file: GgufFile
    settings: Settings
    identify: Callable[[], Identity]
    loaded: list[Runner] = field(default_factory=list)
    """The weights, once `load` has been called."""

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
        threads: int | None = None,
        gpu_layers: int | None = None,
        flash_attention: bool | None = None,
        evicts: bool = True,
        thinking: bool | None = None,
        template_args: dict[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> "GgufCheckpoint":
        """Takes a transformers checkpoint's options. Only the weights show if a model `evicts`."""
        if adapter is not None:
            raise KvsiftError("A GGUF model takes no adapter here. Merge it into the file first.")
        if quantize is not None:
            raise KvsiftError("A GGUF file is quantised when it is made. Leave out --quantize.")
        if device not in ("auto", "cpu") or (device == "cpu" and gpu_layers):
            raise KvsiftError(
                "For a GGUF model, the device is auto or cpu. Use --gpu-layers alone."
            )
        asked = {"threads": threads, "gpu_layers": gpu_layers, "flash_attention": flash_attention}
        settings = Settings(
            threads=threads,
            gpu_layers=0 if device == "cpu" else gpu_layers,
            flash_attention=flash_attention,
            dtype="float16" if dtype == "auto" else dtype,
        )
        tokenizer = GgufTokenizer(file := GgufFile(name, revision))
        if chat_template is not None:
            tokenizer.chat_template = chat_template
        return cls(
            name=name,
            revision=revision,
            commit=file.commit,
            device=CPU,
            prompts=Prompts(tokenizer, thinking, template_args),
            context=Context(file.setting("context_length") or None, None, None, can_renumber=False),
            asked=asked | {"device": device, "dtype": dtype},
            chat_template=chat_template,
            file=file,
            settings=settings,
            identify=cache(partial(GgufIdentity.of_file, file, tokenizer)),
        )

    @property
    def identity(self) -> Identity:
        return self.identify()

    @property
    def layer_types(self) -> list[str]:
        return ["full_attention"] * self.file.layers

    @property
    def precision(self) -> str:
        return self.file.quantisation

    def weight_bytes(self) -> int:
        return self.file.nbytes

    def memory(self) -> MemoryPlan:
        if self.loaded:
            return self.loaded[0].memory
        # Only a forward pass shows the cache's shape. Mapped weights need not fit in memory.
        settings = replace(self.settings, gpu_layers=0)
        return Runner(Weights(self.file, settings, repacks=False)).memory

    def require(self, policy: Policy) -> None:
        CAPABILITIES.require(policy)

    def load(self) -> GgufModel:
        if not self.loaded:
            self.loaded.append(Runner(Weights(self.file, self.settings)))
        return GgufModel(self.loaded[0], self.prompts, self.context, self.identify)
