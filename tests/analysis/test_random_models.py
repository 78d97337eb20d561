"""Trainer, Predictor and streams against each sequence alone, on random mixtures of all the rules."""

import numpy as np
import pytest

from tests.analysis.parts import SEQUENCES, STREAMING, SUMMARIES, check_export, check_trainer, model_of
from tests.registry import ragged

pytestmark = pytest.mark.filterwarnings("error:Only sequences of equal length")


def drawn(names, seed, size):
    """Models that between them have every piece."""
    order = np.random.default_rng(seed).permutation(list(names)).tolist()
    return [order[start : start + size] for start in range(0, len(order), size)]


def records_for(names):
    return ragged(np.random.default_rng(len("".join(names))).permutation([55, 56, 57, 58, 71, 90]), 3)


SEED = 0
ENDS = [[name] for name in SUMMARIES] + [[]] * 9
WHOLE = [names + end for names, end in zip(drawn(SEQUENCES, SEED, 3), ENDS, strict=False)]
STREAMS = [
    names + end for names, end in zip(drawn(STREAMING, SEED, 3), [["last state"], *ENDS[::-1]], strict=False)
]


@pytest.mark.parametrize("names", WHOLE, ids=" + ".join)
def test_whole_sequences(names, tmp_path):
    model, records = model_of(*names), records_for(names)
    check_export(model, records, tmp_path / "model.onnx")
    check_trainer(model, records)


@pytest.mark.parametrize("names", STREAMS, ids=" + ".join)
def test_streams(names, tmp_path):
    check_export(model_of(*names), records_for(names), tmp_path / "model.onnx", streaming=True)
