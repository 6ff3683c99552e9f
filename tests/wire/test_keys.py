from contextlib import suppress

import pytest
import zmq

from kvevents.keys import ClientKeys, KeysError, ServerKeys, create_key_pair
from kvevents.publisher import ZmqEventPublisher
from tests.wire.publishing import ANY_PORT, ask, batch, join, peer, replay_of, stored


@pytest.fixture
def folder(tmp_path):
    for name in "server", "client":
        create_key_pair(tmp_path / "keys", name)
    return tmp_path / "keys"


def test_only_an_admitted_client_reads_either_socket(folder):
    keys = ClientKeys.load(folder)
    stranger = ClientKeys(keys.server_public, *zmq.curve_keypair())
    with (
        ZmqEventPublisher(0, ANY_PORT, ANY_PORT, keys=folder) as publisher,
        peer(zmq.SUB, publisher.endpoint) as plain_live,
        peer(zmq.SUB, publisher.endpoint, stranger) as strange_live,
        peer(zmq.DEALER, publisher.replay_endpoint) as plain_replay,
        peer(zmq.DEALER, publisher.replay_endpoint, stranger) as strange_replay,
        peer(zmq.SUB, publisher.endpoint, keys) as live,
    ):
        seq = join(publisher, live)
        for dealer in plain_replay, strange_replay:
            dealer.sndtimeo = 0
            with suppress(zmq.Again):  # it has been turned away already
                ask(dealer, 0)
        publisher.publish(batch(stored([1])))
        assert replay_of(publisher.replay_endpoint, seq, keys) == [(seq, live.recv_multipart()[2])]
        for refused in plain_live, strange_live, plain_replay, strange_replay:
            assert not refused.poll(50)


def test_a_secret_is_for_its_owner_only_and_is_never_replaced_or_printed(folder):
    assert (folder / "server.key_secret").stat().st_mode & 0o077 == 0
    with pytest.raises(KeysError, match="already has"):
        create_key_pair(folder, "server")
    for keys in ClientKeys.load(folder), ServerKeys.load(folder):
        assert repr(keys.secret) not in repr(keys)


def test_a_further_client_is_admitted_and_loads_by_its_file(folder):
    _, secret = create_key_pair(folder, "gateway")
    assert ClientKeys.load(secret).public in ServerKeys.load(folder).clients


def test_key_files_survive_an_editor(folder):
    before = ClientKeys.load(folder)
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert ClientKeys.load(folder) == before


def test_missing_and_wrong_files_are_named(folder):
    with pytest.raises(KeysError, match="holds no secret key"):
        ClientKeys.load(folder / "client.key")
    with pytest.raises(KeysError, match="kvevents keygen"):
        ClientKeys.load(folder / "absent")
    (folder / "client.key").unlink()
    with pytest.raises(KeysError, match="admits no client"):
        ServerKeys.load(folder)
