"""The only modules that import vLLM. They rely on the internals of one release."""

from kvsift.vllm import require_vllm

require_vllm()
