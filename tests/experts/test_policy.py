"""The ranking, and what a tier does with it."""

from collections import OrderedDict

import numpy as np
import pytest

from hetero_moe import _kernels
from hetero_moe.experts.moves import MoveBudget, admit_best


def choose(ranking, keys, tokens=1):
    ranking.begin_step(tokens)
    ranking.add(0, np.bincount(keys, minlength=len(ranking.scores())).tolist())


def test_a_score_is_the_share_of_recent_tokens_however_long_the_server_runs():
    ranking = _kernels.Ranking(3)
    for step in range(40_000):  # the unit is reset twice
        choose(ranking, [0, 1] if step % 4 else [0])
    assert ranking.scores() == pytest.approx([1, 0.75, 0], abs=0.02)


def test_a_long_prompt_shifts_the_scores_and_does_not_erase_them():
    ranking = _kernels.Ranking(2)
    ranking.set_scores([1, 0])
    choose(ranking, [1] * 100_000, 100_000)
    assert 0.3 < ranking.scores()[0] < ranking.scores()[1] < 0.7


def test_a_tier_evicts_its_lowest_score_and_only_for_a_higher_one():
    ranking = _kernels.Ranking(5)
    ranking.set_scores([0.5, 0.2, 0.1, 0.25, 0.9])
    tier = _kernels.Tier(ranking, 2)
    assert [tier.admit(0), tier.admit(1), tier.admit(2)] == [(0, -1), (1, -1), (-1, -1)]
    assert [tier.admit(3, lead=0.1), tier.admit(3), tier.admit(4)] == [(-1, -1), (1, 1), (1, 3)]
    tier.forget(0)
    assert (tier.holders(), tier.admit(2)) == ([-1, 4], (0, -1))


def test_a_long_step_spares_the_layers_that_it_has_yet_to_reach():
    """Two layers of two experts. The second layer's scores have aged, and its uses are not counted yet."""
    ranking = _kernels.Ranking(4)
    tier = _kernels.Tier(ranking, 1)
    tier.admit(3)
    ranking.begin_step(500)
    ranking.add(0, [400, 100])
    assert tier.admit(0) == (-1, -1)
    ranking.add(2, [450, 50])
    assert tier.admit(2) == (0, 3)


def test_it_hits_where_lru_never_does():
    """Each token walks through all layers, so under LRU an expert has always just gone when its turn comes."""
    ranking, recent = _kernels.Ranking(40), OrderedDict()
    tier, hits = _kernels.Tier(ranking, 30), {"ours": 0, "lru": 0}
    for _ in range(50):
        choose(ranking, range(40))
        for key in range(40):
            hits["ours"] += tier.slot_of(key) >= 0 or tier.admit(key) is None
            hits["lru"] += recent.pop(key, False)
            recent[key] = True
            if len(recent) > 30:
                recent.popitem(last=False)
    assert hits == {"ours": 49 * 30, "lru": 0}


def test_a_cards_slots_follow_a_change_of_subject_and_then_rest():
    ranking, rng = _kernels.Ranking(64), np.random.default_rng(0)
    tier, budget = _kernels.Tier(ranking, 4), MoveBudget(token_bytes=4)  # an expert has one byte
    for favourites in ([10, 11, 12, 13], [2, 13, 40, 41]):
        moves = []
        for _ in range(1000):
            choose(ranking, [*rng.choice(favourites, 2, replace=False), *rng.choice(range(44, 64), 2, replace=False)])
            budget.earn(1)
            if budget.is_due:
                moves.append(len(list(admit_best(tier, ranking, np.arange(64), int(budget.bytes)))))
                budget.reset()
        assert sorted(tier.holders()) == favourites
        assert max(moves) <= 4 and sum(moves) <= 8 and not any(moves[20:])
