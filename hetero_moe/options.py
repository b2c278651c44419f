"""Every option of the product, declared once.

A field's name is its flag, its key in a config file and its keyword in `LLM`. Its description is its help.
cli/flags.py turns these classes into command lines.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, NonNegativeInt, PositiveInt

from hetero_moe.errors import InputError
from hetero_moe.placement.parallel import Launcher, Parallel, under_launcher
from hetero_moe.placement.ranges import parse_ranges
from hetero_moe.placement.rules import Rules, read_rules

DEFAULT_PORT = 10002
IMAGE_TOKENS = 4096
PREFETCH_BYTES = 256 << 20  # of pages on their way from --kv-cache-dir; and as much of snapshots
# The groups of a card's fused ops, which --plain-ops can replace with unfused torch ops.
FUSED_OPS = (
    "matmul", "norm", "norm-quant", "rotary", "swiglu", "gates", "routing", "attention", "sparse-attention",
    "latent-cache", "store", "indexer", "pooling", "recurrence", "chunked-recurrence", "streams", "widen",
)  # fmt: skip

# With the names that vLLM, SGLang and llama.cpp have for them.
_WIDE_CACHE_TYPES = "auto", "bf16", "bfloat16", "f16", "fp16", "float16"
_INT8_CACHE_TYPES = "int8", "fp8", "fp8_e4m3", "fp8_e5m2", "q8_0"

Quantization = Literal["auto", "none", "ascend"]
# The first are those that a float checkpoint can be quantized to.
MadeType = Literal["Q4_K_M", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"]
EXPERT_TYPES = (
    *get_args(MadeType), "Q4_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S",
    "MXFP4", "NVFP4", "INT4", "W4A8", "W8A8",
)  # fmt: skip
Speculation = Literal["auto", "off", "ngram", "mtp", "dspark"]


@dataclass(frozen=True)
class Cli:
    """How an option is written on a command line, where its name and type do not say."""

    aliases: tuple[str, ...] = ()  # mostly KTransformers' names
    typed_as: type | None = None  # for an option whose validator parses it
    metavar: str | None = None
    envvar: str | None = None
    hidden: bool = False
    positional: bool = False


class Options(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    section: ClassVar[str]  # the heading, in the help, of the options that a class declares


def _device_name(name: Any) -> str:
    if str(name).removesuffix(":0") not in ("auto", "cpu", "npu", "cuda"):
        raise InputError(f"--device {name}: the devices are auto, cpu, npu and cuda")
    return str(name).removesuffix(":0")


def _node_list(nodes: Any) -> Any:
    if not isinstance(nodes, str):
        return nodes
    is_list = re.fullmatch(r"( *\d{1,4}(-\d{1,4})? *(,|$))+", nodes)
    if not is_list or not parse_ranges(nodes):
        raise InputError(f"--numa-nodes {nodes}: expected a list such as 0-1,4")
    return parse_ranges(nodes)


def _op_names(ops: Any) -> Any:
    names = ops.replace(",", " ").split() if isinstance(ops, str) else ops
    if unknown := set(names).difference(FUSED_OPS):
        raise InputError(f"--plain-ops {min(unknown)}: the ops are {', '.join(FUSED_OPS)}")
    return names


def _cache_type(name: Any) -> Any:
    if str(name).lower() not in (*_WIDE_CACHE_TYPES, *_INT8_CACHE_TYPES):
        raise InputError(f"--kv-cache-dtype {name}: the KV cache has 16 bits (auto) or 8 (int8)")
    return str(name).lower()


def _count_or_auto(flag: str, what: str) -> BeforeValidator:
    def check(count: Any) -> Any:
        if count != "auto" and not re.fullmatch(r"[0-9]{1,6}", str(count)):
            raise InputError(f"{flag} {count}: expected a number {what}, or auto")
        return count

    return BeforeValidator(check)


def _expert_type(name: Any) -> Any:
    if name == "auto":  # so that a flag can undo a config file's type
        return None
    if name is not None and str(name).upper() not in EXPERT_TYPES:
        raise InputError(f"--expert-type {name}: the types are {', '.join(EXPERT_TYPES)}")
    return name and name.upper()


def _rule_file(rules: Any) -> Any:
    return read_rules(Path(rules)) if isinstance(rules, str | os.PathLike) else rules


def _site_list(sites: Any) -> Any:
    """Separated by commas or spaces, or as a JSON list, which vLLM takes. Brackets also enclose an IPv6 address."""
    return re.findall(r"(?:\[[\da-fA-F:]+\]|[^\s,\[\]\"'])+", sites) if isinstance(sites, str) else sites


def _token_count(count: Any) -> Any:
    """As vLLM reads it: k is 1,000 and K is 1,024."""
    if str(count) in ("auto", "-1"):
        return None
    if found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([kKmM])", str(count)):
        return int(float(found[1]) * {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[found[2]])
    return count


def _json(text: Any) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from None


def _comma_list(names: Any) -> Any:
    return [name for name in names.split(",") if name] if isinstance(names, str) else names


_JsonObject = Annotated[dict[str, Any], BeforeValidator(_json), Cli(typed_as=str, metavar="JSON")]
_CountOrAuto = Annotated[NonNegativeInt | Literal["auto"], Cli(typed_as=str, metavar="N|auto")]
_Sites = Annotated[tuple[str, ...], BeforeValidator(_site_list), Cli(typed_as=str)]


class HubOptions(Options, frozen=True):
    section = "Model"

    revision: str | None = Field(default=None, description="A hub model's branch, tag or commit.")
    download_dir: Path | None = Field(default=None, description="Where downloads go. Default: the hub's own cache.")


class ThreadOptions(Options, frozen=True):
    section = "Device"

    threads: Annotated[int | None, Cli(("--cpu-infer",))] = Field(
        default=None, ge=1, description="Kernel threads. Default: one for each allowed physical core."
    )


class DeviceOptions(ThreadOptions, frozen=True):
    """Which device to open, and how."""

    device: Annotated[str, BeforeValidator(_device_name)] = Field(
        default="auto", description="auto, cpu, npu or cuda. auto takes an NPU or a GPU if there is one."
    )
    dtype: Literal["auto", "bfloat16", "float16", "half"] = Field(
        default="auto", description="Activations on a card. auto is bfloat16."
    )
    isa: str | None = Field(default=None, description="An instruction set; `doctor` lists them. Default: the fastest.")
    numa_nodes: Annotated[frozenset[int] | None, BeforeValidator(_node_list), Cli(typed_as=str)] = Field(
        default=None, description="The nodes for threads and weights, such as 0-1,4. Default: all."
    )
    enforce_eager: bool = Field(default=False, description="Capture no decode graphs.")
    plain_ops: Annotated[frozenset[str], BeforeValidator(_op_names), Cli(typed_as=str)] = Field(
        default=frozenset(), description=f"Replace a card's fused ops with unfused ones; any of {', '.join(FUSED_OPS)}."
    )
    watchdog_timeout: float | None = Field(
        default=None,
        ge=0.001,
        le=1e6,
        description="Seconds that a card waits for one layer's CPU experts, and that the engine may show no progress. "
        "Default: 300 and 30.",
    )

    @property
    def captures_graphs(self) -> bool:
        return not self.enforce_eager

    @property
    def handoff_timeout_s(self) -> float:
        return self.watchdog_timeout or 300

    @property
    def stall_timeout_s(self) -> float:
        """How long the engine, or one of its ranks, may show no progress before it counts as stuck."""
        return max(self.watchdog_timeout or 30, 2)


class _PixelRange(BaseModel, frozen=True, extra="forbid"):
    shortest_edge: PositiveInt | None = None  # despite their names, Qwen's processors take these as areas
    longest_edge: PositiveInt | None = None


class ImageSizes(BaseModel, frozen=True, extra="forbid"):
    """vLLM's `mm_processor_kwargs`, as a flag or in a request."""

    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    size: _PixelRange | None = None
    # These are for videos, and clients send them with any request.
    fps: float | None = None
    do_sample_frames: bool | None = None


