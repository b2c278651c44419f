"""`hetero-moe serve`"""

import signal
import sys
from contextlib import closing
from typing import Annotated

from typer import Option

from hetero_moe.api.listener import bind
from hetero_moe.cli import common
from hetero_moe.devices.select import check_device
from hetero_moe.engine.client import EngineClient
from hetero_moe.engine.messages import EngineConfig


def serve(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 10002,
    served_model_name: Annotated[str | None, Option(help="The model's name in replies.")] = None,
    quantization: common.Quantization = "auto",
    device: common.Device = EngineConfig.device,
    threads: common.Threads = None,
    isa: common.Isa = None,
    max_model_len: Annotated[
        int | None, Option(min=2, help="Prompt plus reply, in tokens. Default: the model's.")
    ] = None,
    max_num_seqs: Annotated[
        int, Option(min=1, max=1024, help="Requests that run at once; the rest wait.")
    ] = EngineConfig.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, Option(min=1, max=65536, help="Tokens in one step; longer prompts go in chunks.")
    ] = EngineConfig.max_num_batched_tokens,
    kv_cache_tokens: Annotated[int | None, Option(min=1, help="The shared KV pool. Default: from free memory.")] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    model = common.one_model(model_argument, model)
    check_device(device)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener = bind(host, port)
    path = common.servable(model, quantization, threads)
    config = EngineConfig(
        model=path,
        device=device,
        threads=threads,
        isa=isa,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_tokens=kv_cache_tokens,
    )
    with closing(EngineClient(config)) as engine:
        # These take seconds to import, which now pass while the weights load.
        from hetero_moe.api import server
        from hetero_moe.api.generation import Service
        from hetero_moe.text.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(path)
        name = served_model_name or common.model_name(model)
        server.serve(Service(name, tokenizer, engine, engine.wait_until_ready()), listener)
