"""What users stored with the release, commit 6bb25a0, still opens.

released/merged is a tiny random DeepSeek-V3 with an MTP layer, as that commit's `hetero-moe merge` wrote it.
released/logits.npy has that commit's logits for it, from the scalar kernels. Never write either again.
"""

from pathlib import Path

import numpy as np

from hetero_moe.cache.sequence import Sequence
from hetero_moe.engine.messages import Sampling
from hetero_moe.engine.scheduler import Chunk
from tests.reference import row_errors, unrounded_runner
from tests.running import TOKENS, drafting, engine_for, generate, logits_of, run_command

RELEASED = Path(__file__).with_name("released")


def test_its_merged_folder_is_whole():
    assert "is whole" in run_command("verify", RELEASED / "merged").stdout


def test_its_merged_folder_gives_its_logits():
    """That commit rounded each token's activations with one scale, so its logits are about 1% from those of the same
    weights with no rounding at all. Ours must be no further."""
    released = np.load(RELEASED / "logits.npy")
    tokens = TOKENS[: len(released)]
    logits = logits_of(engine_for(RELEASED / "merged", isa="scalar"), tokens)
    exact = (
        unrounded_runner(RELEASED / "merged").run([Chunk(Sequence(0, tokens, True, pages=[0]), 0, len(tokens))]).logits
    )
    assert row_errors(released, exact).max() < 0.02
    assert np.median(row_errors(logits, exact)) < 1.1 * np.median(row_errors(released, exact))
    assert row_errors(logits, released).max() < 0.02


def test_its_mtp_layer_drafts():
    engine = drafting(engine_for(RELEASED / "merged", speculation="mtp"))
    generate(engine, [(TOKENS[first:][:9], Sampling(max_tokens=60, temperature=0)) for first in range(4)])
    assert engine.speculator.accepted["mtp"] > 4 * 10
