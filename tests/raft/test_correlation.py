from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from keras_gated.raft import correlation


def by_definition(first, second, flow, radius):
    batch, height, width, channels = first.shape
    volume = np.einsum("bijc,bklc->bijkl", first, second) / np.sqrt(channels)
    dx, dy = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    samples = np.empty((batch, height, width, 4, len(dx)))
    for level in range(4):
        for b, i, j in np.ndindex(batch, height, width):
            x, y = (flow[b, i, j] + (j, i)) / 2**level
            samples[b, i, j, level] = map_coordinates(
                volume[b, i, j], [y + dy, x + dx], order=1, mode="grid-constant"
            )
        rows, columns = (size // 2 for size in volume.shape[3:])
        even = volume[..., : 2 * rows, : 2 * columns]
        volume = even.reshape(*even.shape[:3], rows, 2, columns, 2).mean((4, 6))
    return samples.reshape(batch, height, width, -1)


def look_up(first, second, flow, radius, on_demand):
    with mock.patch.object(correlation, "MAX_STORED", 0 if on_demand else 2**27):
        pyramid = correlation.build_pyramid(tf.constant(first), tf.constant(second))
        assert bool(tf.size(pyramid.volumes[0]) == 0) == on_demand
        return correlation.look_up(pyramid, tf.constant(flow), radius)


@settings(max_examples=10)
@given(
    st.integers(1, 2),
    st.integers(8, 19),
    st.integers(8, 21),
    st.sampled_from([0, 2, 12, 300]),
    st.integers(1, 4),
)
def test_stored_and_on_demand_lookups_follow_the_definition(batch, height, width, spread, radius):
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, batch, height, width, 5)).astype("f")
    flow = random.normal(spread / 4, spread, (batch, height, width, 2)).astype("f")
    expected = by_definition(first, second, flow, radius)
    for on_demand in (False, True):
        np.testing.assert_allclose(look_up(first, second, flow, radius, on_demand), expected, atol=2e-5)


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_flow_that_is_not_finite_spoils_only_its_own_cell(on_demand):
    features, flow = np.ones((1, 8, 9, 2), "f"), np.zeros((1, 8, 9, 2), "f")
    flow[0, 1, 2], flow[0, 3, 4], flow[0, 5, 6] = np.nan, -np.inf, 1e30
    spoiled = np.isnan(look_up(features, features, flow, 3, on_demand)).any(-1)
    assert np.argwhere(spoiled).tolist() == [[0, 1, 2], [0, 3, 4]]
