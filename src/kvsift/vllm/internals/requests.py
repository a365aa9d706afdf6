"""Checking a request before it reaches the engine, where an error would end every other."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from kvsift.errors import KvsiftError
from kvsift.vllm.settings import check_request


class RequestCheck(LogitsProcessor):  # type: ignore[misc]
    """vLLM shows a logits processor each request. This one touches no logits."""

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
