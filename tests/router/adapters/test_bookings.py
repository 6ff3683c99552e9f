from kvevents.router.adapters.bookings import Bookings, Query
from tests.support import wait_until


def in_flight(bookings):
    return {rank.engine: rank.in_flight for rank in bookings.router.status()}


def test_choosing_again_moves_a_booking_and_one_never_released_expires():
    bookings = Bookings(ttl_s=0.5)
    with bookings.router:
        for name in "ab":
            bookings.follow(name)
        for name in "ab":
            bookings.book("request", [name], Query())
        assert in_flight(bookings) == {"a": 0, "b": 1}
        wait_until(lambda: not any(in_flight(bookings).values()))
        bookings.book("another", ["a"], Query())
        assert bookings.get("request") is None
