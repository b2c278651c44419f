"""`hetero-moe serve`. The flags' second names are KTransformers'; `foreign.py` has those that set nothing."""

import logging
import os
import re
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.api.access import Access
from hetero_moe.api.listener import answering_while_loading, bind, is_loopback, url_of
from hetero_moe.cli import common
from hetero_moe.convert.servable import model_name, servable
from hetero_moe.devices.options import DeviceOptions, device_options, expert_count
from hetero_moe.devices.select import check_device
from hetero_moe.engine.distributed.follower import follow
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.placement.parallel import Launcher, parallel_options
from hetero_moe.progress import progress
from hetero_moe.serving.client import EngineClient
from hetero_moe.text.dialects import Parsers

log = logging.getLogger(__name__)

_SAMPLING_HELP = "For requests that do not say. Default: the model's."
_PARSER_HELP = "As vLLM or SGLang names it, or none. Default: as the chat template suggests."
_SHARED_STEP_S = 1


def _sites(listing: str) -> list[str]:
    """Separated by commas or spaces, or as a JSON list, which vLLM takes. Brackets also enclose an IPv6 address."""
    return re.findall(r"(?:\[[\da-fA-F:]+\]|[^\s,\[\]\"'])+", listing)


def serve(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    model_path: Annotated[str | None, Option(hidden=True)] = None,
    config: Annotated[Path | None, Option(help="A YAML file of these flags, or KTransformers' config.yaml.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = common.DEFAULT_PORT,
    api_key: common.ApiKey = None,
    allowed_origins: Annotated[str, Option(help="Web origins that may call the API (CORS), or *. Default: none.")] = "",
    allowed_hosts: Annotated[
        str, Option(help="Without a key: the names, or *, under which a reverse proxy offers this server.")
    ] = "",
    show_expert_use: Annotated[
        bool, Option("--show-expert-use", help="Put routing counts in /status. They can confirm a guess at a prompt.")
    ] = False,
    drain_timeout: Annotated[int, Option(min=0, help="Seconds that replies get to finish after SIGTERM.")] = 30,
    served_model_name: Annotated[
        str | None, Option("--served-model-name", "--model-name", help="The model's name in replies.")
    ] = None,
    quantization: common.Quantization = "auto",
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    rules: common.RuleFile = None,
    threads: common.Threads = None,
    isa: common.Isa = None,
    numa_nodes: common.NumaNodes = None,
    max_model_len: common.MaxModelLen = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The default and the ceiling of max_tokens.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=100, help=_SAMPLING_HELP)] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help=_SAMPLING_HELP)] = None,
    top_k: Annotated[int | None, Option(min=-1, help=_SAMPLING_HELP)] = None,
    seed: Annotated[int | None, Option(help="Seeds the requests that have none, in order of arrival.")] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use in place of the model's.")] = None,
    tool_call_parser: Annotated[str | None, Option(help=_PARSER_HELP)] = None,
    reasoning_parser: Annotated[str | None, Option(help=_PARSER_HELP)] = None,
    force_think: Annotated[bool, Option("--force-think", help="Open each reply with <think>.")] = False,
    max_num_seqs: common.MaxNumSeqs = EngineConfig.max_num_seqs,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait; more get a 429.")] = 256,
    max_num_batched_tokens: common.StepTokens = EngineConfig.max_num_batched_tokens,
    kv_cache_tokens: common.KvCacheTokens = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV pages of earlier requests.")] = True,
    kv_cache_dir: Annotated[Path | None, Option(help="Keep the prefix cache on disk there, across restarts.")] = None,
    kv_cache_dir_gb: Annotated[float, Option(min=0, max=1e9, help="Its cap.")] = EngineConfig.kv_cache_dir_gb,
    kv_cache_host_gb: Annotated[
        float, Option(min=0, max=1e9, help="Host memory for the latest of its pages.")
    ] = EngineConfig.kv_cache_host_gb,
    expert_cache: common.ExpertCache = None,
    speculation: common.Speculation = "auto",
    gpu_memory_utilization: common.CardShare = DeviceOptions.memory_utilization,
    device_experts: common.DeviceExperts = "0",
    streamed_prefill_tokens: common.StreamedTokens = DeviceOptions.streamed_prefill_tokens,
    tensor_parallel_size: common.TensorParallel = 1,
    pipeline_parallel_size: common.PipelineParallel = 1,
    enable_expert_parallel: common.ExpertParallel = False,
    distributed_executor_backend: Annotated[
        Launcher, Option(help="mp starts the ranks here even under torchrun, whose group is otherwise joined.")
    ] = "auto",
    mlock: Annotated[
        bool, Option("--mlock", help="Lock the weights in memory, so that they are never swapped.")
    ] = False,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Capture no decode graphs.")] = False,
    use_cuda_graph: Annotated[bool, Option(hidden=True)] = True,
    plain_ops: common.PlainOps = "",
    watchdog_timeout: Annotated[
        float, Option(min=0.001, max=1e6, help="Seconds that a card waits for one layer's CPU experts.")
    ] = DeviceOptions.watchdog_timeout,
    profile: Annotated[bool, Option("--profile", help="Log the time on the device, in experts and waiting.")] = False,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    model = common.one_model(model_argument, model if model or model_argument else model_path)
    if model_path and Path(model_path).resolve() != Path(model).resolve():
        log.info("%s is not used: the config and tokenizer come with the weights in %s", model_path, model)
    sizes = tensor_parallel_size, pipeline_parallel_size
    parallel = parallel_options(*sizes, enable_expert_parallel, distributed_executor_backend)
    options = replace(
        device_options(device, dtype, rules, threads, isa, numa_nodes),
        enforce_eager=enforce_eager or not use_cuda_graph,
        memory_utilization=gpu_memory_utilization,
        watchdog_timeout=watchdog_timeout,
        plain_ops=common.names_in(plain_ops),
        parallel=parallel,
        device_experts=expert_count(device_experts),
        streamed_prefill_tokens=streamed_prefill_tokens,
    )
    check_device(options)
    phases = (each for each in ("prefill", "decode") if profile or os.environ.get(f"PROF_{each.upper()}") == "1")
    configured = partial(
        EngineConfig,
        device=options,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_tokens=kv_cache_tokens,
        prefix_caching=enable_prefix_caching,
        speculation=speculation,
        kv_cache_dir=kv_cache_dir,
        kv_cache_dir_gb=kv_cache_dir_gb,
        kv_cache_host_gb=kv_cache_host_gb,
        expert_cache=expert_cache,
        step_seconds=_SHARED_STEP_S,
        mlock=mlock,
        shows_routing=show_expert_use,
        profile=frozenset(phases),
    )
    if parallel.rank:
        follow(configured(servable(model, quantization, threads, parallel=parallel)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener = bind(host, port)
    access = Access(api_key, _sites(allowed_origins), [*_sites(allowed_hosts), host])
    log.info("listening at %s, and answering 503 until the model is ready", url_of(listener))
    if not api_key and not is_loopback(listener):
        log.warning("anyone who can reach %s can use this server; set --api-key", url_of(listener))

    with ExitStack() as stack:
        with answering_while_loading(listener, access) as startup:
            settings = configured(
                servable(model, quantization, threads, partial(startup.report, "quantizing"), parallel)
            )
            engine = stack.enter_context(closing(EngineClient(settings)))
            # These take seconds to import, which now pass while the weights load.
            from hetero_moe.api import server
            from hetero_moe.api.service import Service
            from hetero_moe.serving.jobs import Frontend, Policy
            from hetero_moe.serving.settings import Settings

            defaults = Settings(temperature=temperature, top_p=top_p, top_k=top_k)
            parsers = Parsers(tool_call_parser, reasoning_parser)
            policy = Policy(defaults, max_new_tokens, seed, force_think, chat_template, parsers=parsers)
            frontend = Frontend(settings.model.path, policy)
            settings.model.confirm()
            with progress("loading", partial(startup.report, "loading")) as report:
                frontend.limits = engine.wait_until_loaded(report)
            engine.start(frontend.vocabulary())
        service = Service(served_model_name or model_name(model), frontend, engine, max_num_seqs + max_queue)
        server.serve(service, listener, access, drain_timeout)
