"""What users stored with the release, commit 6bb25a0, still opens.

released/merged is a tiny random DeepSeek-V3 with an MTP layer, as that commit's `hetero-moe merge` wrote it.
released/logits.npy has that commit's logits for it, from the scalar kernels. Never write either again.
"""

from pathlib import Path

import numpy as np

from hetero_moe.engine.messages import Sampling
from tests.reference import row_errors
from tests.running import TOKENS, drafting, engine_for, generate, logits_of, run_command

RELEASED = Path(__file__).with_name("released")


def test_its_merged_folder_is_whole():
    assert "is whole" in run_command("verify", RELEASED / "merged").stdout


def test_its_merged_folder_gives_its_logits():
    """Bit for bit where it was written. Another C library may round a cosine or an exponential the other way."""
    expected = np.load(RELEASED / "logits.npy")
    logits = logits_of(engine_for(RELEASED / "merged", isa="scalar"), TOKENS[: len(expected)])
    assert row_errors(logits, expected).max() < 1e-3


def test_its_mtp_layer_drafts():
    engine = drafting(engine_for(RELEASED / "merged", speculation="mtp"))
    generate(engine, [(TOKENS[:9], Sampling(max_tokens=60, temperature=0))])
    assert engine.speculator.accepted["mtp"] > 10
