"""`kvevents keygen`."""

from pathlib import Path

import click

from kvevents.cli.terminal import printable
from kvevents.keys import CLIENT, SERVER, create_key_pair


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--client", metavar="NAME", help="Make only the pair of one more client.")
def keygen(folder: Path, client: str | None) -> None:
    """Make key pairs that encrypt the event sockets and admit only known clients.

    A publisher needs server.key_secret and each client's .key. A client needs its own .key_secret
    and server.key. On one machine, both can use the folder as it is.

    \b
    Examples:
      kvevents keygen keys
      kvevents keygen keys --client gateway-2
      kvevents subscribe tcp://gpu-1:5557 --keys keys
    """
    for name in (SERVER, CLIENT) if client is None else (client,):
        for path in create_key_pair(folder, name):
            click.echo(printable(path))
