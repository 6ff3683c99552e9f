import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from kvevents.engine.checkpoint import Checkpoint, ModelError
from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.inprocess import InProcessExecutor
from kvevents.engine.request import Request
from kvevents.engine.runner.attention import PagedAttention
from kvevents.engine.runner.decode_kernel import DecodeBatch
from kvevents.engine.runner.sampler import sample
from kvevents.engine.scheduler import Scheduler, SchedulerConfig
from kvevents.engine.step import Chunk, Sampling
from tests.engine.models import NUM_GOLDEN_TOKENS, TINY, tiny_prompts, write_tiny


class Generator:
    def __init__(self, scheduler, executor):
        self.scheduler, self._executor = scheduler, executor
        self.num_computed_tokens = 0

    def __call__(self, prompts, **options):
        requests = [Request(str(n), p, NUM_GOLDEN_TOKENS, **options) for n, p in enumerate(prompts)]
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_requests:
            plan = self.scheduler.schedule()
            self.num_computed_tokens += sum(len(chunk.token_ids) for chunk in plan.chunks)
            output = self._executor.execute(plan)
            assert output.connector is None
            self.scheduler.update(plan, output)
        return [request.output for request in requests]


@contextmanager
def generator(folder, num_blocks=200, block_size=8, budget=8192, **options):
    cache = SchedulerConfig(
        num_blocks=num_blocks, block_size=block_size, max_num_batched_tokens=budget
    )
    config = EngineConfig(model=Checkpoint.load(folder), scheduler=cache, **options)
    with InProcessExecutor(config) as executor:
        yield Generator(Scheduler(cache), executor)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"budget": 13, "block_size": 5},
        {"tp_size": 2},
        {"pp_size": 3},
        {"tp_size": 2, "pp_size": 2},
    ],
    ids=["plain", "chunked", "tp", "pp", "tp+pp"],
)
def test_greedy_output_is_that_of_transformers(name, options, tiny, golden):
    with generator(tiny[name], **options) as generate:
        assert generate(tiny_prompts()) == golden[name]


def test_a_cache_hit_skips_the_compute_and_changes_nothing(tiny, golden):
    prompt, expected = tiny_prompts()[-1], golden["llama"][-1]
    with generator(tiny["llama"]) as generate:
        assert generate([prompt]) == [expected]
        generate.num_computed_tokens = 0
        assert generate([prompt]) == [expected]
        assert generate.num_computed_tokens == len(prompt) % 8 + NUM_GOLDEN_TOKENS - 1


def test_preemption_changes_nothing_even_when_sampling(tiny, golden):
    prompts, sampling = tiny_prompts()[:4], Sampling(temperature=2, top_p=0.9, seed=5)
    with generator(tiny["llama"]) as generate:
        alone = [generate([prompt], sampling=sampling)[0] for prompt in prompts]
    with generator(tiny["llama"], num_blocks=13) as generate:
        assert generate(prompts) == golden["llama"][:4] != alone
        assert generate(prompts, sampling=sampling) == alone
        assert generate.scheduler.stats().num_preemptions > 1


def test_decoding_in_plain_torch_as_on_a_gpu_gives_the_same(tiny, golden, monkeypatch):
    monkeypatch.setattr(DecodeBatch, "supports", lambda cache: False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with generator(tiny["qwen3"]) as generate:
        assert generate(tiny_prompts()) == golden["qwen3"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_the_decode_kernel_agrees_with_torch(dtype, tolerance, monkeypatch):
    torch.manual_seed(0)
    cache = torch.randn(2, 2, 40, 7, 16).to(dtype)
    queries, keys_values = 4 * torch.randn(3, 4, 16).to(dtype), torch.randn(3, 2, 2, 16).to(dtype)
    tables = {0: [3], 13: [9, 4], 199: list(range(39, 10, -1))}
    chunks = [Chunk("", start, [0], block_ids, None, 0) for start, block_ids in tables.items()]
    ours = PagedAttention(chunks, cache)(queries, keys_values, cache)
    monkeypatch.setattr(DecodeBatch, "supports", lambda cache: False)
    theirs = PagedAttention(chunks, cache)(queries, keys_values, cache)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def draws(probabilities, count, **sampling):
    logits = torch.as_tensor(probabilities).log().expand(count, -1)
    chunks = [Chunk("", 0, [], [], Sampling(seed=n % 7, **sampling), n) for n in range(count)]
    return Counter(sample(logits, chunks))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3, 0]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3, 0]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    counts = draws([0.1, 0.4, 0.2, 0.3, 0], 2000, **sampling)
    for token, weight in enumerate(weights):
        assert counts[token] / 2000 == pytest.approx(weight / sum(weights), abs=weight and 0.035)


def test_a_wide_nucleus_is_not_cut_short():
    assert 1300 < max(draws(torch.linspace(1.01, 1, 3000), 300, temperature=1, top_p=0.5)) < 1500


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel, which is unsupported"),
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn RoPE"),
        ({"hidden_size": "wide"}, "cannot read the config.json"),
        ({"num_hidden_layers": 4}, "lack model.layers.3"),
        ({"intermediate_size": 96}, r"has shape \(97, 64\)"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_cause(change, cause, tmp_path):
    path = Path(write_tiny("llama", tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=cause), generator(str(tmp_path), pp_size=2):
        pass


def test_a_config_saved_with_a_bom_and_crlf_reads_the_same(tmp_path):
    path = Path(write_tiny("llama", tmp_path), "config.json")
    clean = Checkpoint.load(str(tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert Checkpoint.load(str(tmp_path)) == clean
