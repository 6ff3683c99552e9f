import pytest

from kvevents import Subscriber, ZmqEventPublisher
from kvevents.router import Router
from kvevents.settings import SettingError


@pytest.mark.parametrize(
    "options",
    [{"booking_ttl_s": None}, {"max_wait_s": "1"}, {"max_wait_s": -1}, {"max_blocks_per_rank": 0}],
)
def test_a_router_refuses_wrong_settings(options):
    with pytest.raises(SettingError, match=next(iter(options))):
        Router(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": ["m"]}, "model must be"),
        ({"topic": b"kv"}, "topic must be"),
        ({"keys": "folder"}, "ClientKeys"),
        ({"events": {"0": "ipc://a"}}, "a rank is '0'"),
        ({"events": [None]}, "an endpoint must be"),
        ({"url": "http://127.0.0.1:1", "api_key": b"secret"}, "api_key must be .* not bytes$"),
    ],
)
def test_an_engine_with_a_wrong_argument_is_not_added(options, cause):
    with Router() as router:
        with pytest.raises(SettingError, match=cause):
            router.add_engine("a", **options)
        assert router.status() == []


def test_a_subscriber_and_a_publisher_name_a_wrong_argument():
    with pytest.raises(SettingError, match="from_seq is -1"):
        Subscriber("inproc://a", "inproc://b", from_seq=-1)
    with pytest.raises(SettingError, match="an endpoint must be"):
        ZmqEventPublisher(0, 5557)


def test_one_name_can_be_excluded_and_load_reported_as_metrics_give_it():
    with Router() as router:
        router.add_engine("a")
        router.add_engine("ab")
        router.report_load("a", 0, num_requests=9.0, capacity_tokens=1e6)
        assert router.place([1], exclude="ab").engine == "a"