class _WeightOptions(HubOptions, frozen=True):
    quantization: Quantization = Field(
        default="auto",
        description="auto: quantize a float checkpoint once, into a cache. none: run it as it is. ascend: as auto.",
    )
    expert_type: Annotated[str | None, BeforeValidator(_expert_type), Cli(typed_as=str)] = Field(
        default=None,
        description="What float experts are quantized to. A plan or a rehearsal takes any, such as IQ2_S or W4A8. "
        "auto is the default.",
    )
    load_format: Literal["auto", "dummy", "real"] = Field(
        default="auto", description="dummy rehearses the model with random weights, and needs only its config.json."
    )
    hf_overrides: _JsonObject = Field(default={}, description="Settings that replace those of the model's config.")
    rope_scaling: _JsonObject = Field(default={}, description="The same for the rotary scaling alone, such as YaRN.")
    language_model_only: bool = Field(default=False, description="Leave the vision encoder out, and take only text.")
    mmproj: Path | None = Field(default=None, description="A GGUF's vision encoder. Default: its mmproj, if beside it.")
    tower_on_cpu: bool = Field(default=False, description="Run the vision encoder on the CPU, even beside a card.")
    image_max_tokens: int | None = Field(
        default=None,
        ge=1,
        description=f"The most tokens of an image, which is scaled to fit. Default: {IMAGE_TOKENS}; 280 for Gemma.",
    )
    image_min_tokens: int | None = Field(
        default=None, ge=1, description="The fewest, for Qwen's encoders. Default: the model's own."
    )
    mm_processor_kwargs: Annotated[ImageSizes, BeforeValidator(_json), Cli(typed_as=str, metavar="JSON")] = Field(
        default=ImageSizes(), description="The same two in pixels, as max_pixels and min_pixels."
    )

    @property
    def looks_for_mmproj(self) -> bool:
        return not self.language_model_only and not self.mmproj

    @property
    def config_overrides(self) -> dict[str, Any]:
        return self.hf_overrides | ({"rope_scaling": self.rope_scaling} if self.rope_scaling else {})


