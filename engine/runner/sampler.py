"""From logits to tokens.

A draw depends only on the request's seed and how many tokens it has, so batching, preemption and
the choice of worker do not change it.
"""

import random

import torch

from kvevents.engine.step import Chunk, Sampling

_LIKELY_NUCLEUS = 512  # sorting a whole vocabulary takes milliseconds, and is rarely needed
_LOWEST_TEMPERATURE = 1e-6


def sample(logits: torch.Tensor, chunks: list[Chunk]) -> list[int]:
    """One token for each row."""
    logits = logits.float()
    # Numpy's argmax is vectorized, and ten times as fast as torch's on a CPU.
    token_ids: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    for row, chunk in enumerate(chunks):
        if chunk.sampling and chunk.sampling.temperature:
            luck = random.Random(chunk.sampling.seed << 32 | chunk.num_generated).random()
            below_best = logits[row] - logits[row, token_ids[row]]
            token_ids[row] = _draw(below_best, chunk.sampling, luck)
    return token_ids


def _draw(logits: torch.Tensor, sampling: Sampling, luck: float) -> int:
    probabilities = (logits / max(sampling.temperature, _LOWEST_TEMPERATURE)).softmax(0)
    if not sampling.top_k and sampling.top_p == 1:
        return _pick(probabilities.cumsum(0), luck)
    vocab_size = len(probabilities)
    best = probabilities.topk(min(sampling.top_k or _LIKELY_NUCLEUS, vocab_size))
    running = best.values.cumsum(0)
    wanted = sampling.top_p * (float(running[-1]) if sampling.top_k else 1)
    if running[-1] < wanted:
        best = probabilities.topk(vocab_size)
        running = best.values.cumsum(0)
    nucleus = running[: int(torch.searchsorted(running, wanted)) + 1]
    return int(best.indices[_pick(nucleus, luck)])


def _pick(running_total: torch.Tensor, luck: float) -> int:
    place = torch.searchsorted(running_total, (1 - luck) * running_total[-1])
    return min(int(place), len(running_total) - 1)
