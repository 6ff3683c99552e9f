import subprocess
import sys

FOLLOW_MANY_RANKS = """
import resource
from kvevents import Subscriber, ZmqEventPublisher

resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with ZmqEventPublisher(0, "tcp://127.0.0.1:0") as publisher, Subscriber() as subscriber:
    subscriber.add_engine([publisher.endpoint] * 40)
    print(len(subscriber.status()))
"""


def test_following_many_ranks_raises_the_limit_on_open_files():
    printed = subprocess.check_output([sys.executable, "-P", "-c", FOLLOW_MANY_RANKS], text=True)
    assert printed == "40\n"