class _SchedulingOptions(Options, frozen=True):
    section = "Context, batches and caches"

    max_model_len: Annotated[
        Annotated[int, Field(ge=2)] | None, BeforeValidator(_token_count), Cli(typed_as=str, metavar="N|auto")
    ] = Field(default=None, description="Prompt plus reply, in tokens, such as 32768 or 32K. Default: the model's.")
    max_num_seqs: Annotated[int, Cli(("--max-batch-size",), typed_as=int)] = Field(
        default=16, ge=1, le=1024, description="Requests that run at once. Large states or windows on a card get fewer."
    )
    max_num_batched_tokens: Annotated[int, Cli(("--chunk-size",), typed_as=int)] = Field(
        default=512, ge=1, le=65536, description="Tokens in one step. Many cores without a card get up to 4,096."
    )
    kv_cache_dtype: Annotated[str, BeforeValidator(_cache_type)] = Field(
        default="auto", description="auto has 16 bits. int8 has 8, and fp8 and q8_0 select it too."
    )
    kv_cache_tokens: Annotated[int | None, Cli(("--cache-lens",))] = Field(
        default=None, ge=1, description="The KV pool. Default: from free memory."
    )
    enable_prefix_caching: bool = Field(default=True, description="Reuse the KV pages of earlier requests.")
    kv_cache_dir: Path | None = Field(default=None, description="Keep the prefix cache on disk there, across restarts.")
    kv_cache_dir_gb: float = Field(default=64, ge=0, le=1e9, description="The cap on that folder.")
    kv_cache_host_gb: float = Field(default=1, ge=0, le=1e9, description="Host memory for the latest of its pages.")
    state_snapshots: int | None = Field(
        default=None,
        ge=0,
        le=65536,
        description="Recurrent states or windows that the prefix cache keeps. Default: from free memory.",
    )
    expert_memory_gb: float | None = Field(
        default=None,
        gt=0,
        description="The experts' share of host memory. The rest are read from disk. Default: what fits.",
    )
    expert_cache: Path | None = Field(
        default=None, description="A folder on tmpfs or hugetlbfs where the experts stay between runs."
    )
    speculation: Speculation = Field(
        default="auto", description="Where drafts come from. auto: n-grams, and the model's own drafter if it has one."
    )
    draft_model: Path | None = Field(
        default=None, description="A GGUF with the model's MTP layer or DSpark drafter. Default: its own, if beside it."
    )


