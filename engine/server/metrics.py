"""Load and cache metrics under vLLM's names, so that its dashboards and routers read them."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvevents.engine.frontend import Engine, RankClient

_Reading = tuple[str, Callable[[RankClient], float]]

_GAUGES: dict[str, _Reading] = {
    "num_requests_running": ("Sequences in the batch.", lambda r: r.stats.num_running),
    "num_requests_waiting": ("Sequences not yet admitted.", lambda r: r.stats.num_waiting),
    "kv_cache_usage_perc": ("Share of blocks in use, up to 1.", lambda r: r.stats.kv_cache_usage),
}
_COUNTERS: dict[str, _Reading] = {
    "prefix_cache_queries": ("Prompt tokens looked up.", lambda r: r.stats.num_prompt_tokens),
    "prefix_cache_hits": ("Prompt tokens found cached.", lambda r: r.stats.num_cached_tokens),
    "prompt_tokens": ("Prompt tokens admitted.", lambda r: r.stats.num_prompt_tokens),
    "generation_tokens": ("Tokens generated.", lambda r: r.num_output_tokens),
    "num_preemptions": ("Sequences put back for want of room.", lambda r: r.stats.num_preemptions),
}


class EngineMetrics(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        ranks = {str(number): rank for number, rank in enumerate(self._engine.ranks)}
        for kind, readings in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (meaning, read) in readings.items():
                family = kind(f"vllm:{name}", meaning, labels=["engine", "model_name"])
                for number, rank in ranks.items():
                    family.add_metric([number, self._model_name], read(rank))
                yield family
        cache = self._engine.config.scheduler
        shape = {
            "block_size": cache.block_size,
            "enable_prefix_caching": True,
            "kv_cache_size_tokens": cache.num_blocks * cache.block_size,
            "num_gpu_blocks": cache.num_blocks * len(ranks),  # vLLM sums this one over the ranks
        }
        labels = ["engine", *shape]
        info = GaugeMetricFamily("vllm:cache_config_info", "The cache's shape.", labels=labels)
        for number in ranks:
            info.add_metric([number, *map(str, shape.values())], 1)
        yield info
