"""The scheduler on a thread of its own, with a cap on memory and a prefix cache.

It prefills one long prompt or a pack of short ones at a time, and decodes between their layers.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.engine import Engine, Pause
from kvsift.engine.prefix_cache import Exchange, Lookup, PrefixCache
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import Sequence
from kvsift.eviction.policy import Policy

SHORTEST_DOCUMENT = 256
_SHORTEST_SPELL = 0.04  # Seconds of prefill between two decode steps.


def reserved_for(engine: Engine[Any], tokens: int) -> int:
    """Returns the bytes to reserve for a sequence that holds so many tokens in each head."""
    # A head's first and last blocks are partly empty.
    return (tokens + 2 * BLOCK_SIZE) * engine.token_bytes + engine.state_bytes


class ServedRequest(Request):
    prompt_ids: list[int]
    """Before any repetition."""
    policy: Policy
    settings: object
    """It reuses only what was cached under equal settings."""
    marks: object = None
    """What it marks in its prompt. A cache that was cut under other marks cannot serve it."""
    document: list[int]
    """The start of the prompt, if that is to be evicted from apart and kept for other questions."""
    reserved_bytes: int
    """The most cache that it will hold from now on."""
    reused_tokens = 0
    reuse = "wide"
    exchange: Exchange | None = None
    """Set once the prefix cache has its prompt. Its answer is added when it finishes."""

    @property
    def cache_key(self) -> object:
        return self.settings, self.marks, self.reuse

    def decode(self, ids: list[int]) -> str:
        """Returns the text of some of its prompt's tokens."""
        return ""

    @property
    def reads_the_cache(self) -> bool:
        return True

    @property
    def reusable(self) -> bool:
        """Whether a next turn could continue its sequence."""
        return True

    def fail(self, error: Exception) -> None:
        self.cancelled = True


@dataclass
class Totals:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: int = 0
    decoded_tokens: int = 0


class _CancelledError(Exception):
    """Ends a prefill that nobody waits for."""