class _CardOptions(Options, frozen=True):
    section = "Cards"

    rules: Annotated[
        InstanceOf[Rules] | None, BeforeValidator(_rule_file), Cli(("--optimize-config-path",), typed_as=Path)
    ] = Field(default=None, description="Placement rules: ours or KTransformers'.")
    gpu_memory_utilization: float = Field(
        default=0.9, ge=0, le=1, description="The share of a card's memory that may be filled."
    )
    device_experts: Annotated[_CountOrAuto, _count_or_auto("--device-experts", "for each layer")] = Field(
        default="auto",
        description="Keep the hottest CPU experts on the card too: N a layer on average. auto: as many as fit.",
    )
    device_expert_layers: Annotated[_CountOrAuto, _count_or_auto("--device-expert-layers", "of layers")] = Field(
        default="auto", description="Move N layers' experts to the card. auto: as few as the host's memory requires."
    )
    streamed_prefill_tokens: int = Field(
        default=8192,
        ge=0,
        le=65536,
        description="The longest step whose experts are sent to the card, or read from disk. 0: none.",
    )
    tensor_parallel_size: Annotated[int, Cli(("--tp", "-tp"))] = Field(
        default=1, ge=1, le=1024, description="Ranks that share each layer."
    )
    pipeline_parallel_size: Annotated[int, Cli(("-pp",))] = Field(
        default=1, ge=1, le=1024, description="Stages that the layers are dealt to."
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Spread the experts over the cards, where no rule says otherwise."
    )
    distributed_executor_backend: Launcher = Field(
        default="auto", description="mp starts the ranks here even under torchrun, whose group is otherwise joined."
    )


class EngineOptions(_CardOptions, _SchedulingOptions, DeviceOptions, _WeightOptions, frozen=True):
    """How a model is loaded, and how its requests are scheduled."""

    section = "Operations"

    mlock: bool = Field(default=False, description="Lock the weights in memory, so that they are never swapped.")
    show_expert_use: bool = Field(
        default=False, description="Put routing counts in /status. They can confirm a guess at a prompt."
    )
    profile: bool = Field(default=False, description="Log the time on the device, in experts and waiting.")

    @property
    def draft_logs(self) -> int:
        """A model with recurrent states logs each running request's drafts."""
        return 0 if self.speculation == "off" else self.max_num_seqs

    def for_rehearsal(self) -> Self:
        """Random text would give drafts a false rate of success, and must not displace what the lasting caches hold."""
        speculation = "off" if self.speculation == "auto" else self.speculation
        return self.model_copy(update={"speculation": speculation, "kv_cache_dir": None, "expert_cache": None})

    @property
    def kv_cache_bits(self) -> int:
        return 8 if self.kv_cache_dtype in _INT8_CACHE_TYPES else 16

    def first_rank(self) -> Parallel:
        return Parallel(self.tensor_parallel_size, self.pipeline_parallel_size, self.enable_expert_parallel)

    def own_rank(self) -> Parallel:
        """This process's place: the first, unless a launcher such as torchrun has started it."""
        return under_launcher(self.first_rank(), self.distributed_executor_backend)

    @property
    def wants_drafter(self) -> bool:
        """Whether the model's own drafter is loaded, if it has one."""
        return self.speculation not in ("off", "ngram")

    def check(self) -> None:
        """Refuses options that contradict each other."""
        if self.max_num_batched_tokens < self.max_num_seqs:
            raise InputError("--max-num-batched-tokens must be at least --max-num-seqs")
        if self.expert_type and self.quantization == "none":
            raise InputError("--expert-type quantizes the experts, which --quantization none forbids")
        if self.expert_memory_gb and self.expert_cache:
            raise InputError("--expert-cache holds all of the experts, so --expert-memory-gb cannot limit them")
        if self.kv_cache_dir and not self.enable_prefix_caching:
            raise InputError("--kv-cache-dir is a part of the prefix cache, which has been switched off")


_SAMPLING_HELP = "For requests that do not say. Default: the model's."
_PARSER_HELP = "As vLLM or SGLang names it, or none. Default: as the chat template suggests."


