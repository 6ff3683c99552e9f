"""From the command's settings to a running server."""

import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aiohttp import web

from kvevents.chat import ChatTokenizer
from kvevents.endpoints import EndpointError, bracketed, check_ranges, family_of, split_tcp
from kvevents.engine.checkpoint import DTYPE_BYTES, Checkpoint, ModelError
from kvevents.engine.config import EngineConfig, Simulation
from kvevents.engine.core import Rank
from kvevents.engine.frontend import Engine, load_ranks
from kvevents.engine.scheduler import SchedulerConfig
from kvevents.engine.server.app import build_app
from kvevents.engine.server.model import ServedModel
from kvevents.engine.tokenizer import ByteTokenizer, Tokenizer
from kvevents.publisher import KVEventsConfig

CACHE_BYTES_PER_WORKER = 2 * 2**30
MAX_DEFAULT_CACHE_TOKENS = 460_800  # about what an H100 has left beside an 8B model
SIMULATED_CONTEXT_TOKENS = 131_072
SIMULATED_CHAT_TOKENS = 256  # the reply never ends by itself
SIMULATED_REPLY = (
    "This reply is simulated. No model wrote it, but its prompt went through a real scheduler "
    "and a real prefix cache, and each step took as long as it would on a GPU. "
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `kvevents engine`, which explains them."""

    model: str | None
    served_model_name: str | None
    simulate: bool
    speedup: float
    host: str
    port: int
    events: str
    replay: str
    topic: str
    keys: Path | None
    dp_size: int
    tp_size: int
    pp_size: int
    executor: Literal["inprocess", "multiprocess", "ray"] | None
    device: Literal["cpu", "cuda"]
    dtype: str | None
    block_size: int
    num_blocks: int | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int
    kv_transfer: str | None
    kv_lease_s: float


@contextmanager
def launch(settings: Settings) -> Iterator[AbstractAsyncContextManager[None]]:
    """Loads the model, and gives the server for an event loop to enter."""
    with _bind(settings.host, settings.port) as listener:
        config, model = configure(settings)
        with load_ranks(config) as cores:
            yield _serving(config, cores, model, listener)


@asynccontextmanager
async def _serving(
    config: EngineConfig, cores: list[Rank], model: ServedModel, listener: socket.socket
) -> AsyncIterator[None]:
    engine = Engine(config, cores)
    app = build_app(engine, model)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1, access_log=None)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        _announce(engine, model, listener)
        yield
    finally:
        await runner.cleanup()


def configure(settings: Settings) -> tuple[EngineConfig, ServedModel]:
    check_ranges(settings.events, settings.replay, settings.dp_size)
    if settings.kv_transfer and not split_tcp(settings.kv_transfer):
        raise EndpointError("--kv-transfer takes a tcp endpoint, such as tcp://127.0.0.1:7557")
    checkpoint = None
    if settings.model and not settings.simulate:
        checkpoint = Checkpoint.load(settings.model)
        checkpoint.check_split(settings.tp_size, settings.pp_size)
    tokenizer: Tokenizer = ChatTokenizer.load(settings.model) if settings.model else ByteTokenizer()
    reply = tokenizer.encode_completion({"prompt": SIMULATED_REPLY, "add_special_tokens": False})
    dtype = settings.dtype or (checkpoint.dtype if checkpoint else "bfloat16")
    if dtype not in DTYPE_BYTES:
        raise ModelError(f"the model's dtype {dtype} is unsupported; choose one with --dtype")
    is_on_cpu = checkpoint is not None and settings.device == "cpu"
    scheduler = SchedulerConfig(
        num_blocks=settings.num_blocks or _default_num_blocks(settings, checkpoint, dtype),
        block_size=settings.block_size,
        max_num_batched_tokens=settings.max_num_batched_tokens or (2048 if is_on_cpu else 8192),
        max_num_seqs=settings.max_num_seqs,
        num_stages=settings.pp_size if checkpoint else 1,
    )
    is_alone = settings.tp_size * settings.pp_size * settings.dp_size == 1
    config = EngineConfig(
        model=checkpoint or Simulation(reply.tolist(), settings.speedup),
        scheduler=scheduler,
        events=KVEventsConfig(
            enable_kv_cache_events=True,
            endpoint=settings.events,
            replay_endpoint=settings.replay,
            topic=settings.topic,
            bind=True,
            dp_size=settings.dp_size,
            keys=settings.keys,
        ),
        dtype=dtype,
        device=settings.device,
        executor=settings.executor
        or ("multiprocess" if checkpoint and not is_alone else "inprocess"),
        dp_size=settings.dp_size,
        tp_size=settings.tp_size,
        pp_size=settings.pp_size,
        kv_transfer=settings.kv_transfer,
        kv_lease_s=settings.kv_lease_s,
    )
    return config, _served_model(settings, checkpoint, tokenizer, scheduler)


def _default_num_blocks(settings: Settings, checkpoint: Checkpoint | None, dtype: str) -> int:
    num_tokens = MAX_DEFAULT_CACHE_TOKENS
    if checkpoint:
        num_bytes = CACHE_BYTES_PER_WORKER * settings.tp_size * settings.pp_size
        num_tokens = min(num_tokens, num_bytes // checkpoint.kv_bytes_per_token(dtype))
    return -(-num_tokens // settings.block_size) + 1


def _served_model(
    settings: Settings, checkpoint: Checkpoint | None, tokenizer: Tokenizer, cache: SchedulerConfig
) -> ServedModel:
    longest = checkpoint.max_position_embeddings if checkpoint else SIMULATED_CONTEXT_TOKENS
    asked = settings.max_model_len or longest
    if checkpoint and asked > longest:
        raise ModelError(f"--max-model-len {asked} is more than the model's {longest} positions")
    max_model_len = min(asked, (cache.num_blocks - 1) * cache.block_size)
    if settings.max_model_len and max_model_len < asked:
        logger.warning("The cache limits a request to %d tokens; see --num-blocks", max_model_len)
    root = settings.model
    return ServedModel(
        name=settings.served_model_name or settings.model or "simulated",
        root=str(Path(root).resolve()) if root and Path(root).is_dir() else root,
        tokenizer=tokenizer,
        vocab_size=checkpoint.vocab_size if checkpoint else 2**31,
        max_model_len=max_model_len,
        default_chat_tokens=max_model_len if checkpoint else SIMULATED_CHAT_TOKENS,
        eos_token_ids=checkpoint.eos_token_ids if checkpoint else frozenset(),
    )


def _bind(host: str, port: int) -> socket.socket:
    """Bound now, so that a port in use is told before the model loads. It listens only later."""
    listener = socket.socket(family_of(host))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EndpointError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from error
    return listener


def _announce(engine: Engine, model: ServedModel, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    logger.info("Serving %s at http://%s:%d", model.name, bracketed(host), port)
    for number, rank in enumerate(engine.ranks):
        if events := rank.core.events:
            logger.info(
                "Rank %d: events %s, replay %s", number, events.endpoint, events.replay_endpoint
            )
