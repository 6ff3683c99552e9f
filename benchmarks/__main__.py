"""Measure every path beside its peer, and print one table. Run it on an idle Linux machine."""

import argparse
import sys
from pathlib import Path

from benchmarks import (
    engine,
    gateway,
    peers,
    policies,
    publisher,
    router,
    router_extremes,
    subscribe,
)
from benchmarks.report import print_rows

# Each part's measurement, and the peers that it needs.
PARTS = {
    "router": (router.measure, peers.routers),
    "publisher": (publisher.measure, peers.vllm),
    "gateway": (gateway.measure, peers.routers),
    "subscribe": (subscribe.measure, None),
    "extremes": (router_extremes.measure, peers.routers),
    "policies": (policies.measure, None),
    "engine": (engine.measure, peers.vllm),
}
USUAL = ["router", "publisher", "gateway", "subscribe"]
TAKE_A_TRACE = ("router", "extremes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: the first four")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace; by default, built-in chats")
    parser.add_argument("--no-peers", action="store_true", help="install and run no peer")
    default_folder = Path(__file__).resolve().parents[1] / ".venv-peers"
    parser.add_argument("--peers", type=Path, default=default_folder, help="where to install them")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose among {', '.join(PARTS)}")
    if options.trace and not options.trace.is_file():
        parser.error(f"there is no file {options.trace}")
    rows = []
    for name in options.parts or USUAL:
        measure, install = PARTS[name]
        venv = install(options.peers.resolve()) if install and not options.no_peers else None
        print(f"Measuring: {name}", file=sys.stderr)
        rows += measure(venv, options.trace) if name in TAKE_A_TRACE else measure(venv)
    print_rows(rows)


if __name__ == "__main__":
    main()
