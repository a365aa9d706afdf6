"""The server's scheduler, which has its own thread, a cap on the KV cache and a prefix cache.

It prefills one long prompt or a pack of short ones at a time, and decodes between their layers.
A request starts with a reservation for the first part of its answer, which grows as it writes.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.engine import Engine, Pause
from kvsift.engine.prefix_cache import CachedTurn, PrefixCache
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import Sequence
from kvsift.engine.verifier import MOST_VERIFIED
from kvsift.eviction.policy import Policy
from kvsift.native import openmp
from kvsift.store.segments import SEGMENT_TOKENS, whole_segments

SHORTEST_DOCUMENT = 256
_MIN_PREFILL_SECONDS = 0.04  # The least time that a prefill runs between two decode steps.
_GROWTHS = (256, BLOCK_SIZE)  # A long answer's reservation grows by the first of these that fits.
_SPARE_TOKENS = 4  # It grows when this many tokens remain, since a check can add several at once.


def reservation_bytes(engine: Engine[Any], tokens: int) -> int:
    """Returns the bytes to reserve for a sequence that holds `tokens` in each KV head."""
    # A head's first and last blocks are partly empty.
    return (tokens + 2 * BLOCK_SIZE) * engine.token_bytes + engine.state_bytes


def check_bytes(engine: Engine[Any]) -> int:
    """Returns the most bytes of a checked request's full cache that are not in the store."""
    return engine.stored_bytes(SEGMENT_TOKENS) * (SEGMENT_TOKENS + MOST_VERIFIED) // SEGMENT_TOKENS


class ServedRequest(Request):
    """A request with a reservation of memory, and keys into the prefix cache."""

    prompt_ids: list[int]
    """The prompt's tokens, without any repetition."""
    policy: Policy
    settings: object
    """Only requests with equal settings share cached sequences."""
    cache_key: object = None
    """A turn is reused only under equal settings, marks and `reuse`. This key holds all three."""
    document: list[int]
    """The prefix of the prompt that is cut by itself and cached for other questions, if any."""
    reserved_bytes: int
    """The most KV cache that the request will hold until its answer has `planned_tokens`."""
    reused_tokens = 0
    """How many tokens came from the prefix cache."""
    reuse = "wide"
    may_reuse_prefix = True
    reusable = True
    """Whether a later turn could continue this request's sequence."""

    @property
    def cached_tokens(self) -> int:
        """The tokens that needed no prefill. Under `wide`, only whole segments are counted."""
        # A repetition can be recalled too, but the client did not send it.
        reused = min(max(self.reused_tokens, self.recalled_tokens), len(self.prompt_ids))
        return whole_segments(reused) if self.reuse == "wide" and not self.document else reused

    @property
    def needs_room(self) -> bool:
        """Whether the answer may go on, but has nearly used up its reservation."""
        if self.is_finished or self.planned_tokens == self.max_tokens:
            return False
        return self.sequence.length - self.usage.tokens + _SPARE_TOKENS >= self.planned_tokens

    def detokenize(self, ids: list[int]) -> str:
        return ""

    def fail(self, error: Exception) -> None:
        self.cancelled = True


@dataclass
class Totals:
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: int = 0
    decoded_tokens: int = 0


class _CancelledError(Exception):
    """Ends a prefill whose requests have all been cancelled."""


