"""Which engines serve which model name."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvevents.router.gateway.engine import Engine
from kvevents.router.gateway.scrape import Models
from kvevents.router.gateway.settings import Role
from kvevents.router.tokenizing import PromptTokenizer


class Route(NamedTuple):
    """Where the requests for one model name can go."""

    pool: str
    prefill_pool: str | None
    lora_name: str | None
    lacking: frozenset[str]  # engines of these pools that do not have the adapter
    tokenizer: PromptTokenizer


def pool_name(model: str, role: Role) -> str:
    return f"{model} (prefill)" if role == "prefill" else model


def find_routes(
    engines: Collection[Engine], tokenizers: Mapping[str, PromptTokenizer]
) -> dict[str, Route]:
    """By the name that a request gives."""
    by_model: defaultdict[str, dict[str, Models]] = defaultdict(dict)
    for engine in engines:
        if engine.pool is not None and engine.models is not None:
            by_model[engine.models.names[0]][engine.name] = engine.models
    pools = {engine.pool for engine in engines}
    routes: dict[str, Route] = {}
    for model, served in by_model.items():
        prefill_pool = name if (name := pool_name(model, "prefill")) in pools else None
        base = Route(model, prefill_pool, None, frozenset(), tokenizers[model])
        for alias in {alias for models in served.values() for alias in models.names}:
            lacking = frozenset(name for name in served if alias not in served[name].names)
            routes[alias] = base._replace(lacking=lacking)
        for adapter in {adapter for models in served.values() for adapter in models.adapters}:
            lacking = frozenset(name for name in served if adapter not in served[name].adapters)
            routes[adapter] = base._replace(lora_name=adapter, lacking=lacking)
            routes[f"{model}:{adapter}"] = routes[adapter]  # as SGLang spells it
    return routes
