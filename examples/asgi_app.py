"""The router inside a plain ASGI app: a cache-aware proxy for chats and completions.

pip install 'kvevents[chat]' uvicorn
ENGINES=http://gpu-1:8000,http://gpu-2:8000 uvicorn examples.asgi_app:app
"""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from kvevents.router import Router
from kvevents.router.tokenizing import PromptTokenizer

Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]


class App:
    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.live(receive, send)
        elif scope["path"] in ("/v1/completions", "/v1/chat/completions"):
            body = b""
            while (message := await receive()).get("more_body"):
                body += message["body"]
            body += message.get("body", b"")
            async with asyncio.TaskGroup() as tasks:
                answer = tasks.create_task(self.answer(scope["path"], body, send))
                await receive()  # Returns when the answer ends, or the client hangs up.
                answer.cancel()
        else:
            await send({"type": "http.response.start", "status": 404})
            await send({"type": "http.response.body"})

    async def live(self, receive: Receive, send: Send) -> None:
        await receive()
        with Router() as self.router:
            async with PromptTokenizer() as self.tokenizer, aiohttp.ClientSession() as self.client:
                for url in os.environ["ENGINES"].split(","):
                    self.router.add_engine(url, url=url)
                    await self.tokenizer.add_engine(url)
                await send({"type": "lifespan.startup.complete"})
                await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def answer(self, path: str, body: bytes, send: Send) -> None:
        request = json.loads(body)
        request.pop("kv_transfer_params", None)  # It names a host for the engine to connect to.
        token_ids = await self.tokenizer.token_ids(request)
        # Leaving the block frees the booking, however the request ends.
        with await self.router.acquire(
            () if token_ids is None else token_ids, cache_salt=request.get("cache_salt")
        ) as placement:
            pin = {"X-data-parallel-rank": str(placement.rank)}
            async with self.client.post(
                placement.engine + path, json=request, headers=pin
            ) as reply:
                headers = [(b"content-type", reply.content_type.encode())]
                await send(
                    {"type": "http.response.start", "status": reply.status, "headers": headers}
                )
                async for chunk in reply.content.iter_any():
                    placement.first_token()
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


app = App()
