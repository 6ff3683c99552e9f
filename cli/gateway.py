"""`kvevents gateway`."""

from collections.abc import Callable
from typing import Any

import click

from kvevents.cli.inputs import Number, api_key_option, keys_option
from kvevents.cli.serving import serve_until_signalled
from kvevents.endpoints import EndpointError
from kvevents.router import PolicyError, Router
from kvevents.router.gateway import EngineAddress, Gateway, Settings

_PORT = click.IntRange(1, 65535)
_SECONDS = Number(0, 86_400, min_open=True)
_DEFAULTS = Settings()
_Option = Callable[[Callable[..., None]], Callable[..., None]]


def _addresses(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[EngineAddress]:
    role: Any = option.name
    try:
        return [EngineAddress.parse(text, role) for text in texts]
    except EndpointError as error:
        raise click.BadParameter(str(error)) from error


def _engines(flag: str, role: str, meaning: str) -> _Option:
    return click.option(flag, role, metavar="URL", multiple=True, callback=_addresses, help=meaning)


def _setting(flag: str, name: str, kind: Any, meaning: str) -> _Option:
    default = getattr(_DEFAULTS, name)
    return click.option(flag, name, type=kind, default=default, show_default=True, help=meaning)


@click.command()
@_engines("--engine", "serve", "An engine, or a DNS name for several. Repeats.")
@_engines("--prefill", "prefill", "An engine that only computes prompts. Repeats.")
@_engines("--decode", "decode", "An engine that takes over from a prefill engine. Repeats.")
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name.  [default: the engine's]")
@click.option("--policy", metavar="NAME", default="default", help="As in `kvevents simulate`.")
@_setting("--host", "host", str, "Where clients connect.")
@_setting("--port", "port", _PORT, "Its port.")
@_setting("--admin-host", "admin_host", str, "Where status, metrics and control are served.")
@click.option("--admin-port", type=_PORT, help="Its port.  [default: port + 1]")
@api_key_option
@keys_option
@_setting("--tokenize-timeout", "tokenize_timeout_s", _SECONDS, "Seconds to wait for /tokenize.")
@_setting("--poll-interval", "poll_interval_s", _SECONDS, "Seconds between health checks.")
@_setting("--drain-timeout", "drain_timeout_s", _SECONDS, "Seconds that requests get on SIGTERM.")
@_setting("--max-body-bytes", "max_body_bytes", click.IntRange(1), "A larger body gets 413.")
@_setting("--max-requests", "max_requests", click.IntRange(1), "More at once get 429.")
def gateway(
    serve: list[EngineAddress],
    prefill: list[EngineAddress],
    decode: list[EngineAddress],
    policy: str,
    **settings: Any,
) -> None:
    """Serve an OpenAI-compatible gateway that sends each request where its prefix is cached.

    Ranks, event sockets, block size, models and tokenizer are found from the engines.

    \b
    Examples:
      kvevents gateway --engine http://gpu-1:8000 --engine http://gpu-2:8000
      kvevents gateway --engine http://vllm.serving.svc:8000 --host 0.0.0.0
      kvevents gateway --prefill http://gpu-1:8000 --decode http://gpu-2:8000
      kvevents gateway --engine http://older-vllm:8000,events=5557,replay=6557
    """
    if not serve and not decode:
        raise click.UsageError("give --engine URL, or --prefill URL and --decode URL")
    if {address.url for address in prefill} & {address.url for address in serve + decode}:
        raise click.UsageError("an engine given with --prefill cannot have another role too")
    if settings["admin_port"] is None:
        settings["admin_port"] = settings["port"] + 1
    if settings["admin_port"] in (settings["port"], 2**16):
        raise click.UsageError("give --admin-port a port of its own")
    if key := settings["api_key"]:
        settings["api_key"] = key = key.strip()  # A secret read from a file ends in a newline.
        if not (key.isascii() and key.isprintable()):
            raise click.BadParameter("it has characters that HTTP forbids", param_hint="--api-key")
    try:
        router = Router(policy=policy)
    except PolicyError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from error
    with router:
        engines = [*serve, *prefill, *decode]
        serve_until_signalled(Gateway(router, engines, Settings(**settings)))
