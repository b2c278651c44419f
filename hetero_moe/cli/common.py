"""Options and steps that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from hetero_moe.checkpoints import mtp
from hetero_moe.convert import servable
from hetero_moe.devices import options
from hetero_moe.errors import InputError

DEFAULT_PORT = 10002

_MODEL_HELP = "A merged folder, a GGUF, a folder of safetensors, or a hub id."
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)
]
Model = Annotated[str | None, typer.Option("--model", "--gguf-path", help=_MODEL_HELP)]
Quantization = Annotated[
    servable.Quantization,
    typer.Option(help="auto: quantize a float checkpoint once, into a cache. none: run it as it is. ascend: as auto."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model that the output folder already holds.")]
Device = Annotated[str, typer.Option(help="auto, cpu, npu or cuda. auto takes an NPU if there is one.")]
Dtype = Annotated[options.Dtype, typer.Option(help="Activations on a card. auto is bfloat16.")]
PlainOps = Annotated[
    str, typer.Option(help=f"Replace an NPU's fused ops with plain ones; any of {','.join(options.PLAIN_OPS)}.")
]
RuleFile = Annotated[
    Path | None,
    typer.Option("--rules", "--optimize-config-path", help="Placement rules: ours or KTransformers'."),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads", "--cpu-infer", min=1, help="Kernel threads. Default: one for each allowed physical core."
    ),
]
Isa = Annotated[str | None, typer.Option(help="An instruction set; `doctor` lists them. Default: the fastest.")]
NumaNodes = Annotated[str | None, typer.Option(help="The nodes for threads and weights, such as 0-1,4. Default: all.")]
MaxModelLen = Annotated[int | None, typer.Option(min=2, help="Prompt plus reply, in tokens. Default: the model's.")]
MaxNumSeqs = Annotated[
    int, typer.Option("--max-num-seqs", "--max-batch-size", min=1, max=1024, help="Requests that run at once.")
]
StepTokens = Annotated[
    int, typer.Option("--max-num-batched-tokens", "--chunk-size", min=1, max=65536, help="Tokens in one step.")
]
KvCacheTokens = Annotated[
    int | None, typer.Option("--kv-cache-tokens", "--cache-lens", min=1, help="The KV pool. Default: from free memory.")
]
CardShare = Annotated[float, typer.Option(min=0, max=1, help="The share of a card's memory that may be filled.")]
TensorParallel = Annotated[
    int, typer.Option("--tensor-parallel-size", "--tp", "-tp", min=1, max=1024, help="Ranks that share each layer.")
]
PipelineParallel = Annotated[
    int, typer.Option("--pipeline-parallel-size", "-pp", min=1, max=1024, help="Stages that the layers are dealt to.")
]
ExpertParallel = Annotated[bool, typer.Option(help="Spread the experts over the cards, where no rule says otherwise.")]
Speculation = Annotated[
    mtp.Speculation, typer.Option(help="Where drafts come from. auto: n-grams, and the MTP layer if there is one.")
]
ExpertCache = Annotated[
    Path | None, typer.Option(help="A folder on tmpfs or hugetlbfs where the experts stay between runs.")
]
DeviceExperts = Annotated[
    str, typer.Option(metavar="N|auto", help="Keep each layer's N most used CPU experts on the card too.")
]
StreamedTokens = Annotated[
    int, typer.Option(min=0, max=65536, help="The longest step for which CPU experts are sent to the card. 0: never.")
]
Url = Annotated[str | None, typer.Option(help=f"A running server. Default: http://127.0.0.1:{DEFAULT_PORT}.")]
ApiKey = Annotated[str | None, typer.Option(envvar="HETERO_MOE_API_KEY", help="The server's key.")]


def names_in(listing: str) -> frozenset[str]:
    return frozenset(listing.replace(",", " ").split())


def one_model(argument: str | None, option: str | None) -> str:
    if not (model := argument or option) or (argument and option):
        raise InputError("name the model once: as MODEL or with --model")
    return model
