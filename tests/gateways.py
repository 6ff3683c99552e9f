"""`kvevents gateway` as a process."""

import json
import subprocess
import sys
from urllib.request import urlopen

import openai

from tests.support import free_port, wait_until


class GatewayProcess:
    """It starts at once, and `with` waits until it is ready."""

    def __init__(self, *engines, options=()):
        port = free_port(2)
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        arguments = [f"--engine={engine.url}" for engine in engines]
        arguments += [f"--port={port}", "--tokenize-timeout=10", *options]
        self.process = subprocess.Popen([sys.executable, "-m", "kvevents", "gateway", *arguments])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        wait_until(lambda: self.is_listening() or self.process.poll() is not None, 120)
        return self

    def __exit__(self, *exc_info):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def is_listening(self):
        try:
            with urlopen(f"{self.url}/health"):
                return True
        except OSError:
            return False

    def status(self):
        with urlopen(f"{self.admin_url}/status") as response:
            return json.load(response)

    def total(self, field):
        return sum(rank[field] for rank in self.status()["ranks"])
