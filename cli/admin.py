"""Reading a gateway's admin port."""

import msgspec

from kvevents.errors import KVEventsError
from kvevents.keys import ClientKeys
from kvevents.sources import Source
from kvevents.streams import Counters, State
from kvevents.web import base_url, fetch


class ClientPortError(KVEventsError):
    """The URL is where a gateway serves clients."""

    cause = "this is where a gateway serves clients"
    fix = "give its admin port, which is the next one up unless --admin-port says otherwise"


class GatewayRank(msgspec.Struct):
    engine: str
    rank: int
    state: State
    reason: str = ""
    events: str | None = None
    replay: str | None = None
    counters: Counters = msgspec.field(default_factory=Counters)
    cached_blocks: int = 0
    cpu_blocks: int = 0
    disk_blocks: int = 0
    in_flight: int = 0
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    checked_tokens: int = 0  # predicted, for only those requests whose usage was seen
    delivered_tokens: int = 0

    def source(self, keys: ClientKeys | None) -> Source:
        return Source(self.engine, self.rank, self.events, self.replay, keys=keys)


class GatewayEngine(msgspec.Struct):
    url: str
    state: str = "ready"
    reason: str | None = None


class GatewayDiagnosis(msgspec.Struct):
    code: str
    is_fault: bool
    message: str


class GatewayStatus(msgspec.Struct):
    ranks: list[GatewayRank]
    engines: list[GatewayEngine] = []
    diagnoses: list[GatewayDiagnosis] = []


def gateway_status(url: str, timeout_s: float = 3) -> GatewayStatus | None:
    """None if the server is no gateway. Raises `UnreachableError` or `ClientPortError`."""
    base = base_url(url.rstrip("/").removesuffix("/status"))
    answer = fetch(f"{base}/status", None, timeout_s)
    if answer.status == 404 and b"on the admin port" in answer.body:
        raise ClientPortError(f"{url}: {ClientPortError.cause}; {ClientPortError.fix}")
    status: GatewayStatus | None = answer.json(GatewayStatus)
    return status
