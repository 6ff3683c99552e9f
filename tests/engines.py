"""`kvevents engine` as a process, for any test that needs a server with real sockets."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

from tests.support import free_port, wait_until

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class EngineProcess:
    """Keywords are the command's options. Without `model` it is simulated, as "simulated".

    The process starts at once and `with` waits until it is ready, so several can start together.
    """

    def __init__(self, *, env=None, **options):
        if "model" not in options:
            options = {"simulate": True, "speedup": 20, **options}
        self.port = options.setdefault("port", free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "kvevents", "engine"]
        for name, value in options.items():
            command += [f"--{name.replace('_', '-')}"] + ([] if value is True else [str(value)])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it outlives the process
        self.process = subprocess.Popen(command, stderr=self._log, env=env)

    def __enter__(self):
        try:
            wait_until(lambda: "Serving" in self.log or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def log(self):
        # Seeking would also move the place at which the process writes.
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def open(self, path, body=None, rank=None):
        """The response, whatever its status. A body makes it a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        try:
            return _opener.open(urllib.request.Request(self.url + path, data, headers), timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, rank=None):
        """The JSON of an answer that must succeed."""
        with self.open(path, body, rank) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def complete(self, prompt, rank=None, **fields):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        return self.call("/v1/completions", body | fields, rank)

    def cached_tokens(self, prompt, rank=None, **fields):
        """Serve a prompt, and return its hit."""
        usage = self.complete(prompt, rank, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def metric(self, name):
        """The sum over the ranks of, say, "num_requests_running"."""
        with self.open("/metrics") as response:
            text = response.read().decode()
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))
