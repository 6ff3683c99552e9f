"""Seeded faults against the sequencer and the index, on a virtual clock with no sockets."""

import heapq
import itertools
import random
from collections import Counter, OrderedDict, deque

import msgspec
import pytest

from kvevents import sequencing
from kvevents.sequencing import Sequencer
from kvevents.streams import Listener, NoticeKind, State
from tests.router.views import OneRank
from tests.stock import CLEARED, document, remove_document, store_document

DOCUMENTS = range(1, 13)


class World(Listener):
    """An engine that caches whole documents, a faulty network, and the reader behind it."""

    def __init__(self, seed, buffer_steps, has_replay=True, drop_rate=0.15):
        self.rng, self.now, self.rank = random.Random(seed), 0.0, OneRank()
        self.buffer_steps, self.drop_rate, self.clear_rate = buffer_steps, drop_rate, 0.02
        self.sequencer = Sequencer(self, self.ask if has_replay else None, rebuild=True)
        self.agenda, self.order = [], itertools.count()
        self.connection = self.request = 0  # messages of earlier ones are lost
        self.is_linked, self.replay_is_up, self.history_delay_s = False, True, 0
        self.history = {}  # payload -> the cache after that batch
        self.delivered, self.notices, self.truth_of_view = [], Counter(), set()
        self.begin_life()

    def begin_life(self):
        self.cache, self.buffer, self.seq = OrderedDict(), deque(maxlen=self.buffer_steps), 0

    def later(self, delay_s, action):
        heapq.heappush(self.agenda, (self.now + delay_s, next(self.order), action))

    def run(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.now += 0.05
            while self.agenda and self.agenda[0][0] <= self.now:
                heapq.heappop(self.agenda)[2]()
            self.sequencer.tick(self.now)

    def step_engine(self, reliable=False):
        number = self.rng.choice([n for n in DOCUMENTS if n not in self.cache])
        events = [store_document(number)]
        if self.rng.random() < self.clear_rate:
            self.cache.clear()
            events.insert(0, CLEARED)
        elif len(self.cache) == 5:
            events.insert(0, remove_document(self.cache.popitem(last=False)[0]))
        self.cache[number] = None
        seq, data = self.seq, msgspec.msgpack.encode([float(next(self.order)), events])
        self.seq += 1
        self.buffer.append((seq, data))
        self.history[data] = set(self.cache)
        dice, connection = 1 if reliable else self.rng.random(), self.connection
        for _ in range(0 if dice < self.drop_rate else 2 if dice < 2 * self.drop_rate else 1):
            self.later(0.01, lambda: self.receive(connection, seq, data))

    def receive(self, connection, seq, data):
        if self.is_linked and connection == self.connection:
            self.sequencer.on_live(seq, b"", data, self.now)

    def set_link(self, is_linked):
        self.is_linked, self.connection = is_linked, self.connection + 1
        (self.sequencer.on_connect if is_linked else self.sequencer.on_disconnect)(self.now)

    def ask(self, start):
        self.request += 1
        request = self.request
        delay_s = self.rng.uniform(0, 0.1) + (self.history_delay_s if start == 0 else 0)
        self.later(delay_s, lambda: self.answer(request, start))

    def answer(self, request, start):
        if not self.replay_is_up:
            return
        for seq, data in list(self.buffer):
            if request == self.request and seq >= start and self.rng.random() >= self.drop_rate:
                self.sequencer.on_reply(seq, b"", data, self.now)
        if request == self.request and self.rng.random() >= self.drop_rate:
            self.sequencer.on_end_marker(self.now)

    def on_batch(self, seq, topic, payload, replayed):
        assert not self.delivered or seq == self.delivered[-1] + 1
        self.delivered.append(seq)
        assert self.rank.view.ingest(payload)
        # At every moment the view is part of a cache that really was.
        assert self.view() <= self.history[payload]
        return True

    def on_notice(self, kind, detail):
        self.notices[kind] += 1
        if kind in (NoticeKind.LOST, NoticeKind.RESTART):
            self.rank.view.clear()
            self.delivered.clear()

    def view(self):
        return {number for number in DOCUMENTS if self.rank.hit(document(number))}

    def storm(self, restarts=True, outages=True):
        for _ in range(120):
            dice = self.rng.random()
            if dice < 0.75:
                self.step_engine()
            elif dice < 0.85:
                self.set_link(not self.is_linked)
            elif dice < 0.88 and restarts:
                self.set_link(False)
                self.begin_life()
            elif dice < 0.91 and outages:
                self.replay_is_up = not self.replay_is_up
            self.run(self.rng.choice([0, 0, 0, 0.05, 0.3, 2]))

    def calm(self):
        self.drop_rate, self.replay_is_up = 0, True
        if not self.is_linked:
            self.set_link(True)


@pytest.mark.parametrize("buffer_steps", [1, 4, 10_000])
def test_the_view_converges_in_silence_after_any_faults(buffer_steps):
    notices = Counter()
    for seed in range(60):
        world = World(seed, buffer_steps)
        world.storm(outages=False)
        world.calm()
        world.run(3)
        state = world.sequencer.state
        assert state in (State.LIVE, State.PARTIAL), seed
        assert world.view() <= set(world.cache), seed
        assert state is State.PARTIAL or world.view() == set(world.cache), seed
        notices += world.notices
    assert all(notices[kind] for kind in NoticeKind)


def test_history_is_read_again_once_replay_is_back():
    for seed in range(60):
        world = World(seed, 10_000)
        world.storm(restarts=False)
        world.calm()
        world.run(15)
        assert (world.sequencer.state, world.view()) == (State.LIVE, set(world.cache)), seed


def test_a_history_that_is_slow_to_begin_is_waited_for_in_the_end():
    world = World(0, 10_000, drop_rate=0)
    world.history_delay_s = 4
    for step in range(100):
        world.step_engine()
        world.run(0.2)
        if step == 5:
            world.set_link(True)
    assert (world.sequencer.state, world.delivered) == (State.LIVE, list(range(100)))


def test_one_unanswered_request_is_repeated_at_once():
    world = World(0, 10_000, drop_rate=0)
    world.step_engine()
    world.replay_is_up = False
    world.set_link(True)
    world.run(1)
    world.replay_is_up = True
    world.run(0.5)
    assert (world.sequencer.state, world.delivered) == (State.LIVE, [0])


@pytest.mark.parametrize("replay_returns", [True, False])
def test_a_gap_is_given_up_only_after_a_second_silence(replay_returns):
    world = World(0, 10_000, drop_rate=0)
    world.set_link(True)
    world.step_engine()
    world.run(0.2)
    world.replay_is_up, world.drop_rate = False, 1
    world.step_engine()
    world.drop_rate = 0
    world.step_engine()
    world.run(1)
    world.replay_is_up = replay_returns
    world.run(0.8)
    expected = (State.LIVE, [0, 1, 2]) if replay_returns else (State.PARTIAL, [2])
    assert (world.sequencer.state, world.delivered) == expected


def test_a_server_that_drops_replies_is_asked_for_the_tail_before_the_view_is_live():
    world, asked = World(0, 10_000), []
    for _ in range(4):
        world.step_engine()
    sequencer = Sequencer(world, asked.append)
    sequencer.on_connect(0)
    for numbers in (0, 2), (0, 1), (2, 3), (3,):
        assert sequencer.state is State.CATCHING_UP
        answer(world, sequencer, *numbers)
    assert (sequencer.state, asked) == (State.LIVE, [0, 0, 2, 3])


def answer(world, sequencer, *numbers):
    for seq in numbers:
        sequencer.on_reply(seq, b"", world.buffer[seq][1], world.now)
    sequencer.on_end_marker(world.now)


def test_a_dropped_reply_does_not_hide_a_restart_behind_a_half_open_link():
    world = World(0, 10_000)
    sequencer = Sequencer(world, lambda start: None)
    world.step_engine()
    sequencer.on_connect(0)
    answer(world, sequencer, 0)
    world.begin_life()
    world.step_engine()
    world.step_engine()
    sequencer.tick(1)
    sequencer.on_reply(1, b"", world.buffer[1][1], 1)
    sequencer.on_reply(0, b"", world.buffer[0][1], 1)
    answer(world, sequencer, 0, 1)
    assert (sequencer.counters.restarts, world.view()) == (1, set(world.cache))


def test_a_server_that_drops_replies_gets_more_tries():
    world = World(0, 10_000)
    sequencer = Sequencer(world, lambda start: None)
    for _ in range(3):
        world.step_engine()
    sequencer.on_connect(0)
    for numbers in [(0, 2)] * 6 + [(0, 1, 2)]:
        answer(world, sequencer, *numbers)
    assert world.delivered == [0, 1, 2]


def test_without_replay_the_next_batch_leaves_no_phantom():
    for seed in range(60):
        world = World(seed, 1, has_replay=False)
        world.storm(restarts=False)
        world.set_link(False)
        world.begin_life()
        world.calm()
        world.run(1)
        assert world.sequencer.state is State.CATCHING_UP
        world.step_engine(reliable=True)
        world.run(0.1)
        assert (world.sequencer.state, world.view()) == (State.LIVE, set(world.cache)), seed


def test_each_batch_arrives_once_and_in_order_while_replay_has_it(monkeypatch):
    monkeypatch.setattr(sequencing, "MAX_PATIENCE_S", 3600)  # or a long outage gives up a gap
    for seed in range(60):
        world = World(seed, 10_000, drop_rate=0.03)
        world.clear_rate = 0  # after a dropped reply, a clear passes for a snapshot
        world.storm(restarts=False, outages=False)
        world.calm()
        world.run(3)
        assert world.delivered == list(range(world.seq)), seed
        assert world.sequencer.counters.batches == world.seq
