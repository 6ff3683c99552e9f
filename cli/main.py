"""The command group. A command's module is imported only when it runs, to start quickly."""

import importlib
from typing import Any

import click
from click.shell_completion import CompletionItem

from kvevents.cli.terminal import printable
from kvevents.errors import KVEventsError

_MAX_ERROR_CHARS = 2000

COMMANDS = {
    "demo": "Compare round robin with cache-aware routing on a simulated fleet.",
    "gateway": "Serve an OpenAI-compatible gateway in front of engines.",
    "subscribe": "Print the events of live ranks or of a recording.",
    "top": "Watch every rank's cache and stream health.",
    "doctor": "Find out why events or cache hits are missing.",
    "replay": "Show what a replay endpoint holds.",
    "play": "Serve a recording again as a live publisher.",
    "relay": "Give a stock engine a replay that never expires.",
    "keygen": "Make a key pair for encrypted event sockets.",
    "simulate": "Estimate what routing gains on a request trace.",
    "engine": "Serve a model, real or simulated, that publishes its events.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"kvevents.cli.{cmd_name}"), cmd_name
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [CompletionItem(name, help=COMMANDS[name]) for name in names] + options

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly
            raise
        except (KVEventsError, OSError) as error:
            raise click.ClickException(printable(error, _MAX_ERROR_CHARS)) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvevents")
def main() -> None:
    """KV-cache events and cache-aware routing for vLLM and SGLang fleets."""
