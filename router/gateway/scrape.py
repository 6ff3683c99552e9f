"""Reading an engine's `/v1/models` and `/metrics`, in vLLM's and SGLang's dialects."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

# The page runs to hundreds of kB of histograms, and is read every second: pick lines, not parse.
_SAMPLE = re.compile(
    r"\n(?:vllm|sglang):(num_requests_running|num_requests_waiting|cache_config_info"
    r"|num_running_reqs|num_queue_reqs|max_total_num_tokens)(?:\{(.*)\})? +(\d[\d.e+]*)"
)
_NUMERIC_LABEL = re.compile(r'(\w+)="(\d{1,12})"')
_CAPACITY = "max_total_num_tokens"


class Models(NamedTuple):
    names: tuple[str, ...]  # of the one base model; the first names its pool
    adapters: frozenset[str]
    source: str  # the hub name or folder that the base model came from


class Load(NamedTuple):
    num_requests: int
    capacity_tokens: int | None


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _ModelInfo(msgspec.Struct):
    tokenizer_path: str


def parse_tokenizer(page: bytes) -> str:
    """From SGLang's `/model_info`. Raises ValueError."""
    return msgspec.json.decode(page, type=_ModelInfo).tokenizer_path


def parse_models(page: bytes) -> tuple[Models, list[dict[str, Any]]]:
    """With the entries as they are. Raises ValueError unless the page lists a base model."""
    try:
        listed = msgspec.json.decode(page)["data"]
        cards = msgspec.convert(listed, list[_Card])
        first = next(card for card in cards if card.parent is None)
    except (msgspec.MsgspecError, LookupError, TypeError, StopIteration) as error:
        raise ValueError("/v1/models lists no model") from error
    names = tuple(card.id for card in cards if card.parent is None)
    adapters = frozenset(card.id for card in cards if card.parent is not None)
    return Models(names, adapters, first.root or first.id), listed


def parse_loads(page: bytes) -> dict[int, Load]:
    """By rank. Empty if the page is neither vLLM's nor SGLang's."""
    ranks: defaultdict[int, dict[str, int]] = defaultdict(dict)
    summed_tokens = None
    for name, label_text, value in _SAMPLE.findall("\n" + page.decode(errors="replace")):
        labels = {label: int(number) for label, number in _NUMERIC_LABEL.findall(label_text)}
        samples = ranks[labels.get("engine", labels.get("dp_rank", 0))]
        if name == "cache_config_info":
            samples[_CAPACITY] = labels.get("kv_cache_size_tokens", 0)
            summed_tokens = labels.get("block_size", 0) * labels.get("num_gpu_blocks", 0)
        else:  # SGLang repeats a sample for each tensor-parallel rank.
            samples[name] = max(samples.get(name, 0), int(float(value)))
    # vLLM's `num_gpu_blocks` adds up the ranks that its server has heard from.
    otherwise = summed_tokens if len(ranks) == 1 else None
    loads = {}
    for rank, samples in ranks.items():
        capacity_tokens = samples.pop(_CAPACITY, 0) or otherwise or None
        loads[rank] = Load(sum(samples.values()), capacity_tokens)
    return loads
