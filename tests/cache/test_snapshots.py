"""The prefix cache of a model with recurrent states: each request computes what is new, and at most two pages more."""

import itertools
from dataclasses import replace

import pytest

from hetero_moe import LLM, SamplingParams
from hetero_moe.cache.sequence import Sequence
from hetero_moe.devices.step import PAGE_SIZE
from hetero_moe.engine.messages import Sampling
from tests.cache.fake_model import FakeModel
from tests.running import engine_for, generate, random_tokens, without_ids

END, ASSISTANT, THINK = 1, [2, 3, 4], [5, 6]
SLACK = 2 * PAGE_SIZE
_unused = itertools.count(10)


def text(length):
    return [next(_unused)] * length


def message(length):
    return [*text(length), END]


def new_model(snapshots=16, **options):
    return FakeModel(2000, 8, 2048, snapshots, **options)


def computed(model, *prompts, reply=(7,)):
    """Runs them together, and returns how many prompt tokens that took."""
    total, lengths = 0, {}
    for prompt in prompts:
        sequence = Sequence(
            0, list(prompt), message_ends=tuple(at + 1 for at, each in enumerate(prompt) if each == END)
        )
        model.scheduler.add(sequence)
        lengths[sequence] = len(prompt)
    while lengths:
        chunks = model.schedule()
        for chunk in model.run(chunks) if chunks else ():
            sequence, length = chunk.sequence, lengths[chunk.sequence]
            total += max(0, min(chunk.stop, length) - chunk.start)
            if chunk.stop == len(sequence.tokens):
                sequence.tokens.append(reply[chunk.stop - length])
            model.cache.commit(sequence, chunk.stop)
            model.cache.save()
            if len(sequence.tokens) == length + len(reply):
                model.remove(sequence)
                del lengths[sequence]
    return total


@pytest.mark.parametrize("length", [130, 300, *range(1019, 1026), 5000])
def test_a_regenerate_and_a_next_turn_that_drops_the_reasoning(length):
    """With some of these lengths, a page ends between the last message and the reply."""
    model, history = new_model(), message(length)
    for _ in range(4):
        answer, prompt = message(50), [*history, *ASSISTANT, *THINK]
        computed(model, prompt, reply=[*text(200), *answer])
        assert computed(model, prompt) <= PAGE_SIZE
        history += [*ASSISTANT, *answer, *message(90)]
        assert computed(model, [*history, *ASSISTANT, *THINK]) <= 150 + SLACK


def test_a_next_turn_that_keeps_a_long_reply():
    model, prompt, reply = new_model(snapshots=6), [*message(500), *ASSISTANT], message(1500)
    computed(model, other := message(700))
    computed(model, prompt, reply=reply)
    assert computed(model, [*prompt, *reply, *message(20), *ASSISTANT]) <= 24 + PAGE_SIZE
    assert computed(model, other) <= PAGE_SIZE  # the reply has not pushed everything else out


@pytest.mark.parametrize("kept", [0, 700, 3000, 4990])
def test_an_edited_last_message(kept):
    model, history, last = new_model(), [*message(900), *message(3000), *message(700)], message(5000)
    computed(model, [*history, *last, *ASSISTANT])
    cost = computed(model, [*history, *last[:kept], *message(5000 - kept), *ASSISTANT])
    assert cost <= 5004 + SLACK and (kept < 3000 or cost <= 5004 - kept + SLACK)


def test_a_busy_sub_agent_does_not_evict_its_parent():
    model, parent, reply = new_model(), [*message(2000), *message(6000), *ASSISTANT], message(300)
    computed(model, parent, reply=reply)
    history = [*message(1500), *message(200)]
    computed(model, [*history, *ASSISTANT, *THINK])
    for turn in range(40):
        answer, thought = message(40), [*THINK, *text(150)]
        cost = computed(model, [*history, *ASSISTANT, *THINK], reply=[*thought[2:], *answer])
        assert cost <= 850 + SLACK
        history += [*ASSISTANT, *thought * (turn % 2), *answer, *message(600)]
    assert computed(model, [*parent, *reply, *message(50), *ASSISTANT]) <= 54 + SLACK


