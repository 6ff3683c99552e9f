"""An OpenAI-compatible gateway on the `Router` library."""

from kvevents.router.gateway.server import Gateway
from kvevents.router.gateway.settings import EngineAddress, Settings

__all__ = ["EngineAddress", "Gateway", "Settings"]
