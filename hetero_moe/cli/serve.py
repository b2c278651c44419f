"""`hetero-moe serve`"""

import logging
import signal
import sys
from contextlib import ExitStack, closing
from functools import partial

from hetero_moe.api.access import Access
from hetero_moe.api.listener import answering_while_loading, bind, is_loopback, url_of
from hetero_moe.cli.flags import ModelChoice, with_flags
from hetero_moe.convert.servable import model_name
from hetero_moe.devices.select import check_device
from hetero_moe.engine.distributed.follower import follow
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.pacing import Pace
from hetero_moe.host.allocator import return_large_blocks
from hetero_moe.options import ServeOptions
from hetero_moe.planning.obtain import obtain
from hetero_moe.progress import progress
from hetero_moe.serving.client import EngineClient, EngineProcess

log = logging.getLogger(__name__)


@with_flags
def serve(model: ModelChoice, options: ServeOptions) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    name, parallel = model.name, options.own_rank()
    for unused in model.unused():
        log.info("%s is not used: the weights, the config and the tokenizer all come from %s", unused, name)
    options.check()
    check_device(options)
    if parallel.rank:
        follow(EngineConfig(obtain(name, options), options, parallel))

    return_large_blocks()  # only in this process, since the engine gains from reusing its blocks
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener = bind(options.host, options.port)
    access = Access(options.api_key, options.allowed_origins, [*options.allowed_hosts, options.host])
    log.info("listening at %s, and answering 503 until the model is ready", url_of(listener))
    if not options.api_key and not is_loopback(listener):
        log.warning("anyone who can reach %s can use this server; set --api-key", url_of(listener))

    with ExitStack() as stack:
        with answering_while_loading(listener, access) as startup:
            served = obtain(name, options, partial(startup.report, "quantizing"))
            config = EngineConfig(served, options, parallel, Pace(options.prefill_share))
            process = stack.enter_context(closing(EngineProcess(config)))
            # These take seconds to import, which now pass while the weights load.
            from hetero_moe.api import server
            from hetero_moe.api.service import Service
            from hetero_moe.serving.jobs import Frontend, TextSetup

            text = TextSetup(served, options, options.download_dir)
            served.confirm()
            with progress("loading", partial(startup.report, "loading")) as report:
                frontend = Frontend(text, process.wait_until_loaded(report))
            engine = EngineClient(process, frontend.vocabulary())
        most_requests = options.max_num_seqs + options.max_queue
        served_name = options.served_model_name or model_name(name, served.rehearsal is not None)
        service = Service(served_name, frontend, engine, most_requests, options.served_model_aliases)
        server.serve(service, listener, access, options.drain_timeout)
