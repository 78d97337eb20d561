"""The seeded part of the generated tests of layers. Nothing is patched: sizes alone choose each route."""

import pytest

from gated_kernel.codegen import backward, call, convolution, forward, matmul, shard
from tests.generated.harness import assert_pass, drawn, failure_of, shrunk
from tests.generated.layers import LayerCase
from tests.generated.user_cells import STEPS_FOR_EVERY_OPERATION

TRAINED = LayerCase(family="LSTM", units=32, features=8, rows=32, sequences=True, execution="free")
RAGGED = TRAINED.but(
    family="GRU", units=20, features=5, rows=7, mask="anywhere", state="given", to_input=True
)
WIDE = RAGGED.but(family="SimpleRNN", units=130, features=3, rows=3, mask="end", direction="backward")
FRAMES = TRAINED.but(
    family="ConvLSTM", units=8, rows=2, steps=2, frame=(12, 12), execution="eager", to_input=True
)
FRAMES = FRAMES.but(options={"kernel_size": (3, 3), "padding": "same"})


def around(*thresholds):
    return [value + step for value in thresholds for step in (-1, 0, 1)]


def thresholds():
    """Both sides of each size at which the kernel does something else. Sweeps of lengths have the rest."""
    chunks = forward.FEW_ROWS, backward.FEW_ROWS, forward.MANY_ROWS, backward.MANY_ROWS
    short = RAGGED.but(steps=3, mask=None)
    yield from (short.but(rows=n) for n in around(matmul.TILE_ROWS, *chunks[:2], shard.SUMMED_ROWS))
    cached = int((call.CACHED_FLOATS / 3) ** 0.5)  # the widest GRU whose recurrent weights stay in the cache
    for units in (cached - 5, cached, cached + 1):
        wide = short.but(units=units, execution="eager")
        yield from (wide.but(rows=n) for n in (1, 5, 2 * call.ENOUGH_ROWS - 1, 2 * call.ENOUGH_ROWS))
    yield from (wide.but(rows=n) for n in around(*chunks[2:]))
    depths = matmul.PANEL_FLOATS // 64, matmul.PANEL_FLOATS // 16, matmul.LEFT_FLOATS // 48
    yield from (short.but(features=n, rows=50, execution="eager") for d in depths for n in (d, d + 1))
    yield from (FRAMES.but(features=n) for n in (convolution.MIN_CHANNELS - 1, convolution.MIN_CHANNELS))
    tiles = around(convolution.MIN_TILES, convolution.MIN_BLOCK, convolution.MAX_BLOCK)
    yield from (FRAMES.but(frame=(4, 4), rows=n, steps=1, state="given") for n in tiles)
    yield FRAMES.but(
        frame=(6, 6), units=2, rows=1, steps=300, execution="free"
    )  # work for more shards than rows
    yield FRAMES.but(frame=(48, 48), rows=1, mask="end", seed=1)


@pytest.mark.parametrize("seed", range(8))
def test_random_layers(seed):
    cases = drawn(LayerCase, seed, 1)
    assert_pass(*cases[:2], *cases[-2:])  # the last are served


def test_every_operation_of_a_user_s_step():
    steps = range(STEPS_FOR_EVERY_OPERATION)
    cases = [RAGGED.but(family="user", steps=3, execution="eager", options={"number": n}) for n in steps]
    assert_pass(*cases, *(case.served() for case in cases[::3]))


@pytest.mark.parametrize("case", [TRAINED, RAGGED, WIDE], ids=repr)
def test_every_length(case):
    cases = [case.but(steps=steps, seed=steps) for steps in range(1, 257)]
    assert_pass(*cases, *(case.served() for case in cases[::5]))


@pytest.mark.slow
@pytest.mark.parametrize("case", [TRAINED, RAGGED, WIDE], ids=repr)
def test_every_length_in_serving(case):
    assert_pass(*(case.but(steps=steps, seed=steps).served() for steps in range(1, 257)))


def test_both_sides_of_every_threshold():
    assert_pass(*thresholds())


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 3, 16])
def test_other_numbers_of_threads(threads):
    cases = [TRAINED.but(rows=50, steps=n, mask="end") for n in range(1, 200, 5)]
    cases += [*thresholds()] if threads == 16 else []
    assert_pass(*(case.but(threads=threads) for case in cases))


@pytest.mark.parametrize("case", [RAGGED.but(steps=6), FRAMES.but(units=32, features=8)], ids=repr)
def test_odd_values(case):
    kinds = ("zeros", "large", "outlier", "nan", "inf")
    cases = [case.but(values=values, seed=seed) for values in kinds for seed in range(3)]
    assert_pass(*cases, *(case.served() for case in cases))


def test_a_stream_of_frames_that_gives_its_last_output_alone():
    assert_pass(FRAMES.but(frame=(3, 1), sequences=False, state="carried", zero_masked=True).served())


def test_a_failing_case_is_made_small():
    class Faulty(LayerCase):
        def check(self):
            assert self.rows < 5 or not self.mask

    case = Faulty(**vars(RAGGED.but(rows=40)))
    assert repr(shrunk(case, failure_of(case))[0]) == "Faulty(rows=5, mask='anywhere')"
