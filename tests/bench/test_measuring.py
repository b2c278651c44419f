"""The speed diagnosis, the counts behind it, and `eval`."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from hetero_moe import _kernels
from hetero_moe.bench.engine_rates import add_requests
from hetero_moe.cli.evaluate import evaluate
from hetero_moe.engine.messages import Output, Sampling
from hetero_moe.engine.meter import Work
from hetero_moe.errors import InputError
from hetero_moe.host.process import Usage, usage
from hetero_moe.host.threads import plan_threads
from hetero_moe.planning.ceilings import Ceilings
from hetero_moe.serving.monitor import Monitor
from hetero_moe.serving.speed_check import diagnose, passing_causes, standing_causes
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from hetero_moe.weights.params import Role
from tests import builders
from tests.host.test_host import V2, host_with, machine
from tests.reference import reference_logits
from tests.running import engine_for, generate, logits_of

FASTEST = _kernels.supported_isas()[0]
HEALTHY = machine(2, 2, smt=True) | {"sys/kernel/mm/transparent_hugepage/enabled": "[always] never"}


def test_expert_reads_are_counted(merged_folder):
    engine = engine_for(merged_folder)
    generate(engine, [([5] * 10, Sampling(max_tokens=8))])
    config, decode = engine.worker.plan.checkpoint.spec.layers[0].ffn, engine.meter.totals["decode"]
    experts = sum(
        each.nbytes for each in engine.worker.plan.checkpoint.weights.values() if each.param.role is Role.EXPERTS
    )
    assert decode.steps == 7 and decode.expert_bytes == 7 * experts * config.num_experts_per_tok / config.num_experts
    assert sum(engine.runner.model.experts.layers[0].uses()) == 17 * config.num_experts_per_tok


def test_no_ceiling_is_raised_by_the_work_that_it_judges(merged_folder):
    engine = engine_for(merged_folder)
    monitor = Monitor(engine, Ceilings(1, 1))
    generate(engine, [([5] * 10, Sampling(max_tokens=8))])
    report = monitor.report()
    assert report.ceilings == Ceilings(1, 1)
    for rate in (report.prefill, report.diagnosis):
        assert rate.tokens_per_s > 100 * rate.ceiling_tokens_per_s > 0


def test_a_rate_is_judged_against_the_ceiling():
    work, ceilings = Work(steps=10, tokens=10, read_bytes=100, macs=1, seconds=2), Ceilings(100, 100)
    assert str(diagnose(work, ceilings, [])).endswith(
        "5.0 tokens/s, 50% of this machine's ceiling of 10.0, which is normal"
    )
    assert str(diagnose(work._replace(seconds=9), ceilings, ["swap"])).endswith("which is low. Likely cause: swap")
    assert "not known" in str(diagnose(work._replace(read_bytes=0, macs=0), ceilings, []))


@pytest.mark.parametrize(
    ("files", "threads", "isa", "has_graphs", "cause"),
    [
        ({"proc/self/numa_maps": "1 default anon=9 N0=5 N1=4\n2 default file=/a N0=99"}, None, FASTEST, True, None),
        ({"proc/self/numa_maps": "1 default anon=10 N0=9 N1=1"}, None, FASTEST, True, "remote memory: 40%"),
        ({}, 8, FASTEST, True, "too many threads: 8 on 4"),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "200000 100000"}, 4, FASTEST, True, "too many threads: 4 on 2"),
        ({}, None, FASTEST, False, "no graph"),
        ({}, None, "scalar", True, "a slow ISA"),
        ({"sys/kernel/mm/transparent_hugepage/enabled": "[never]"}, None, FASTEST, True, "huge pages"),
    ],
)
def test_standing_causes(tmp_path, files, threads, isa, has_graphs, cause):
    host = host_with(tmp_path, HEALTHY | files)
    found = standing_causes(host, plan_threads(host, threads, None, False), isa, has_graphs)
    assert [each[: len(cause or "")] for each in found] == ([cause] if cause else [])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"proc/stat": "cpu7 0 0 0 0 0 0 0 900 0"}, None),  # not one of ours
        ({"proc/self/status": "Name:\tpython\nVmRSS:\t 900 kB\nVmSwap:\t 100 kB"}, "swap"),
        (V2 | {"sys/fs/cgroup/pod/cpu.stat": "nr_periods 9\nnr_throttled 3"}, "CPU throttling: the container"),
        ({"sys/devices/system/cpu/cpu0/thermal_throttle/package_throttle_count": "2"}, "CPU throttling: it is too hot"),
        ({"proc/self/task/2/schedstat": "0 4000000000 9"}, "busy cores: threads waited 40%"),
        ({"proc/stat": "cpu1 700 0 0 0 0 0 0 300 0"}, "a busy neighbour: the hypervisor took 30%"),
        ({"proc/stat": "cpu1 1000 0 0 60000 0 0 0 1890 0"}, None),  # 3% of a long idle spell
    ],
)
def test_passing_causes(tmp_path, files, cause):
    after = usage(host_with(tmp_path, {"proc/self/task/1/schedstat": "10000000000 0 9", **files}), [0, 1])
    found = passing_causes(Usage(major_faults=after.major_faults), after, steps=10)
    assert [each[: len(cause or "")] for each in found] == ([cause] if cause else [])
    assert "--threads" not in str(list(passing_causes(Usage(), replace(after, cpus=1), steps=10)))


@pytest.mark.parametrize(("swapped_bytes", "cause"), [(0, "page faults: 11 "), (3_000_000, "swap: 3 MB ")])
def test_faults_are_blamed_on_swap_only_if_something_is_swapped_out(swapped_bytes, cause):
    before = Usage(resident_bytes=10**9, swapped_bytes=swapped_bytes)
    (found,) = passing_causes(before, replace(before, major_faults=11), steps=10)
    assert found.startswith(cause)
    assert not list(passing_causes(before, replace(before, major_faults=10), steps=10))


def figures(capsys):
    return {label: float(value) for label, value in re.findall(r"^(.*): +([\d.]+)", capsys.readouterr().out, re.M)}


def test_eval_gives_what_torch_works_out(small, tmp_path, capsys):
    floats, gguf = small("qwen3_moe"), small("qwen3_moe", "gguf")
    (text := tmp_path / "text").write_text((builders.CORPUS + "\n") * 30, "utf-8-sig", newline="\r\n")
    evaluate(str(gguf), reference=str(floats), text=text, chunk_tokens=300, chunks=1)
    tokens = load_tokenizer(floats).encode((builders.CORPUS + "\n") * 30)[:300]
    both = logits_of(engine_for(gguf), tokens), reference_logits(floats, tokens)
    ours, theirs = (torch.tensor(each[150:-1]).log_softmax(-1) for each in both)
    got, targets = figures(capsys), torch.tensor(tokens[151:])
    assert got["perplexity"] == pytest.approx(torch.nn.functional.nll_loss(ours, targets).exp().item(), rel=1e-4)
    assert got["reference's"] == pytest.approx(torch.nn.functional.nll_loss(theirs, targets).exp().item(), rel=0.01)
    expected = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    assert got["tokens scored"] == 149 and got["KL divergence"] == pytest.approx(expected, rel=0.05)


def test_eval_refuses_bad_input(gguf_file, tmp_path):
    (tmp_path / "short").write_text("a few words")
    (tmp_path / "logits").write_bytes(b"_logits_" + np.array([8, 331, 1], np.int32).tobytes())
    with pytest.raises(InputError, match="one chunk needs 512"):
        evaluate(str(gguf_file), text=tmp_path / "short")
    with pytest.raises(InputError, match="cut short"):
        evaluate(str(gguf_file), reference=str(tmp_path / "logits"))


def test_a_depth_far_beyond_a_window_is_skipped(small):
    engine = engine_for(small("gpt_oss"), max_model_len=4096, max_num_seqs=1, enable_prefix_caching=False)
    add_requests(engine, np.random.default_rng(0), requests=1, depth=4000, prompt=5, output=1)
    assert [each.computed for each in engine.scheduler.running] == [4000]
    assert [type(each) for each in engine.step()] == [Output]
