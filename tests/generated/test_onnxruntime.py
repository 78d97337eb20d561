"""The seeded part of the generated tests of the kernel inside onnxruntime."""

from collections import Counter

import pytest

from gated_kernel.codegen import integer
from tests.generated.damaged_steps import DamagedStepCase
from tests.generated.harness import assert_pass, drawn
from tests.generated.operators import OperatorCase


@pytest.mark.parametrize("threads", [0, 5])
def test_onnx_s_operators(threads):
    assert_pass(*(case.but(threads=threads) for case in drawn(OperatorCase, threads, 16)))


@pytest.mark.parametrize("values", ["normal", "zeros", "large", "unscaled"])
def test_products_in_integers(values):
    wide = OperatorCase(
        operator="GRU", units=97, steps=3, optional=["lengths"], weights="int8 row", values=values
    )
    # A 32-bit sum of such products could overflow after 512 of them.
    sizes = [(33, 1), (32, 13), (520, integer.BLOCK_ROWS + 1), (1100, 7)]
    assert_pass(*(wide.but(features=n, rows=rows, seed=seed) for n, rows in sizes for seed in range(2)))


def test_damaged_steps():
    outcomes = Counter(case.check() for case in drawn(DamagedStepCase, 0, 100))
    assert outcomes["refused"] > outcomes["ran"] > 0


def test_an_input_that_lies_halfway_between_two_integers_is_rounded_one_way():
    sizes = {"units": 128, "features": 300, "rows": 49}
    assert_pass(OperatorCase(seed=408320, operator="LSTM", weights="int8 row", values="unscaled", **sizes))