@pytest.mark.parametrize("has_messages", [True, False])
def test_many_requests_under_one_long_system_prompt(has_messages):
    """Without messages' ends to go by, the place is learned from the requests that arrive together."""
    model, system = new_model(), message(9000) if has_messages else text(9000)

    def prompts(count):
        return [[*system, *message(3000), *ASSISTANT] for _ in range(count)]

    assert computed(model, *prompts(6)) <= 9001 + 6 * (3004 + PAGE_SIZE)
    for prompt in prompts(25):
        assert computed(model, prompt) <= 3004 + PAGE_SIZE


def test_where_two_prompts_have_parted_a_third_finds_a_snapshot():
    model, document = new_model(), text(7000)
    costs = [computed(model, [*document, *text(3000)]) for _ in range(3)]
    assert costs[1] <= 2 * 3000 + SLACK and costs[2] <= 3000 + PAGE_SIZE


def test_twins_compute_their_prompt_once():
    assert computed(new_model(), *[text(5126)] * 4) == 5120 + 4 * 6


@pytest.mark.parametrize("kind", [{}, {"window": 128}], ids=["state", "window"])
def test_a_restart_finds_the_prompt_the_reply_and_the_system_prompt(kind):
    disk, system, reply = ({}, {}), message(3000), message(600)
    prompt = [*system, *message(4000), *ASSISTANT]
    computed(new_model(disk=disk, **kind), prompt, reply=reply)
    assert len(disk[1]) == 3
    for later, new in [(prompt, 0), ([*prompt, *reply, *message(9)], 10), ([*system, *message(500)], 501)]:
        assert computed(new_model(disk=disk, **kind), later) <= new + PAGE_SIZE


# The same on the real engine, where no output may change.

SAMPLING = Sampling(max_tokens=140, seed=1, logprobs=2)


@pytest.fixture(scope="module")
def hybrid(small):
    return small("qwen3_5_moe", "gguf")


def test_hits_change_no_output(hybrid):
    warm, cold = (engine_for(hybrid, enable_prefix_caching=each, max_num_batched_tokens=300) for each in (True, False))
    prompt = random_tokens(400)
    (first,) = generate(warm, [(prompt, SAMPLING)])
    next_turn = [*prompt, *(each.token for each in first), 5, 6]
    brief = replace(SAMPLING, max_tokens=5)
    jobs = [(next_turn, brief), (prompt, brief), ([*prompt[:200], *random_tokens(99, 1)], brief), (prompt[:385], brief)]
    hits, misses = generate(warm, jobs), generate(cold, jobs)
    assert [each[0].cached for each in hits + misses] == [512, 384, 128, 384, 0, 0, 0, 0]
    assert [*map(without_ids, hits)] == [*map(without_ids, misses)]


@pytest.mark.parametrize("snapshots", [0, 1, 8])
def test_preemption_changes_no_output(hybrid, snapshots):
    jobs = [(random_tokens(length, length), SAMPLING) for length in (100, 120, 5, 250)]
    tight = engine_for(hybrid, max_model_len=512, kv_cache_tokens=512, state_snapshots=snapshots)
    assert [*map(without_ids, generate(tight, jobs))] == [*map(without_ids, generate(engine_for(hybrid), jobs))]
    assert tight.scheduler.preemptions > 1


def test_snapshots_come_back_from_disk_and_a_damaged_one_is_a_miss(hybrid, tmp_path):
    def ask():
        engine = engine_for(hybrid, kv_cache_dir=tmp_path)
        (outputs,) = generate(engine, [(random_tokens(400), replace(SAMPLING, max_tokens=5))])
        engine.worker.store.flush()
        return outputs

    cold, warm = ask(), ask()
    snapshot = max(tmp_path.glob("*/*.kv"), key=lambda path: path.stat().st_size)
    snapshot.write_bytes(snapshot.read_bytes()[:-1] + b"?")
    damaged, mended = ask(), ask()
    assert [each[0].cached for each in (cold, warm, damaged, mended)] == [0, 384, 0, 384]
    assert without_ids(cold) == without_ids(warm) == without_ids(damaged) == without_ids(mended)


def test_a_chats_messages_are_found_in_its_prompt(hybrid):
    llm, system = LLM(hybrid, max_model_len=4096, state_snapshots=3), {"role": "system", "content": "quick fox " * 150}
    results = [
        llm.chat([system, {"role": "user", "content": word * 600}], SamplingParams(max_tokens=1, ignore_eos=True))[0]
        for word in ("lazy ", "dogs ")
    ]
    shared = results[0].prompt_token_ids.index(0)
    assert shared > 256 and results[1].num_cached_tokens == (shared + 1) // PAGE_SIZE * PAGE_SIZE
