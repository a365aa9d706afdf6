"""All that imports vLLM. It holds for `release.RELEASE` alone."""

from kvsift.vllm.release import require_vllm

require_vllm()
