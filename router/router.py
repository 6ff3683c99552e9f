"""The router as a library."""

import asyncio
import threading
from functools import partial
from time import monotonic
from typing import NamedTuple, Self

from kvevents.follower import TICK_S, Follower, PollingThread
from kvevents.forking import is_inherited, refuse_after_fork
from kvevents.keys import ClientKeys
from kvevents.router.booking import Booking
from kvevents.router.errors import NoRankError
from kvevents.router.feed import Feed
from kvevents.router.fleet import CLOSED, Exclusions, Fleet, RankKey
from kvevents.router.index.prompt import Media, Prompt, TokenIds
from kvevents.router.index.view import MAX_BLOCKS_PER_RANK
from kvevents.router.placement import Desk, Placement
from kvevents.router.placer import Placer
from kvevents.router.policy import Policy, make_policy
from kvevents.router.pool import survey
from kvevents.router.status import RankStatus, describe
from kvevents.settings import check_kind, check_seconds, check_whole
from kvevents.sources import Endpoints

_TIDY_EVERY_S = 2.0
_QUEUE_TICK_S = 0.005


class Overlap(NamedTuple):
    """Cached tokens. Each tier's count includes the faster ones."""

    gpu: int
    cpu: int
    disk: int


class Router:
    """Follows engines in a thread of its own. Any thread may call any method.

    Args:
        policy: A `Policy`, or a name such as "llm-d" or "dynamo:prefill_load_scale=16".
        max_wait_s: `acquire` refuses a request that would have to wait for longer. By default a
            minute, or more on slow engines.
        booking_ttl_s: A placement that is never released counts as load for this long.
    """

    def __init__(
        self,
        *,
        policy: Policy | str = "default",
        max_wait_s: float | None = None,
        booking_ttl_s: float = 900,
        max_blocks_per_rank: int = MAX_BLOCKS_PER_RANK,
    ) -> None:
        check_seconds("max_wait_s", max_wait_s or 0)
        check_seconds("booking_ttl_s", booking_ttl_s)
        check_whole("max_blocks_per_rank", max_blocks_per_rank, 1)
        self._lock = threading.Lock()
        refuse_after_fork(self, "_lock")
        self._fleet = Fleet(max_blocks_per_rank, self._lock)
        self._placer = Placer(self._fleet, make_policy(policy), max_wait_s)
        self._desk = Desk(self._placer, self._lock)
        self._booking_ttl_s = booking_ttl_s
        self._tidy_at = 0.0
        self._follower = Follower(rebuild=True)
        self._thread = PollingThread(self._follow, "kvevents-router")

    def add_engine(
        self,
        name: str,
        events: Endpoints | None = None,
        replay: Endpoints | None = None,
        dp_size: int | None = None,
        *,
        url: str | None = None,
        model: str | None = None,
        topic: str = "",
        bind: bool = False,
        keys: ClientKeys | None = None,
        api_key: str | None = None,
    ) -> None:
        """Follow an engine, and place requests on it from now on.

        `events` and `replay` are rank 0's endpoints, or one for each rank. With `url` they are
        found in the background, and again after a restart. With neither, prefixes are guessed.
        """
        check_kind("model", model or "", str)
        self._follower.add_engine(
            name,
            lambda source: Feed(source, model, self._fleet, self._lock),
            events=events,
            replay=replay,
            dp_size=dp_size,
            url=url,
            topic=topic,
            bind=bind,
            keys=keys,
            api_key=api_key,
        )

    def remove_engine(self, name: str) -> None:
        self._follower.remove_engine(name)
        self.set_available(name, None)

    def set_available(self, name: str, available: bool | None) -> None:
        """Keep new requests off an engine, or vouch for it even if its event stream is down."""
        with self._lock:
            self._fleet.set_available(name, available)

    def report_load(
        self,
        name: str,
        rank: int,
        *,
        num_requests: int | None = None,
        capacity_tokens: int | None = None,
    ) -> None:
        """Pass on what an engine says of itself. `num_requests` includes those placed here."""
        with self._lock:
            if (known := self._fleet.ranks.get((name, rank))) is None:
                return
            if num_requests is not None:
                known.books.num_foreign = max(0, int(num_requests) - known.books.num_requests)
            if capacity_tokens is not None:
                known.books.capacity_tokens = max(0, int(capacity_tokens))

    def match(
        self,
        token_ids: TokenIds,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        *,
        model: str | None = None,
        media: Media = (),
    ) -> dict[RankKey, int]:
        """The `cached_tokens` that each rank would report now. Ranks at zero are left out."""
        prompt = Prompt(self._fleet.seed, token_ids, lora_name, cache_salt, media)
        with self._lock:
            pool = self._fleet.holders(model)
            survey(pool.address, pool.size, prompt.address)
            return {rank.key: hit for rank in pool.ranks if (hit := rank.books.confirmed_tokens)}

    def overlap(
        self,
        token_ids: TokenIds,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        *,
        model: str | None = None,
        media: Media = (),
    ) -> dict[RankKey, Overlap]:
        """As `match`, for every tier."""
        prompt = Prompt(self._fleet.seed, token_ids, lora_name, cache_salt, media)
        with self._lock:
            pool = self._fleet.holders(model)
            survey(pool.address, pool.size, prompt.address)
            return {
                rank.key: Overlap(books.confirmed_tokens, books.cpu_tokens, books.disk_tokens)
                for rank in pool.ranks
                if (books := rank.books).disk_tokens
            }

    def place(
        self,
        token_ids: TokenIds = (),
        lora_name: str | None = None,
        cache_salt: str | None = None,
        *,
        model: str | None = None,
        media: Media = (),
        exclude: Exclusions = (),
        num_tokens: int = 0,
    ) -> Placement:
        """Book the best rank at once. With `num_tokens` and no token ids, load alone decides."""
        prompt = Prompt(self._fleet.seed, token_ids, lora_name, cache_salt, media)
        booking, desk = Booking(prompt, num_tokens, model, exclude), self._desk
        with self._lock:
            if desk.abandoned:
                desk.release_abandoned()
            self._placer.place(booking, monotonic())
        return Placement(desk, booking)

    async def acquire(
        self,
        token_ids: TokenIds = (),
        lora_name: str | None = None,
        cache_salt: str | None = None,
        *,
        model: str | None = None,
        media: Media = (),
        exclude: Exclusions = (),
        num_tokens: int = 0,
    ) -> Placement:
        """As `place`, but while the best rank is busy the request waits here, shortest first.

        Raises `OverloadedError` at once if the wait would be too long. Cancelling leaves no trace.
        """
        prompt = Prompt(self._fleet.seed, token_ids, lora_name, cache_salt, media)
        booking, desk = Booking(prompt, num_tokens, model, exclude), self._desk
        with self._lock:
            if desk.abandoned:
                desk.release_abandoned()
            if self._placer.submit(booking, monotonic()):
                return Placement(desk, booking)
            woken = asyncio.Event()
            booking.wake = partial(desk.wake, asyncio.get_running_loop(), woken)
        try:
            await woken.wait()
        except asyncio.CancelledError:
            with self._lock:
                self._placer.release(booking, monotonic())
            raise
        except GeneratorExit:  # from a finalizer, so perhaps with the lock held
            desk.abandoned.append(booking)
            raise
        if booking.error is not None:
            raise booking.error
        return Placement(desk, booking)

    @property
    def num_queued(self) -> int:
        """How many calls of `acquire` are waiting."""
        return self._placer.queue.size

    def status(self) -> list[RankStatus]:
        streams, fleet = self._follower.status(), self._fleet
        with self._lock:
            self._desk.release_abandoned()
            return [
                describe(s, fleet.ranks.get((s.engine, s.rank)), fleet.is_available(s.engine))
                for s in streams
            ]

    def close(self) -> None:
        if is_inherited(self._lock):
            return
        self._thread.stop()
        self._follower.close()
        with self._lock:
            self._fleet.is_closed = True
            self._placer.queue.fail_all(NoRankError(CLOSED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self) -> None:
        queue = self._placer.queue
        self._follower.poll(_QUEUE_TICK_S if queue.size else TICK_S)
        if queue.size and monotonic() >= queue.due_at:
            with self._lock:
                self._desk.release_abandoned()
                queue.dispatch(monotonic())
        if (now := monotonic()) >= self._tidy_at:
            self._tidy_at = now + min(_TIDY_EVERY_S, self._booking_ttl_s)
            self._tidy(now)

    def _tidy(self, now: float) -> None:
        with self._lock:
            self._desk.release_abandoned()
            self._placer.release_older_than(self._booking_ttl_s, monotonic())
            ranks = list(self._fleet.ranks.values())
            for rank in ranks:
                rank.expire_guesses(now)
        for rank in ranks:
            rank.view.tidy(now)