class ServingScheduler(Scheduler):
    waiting: deque[ServedRequest]  # type: ignore[assignment]
    running: list[ServedRequest]  # type: ignore[assignment]

    def __init__(self, engine: Engine[Any], cache_bytes: int, most_rows: int) -> None:
        super().__init__(engine)
        self.cache_bytes, self.prefix_cache, self.totals = cache_bytes, PrefixCache(), Totals()
        self.prefilling: list[ServedRequest] = []
        self.changed = threading.Condition()
        # transformers chooses such a model's rotation by the longest row of a batch.
        context = engine.context
        self.most_rows = 1 if context.rope_switch or context.rope_stretch else most_rows
        self._stopping = False
        self._step_took = self._stepped_at = 0.0
        self._thread = threading.Thread(target=self._serve, name="kvsift scheduler", daemon=True)
        engine.warm_up(self.most_rows)
        engine.preallocate(cache_bytes, self.prefix_cache.drop_oldest)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def active(self) -> set[ServedRequest]:
        return {*self.running, *self.prefilling}

    @property
    def reserved_bytes(self) -> int:
        return sum(request.reserved_bytes for request in self.active)

    @property
    def used_bytes(self) -> int:
        sequences = [request.sequence for request in list(self.running)]
        return self.engine.used_bytes(list(filter(None, sequences)))

    def open(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self.changed:
            self._stopping = True
            self.changed.notify()
        self._thread.join()

    def submit(self, requests: Iterable[ServedRequest]) -> None:
        with self.changed:
            self.waiting += requests
            self.changed.notify()

    def fail_all(self, error: Exception) -> None:
        with self.changed:
            for request in [*self.waiting, *self.active]:
                request.fail(error)
            self.waiting.clear()

    def cancel(self, requests: Iterable[ServedRequest]) -> None:
        with self.changed:
            for request in requests:
                request.cancelled = True
            self.waiting = deque(own for own in self.waiting if not own.cancelled)

    def _serve(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._stopping or self.waiting or self.running)
            if self._stopping:
                return
            self.step()

    def admit(self) -> list[Request]:
        """In order of arrival, so that small requests cannot starve a large one."""
        with self.changed:
            while self.waiting and self._has_room_for(self.waiting[0]):
                self.prefilling = [*self.prefilling, self.waiting.popleft()]
        return list(self.prefilling)

    def start(self, requests: list[Request], pause: Pause = None) -> None:
        started, decoding_before = time.perf_counter(), self.totals.decode_seconds
        self._stepped_at = started
        self._prefill_or_fail(self.prefilling)
        for request in self.prefilling:
            request.parents = []
        self.prefilling = []
        decoding = self.totals.decode_seconds - decoding_before
        self.totals.prefill_seconds += max(0, time.perf_counter() - started - decoding)

    def decode(self) -> int:
        if not self.running:
            return 0
        started, rows = time.perf_counter(), super().decode()
        for own in self.running:  # A late cut lowers what it will hold.
            own.reserved_bytes = min(own.reserved_bytes, self._most_bytes(own))
        self._stepped_at = time.perf_counter()
        self._step_took = self._stepped_at - started
        self.totals.decode_seconds += self._step_took
        self.totals.decode_steps += rows > 0
        self.totals.decoded_tokens += rows
        return rows

    def released(self, request: Request) -> None:
        assert isinstance(request, ServedRequest)
        super().released(request)
        if request.finish_reason is not None and request.reusable and request.reuse != "none":
            if request.exchange is None:
                request.sequence.can_be_continued = True
                request.exchange = self._keep(request, request.sequence)
            # A client never sees the token that stopped an answer.
            seen = len(request.tokens) - (request.finish_reason == "stop")
            request.exchange.answer_ids = request.tokens[:seen]
            request.exchange.answer_text = request.stream.text if request.stream else ""
        request.sequence = None

    def _keep(self, request: ServedRequest, sequence: Sequence) -> Exchange:
        is_lossless = request.policy.scorer is None and not request.policy.mode.cache_bits
        exchange = Exchange(len(request.prompt_ids), is_lossless)
        self.prefix_cache.put(request.cache_key, sequence, exchange)
        return exchange

    def _most_bytes(self, request: ServedRequest) -> int:
        sequence, usage = request.sequence, request.usage
        schedule = self.engine.schedule(request.policy)
        held = schedule.most_held(usage.tokens, request.most_tokens, usage.kept_tokens)
        return max(sequence.nbytes * sequence.is_wide, reserved_for(self.engine, held))

    def _has_room_for(self, request: ServedRequest) -> bool:
        lengths = {id(other.prompt): len(other.prompt_ids) for other in [*self.prefilling, request]}
        return (
            len(self.active) < self.most_rows
            and self.reserved_bytes + request.reserved_bytes <= self.cache_bytes
            and (len(lengths) == 1 or sum(lengths.values()) <= self.engine.pack_tokens)
        )

    def _prefill_or_fail(self, requests: list[ServedRequest]) -> None:
        pause = partial(self._pause, requests)
        try:
            firsts: dict[int, ServedRequest] = {}
            for request in requests:
                if (first := firsts.setdefault(id(request.prompt), request)) is request:
                    self._find_parents(request, pause)
                request.reused_tokens = first.reused_tokens
            super().start(list(requests), pause)
        except _CancelledError:
            return
        except Exception as error:
            if len(requests) == 1:
                return requests[0].fail(error)
        else:
            for own in requests:
                own.reserved_bytes = self._most_bytes(own)
                if own.sequence.is_wide and own.reusable and own.reuse == "wide":
                    own.exchange = self._keep(own, own.sequence.fork())
            return
        for request in requests:  # Alone, only the one at fault fails.
            if not request.tokens:
                self._prefill_or_fail([request])

    def _find_parents(self, request: ServedRequest, pause: Pause) -> None:
        if not (request.reads_the_cache or request.document):
            return
        document, cache = request.document, self.prefix_cache
        self._longest_cached(request)  # What it could use is then the last to go.
        cache.shrink_to(self.cache_bytes - self.reserved_bytes)
        parent = self._longest_cached(request)
        parents, request.reused_tokens = ([parent], parent.length) if parent else ([], 0)
        if len(document) - request.reused_tokens >= SHORTEST_DOCUMENT:
            reading = Request(Prompt.document(document), parents=parents, policy=request.policy)
            self.prefill([reading], pause)
            sequence = reading.sequence
            # One that continues a chat holds that chat's cuts, so it serves no other request.
            if parent is None or request.policy.scorer is None:
                cache.put(request.settings, sequence)
                request.reserved_bytes -= sequence.nbytes
            parents = [sequence]
        request.parents = parents

    def _longest_cached(self, request: ServedRequest) -> Sequence | None:
        cache = self.prefix_cache
        found = (
            cache.find_exchange(Lookup(request.cache_key, request.prompt_ids, request.decode)),
            cache.find_document(request.settings, request.document),
        )
        return max(filter(None, found), key=lambda sequence: sequence.length, default=None)

    def _pause(self, requests: list[ServedRequest]) -> None:
        """After each layer of a prefill. Decoding gets up to half the time."""
        if self._stopping or all(request.cancelled for request in requests):
            raise _CancelledError
        spell = time.perf_counter() - self._stepped_at
        if self.running and spell >= max(self._step_took, _SHORTEST_SPELL):
            with self.engine.paused():
                self.decode()
