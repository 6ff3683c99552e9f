import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvevents import NoticeKind, Subscriber
from kvevents.discovery import DiscoveryError, discover
from kvevents.router import Router
from tests.stock import StockPublisher, document, store_document
from tests.support import free_port, wait_until


@pytest.fixture
def server():
    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in server.pages else 404)
            self.end_headers()
            self.wfile.write(json.dumps(server.pages.get(self.path)).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.2", 0), Pages) as server:
        server.pages, server.url = {}, f"http://127.0.0.2:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def addresses(sources):
    return [(source.rank, source.events, source.replay, source.topic) for source in sources]


def test_vllm_lists_each_rank_and_a_wildcard_means_the_urls_host(server):
    server.pages["/kv_event_sources"] = {
        "1": {"endpoint": "tcp://127.0.0.9:5558", "replay_endpoint": None, "topic": "kv"},
        "0": {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://0.0.0.0:6557", "hwm": 1},
    }
    assert addresses(discover(f"{server.url}/v1/")) == [
        (0, "tcp://127.0.0.2:5557", "tcp://127.0.0.2:6557", ""),
        (1, "tcp://127.0.0.9:5558", None, "kv"),
    ]


def test_sglang_gives_base_ports(server):
    events = {"endpoint_host": "*", "endpoint_port_base": 5557, "dp_size": 2, "block_size": 1}
    server.pages["/server_info"] = {"kv_events": events | {"replay_endpoint_port_base": 6557}}
    assert addresses(discover(server.url)) == [
        (rank, f"tcp://127.0.0.2:{5557 + rank}", f"tcp://127.0.0.2:{6557 + rank}", "")
        for rank in (0, 1)
    ]


@pytest.mark.parametrize("pages", [{}, {"/kv_event_sources": {}}, {"/server_info": {}}])
def test_an_engine_without_events_is_placed_on_and_says_so(server, pages):
    server.pages = pages
    with Router() as router:
        router.add_engine("a", url=server.url, dp_size=2)
        wait_until(lambda: [rank.state for rank in router.status()] == ["partial"] * 2)
        assert "no events" in router.status()[0].reason
        assert router.place(document(1)).engine == "a"


def test_errors_name_the_cause(server):
    server.pages["/kv_event_sources"] = ["what"]
    with pytest.raises(DiscoveryError, match="did not answer as vLLM"):
        discover(server.url)
    with Router() as router:
        router.add_engine("a", url=f"http://127.0.0.1:{free_port()}")
        wait_until(lambda: "is the engine running" in router.status()[0].reason)
        assert router.status()[0].state == "unreachable"


def test_sockets_are_found_again_after_a_restart_on_other_ports(server):
    with Router() as router, Subscriber() as subscriber:
        for number in (1, 2):
            events, replay = (f"tcp://127.0.0.2:{free_port()}" for _ in range(2))
            with StockPublisher(events, replay) as publisher:
                publisher.publish(store_document(number))
                source = {"endpoint": events, "replay_endpoint": replay}
                server.pages["/kv_event_sources"] = {"0": source}
                if number == 1:
                    router.add_engine("a", url=server.url)
                    subscriber.add_engine(server.url)
                    placement = router.place(document(9))
                wait_until(lambda number=number: router.match(document(number)))
                assert router.match(document(3 - number)) == {}
                assert router.status()[0].in_flight == 1
                wait_until(lambda e=events: subscriber.status()[0].events == e)
        placement.release()
        kinds = [getattr(item, "kind", None) for item in iter(lambda: subscriber.get(0), None)]
        assert NoticeKind.RESTART in kinds


def test_ranks_are_found_that_a_restarted_engine_names_only_after_its_sockets_are_up(server):
    events = [f"tcp://127.0.0.2:{free_port()}" for _ in range(2)]
    server.pages["/kv_event_sources"] = {"0": {"endpoint": events[0]}}
    with Router() as router:
        with StockPublisher(events[0]):
            router.add_engine("a", url=server.url)
            wait_until(lambda: router.status()[0].connected)
            server.pages["/kv_event_sources"] = ["starting"]
        wait_until(lambda: not router.status()[0].connected)
        with StockPublisher(events[0]):
            wait_until(lambda: router.status()[0].connected)
            server.pages["/kv_event_sources"] = {r: {"endpoint": events[r]} for r in (0, 1)}
            wait_until(lambda: len(router.status()) == 2)
