"""Predicts the memory that prompts take, and chooses chunks that make one fit."""

import dataclasses
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from kvsift.eviction.options import DEFAULT_CHUNK, Mode
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule

SAFE_SHARE = 0.6  # Only this share of free memory is used, since allocators hold extra.


class Footprint(NamedTuple):
    """The bytes that one sequence needs, beyond the model's weights."""

    cache: int
    """The cache after the prompt's last cut."""
    held: int
    """The cache before the late cut, if there is one."""
    reading: int
    """The peak during prefill."""
    decoding: int
    state: int
    """The recurrent layers' state, which `reading` and `decoding` include."""

    @property
    def peak(self) -> int:
        return max(self.reading, self.decoding)


class MemoryPlan(ABC):
    """The sizes of one model on one engine."""

    state_bytes: int
    """What one sequence holds besides the cache that can be cut."""
    device: torch.device

    @property
    @abstractmethod
    def kv_heads(self) -> list[int]:
        """The KV heads of each layer that can be cut."""

    @abstractmethod
    def schedule(self, policy: Policy, context: int | None = None) -> CutSchedule: ...

    @abstractmethod
    def footprint(self, policy: Policy, tokens: int, answer: int = 2) -> Footprint: ...

    def resident_bytes(self, policy: Policy, prompt_tokens: list[int]) -> int:
        """Predicts a batch's memory: its caches, and the work on its longest prompt."""
        footprints = {tokens: self.footprint(policy, tokens) for tokens in prompt_tokens}
        held = sum(footprints[tokens].held + self.state_bytes for tokens in prompt_tokens)
        longest = footprints[max(prompt_tokens)]
        return held + int((longest.peak - longest.held - longest.state) / SAFE_SHARE)

    def chunked_to_fit(self, policy: Policy, tokens: int, free: int) -> Mode:
        """Returns the policy's mode, with chunks added if they help the prompt fit `free` bytes."""

        def peak(mode: Mode) -> int:
            return self.footprint(dataclasses.replace(policy, mode=mode), tokens).peak

        if peak(policy.mode) <= SAFE_SHARE * free:
            return policy.mode
        # Longer chunks lose less, and keep a GPU busier.
        modes = [dataclasses.replace(policy.mode, chunk=DEFAULT_CHUNK * n) for n in (8, 4, 2, 1)]
        mode = next((mode for mode in modes if peak(mode) <= SAFE_SHARE * free), modes[-1])
        chunked = dataclasses.replace(policy, mode=mode)
        if policy.scorer is None and self.resident_bytes(chunked, [tokens]) > free:
            return (
                policy.mode
            )  # Chunks do not shrink an uncut cache, so this prompt will be refused.
        return mode if peak(mode) < peak(policy.mode) else policy.mode
