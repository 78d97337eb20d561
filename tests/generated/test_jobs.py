"""The seeded part of the generated tests of audio, tagging, translation and mixtures of requests."""

import pytest

from tests.generated.audio import AudioCase
from tests.generated.harness import assert_pass, drawn
from tests.generated.requests import TASKS, RequestsCase
from tests.generated.tagging import CrfCase
from tests.generated.translation import TranslationCase

CASES = [
    AudioCase(seed=1, size=16, stride=4, center=True),
    AudioCase(seed=1, kind="cut", size=9, stride=2, shorter=2, window="hamming", center=True, channels=2),
    AudioCase(seed=366, channels=1),
    AudioCase(seed=1, kind="mel", size=16, stride=6, options={"power_to_db": False}),
    AudioCase(seed=1, kind="1D", size=7, stride=3, options={"padding": "same"}),
    AudioCase(kind="2D", stride=5),
    CrfCase(tags=3, steps=6, rows=8, masked=True),
    CrfCase(tags=5, steps=5, rows=3, forbidden=True, scale=40.0, one_hot=True),
    TranslationCase(family="LSTM", both_ways=True, masked=True, attention="heads"),
    TranslationCase(source="floats", stock=True, declared=True, target_first=True),
    TranslationCase(source="floats", attention="heads", start=False),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_from_training_to_serving(case):
    assert_pass(case)


def test_one_request_s_fault_never_fails_another():
    assert_pass(*(RequestsCase(model=name, count=60) for name in TASKS), *drawn(RequestsCase, 0, 8))
