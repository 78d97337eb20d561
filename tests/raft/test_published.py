"""The authors' outputs and errors, and torchvision's arithmetic."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.flow.peer import torchvision
from keras_gated.raft import RAFT, SequenceLoss, checkpoints, moving_textures
from serving.flow.formats import read_flow
from serving.flow.images import read_image
from serving.flow.scores import Scores

pytestmark = pytest.mark.slow

MIDDLEBURY = "frame10.png", "frame11.png", "flow10.flo"
SINTEL = "frame_0001.png", "frame_0002.png", "frame_0001.flo"


def distance(a, b):
    return np.linalg.norm(a - b, axis=-1).mean()


@pytest.mark.parametrize("scene", ["RubberWhale", "Venus"])
def test_keras_and_onnxruntime_give_the_authors_flow(data, small, estimator, scene):
    frames = [read_image(data / "flow" / scene / name) for name in MIDDLEBURY[:2]]
    reference = np.load(data / "raft/reference-flow.npz")[scene]
    assert distance(small([frame[None] for frame in frames])[0], reference) < 1e-4
    assert distance(estimator.estimate(*frames), reference) < 1e-4


@pytest.mark.parametrize(
    ("scene", "names", "error"),
    [
        ("RubberWhale", MIDDLEBURY, 0.3199),
        ("Venus", MIDDLEBURY, 0.3808),
        ("Grove2", MIDDLEBURY, 0.3551),
        ("Urban2", MIDDLEBURY, 0.5303),
        ("sintel_pair", SINTEL, 0.2422),
    ],
)
def test_end_point_errors_are_those_of_the_authors_code(data, estimator, scene, names, error):
    first, second, truth = (data / "flow" / scene / name for name in names)
    scores = Scores()
    scores.add(estimator.estimate(first, second), read_flow(truth))
    assert scores.end_point_error == pytest.approx(error, abs=1e-4)


def test_large_matches_torchvision_in_inference_and_in_training(peer_python, checkpoint, tmp_path):
    frames, truth = moving_textures(1, (128, 144))
    np.savez(tmp_path / "pair.npz", frame1=frames[0], frame2=frames[1], truth=truth)
    with torchvision() as call:
        call("make", "large", checkpoint["large"])  # refuses any name or shape that is not its own
        call("read", tmp_path / "pair.npz")
        call("predict", 3, tmp_path / "flow.npy")
        call("differentiate", 2, tmp_path / "training.npz")
    model, theirs = (
        RAFT.from_checkpoint(checkpoint["large"], freeze_batch_norm=False),
        np.load(tmp_path / "training.npz"),
    )
    expected = np.load(tmp_path / "flow.npy")
    assert np.abs(expected).mean() > 1
    np.testing.assert_allclose(model(frames, iterations=3), expected, atol=1e-3)

    with tf.GradientTape() as tape:
        flows = model(frames, iterations=2, training=True)
        loss = SequenceLoss()(truth, flows)
    np.testing.assert_allclose(flows, theirs["flows"], atol=1e-3)
    assert float(loss) == pytest.approx(theirs["loss"], rel=1e-5)
    assignments = [
        assignment for assignment in checkpoints.assignments(model) if assignment.variables[0].trainable
    ]
    for assignment, gradients in zip(
        assignments, tape.gradient(loss, [assignment.variables for assignment in assignments]), strict=True
    ):
        wanted = assignment.convert(*(theirs[vision] for _, vision in assignment.names))
        for got, want in zip(keras.tree.flatten(gradients), wanted, strict=True):
            # A ReLU that rounding tips the other way moves single entries, so compare the whole.
            assert np.linalg.norm(got - want) < 1e-2 * np.linalg.norm(want) + 1e-5, assignment.names


def test_the_authors_pth_file_is_read(data):
    np.testing.assert_equal(*(checkpoints.read(data / f"raft/raft-small.{end}") for end in ("pth", "npz")))
