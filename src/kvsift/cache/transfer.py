"""Moves arrays between the host and a device without stalling either."""

from collections.abc import Callable
from functools import cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def staged(array: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns a host tensor that can be copied to `device` asynchronously."""
    host = torch.as_tensor(array, dtype=dtype, device="cpu")
    return host.pin_memory() if device.type == "cuda" else host


def to_device(array: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies `array` to `device`. Unlike `torch.tensor`, it does not wait for queued GPU work."""
    return staged(array, device, dtype).to(device, non_blocking=device.type == "cuda")


def to_host(tensors: list[Tensor]) -> list[list[int]]:
    """Reads any number of 1-D integer tensors with a single wait for the device."""
    if not tensors:
        return []
    values = iter(torch.cat([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
    return [[next(values) for _ in range(len(tensor))] for tensor in tensors]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host, beside a GPU's compute. Any thread may call the result to wait."""
    if not tensor.is_cuda:
        on_host = tensor.cpu()
        return lambda: on_host
    stream, done = _copy_stream(tensor.device), torch.cuda.Event(blocking=True)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        copy = tensor.to("cpu", non_blocking=True)
    tensor.record_stream(stream)  # Its memory is not used again until the copy has been made.
    done.record(stream)

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a pinned tensor to a GPU, beside the compute already queued. Later work waits."""
    if device.type != "cuda":
        return tensor.to(device)
    stream, compute = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=True)
    compute.wait_stream(stream)
    copy.record_stream(compute)
    return copy


class Tokens:
    """One token for each row of a batch. They stay on the device until the host asks."""

    def __init__(self, tensor: Tensor, values: list[int] | None = None) -> None:
        self.tensor = tensor  # [rows]
        self.values = values  # It is None until the host has read them.
        self._download: tuple[Tensor, torch.cuda.Event] | None = None

    def prefetch(self) -> None:
        """Starts the copy to the host, so that `tolist` does not wait for work queued later."""
        if self.tensor.is_cuda:
            copy, done = self.tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            done.record(torch.cuda.current_stream(self.tensor.device))
            self._download = copy, done

    def tolist(self) -> list[int]:
        if self.values is None:
            source = self.tensor
            if self._download is not None:
                (source, done), self._download = self._download, None
                done.synchronize()
            self.values = source.tolist()
        return self.values

    @classmethod
    def read_all(cls, steps: "list[Tokens]") -> list[list[int]]:
        """Returns each step's `tolist`, with a single wait for the device."""
        unread = [step for step in steps if step.values is None]
        for step, values in zip(unread, to_host([step.tensor for step in unread]), strict=True):
            step.values = values
        return [step.tolist() for step in steps]
