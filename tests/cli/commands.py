"""Running commands in this process or another, and servers for them to look at."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from click.testing import CliRunner

from kvevents.cli.main import main
from tests.support import wait_until


def run(*arguments, status=0, env=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Running:
    """A command in a process of its own, whose output so far can be read at any time."""

    def __init__(self, *arguments, **streams):
        self._files = {name: tempfile.TemporaryFile() for name in ("stdout", "stderr")}  # noqa: SIM115
        command = [sys.executable, "-m", "kvevents", *map(str, arguments)]
        self.process = subprocess.Popen(command, **self._files | streams)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        for file in self._files.values():
            file.close()

    def read(self, name):
        return os.pread(self._files[name].fileno(), 2**24, 0).decode()

    def expect(self, text, name="stderr"):
        wait_until(lambda: text in self.read(name) or self.process.poll() is not None, 60)
        assert text in self.read(name), self.read("stderr")

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.process.wait(20)


@contextmanager
def http_server(answer):
    """`answer(path, body)` gives JSON, bytes, or None for a 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            page = answer(self.path, json.loads(sent) if sent else None)
            self.send_response(404 if page is None else 200)
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else json.dumps(page).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def pages(by_path):
    return http_server(lambda path, body: by_path.get(path))


@contextmanager
def traffic(publish):
    """Calls `publish` a hundred times a second."""
    stop = threading.Event()

    def go_on():
        while not stop.wait(0.01):
            publish()

    thread = threading.Thread(target=go_on)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
