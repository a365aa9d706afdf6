"""Refuses the configurations, models and requests that kvsift cannot run exactly in vLLM."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from kvsift.errors import KvsiftError
from kvsift.vllm.settings import check_request


class RequestCheck(LogitsProcessor):  # type: ignore[misc]
    """Checks a request before it reaches the engine, where an error would end all the others.

    It is a logits processor only because vLLM lets those validate each request.
    """

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        try:
            check_request(sampling_params.extra_args)
        except KvsiftError as error:
            raise ValueError(str(error)) from error

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return False

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        return logits


def require_supported(config: Any) -> None:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    graphs = config.compilation_config.cudagraph_mode
    _refuse(
        {
            "speculative decoding": config.speculative_config,
            f"a KV cache in {cache.cache_dtype}": cache.cache_dtype
            not in ("auto", str(model.dtype).removeprefix("torch.")),
            "hybrid models": model.is_hybrid or model.is_attention_free,
            "latent attention": model.use_mla,
            "multimodal models": model.is_multimodal_model,
            "models that do not generate text": model.runner_type != "generate"
            or model.is_diffusion,
            "LoRA adapters": config.lora_config,
            "KV connectors and offloading": config.kv_transfer_config,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "dual-batch overlap": parallel.enable_dbo,
            "cudagraph_mode FULL": graphs and graphs.mixed_mode() == CUDAGraphMode.FULL,
        }
    )


def require_plain_attention(layer: Any) -> None:
    _refuse({f"{type(layer).__name__} layers": type(layer) is not Attention})
    _refuse(
        {
            "sliding-window models": layer.sliding_window is not None,
            "layers that share keys": layer.kv_sharing_target_layer_name,
            "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
            "attention that is not causal": layer.attn_type != "decoder",
            f"a KV cache in {layer.kv_cache_dtype}": layer.kv_cache_dtype
            not in ("auto", "float16", "bfloat16"),
        }
    )


def refusal(feature: str) -> KvsiftError:
    return KvsiftError(f"kvsift cannot evict inside vLLM with {feature}.")


def _refuse(features: dict[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise refusal(feature)
