"""The machine code against the plain loop: random cells, options, masks, sizes, vector widths and threads."""

import functools
import itertools
import platform
from copy import replace

import numpy as np
import pytest
import tensorflow as tf

import keras_gated as kg
from gated_kernel.codegen import call, control, convolution, ir, layout, matmul, plan, tiles
from gated_kernel.runtime import program
from keras_gated.loop import plain
from keras_gated.loop.tensorflow import recording, tracing
from keras_gated.loop.tensorflow.operands import arranged, options_of
from keras_gated.loop.tensorflow.portable import Passes
from tests.generated.user_cells import RandomCell
from tests.kernel.guarded import execute, target
from tests.registry import EVERY_OPTION, MinimalGatedUnit, randomized

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the kernel is tested on Linux")

# Either side of each edge: of a vector of 4, 8 or 16, of a tile of 6 rows, and of a panel of 8, 16 or 64.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130]
ROWS = [0, 1, 2, 3, 5, 6, 7, 11, 12, 13, 25, 50]
DENSE = [
    lambda n: kg.SimpleRNNCell(n, "relu"),
    kg.LSTMCell,
    kg.GRUCell,
    lambda n: kg.GRUCell(n, reset_after=False, dropout=0.2, recurrent_dropout=0.2),
    lambda n: kg.LSTMCell(n + 2, peepholes=True, projection=n // 2 + 1, **EVERY_OPTION),
    lambda n: kg.GRUCell(n + 2, use_bias=False, **EVERY_OPTION),
    MinimalGatedUnit,
]


@pytest.fixture(autouse=True, scope="module")
def small_thresholds():
    """Have tiny problems take the routes of large ones: threads, shared tasks and Winograd's method."""
    changes = [
        (plan, "THREAD_WORK"),
        (matmul, "TASK_WORK"),
        (convolution, "MIN_TILES"),
        (convolution, "MIN_CHANNELS"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for module, name in changes:
            patch.setattr(module, name, 1)
        yield


class Bare:
    """The passes of a run, like `Passes`, on guarded arrays."""

    def __init__(self, run, lanes, threads, at_start):
        self._run, self._settings = run, (threads, at_start)
        self._step = step = tracing.translate(run.recurrence, recording.record(run.recurrence, run.state))
        self.forward, self.backward = (
            functools.partial(self._execute, program.build(step, options_of(run), kind, target(lanes)))
            for kind in ("forward", "backward")
        )

    def _execute(self, code, flag, mask, *arguments):
        count = len(self._run.operands())
        inputs, parameters = arranged(self._run, arguments[:count])
        weights = [program.numbers_of(self._step), *parameters]
        return execute(code, [mask, *inputs, *arguments[count:]], weights, flag, *self._settings)


def compare(cell, x, random, lanes, threads, spoil=None, tolerance=1e-4):
    """Run both passes bare and on the plain loop, with random options, and return the bare results."""
    rows, steps = x.shape[:2]
    layer = kg.RNN(cell)
    layer.build((None, None, *x.shape[2:]))
    randomized(layer)
    reverse, sequences, zero_masked, from_zero, masked, to_inputs, at_start = (
        random.random(7) < [0.4, 0.8, 0.3, 0.4, 0.6, 0.7, 0.3]
    ).tolist()
    shapes = cell.state_shapes([rows, *x.shape[2:]])
    state = [tf.constant(random.normal(size=s) * (not from_zero), tf.float32) for s in shapes]
    mask = random.random((rows, steps)) < random.random((rows, 1)) * 1.3
    if masked and not spoil:
        x[~mask] = random.choice([np.nan, 1])
    if spoil:
        x.flat[random.integers(x.size)] = spoil
    run = layer.bind(
        tf.constant(x, tf.float32), state, tf.constant(mask) if masked else None, True, from_zero
    )
    run = replace(run, reverse=reverse, sequences=sequences, zero_masked=zero_masked)
    recorded = recording.record(run.recurrence, run.state).applied_to(run.recurrence)
    operands = [tf.convert_to_tensor(operand) for operand in run.operands()]
    ours, reference = (
        Bare(run, lanes, threads, at_start),
        Passes(replace(run, recurrence=recorded), plain.loop),
    )

    def check(found, wanted):
        for got, want in zip(found, map(np.asarray, wanted), strict=True):
            scale = np.abs(want[np.isfinite(want)]).max(initial=0.1)
            np.testing.assert_allclose(
                got, want, rtol=0, atol=tolerance * scale, equal_nan=bool(spoil), strict=True
            )

    *results, kept = ours.forward(True, mask, *operands)
    if rows:  # TensorFlow's convolution of no rows has the wrong shape
        check(results, reference.forward(False, mask, *operands)[:-1])
    assert [y.shape for y in results[1:]] == [s.shape for s in state]
    for again, first in zip(ours.forward(False, mask, *operands), results, strict=False):
        np.testing.assert_array_equal(again, first)
    d_results = [tf.constant(random.normal(size=y.shape), tf.float32) for y in results]
    gradients = ours.backward(to_inputs, mask, *operands, *d_results, kept)
    for again, first in zip(
        ours.backward(to_inputs, mask, *operands, *d_results, kept), gradients, strict=True
    ):
        np.testing.assert_array_equal(again, first)
    fed = sum(feed is not None for feed in run.recurrence.input_maps)
    wanted = [
        i
        for i in range(len(gradients))
        if (to_inputs or i >= fed) and not (from_zero and fed <= i < fed + len(state))
    ]
    zeros = [np.zeros_like(operands[index]) for index in run.learned()]
    expected = reference.backward(None, mask, *operands, *d_results, None) if rows else zeros
    if not spoil:
        check([gradients[i] for i in wanted], [expected[i] for i in wanted])
    return results, gradients, expected


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("kind", range(len(DENSE)))
def test_dense_cells(kind, lanes, monkeypatch):
    for seed in range(6):
        random = np.random.default_rng([seed, kind, lanes])
        monkeypatch.setattr(call, "CACHED_FLOATS", random.choice([0, 2**20]))  # by columns, or by rows
        units, channels = random.choice(WIDTHS, 2).tolist()
        x = random.normal(size=(random.choice(ROWS), random.choice([0, 1, 2, 3, 9]), channels))
        compare(
            DENSE[kind](units),
            x,
            random,
            lanes,
            [1, 3, 8][seed % 3],
            tolerance=3e-4 if kind in (4, 5) else 5e-5,
        )


@pytest.mark.parametrize("lanes", [4, 8])
def test_a_vector_from_any_column_stays_in_its_row(lanes):
    """Without masked stores a sweep rewrites whole vectors, which would undo another thread's work."""
    with control.function(ir.Module(target(lanes)), "unused", []):
        for width, kind in itertools.product(WIDTHS, ("whole", "tight")):
            assert layout.Columns(**{kind: [("gates", 4 * width)]}).width >= 4 * width - 1 + lanes


def test_products_that_are_deeper_than_a_panel():
    random = np.random.default_rng(0)
    for lanes, threads in ((8, 3), (16, 1), (16, 8)):
        compare(kg.LSTMCell(530), random.normal(size=(70, 5, 1100)), random, lanes, threads)


CONVOLUTIONAL = [
    lambda n, **k: kg.ConvLSTMCell(n, (3, 3), padding="same"),
    lambda n, **k: kg.ConvGRUCell(n, (5, 2), **k),
    lambda n, **k: kg.ConvGRUCell(n + 2, (3,), reset_after=True, layer_norm=True, zoneout=0.2, **k),
    lambda n, **k: kg.ConvLSTMCell(n, (2, 1, 3), projection=n // 2 + 1, **k),
    lambda n, **k: kg.SepConvGRUCell(n),
    lambda n, **k: kg.ConvGRUCell(n, (1, 1), dropout=0.2, recurrent_dropout=0.2),
]


@pytest.mark.parametrize(
    ("kind", "lanes"), [(0, 4), (0, 8), (0, 16), (1, 8), (2, 4), (3, 16), (4, 8), (5, 16)]
)
def test_convolutional_cells(kind, lanes):
    for seed in range(5):
        random = np.random.default_rng([seed, kind, lanes])
        spread = [{}, {"strides": 2}, {"dilation_rate": 2}][random.integers(3)]
        filters, channels = random.choice(WIDTHS[:12], 2).tolist()
        cell = CONVOLUTIONAL[kind](filters, padding=random.choice(["same", "valid"]), **spread)
        least = [1 if cell.padding == "same" else 2 * kernel_shape - 1 for kernel_shape in cell.kernel_shape]
        size = [side + random.choice([0, 1, 3, 4, 8, 22][: 6 - 2 * (len(least) == 3)]) for side in least]
        x = random.normal(size=(random.choice([0, 1, 2, 3, 8]), random.choice([0, 1, 2, 4]), *size, channels))
        compare(cell, x, random, lanes, [1, 3, 8][seed % 3], tolerance=2e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("cell", "frame"),
    [(lambda: kg.LSTMCell(5), ()), (lambda: kg.ConvLSTMCell(3, (3, 3), padding="same"), (12, 12))],
)
def test_nan_and_infinity_go_where_they_go_in_keras(cell, frame, value):
    """Infinity saturates the gates. With Winograd's method it would become NaN, and both would spread."""
    for seed in range(4):
        random = np.random.default_rng(seed)
        _, gradients, expected = compare(
            cell(), random.normal(size=(3, 3, *frame, 2)), random, 16, 1, spoil=value
        )
        assert np.isfinite(gradients[3]).all() == np.isfinite(expected[3]).all()


def test_winograd_s_method_is_what_wide_convolutions_run(monkeypatch):
    """With a wrong transform, only that method goes wrong."""
    right = tiles._matrices
    monkeypatch.setattr(
        tiles,
        "_matrices",
        lambda *given, **named: [m * (1.1 if m.size > 1 else 1) for m in right(*given, **named)],
    )
    random = np.random.default_rng(1)
    cell = kg.ConvGRUCell(16, (4, 4), padding="same")  # no other test may compile this window's transforms
    with pytest.raises(AssertionError, match="Not equal"):
        compare(cell, random.normal(size=(2, 3, 12, 12, 16)), random, 16, 1)


@pytest.mark.parametrize("number", range(6))
def test_random_cells(number):
    random = np.random.default_rng(number)
    cell = RandomCell(int(random.choice(WIDTHS[2:13])), number=number)
    compare(
        cell,
        random.normal(size=(7, 3, 5)),
        random,
        [4, 8, 16][number % 3],
        [1, 3, 8, 3][number % 4],
        tolerance=2e-4,
    )
