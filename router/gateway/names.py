"""A DNS name with several addresses is a set of engines that changes."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from kvevents.router.gateway.settings import EngineAddress

logger = logging.getLogger(__name__)


def is_name(address: EngineAddress) -> bool:
    """An https name stays whole: a certificate holds for the name, not for its addresses."""
    parts = urlsplit(address.url)
    try:
        ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return parts.scheme == "http" and parts.hostname != "localhost"
    return False


async def follow_name(
    address: EngineAddress, interval_s: float
) -> AsyncIterator[set[EngineAddress]]:
    """Yields the engines behind the name after every look-up.

    A failed look-up changes nothing: DNS fails for its own reasons, and health checks already
    cover engines that are gone.
    """
    host = urlsplit(address.url).hostname or ""
    members: set[EngineAddress] = set()
    has_failed = False
    while True:
        try:
            members = {address.at(ip) for ip in await resolve(host)}
            has_failed = False
        except (OSError, UnicodeError) as error:
            if not has_failed:
                logger.warning("cannot resolve %s: %s", host, error)
            has_failed = True
        yield members
        await asyncio.sleep(interval_s)


async def resolve(host: str) -> set[str]:
    """One family only, or a dual-stack engine would count twice."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return {str(entry[4][0]) for entry in ipv4 or found}
