"""`kvevents engine`: serve a model, real or simulated."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from kvevents.cli.inputs import Number
from kvevents.endpoints import ANY_PORT

_COUNT = click.IntRange(min=1)
_POSITIVE = Number(min=0, max=1e9, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--model", metavar="NAME", help="A Hugging Face model or a folder.")
@click.option("--served-model-name", metavar="NAME", help="The name that requests use.")
@click.option("--simulate", is_flag=True, help="Compute nothing, and take a GPU's time for it.")
@click.option("--speedup", type=_POSITIVE, default=1.0, help="Simulate this much faster.")
@click.option("--host", default="127.0.0.1", help="Where the HTTP server listens.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--events", metavar="EP", default=ANY_PORT, help="Rank 0's event socket.")
@click.option("--replay", metavar="EP", default=ANY_PORT, help="Rank 0's replay socket.")
@click.option("--topic", default="", help="The topic of every event message.")
@click.option(
    "--keys",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Encrypt the event sockets with the keys in this folder.",
)
@click.option("--dp-size", type=_COUNT, default=1, help="Ranks, each with its own cache.")
@click.option("--tp-size", type=_COUNT, default=1, help="Workers that split each layer.")
@click.option("--pp-size", type=_COUNT, default=1, help="Pipeline stages.")
@click.option(
    "--executor",
    type=click.Choice(["inprocess", "multiprocess", "ray"]),
    help="Where workers run. By default multiprocess for several workers of a real model.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="By default the model's own.",
)
@click.option("--block-size", type=_COUNT, default=16, help="Tokens in a block.")
@click.option(
    "--num-blocks",
    type=click.IntRange(min=2),
    help="Blocks of a rank, one of them reserved. By default 2 GiB a worker.",
)
@click.option("--max-model-len", type=_COUNT, help="The most tokens of prompt and output.")
@click.option(
    "--max-num-batched-tokens",
    type=_COUNT,
    help="Tokens in a step. By default 8192, and 2048 on a CPU.",
)
@click.option("--max-num-seqs", type=_COUNT, default=256, help="Sequences in a step.")
@click.option(
    "--kv-transfer",
    metavar="EP",
    help="Take part in prefill/decode, handing out blocks here. Each worker adds its number.",
)
@click.option("--kv-lease-s", type=_POSITIVE, default=30.0, help="How long prefilled blocks wait.")
def engine(**options: Any) -> None:
    """Serve a model behind OpenAI's API, and publish its KV-cache events.

    Each rank adds its number to the event ports. Port 0 takes a free one, which routers find
    through the engine's URL.

    \b
    Examples:
      kvevents engine --simulate --dp-size 4
      kvevents engine --model HuggingFaceTB/SmolLM2-135M-Instruct --events tcp://127.0.0.1:5557
      kvevents engine --model Qwen/Qwen3-8B --device cuda --tp-size 2 --executor ray
    """
    if not (options["model"] or options["simulate"]):
        raise click.UsageError("give --model NAME, or --simulate to run without one")
    if options["speedup"] != 1 and not options["simulate"]:
        raise click.UsageError("--speedup works only with --simulate")
    from kvevents.cli.serving import serve_until_signalled
    from kvevents.engine.server.launch import Settings, launch

    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with launch(Settings(**options)) as server:
        serve_until_signalled(server)
