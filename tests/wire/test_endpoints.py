import pytest
import zmq

from kvevents.endpoints import (
    EndpointError,
    bind_socket,
    binds_by_default,
    check_ranges,
    connect_socket,
    offset_endpoint,
)


@pytest.fixture
def sock():
    with zmq.Context() as context, context.socket(zmq.PUB) as sock:
        yield sock


@pytest.mark.parametrize(
    ("base", "third"),
    [
        ("tcp://*:5557", "tcp://*:5560"),
        ("tcp://inproc-host.example:5557", "tcp://inproc-host.example:5560"),
        ("tcp://[::1]:5557", "tcp://[::1]:5560"),
        ("tcp://127.0.0.1:0", "tcp://127.0.0.1:0"),
        ("ipc:///run/tcp:1", "ipc:///run/tcp:1_dp3"),
        ("inproc://events", "inproc://events_dp3"),
    ],
)
def test_each_rank_has_its_own_address(base, third):
    assert (offset_endpoint(base, 0), offset_endpoint(base, 3)) == (base, third)


@pytest.mark.parametrize(
    "text",
    ["", "5557", "host:5557", "tcp://host", "tcp://:1", "tcp://::1:5", "udp://h:1", "ipc://"],
)
def test_a_malformed_endpoint_is_shown_the_right_form(text):
    with pytest.raises(EndpointError, match="write tcp://HOST:PORT"):
        offset_endpoint(text, 0)


def test_ports_end_at_65535():
    with pytest.raises(EndpointError, match="lower base port"):
        offset_endpoint("tcp://*:65535", 1)


def test_binding_follows_vllms_rule():
    binding = ["tcp://*:1", "tcp://[::]:1", "ipc://a", "inproc://a", "tcp://127.0.0.1:0"]
    assert all(map(binds_by_default, binding))
    assert not any(map(binds_by_default, ["tcp://0.0.0.0:1", "tcp://127.0.0.1:1", "tcp://h:1"]))


def test_ranges_overlap_only_on_one_host_and_within_the_number_of_ranks():
    check_ranges("tcp://*:5557", "tcp://*:5561", 4)
    check_ranges("tcp://10.0.0.1:5557", "tcp://10.0.0.2:5557", 4)
    for replay in "tcp://*:5560", "tcp://10.0.0.1:5554":
        with pytest.raises(EndpointError, match=r"move the replay endpoint to tcp://.*:6557"):
            check_ranges("tcp://*:5557", replay, 4)


def test_an_address_that_this_machine_lacks_is_named(sock):
    with pytest.raises(EndpointError, match="no such address"):
        bind_socket(sock, "tcp://no-such-interface:0")


def test_localhost_can_be_bound(sock):
    assert bind_socket(sock, "tcp://localhost:0").startswith("tcp://localhost:")


def test_an_ipc_path_is_not_taken_from_its_listener(sock, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('ipc')}/events"
    bind_socket(sock, endpoint)
    with sock.context.socket(zmq.PUB) as other, pytest.raises(EndpointError, match="in use"):
        bind_socket(other, endpoint)


def test_a_wildcard_cannot_be_connected_to(sock):
    with pytest.raises(EndpointError, match="name the host"):
        connect_socket(sock, "tcp://*:5557")
