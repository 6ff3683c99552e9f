import socket

import pytest
from click.testing import CliRunner

from kvevents.cli.main import main
from tests.support import free_port


def run(*arguments):
    """URL and PORT stand for a server that is down."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = str(reserved.getsockname()[1])
        arguments = [
            a.replace("URL", "http://127.0.0.1:PORT").replace("PORT", port) for a in arguments
        ]
        return CliRunner().invoke(main, ["gateway", *arguments])


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([], "give --engine"),
        (["--prefill", "URL"], "--decode"),
        (["--prefill", "URL", "--decode", "URL/"], "another role"),
        (["--engine", "127.0.0.1:PORT"], "http://HOST:PORT"),
        (["--engine", "http://user:secret@127.0.0.1:PORT"], "no password"),
        (["--engine", "URL,URL"], "events=PORT"),
        (["--engine", "URL,events=PORT,replay=PORT"], "replay"),
        (["--engine", "URL", "--api-key", "secret\nkey"], "HTTP forbids"),
        (["--engine", "URL", "--port", "65535"], "--admin-port"),
        (["--engine", "URL", "--port", "PORT", "--admin-port", "PORT"], "of its own"),
        (["--engine", "URL", "--policy", "best"], "round-robin"),
    ],
)
def test_wrong_usage_is_explained(arguments, hint):
    result = run(*arguments)
    assert result.exit_code == 2
    assert hint in result.stderr
    assert "secret" not in result.stderr


def test_a_missing_tokenizer_is_one_line(tmp_path):
    result = run("--engine", "URL", "--tokenizer", str(tmp_path))
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: cannot load the tokenizer")


def test_a_taken_port_is_one_line():
    port = free_port(2)
    with socket.create_server(("127.0.0.1", port)):
        result = run("--engine", "URL", "--port", str(port))
    assert result.exit_code == 1
    assert result.stderr.rstrip().endswith(
        f":{port}: address already in use; choose another --port"
    )
