"""`hetero-moe bench`"""

from typing import Annotated

from typer import Option

from hetero_moe.cli import common
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.devices.select import check_device
from hetero_moe.engine.bench import DECODE_PROMPT_TOKENS, measure_ceilings, run_cases, step_work
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.placement.rules import read_rules


def bench(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    quantization: common.Quantization = "auto",
    device: common.Device = "auto",
    rules: common.RuleFile = None,
    threads: common.Threads = None,
    isa: common.Isa = None,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the prefill case.")] = 512,
    output_tokens: Annotated[int, Option(min=1, help="Steps in each decode case.")] = 64,
    batch: Annotated[int, Option(min=1, max=32, help="Requests in the second decode case.")] = 4,
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many runs.")] = 5,
) -> None:
    """Measure prefill and decode, beside this machine's ceilings."""
    check_device(options := DeviceOptions(device, threads, isa, rules=read_rules(rules) if rules else None))
    path = common.servable(common.one_model(model_argument, model), quantization, threads)
    ceilings = measure_ceilings(threads, isa)
    length = max(prompt_tokens, DECODE_PROMPT_TOKENS + output_tokens) + 1
    engine = Engine(EngineConfig(path, options, max_model_len=length, max_num_seqs=batch))
    read, macs = step_work(engine.checkpoint, 1, 1)
    print(
        f"Machine: reads {ceilings.read_bytes_per_s / 1e9:.1f} GB/s, {ceilings.int8_macs_per_s / 1e9:.0f} int8 GMAC/s"
    )
    print(f"A decoded token: {read / 1e6:,.0f} MB of weights, {macs / 1e6:,.0f} M multiply-adds\n")
    print(f"{'case':14} {'tokens/s':>9} {'ceiling':>9} {'reached':>8}  bound by")
    for each in run_cases(engine, ceilings, prompt_tokens, output_tokens, batch, rounds):
        rate, ceiling = each.tokens_per_s, each.ceiling_tokens_per_s
        print(f"{each.case:14} {rate:9.1f} {ceiling:9.1f} {rate / ceiling:8.0%}  {each.bound_by}")
    print("\nCeilings count the weights' matmuls only. A batch's assumes that its tokens choose experts independently.")
