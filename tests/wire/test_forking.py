import subprocess
import sys

from tests.support import REPOSITORY

SCRIPT = """
import os, sys
import pytest
from kvevents import KVEventBatch, Subscriber, ZmqEventPublisher
from kvevents.router import Router
from tests.stock import document, payload, store_document
from tests.support import wait_until

publisher = ZmqEventPublisher(0, "tcp://127.0.0.1:0", "tcp://127.0.0.1:0")
router, subscriber = Router(), Subscriber(publisher.endpoint)
router.add_engine("early", publisher.endpoint)
wait_until(lambda: router.status()[0].connected)

if os.fork() == 0:
    for use in (
        lambda: router.match([1]),
        router.status,
        subscriber.get,
        lambda: publisher.publish(KVEventBatch(0, [])),
    ):
        with pytest.raises(RuntimeError, match="after the fork"):
            use()
    router.close(), subscriber.close(), publisher.shutdown()
    sys.exit()

assert os.wait()[1] == 0
publisher.publish_payload(payload(store_document(1)))
router.add_engine("late", publisher.endpoint, publisher.replay_endpoint)
wait_until(lambda: len(router.match(document(1))) == 2)
"""


def test_a_child_is_refused_and_leaves_its_parents_sockets_alone():
    """The parent then exits with everything open."""
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=REPOSITORY, check=True, timeout=60)
