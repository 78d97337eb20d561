"""The seeded part of the generated tests of exports and of older files."""

import pytest

from tests.generated.exports import ExportCase
from tests.generated.harness import assert_pass, drawn
from tests.generated.old_files import OldFileCase

MERGES = ["add", "lstm", "multiply", "normalization", "concatenate", "rescaling"]
OLD_FILES = [
    OldFileCase(sources=["masking", "plain"], pieces=MERGES),
    OldFileCase(sources=["characters", "embedding"], pieces=["average", "multi-head"], form="keras"),
    OldFileCase(pieces=["dense", "separable", "lambda"], form="json checkpoint", extra="cut", seed=1),
    OldFileCase(pieces=["bidirectional state"], form="saved model", extra="loss", seed=1),
    OldFileCase(pieces=["einsum"], end="flat"),
]
EXPORTS = [
    ExportCase(pieces=["reverse scan", "spectrum", "lengths mask"], end="dot softmax"),
    ExportCase(pieces=["first 40", "stock gru"], streaming=True),
    ExportCase(front="masked tokens", pieces=["frames"], end="two outputs", declared=True, streaming=True),
    ExportCase(pieces=["sorted"], streaming=True),
    ExportCase(pieces=["rolled", "max"], end="flattened scores", streaming=True),
]


@pytest.mark.parametrize("case", OLD_FILES + drawn(OldFileCase, 0, 1), ids=repr)
def test_keras_2_files(case):
    assert_pass(case)


@pytest.mark.parametrize("case", EXPORTS + drawn(ExportCase, 0, 2), ids=repr)
def test_keras_3_models(case):
    assert_pass(case)
