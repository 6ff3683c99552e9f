"""One router in a process of its own, doing what each line of its input asks.

Dynamo's interpreter runs this file too, so only `Ours` may import kvevents.
"""

import asyncio
import json
import mmap
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np


class Ours:
    takes_arrays = True

    async def follow(self, endpoints: list[str], block_size: int) -> None:
        from kvevents.router import Router

        self.router = Router()
        self.router.add_engine("a", events=endpoints)

    async def ranks_holding(self, tokens: list[int]) -> int:
        return len(self.router.match(tokens))

    async def best_hit(self, tokens: list[int]) -> int:
        return max(self.router.match(tokens).values(), default=0)

    async def serve(self, tokens: Any) -> None:
        with self.router.place(tokens) as placement:
            placement.first_token()


class Dynamo:
    takes_arrays = False

    async def follow(self, endpoints: list[str], block_size: int) -> None:
        os.environ["DYN_LOG"] = "off"
        from dynamo._core import SelectionService

        self.service, self.block_size, self.count = SelectionService(), block_size, 0
        worker = {"worker_id": 1, "model_name": "m", "endpoint": "http://127.0.0.1:1"}
        worker |= {"block_size": block_size, "max_num_batched_tokens": 8192}
        worker |= {"data_parallel_start_rank": 0, "data_parallel_size": len(endpoints)}
        await self.service.upsert_worker(
            worker | {"kv_events_endpoints": dict(enumerate(endpoints))}
        )

    async def _hits(self, tokens: list[int]) -> list[int]:
        scores = await self.service.overlap_scores({"model_name": "m", "token_ids": tokens[:-1]})
        return [worker["device_blocks"] * self.block_size for worker in scores["workers"]]

    async def ranks_holding(self, tokens: list[int]) -> int:
        return sum(hit > 0 for hit in await self._hits(tokens))

    async def best_hit(self, tokens: list[int]) -> int:
        return max(await self._hits(tokens))

    async def serve(self, tokens: Any) -> None:
        self.count += 1
        name = str(self.count)
        request = {"model_name": "m", "token_ids": tokens, "selection_id": name}
        await self.service.select_and_reserve(request)
        await self.service.prefill_complete(name)
        await self.service.free_reservation(name)


class Trials:
    def __init__(self, router: Ours | Dynamo) -> None:
        self.router, self.follow = router, router.follow
        self.prompts: list[Any] = []

    async def usage(self) -> tuple[float, int]:
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return time.process_time(), resident_pages * mmap.PAGESIZE

    async def await_marker(self, tokens: list[int], num_ranks: int) -> tuple[float, int] | None:
        """Every stream ends with a store of these tokens. None if the router never shows it."""
        deadline = time.monotonic() + 20
        while await self.router.ranks_holding(tokens) < num_ranks:
            if time.monotonic() > deadline:
                return None
            await asyncio.sleep(0.05)
        return await self.usage()

    async def load_prompts(self, path: str) -> int:
        """Returns their hits, so that the routers can be checked against one another."""
        self.prompts = list(np.load(path).values())
        return sum([await self.router.best_hit(prompt.tolist()) for prompt in self.prompts])

    async def place(
        self, length: int | None, as_list: bool, count: int, pause_s: float = 0
    ) -> list[float]:
        """Seconds for each place, first token and release. A request's tokens are always fresh."""
        times = []
        for i in range(count):
            prompt = self.prompts[i % len(self.prompts)]
            prompt = np.resize(prompt, length) if length else prompt.copy()
            tokens = prompt.tolist() if as_list or not self.router.takes_arrays else prompt
            start = time.perf_counter()
            await self.router.serve(tokens)
            times.append(time.perf_counter() - start)
            if pause_s:
                await asyncio.sleep(pause_s)
        return times

    async def place_in_threads(self, num_threads: int, count: int) -> float:
        """Wall seconds for each placement of a list of 512 tokens."""
        tokens = np.resize(self.prompts[0], 512).tolist()

        async def work() -> None:
            for _ in range(count):
                await self.router.serve(tokens)

        threads = [threading.Thread(target=asyncio.run, args=(work(),)) for _ in range(num_threads)]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        await asyncio.to_thread(lambda: [thread.join() for thread in threads])
        return (time.perf_counter() - start) / (num_threads * count)


async def main(name: str) -> None:
    trials = Trials({"ours": Ours, "dynamo": Dynamo}[name]())
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        print(json.dumps(await getattr(trials, method)(*arguments)), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
