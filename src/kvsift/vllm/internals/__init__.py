"""The plugin imports vLLM only in these modules. They rely on the internals of one release."""

from kvsift.vllm import require_vllm

require_vllm()
