"""The one release of vLLM whose internals kvsift knows."""

from importlib.metadata import PackageNotFoundError, version

from kvsift.errors import KvsiftError

RELEASE = "0.35.0"


def require_vllm() -> None:
    try:
        found = version("vllm").partition("+")[0]
    except PackageNotFoundError:
        found = "none"
    if found != RELEASE:
        raise KvsiftError(
            f"kvsift works inside vLLM {RELEASE} only, and found {found}. "
            f"Install it with: pip install vllm=={RELEASE}"
        )
