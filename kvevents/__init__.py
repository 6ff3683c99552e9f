"""KV-cache events: their types, a publisher and a subscriber."""

from kvevents.errors import KVEventsError
from kvevents.events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from kvevents.keys import ClientKeys, ServerKeys
from kvevents.publisher import (
    EventPublisher,
    EventPublisherFactory,
    KVEventsConfig,
    NullEventPublisher,
    ZmqEventPublisher,
)
from kvevents.streams import NoticeKind, State
from kvevents.subscriber import Notice, Received, Subscriber

__all__ = [
    "AllBlocksCleared",
    "BlockRemoved",
    "BlockStored",
    "ClientKeys",
    "EventPublisher",
    "EventPublisherFactory",
    "KVEventBatch",
    "KVEventsConfig",
    "KVEventsError",
    "Notice",
    "NoticeKind",
    "NullEventPublisher",
    "Received",
    "ServerKeys",
    "State",
    "Subscriber",
    "ZmqEventPublisher",
]