class ServingScheduler(Scheduler):
    waiting: deque[ServedRequest]  # type: ignore[assignment]
    running: list[ServedRequest]  # type: ignore[assignment]

    def __init__(self, engine: Engine[Any], cache_bytes: int, max_batch_size: int) -> None:
        super().__init__(engine)
        self.cache_bytes, self.prefix_cache, self.totals = cache_bytes, PrefixCache(), Totals()
        self.prefilling: list[ServedRequest] = []
        self.changed = threading.Condition()
        # Under LongRoPE and dynamic RoPE, a batch's longest row sets every row's rotation.
        context = engine.context
        self.max_batch_size = 1 if context.has_varying_rope else max_batch_size
        self._stopping = False
        self._step_seconds = self._last_step_end = 0.0
        self._thread = threading.Thread(target=self._serve, name="kvsift scheduler", daemon=True)
        engine.warm_up(self.max_batch_size)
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
        openmp.release_threads()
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
            self.waiting = deque(request for request in self.waiting if not request.cancelled)

    def _serve(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._stopping or self.waiting or self.running)
            if self._stopping:
                return
            self.step()

    def admit(self) -> list[Request]:
        """Admits requests in order of arrival, so that small ones cannot starve a large one."""
        with self.changed:
            while self.waiting and self._has_room_for(self.waiting[0]):
                self.prefilling = [*self.prefilling, self.waiting.popleft()]
        return list(self.prefilling)

    def start(self, requests: list[Request], pause: Pause = None) -> None:
        started, decoding_before = time.perf_counter(), self.totals.decode_seconds
        self._last_step_end = started
        self._prefill_or_fail(self.prefilling)
        for request in self.prefilling:
            request.parents = []
        self.prefilling = []
        decoding = self.totals.decode_seconds - decoding_before
        self.totals.prefill_seconds += max(0, time.perf_counter() - started - decoding)

    def decode(self) -> int:
        if not self.running:
            return 0
        self._grow_reservations()
        started, rows = time.perf_counter(), super().decode()
        for request in self.running:  # A late cut lowers the reservation.
            request.reserved_bytes = min(request.reserved_bytes, self._peak_bytes(request))
        self._last_step_end = time.perf_counter()
        self._step_seconds = self._last_step_end - started
        self.totals.decode_seconds += self._step_seconds
        self.totals.decode_steps += rows > 0
        self.totals.decoded_tokens += rows
        return rows

    def released(self, request: Request) -> None:
        assert isinstance(request, ServedRequest)
        super().released(request)
        if request.finish_reason is not None and request.reusable and request.reuse != "none":
            request.sequence.can_be_continued = True
            # A client never sees the token that stopped an answer.
            sent = len(request.tokens) - (request.finish_reason == "stop")
            text, is_lossless = (
                request.stream.text if request.stream else "",
                request.policy.is_lossless,
            )
            turn = CachedTurn(len(request.prompt_ids), is_lossless, request.tokens[:sent], text)
            self.prefix_cache.put(request.cache_key, request.sequence, turn)
        request.sequence = None

    def _unfinished(self) -> list[Request]:
        """Leaves out the requests that wait for room."""
        waiting_for_room = {request for request in self.running if request.needs_room}
        return [request for request in super()._unfinished() if request not in waiting_for_room]

    def _grow_reservations(self) -> None:
        """Gives free memory to the answers that need more, the oldest first."""
        for request in self.running:
            if request.needs_room:
                self._grow(request)
        if not self.prefilling and all(request.needs_room for request in self.running):
            # No request would ever free any memory, so the newest ends where its reservation does.
            self.running[-1].max_tokens = self.running[-1].planned_tokens

    def _grow(self, request: ServedRequest) -> None:
        room = self.cache_bytes - self.reserved_bytes + request.reserved_bytes
        for growth in _GROWTHS:
            if (needed := self._peak_bytes(request, growth)) <= room:
                request.answer_tokens += growth
                request.reserved_bytes = needed
                request.sequence.final_length = request.usage.tokens + request.planned_tokens - 1
                self.prefix_cache.shrink_to(self.cache_bytes - self.reserved_bytes)
                break
        lengths = request.usage.tokens, request.planned_tokens
        if request.checker and not self.engine.context.keeps_its_rotation(*lengths):
            # No check can follow the answer there. One that a client asked for has already
            # limited the answer, so this drops only a check for the metrics.
            request.checker = request.check = None

    def _peak_bytes(self, request: ServedRequest, growth: int = 0) -> int:
        sequence, usage = request.sequence, request.usage
        schedule = self.engine.schedule(request.policy)
        new = min(request.max_tokens, request.planned_tokens + growth)
        held = schedule.peak_tokens(usage.tokens, new, usage.kept_tokens)
        reserved = reservation_bytes(self.engine, held)
        if sequence.is_wide:
            reserved = max(reserved, sequence.nbytes - usage.state_bytes + self.engine.state_bytes)
        return reserved + (check_bytes(self.engine) if request.checker else 0)

    def _has_room_for(self, request: ServedRequest) -> bool:
        # A request's `n` choices share one prompt object, so they count once in a packed prefill.
        lengths = {id(other.prompt): len(other.prompt_ids) for other in [*self.prefilling, request]}
        return (
            len(self.active) < self.max_batch_size
            and not any(other.needs_room for other in self.running)
            and self.reserved_bytes + request.reserved_bytes <= self.cache_bytes
            and (len(lengths) == 1 or sum(lengths.values()) <= self.engine.pack_tokens)
        )

    def _prefill_or_fail(self, requests: list[ServedRequest]) -> None:
        """Prefills the prompts together. If that fails, tries each alone to find the faulty one."""
        by_prompt: dict[int, list[ServedRequest]] = defaultdict(list)
        for request in requests:
            by_prompt[id(request.prompt)].append(request)
        pause = partial(self._pause, requests)
        try:
            for first, *others in by_prompt.values():
                self._find_parents(first, pause)
                for request in others:
                    request.reused_tokens = first.reused_tokens
            super().start(list(requests), pause)
        except _CancelledError:
            return
        except Exception as error:
            if len(by_prompt) == 1:
                for request in requests:
                    request.fail(error)
                return
        else:
            for request in requests:
                request.reserved_bytes = self._peak_bytes(request)
            return
        for choices in by_prompt.values():
            if unstarted := [request for request in choices if not request.tokens]:
                self._prefill_or_fail(unstarted)

    def _find_parents(self, request: ServedRequest, pause: Pause) -> None:
        """Sets the cached sequence that a request continues. It may prefill a document for it."""
        if not request.may_reuse_prefix:
            return
        document, cache = request.document, self.prefix_cache
        self._longest_cached(request)  # The lookup makes the match the last entry to be dropped.
        cache.shrink_to(self.cache_bytes - self.reserved_bytes)
        parent = self._longest_cached(request)
        parents, request.reused_tokens = ([parent], parent.length) if parent else ([], 0)
        if len(document) - request.reused_tokens >= SHORTEST_DOCUMENT:
            prefix = Request(Prompt.document(document), parents=parents, policy=request.policy)
            prefix.answer_tokens = 1  # It stays wide, since each question has a late cut.
            self.prefill([prefix], pause)
            sequence = prefix.sequence
            # A document that continues a chat holds that chat's cuts, so it is not shared.
            if parent is None or request.policy.scorer is None:
                cache.put(request.settings, sequence)
                request.reserved_bytes -= sequence.nbytes
            parents = [sequence]
        request.parents = parents

    def _longest_cached(self, request: ServedRequest) -> Sequence | None:
        cache = self.prefix_cache
        sequences = (
            cache.find_turn(request.cache_key, request.prompt_ids, request.detokenize),
            cache.find_document(request.settings, request.document),
        )
        return max(filter(None, sequences), key=lambda sequence: sequence.length, default=None)

    def _pause(self, requests: list[ServedRequest]) -> None:
        """Runs after each layer of a prefill, and gives decoding up to half the time."""
        if self._stopping or all(request.cancelled for request in requests):
            raise _CancelledError
        elapsed = time.perf_counter() - self._last_step_end
        if self.running and elapsed >= max(self._step_seconds, _MIN_PREFILL_SECONDS):
            with self.engine.paused():
                self.decode()
