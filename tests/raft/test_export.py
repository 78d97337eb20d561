from copy import replace

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_gated as kg
from keras_gated.analysis.probes import MismatchError
from keras_gated.export.onnx import convolutions, raft
from keras_gated.export.onnx.convert import OPSET
from keras_gated.export.onnx.file import OnnxFile
from keras_gated.raft import correlation, moving_textures

pytestmark = pytest.mark.slow


def load_session(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


@pytest.fixture(scope="module")
def session(small_export):
    return load_session(onnx.load(small_export.path))


def run(session, frames, **options):
    feed = {name: np.asarray(value) for name, value in options.items()}
    return session.run(["flow"], {"frame1": frames[0], "frame2": frames[1]} | feed)[0]


@pytest.mark.parametrize(("batch", "size", "iterations"), [(2, (120, 120), 5), (1, (64, 131), 1)])
def test_one_file_takes_any_batch_size_and_iteration_count(small, session, batch, size, iterations):
    """pytorch/vision 8116 (batch 2 with 5 updates) and 7338 (120 x 120, or sides not divisible by 8)."""
    frames, _ = moving_textures(batch, size)
    flow = run(session, frames, iterations=iterations)
    assert flow.shape == (batch, *size, 2) and np.isfinite(flow).all()
    np.testing.assert_allclose(flow, small(frames, iterations=iterations), atol=1e-3)


def test_frames_too_large_to_store_their_correlations_give_the_same_flow(small, session, monkeypatch):
    frames, _ = moving_textures(1, (856, 872), speed=40, discs=1)
    assert correlation.MAX_STORED < (107 * 109) ** 2
    monkeypatch.setattr(correlation, "MAX_STORED", 2**30)
    difference = run(session, frames, iterations=2) - small(frames, iterations=2)
    assert np.linalg.norm(difference, axis=-1).mean() < 1e-3


def test_a_plain_session_is_silent(small_export, capfd):
    onnxruntime.InferenceSession(small_export.path)
    assert capfd.readouterr().err == ""


def test_the_graph_itself_refuses_frames_of_different_sizes(session):
    with pytest.raises(Exception, match="mismatched dimensions"):
        run(session, [np.zeros((1, 64, width, 3), "f") for width in (70, 71)])


def test_the_file_is_standard_onnx_near_the_size_of_its_weights(small, small_export):
    proto = onnx.load(small_export.path)
    onnx.checker.check_model(proto, full_check=True)
    assert [entry.domain for entry in proto.opset_import] == [""] and not proto.functions
    assert small_export.path.stat().st_size < 1.1 * 4 * small.count_params()
    assert small_export.max_error < 1e-4 and "RAFT-small" in str(small_export)


def test_large_is_exported(large, tmp_path):
    report = kg.export_onnx(large, tmp_path / "large.onnx")
    assert report.path.stat().st_size < 1.1 * 4 * large.count_params()
    frames, _ = moving_textures(1, (70, 99))
    np.testing.assert_allclose(run(load_session(onnx.load(report.path)), frames), large(frames), atol=1e-3)


def test_a_wrong_conversion_leaves_the_old_file(large, small_export, tmp_path, monkeypatch):
    wrong = OnnxFile(onnx.load(small_export.path), small_export.signature)
    monkeypatch.setattr(raft, "FORMAT", replace(raft.FORMAT, convert=lambda _: wrong))
    (tmp_path / "raft.onnx").write_bytes(old := small_export.path.read_bytes())
    with pytest.raises(MismatchError):
        kg.export_onnx(large, tmp_path / "raft.onnx")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_only_an_earlier_raft_is_replaced(small, small_export, tmp_path):
    (weights := tmp_path / "raft.npz").write_text("weights")
    with pytest.raises(ValueError, match="not an earlier ONNX export of RAFT"):
        kg.export_onnx(small, weights)
    assert weights.read_text() == "weights"
    with pytest.raises(ValueError, match="not an earlier ONNX export of a sequence model"):
        kg.export_onnx(keras.Sequential([keras.Input((None, 2)), kg.GRU(2)]), small_export.path)


def test_saved_model(small, session, tmp_path):
    loaded = tf.saved_model.load(kg.export_saved_model(small, tmp_path / "saved").path)
    frames, _ = moving_textures(3, (65, 70))
    np.testing.assert_allclose(loaded(frames), run(session, frames), atol=1e-3)
    feed = {"iterations": np.int64(1), "initial_flow": np.ones((3, 9, 9, 2), "f")}
    served = loaded.signatures["warm_start"](frame1=frames[0], frame2=frames[1], **feed)
    np.testing.assert_allclose(served["flow"], run(session, frames, **feed), atol=1e-3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="64 pixels a side"):
        loaded(tuple(frame[:, :40] for frame in frames))


def test_a_folder_of_other_files_is_not_replaced(small, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="Choose a new folder"):
        kg.export_saved_model(small, tmp_path)


@settings(max_examples=20)
@given(
    st.sampled_from([(1, 1), (3, 3), (1, 5), (5, 1)]),
    st.sampled_from([2, 90]),
    st.tuples(st.integers(1, 2), st.integers(1, 13), st.integers(1, 13)),
)
def test_a_rewritten_convolution_equals_the_plain_one(window, filters, shape):
    random = np.random.default_rng(0)
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {OPSET}, "{convolutions.DOMAIN}" : 1]>
        plain (float[?, 96, ?, ?] x) => (float[?, ?, ?, ?] y)
        {{ y = Conv <auto_pad = "SAME_UPPER"> (x, w, b) }}
    """)
    for name, size in (("w", (filters, 96, *window)), ("b", filters)):
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(random.normal(0, 0.05, size).astype("f"), name)
        )
    feed = {"x": random.normal(size=(shape[0], 96, *shape[1:])).astype("f")}
    expected = load_session(proto).run(None, feed)
    convolutions.rewrite(proto.graph)
    proto.functions.extend(convolutions.FUNCTIONS)
    assert (proto.graph.node[0].op_type == "Conv") == (window == (1, 1) and filters == 2)
    np.testing.assert_allclose(load_session(proto).run(None, feed), expected, atol=1e-4)
