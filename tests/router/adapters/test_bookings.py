from kvevents.router.adapters.bookings import Bookings, Query
from tests.support import wait_until


def in_flight(bookings):
    return {rank.engine: rank.in_flight for rank in bookings.router.status()}


def test_an_id_may_repeat():
    bookings = Bookings()
    with bookings.router:
        for name in "ab":
            bookings.follow(name)
            bookings.book("request", [name], Query())
        assert in_flight(bookings) == {"a": 1, "b": 1}
        bookings.release("request")
        assert in_flight(bookings) == {"a": 1, "b": 0}


def test_a_booking_never_released_expires():
    bookings = Bookings(ttl_s=0.1)
    with bookings.router:
        bookings.follow("a")
        bookings.book("request", ["a"], Query())
        wait_until(lambda: in_flight(bookings) == {"a": 0})
        bookings.book("another", ["a"], Query())
        assert list(bookings._open) == ["another"]
