"""When a card helps with the CPU's experts: the crossover, the long steps and the plan."""

import json
import re
from unittest import mock

import pytest
import transformers

from hetero_moe.cache.manager import CacheManager
from hetero_moe.cache.paged import PagedGroup
from hetero_moe.cache.sequence import Sequence
from hetero_moe.cli.plan import plan
from hetero_moe.devices.cuda import diagnosis
from hetero_moe.devices.select import expected_card, open_device
from hetero_moe.engine.scheduler import Scheduler, StepLimits
from hetero_moe.errors import InputError
from hetero_moe.experts.crossover import crossover
from hetero_moe.experts.streaming import rare_experts
from hetero_moe.options import DeviceOptions
from tests.full_size import RELEASES
from tests.planning.test_plan import ATLAS, figure
from tests.released_sizes import save_config
from tests.running import engine_for


@pytest.mark.parametrize(
    ("cpu", "streamed", "expected"),
    [(1, (1064, 1512), 1334), (1, (1256, 3048), None), (0.3, (1064, 1512), None), (9, (9, 8), 128)],
)
def test_the_crossover(cpu, streamed, expected):
    assert crossover(cpu, dict(zip((256, 2048), streamed, strict=True)), 8192) == expected


@pytest.mark.parametrize(
    ("counts", "rare"),
    [([9, 1, 9, 3, 9], [1, 3]), ([8, 8, 8], []), ([1] * 9, [0, 1, 2, 3, 4, 5]), ([7] * 9, [0, 1, 2, 3]), ([1], [])],
)
def test_the_cpu_takes_rare_experts_for_no_longer_than_the_bus_needs(counts, rare):
    assert rare_experts(dict(enumerate(counts)), 8) == rare


def test_a_step_is_long_only_for_enough_prompt_and_with_no_reply_under_way():
    def sizes(*lengths):
        scheduler = Scheduler(
            CacheManager(PagedGroup(999, False)), StepLimits(4, 512, streamed_tokens=range(1400, 8193))
        )
        for length in lengths:
            scheduler.add(Sequence(0, [0] * length))
        scheduler.admit()
        return sum(chunk.stop - chunk.start for chunk in scheduler.schedule())

    assert [sizes(1399), sizes(1400), sizes(20000), sizes(900, 900), sizes(1, 5000)] == [512, 1400, 8192, 1800, 512]
    assert [sizes(5000, 20), sizes(5000, 900, 900)] == [512, 6800]


def test_no_step_streams_beside_a_reply_or_before_a_short_prompt_however_low_the_crossover():
    def is_streamed(*lengths):
        limits = StepLimits(4, 4096, streamed_tokens=range(128, 8193))
        scheduler = Scheduler(CacheManager(PagedGroup(999, False)), limits)
        for length in lengths:
            scheduler.add(Sequence(0, [0] * length))
        scheduler.admit()
        (answer,) = {chunk.is_streamed for chunk in scheduler.schedule()}
        return answer

    assert is_streamed(128) and is_streamed(16000)
    assert not is_streamed(127) and not is_streamed(1, 16000) and not is_streamed(16000, 20)


def test_the_plan_shares_out_a_cards_spare_memory(tmp_path, capsys):
    def planned(**flags):
        usual = {"hardware": ATLAS, "max_model_len": 32768, "max_num_seqs": 4, "speculation": "ngram"}
        plan(str(tmp_path / "config.json"), **(usual | flags))
        return capsys.readouterr().out

    (tmp_path / "config.json").write_text(
        json.dumps(transformers.AutoConfig.for_model(**RELEASES["DeepSeek-V3"]).to_dict())
    )
    # An expert is 27.5 to 33 MB on Ascend and 25 to 29 MB packed, and there are 58 layers.
    assert "6.98 GB for hot experts" in planned(device_experts="4") and "6.16 GB" in planned(
        device_experts="4", device="cuda"
    )
    # By default one context comes first, and what the experts leave is less than one more of them for each layer.
    for length, context in ((32768, 32768), (None, 65536)):
        auto = planned(device="cuda", max_model_len=length)
        assert figure(auto, "card's help") >= 17 and "up to 8,192 tokens" in auto and figure(auto, "streamed") > 200
        assert context <= int(re.search(r"KV cache: +([\d,]+)", auto)[1].replace(",", "")) < context + 22000
    (tmp_path / "small.yaml").write_text("{memory_gb: 512, read_gb_s: 300, card_memory_gb: 25.7}")
    assert "streamed prefill: off" in planned(hardware=tmp_path / "small.yaml", device="cuda")
    with pytest.raises(InputError, match=r"the card needs .* for hot experts"):
        planned(device_experts="32")


def test_hot_experts_need_a_card(gguf_file):
    with pytest.raises(InputError, match="--device-experts 2 needs a card"):
        engine_for(gguf_file, device_experts=2)


def test_a_small_card_keeps_a_hybrids_context_before_many_requests(tmp_path, capsys):
    (tmp_path / "box.yaml").write_text("{memory_gb: 128, read_gb_s: 80, card: cuda, card_memory_gb: 12}")

    def context(**flags):
        plan(str(save_config(tmp_path, "Flash-Next")), hardware=tmp_path / "box.yaml", speculation="ngram", **flags)
        return int(re.search(r"context ([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))

    assert context() >= 65536 and context(max_num_seqs=16) < 32768


@pytest.mark.parametrize("faults", [[], ["this torch has no CUDA"]])
def test_auto_takes_a_gpu_or_says_why_not(faults, caplog):
    with (
        mock.patch.multiple(diagnosis, cards=lambda: ["nvidia0"], faults=lambda: faults),
        mock.patch("hetero_moe.devices.select._open_cuda", return_value=mock.sentinel.gpu),
    ):
        assert (open_device(DeviceOptions()) is mock.sentinel.gpu) == (not faults)
        assert (expected_card(DeviceOptions(), None) is None) == bool(faults)
    assert ("will be idle" in caplog.text) == bool(faults)
