"""`hetero-moe serve`"""

import importlib
import logging
import os
import signal
import sys
from contextlib import closing
from functools import partial
from typing import Annotated

import typer

from hetero_moe.api.access import Access
from hetero_moe.api.listener import answering_while_loading, bind, is_loopback, url_of
from hetero_moe.cli.flags import ModelChoice, with_flags
from hetero_moe.cli.model_list import models_to_serve
from hetero_moe.compat.environment import API_KEY_VARIABLES
from hetero_moe.devices.select import check_device
from hetero_moe.engine.distributed.follower import follow
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError
from hetero_moe.host.allocator import return_large_blocks
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import ServeOptions
from hetero_moe.serving.served_model import load_text
from hetero_moe.serving.supervisor import Supervisor

log = logging.getLogger(__name__)

_INTERRUPTED = 130  # the exit status after Ctrl-C


@with_flags
def serve(
    context: typer.Context,
    model: ModelChoice,
    options: ServeOptions,
    more_models: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="[MODEL]...")] = None,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs. Of several, the one that a request names is loaded."""
    supervisor = Supervisor(models_to_serve(context, model, more_models or [], options))
    for each in supervisor.models:
        each.options.check()
        check_device(each.options)
        if each.options.own_rank().launched and (len(supervisor.models) > 1 or each.options.sleep_idle_seconds > 0):
            raise InputError("ranks that a launcher has started can neither swap models nor sleep")
    first = supervisor.current
    if (parallel := first.options.own_rank()).rank:
        served = obtain(first.source, first.options, check_text=partial(load_text, first.options))
        follow(EngineConfig(served, first.options, parallel))

    return_large_blocks()  # only in this process, since the engine gains from reusing its blocks
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener = bind(options.host, options.port)
    api_key = options.api_key or _other_servers_key()
    access = Access(api_key, options.allowed_origins, [*options.allowed_hosts, options.host])
    log.info("listening at %s, and answering 503 until the model is ready", url_of(listener))
    if api_key and "," in api_key:
        log.warning("the whole API key must be sent, with its commas: unlike llama.cpp's, it is no list of keys")
    if not api_key and not is_loopback(listener):
        log.warning("anyone who can reach %s can use this server; set --api-key", url_of(listener))

    with closing(supervisor):
        with answering_while_loading(listener, access, supervisor):
            # The import takes seconds, which now pass while the weights load.
            supervisor.load_first(meanwhile=partial(importlib.import_module, "hetero_moe.api.server"))
            from hetero_moe.api import server
        try:
            server.serve(supervisor, listener, access, options.drain_timeout)
        except (SystemExit, KeyboardInterrupt) as stop:
            if supervisor.is_loading:
                _exit_at_once(supervisor, _INTERRUPTED if isinstance(stop, KeyboardInterrupt) else 0)
            raise


def _exit_at_once(supervisor: Supervisor, status: int) -> None:
    """An orderly exit would wait for the threads that download or quantize. Their files appear whole or not at all."""
    supervisor.close()
    logging.shutdown()
    os._exit(status)


def _other_servers_key() -> str | None:
    """A launch line that was written for vLLM or llama.cpp must not start a server that is open to all. Only `serve`
    reads these variables: a client would send another service's key to whatever --url names."""
    for variable in API_KEY_VARIABLES:
        if key := os.environ.get(variable):
            log.info("requests need the key in %s", variable)
            return key
    return None