class TextOptions(Options, frozen=True):
    """How prompts are made and replies are sampled and parsed, for every request."""

    section = "Prompts and replies"

    tokenizer: Annotated[str | Path | None, Cli(typed_as=str)] = Field(
        default=None, description="Another model, whose tokenizer is used."
    )
    chat_template: Path | None = Field(default=None, description="A Jinja file to use in place of the model's.")
    tool_call_parser: str | None = Field(default=None, description=_PARSER_HELP)
    reasoning_parser: str | None = Field(default=None, description=_PARSER_HELP)
    allowed_media_domains: _Sites = Field(
        default=(), description="Hosts that images may be fetched from. Default: none, so only data URLs work."
    )
    thinking: Literal["auto", "on", "off"] = Field(
        default="auto", description="Whether to reason, for requests that do not say. auto: as the template likes."
    )
    thinking_budget: int = Field(
        default=-1, ge=-1, description="Tokens of reasoning, for requests that do not say. -1: no limit."
    )
    default_chat_template_kwargs: _JsonObject = Field(
        default={}, description="Variables for the chat template. A request's own come first."
    )
    force_think: bool = Field(default=False, description="Open each reply with <think>.")
    max_new_tokens: int | None = Field(default=None, ge=1, description="The default and the ceiling of max_tokens.")
    temperature: float | None = Field(default=None, ge=0, le=100, description=_SAMPLING_HELP)
    top_p: float | None = Field(default=None, ge=0, le=1, description=_SAMPLING_HELP)
    top_k: int | None = Field(default=None, ge=-1, description=_SAMPLING_HELP)
    min_p: float | None = Field(default=None, ge=0, le=1, description=_SAMPLING_HELP)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2, description=_SAMPLING_HELP)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2, description=_SAMPLING_HELP)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100, description=_SAMPLING_HELP)
    override_generation_config: _JsonObject = Field(
        default={},
        description="Defaults for any sampling fields. They beat the model's, and the flags above beat them.",
    )
    seed: int | None = Field(default=None, description="Seeds the requests that have none, in order of arrival.")


class KeyOptions(Options, frozen=True):
    section = "HTTP"

    api_key: Annotated[str | None, Cli(envvar="HETERO_MOE_API_KEY")] = Field(
        default=None, repr=False, description="The server's key. Default: $HETERO_MOE_API_KEY, or none."
    )


class HttpOptions(KeyOptions, frozen=True):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=DEFAULT_PORT, ge=0, le=65535, description="0 takes a free one.")
    allowed_origins: _Sites = Field(
        default=(), description="Web origins that may call the API (CORS), or *. Default: none."
    )
    allowed_hosts: _Sites = Field(
        default=(), description="Without a key: the names, or *, under which a reverse proxy offers this server."
    )
    served_model_name: Annotated[str | None, Cli(("--model-name",))] = Field(
        default=None, description="The model's name in replies."
    )
    served_model_aliases: Annotated[tuple[str, ...], BeforeValidator(_comma_list), Cli(typed_as=str)] = Field(
        default=(), description="More names for /v1/models to list, separated by commas."
    )
    strict_model_name: bool = Field(
        default=False, description="Refuse a request that names another model, even if there is only one."
    )
    max_queue: int = Field(default=256, ge=0, description="Requests that may wait; more get a 429.")
    drain_timeout: int = Field(default=30, ge=0, description="Seconds that replies get to finish after SIGTERM.")


class LocalOptions(TextOptions, EngineOptions, frozen=True):
    """Those of a model in the caller's own process: `LLM` and `chat`."""


class ServeOptions(LocalOptions, HttpOptions, frozen=True):
    """Those of `serve`. `plan` and `bench` take them all too, so that one launch line works for all three."""

    section = "Operations"

    prefill_share: float = Field(
        default=0.7,
        ge=0.01,
        le=1,
        description="The share of its speed that a long prompt keeps beside replies.",
    )
    sleep_idle_seconds: float = Field(
        default=-1,
        ge=-1,
        le=1e9,
        description="Unload the model after so long without a request. The next one loads it again. -1 or 0: never.",
    )
    max_restarts: int = Field(default=3, ge=0, description="Restarts of a dead or stuck engine, in any hour.")
    config: Path | None = Field(default=None, description="A YAML file of these flags, or KTransformers' config.yaml.")
