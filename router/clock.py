"""How long prefills take: a model of one reference engine, and how this fleet compares with it."""

from kvevents.router.native import inline

# An H100 serving an 8B model, by its ratings. Only the proportions matter.
STEP_S, TOKEN_S, PAIR_S, DECODE_TOKEN_S = 0.006, 25e-6, 1.05e-9, 45e-9

_DECAY = 0.99  # for each prefill that is timed
_LEAST_SLOWNESS = 1e-3
_MAX_UNTIMED = 32


@inline
def prefill_s(cached_tokens: float, num_tokens: int) -> float:
    """What a prompt adds to the reference engine's steps."""
    return (num_tokens - cached_tokens) * (TOKEN_S + PAIR_S * (cached_tokens + num_tokens) / 2)


class Clock:
    """Time in the reference engine's seconds. For a fleet that is slower, it runs more slowly.

    Policies see no other time, so their constants hold for engines of any speed.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.slowness = 1.0  # real seconds for each of this clock's
        self.num_untimed = 0  # requests in a row that ended without showing their first token
        self._real_now: float | None = None
        self._took_s = self._predicted_s = STEP_S

    @property
    def is_guessing(self) -> bool:
        """Whether first tokens go unreported, so that nothing checks the estimates."""
        return self.num_untimed >= _MAX_UNTIMED

    def advance(self, real_now: float) -> float:
        if self._real_now is not None:
            self.now += (real_now - self._real_now) / self.slowness
        self._real_now = real_now
        return self.now

    def learn(self, took_s: float, predicted_s: float) -> None:
        """A ratio of sums, since prefills that share a step take each other's time."""
        self._took_s = took = _DECAY * self._took_s + took_s
        self._predicted_s = predicted = _DECAY * self._predicted_s + predicted_s + STEP_S
        self.slowness = took / predicted + _LEAST_SLOWNESS

    def real_s(self, until: float) -> float:
        """The real seconds until this clock shows that time."""
        return (until - self.now) * self.slowness
