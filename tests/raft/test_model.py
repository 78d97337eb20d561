import keras
import numpy as np
import pytest

import keras_gated as kg
from keras_gated.raft import RAFT, moving_textures

FRAMES, TRUTH = moving_textures(2, (64, 75))


def test_the_sizes_have_the_published_parameters_and_our_cells(small, large):
    counts = [sum(np.prod(w.shape) for w in model.trainable_weights) for model in (small, large)]
    assert counts == [990_162, 5_257_536]
    assert type(small.update_block.gru) is kg.ConvGRUCell
    assert type(large.update_block.gru) is kg.SepConvGRUCell


def test_every_iteration_lists_the_results_of_shorter_runs(small):
    flows = small(FRAMES, iterations=2, every_iteration=True)
    assert flows.shape == (2, 2, 64, 75, 2)
    np.testing.assert_allclose(flows[:, 0], small(FRAMES, iterations=1), atol=1e-5)
    np.testing.assert_allclose(flows[:, 1], small(FRAMES, iterations=2), atol=1e-5)


def test_sides_are_padded_with_the_edge_and_the_odd_pixel_last(large):
    padded = [np.pad(frame, [(0, 0), (0, 0), (2, 3), (0, 0)], "edge") for frame in FRAMES]
    np.testing.assert_allclose(large(FRAMES), large(padded)[:, :, 2:-3], atol=1e-5)


def test_a_good_initial_flow_helps(data, small):
    frames, truth = moving_textures(1, (96, 128), speed=30, discs=0, seed=3)
    warm, cold = (small(frames, iterations=1, initial_flow=start) for start in (truth[:, ::8, ::8] / 8, None))
    assert np.abs(warm - truth).mean() < np.abs(cold - truth).mean() / 2


def test_without_correlation_the_second_frame_has_no_effect(small):
    def change(without):
        flows = [small((FRAMES[0], second), iterations=1, without=without) for second in FRAMES]
        return np.abs(flows[0] - flows[1]).max()

    assert change("correlation") == 0
    assert change(["flow", "context"]) > 1e-3


def test_a_model_is_saved_and_loaded(large, tmp_path):
    large.save(tmp_path / "raft.keras")
    loaded = keras.saving.load_model(tmp_path / "raft.keras")
    assert (loaded.size, loaded.iterations, loaded.freeze_batch_norm) == ("large", 2, True)
    np.testing.assert_array_equal(loaded(FRAMES), large(FRAMES))


def test_it_is_a_layer_of_a_functional_model(small):
    inputs = [keras.Input((None, None, 3)) for _ in range(2)]
    outer = keras.Model(inputs, small(inputs, iterations=1))
    assert outer.output_shape == (None, None, None, 2)
    np.testing.assert_array_equal(outer(list(FRAMES)), small(FRAMES, iterations=1))


def test_mixed_precision_keeps_the_flow_in_float32(small, checkpoint):
    flow = RAFT.from_checkpoint(checkpoint["small"], dtype="mixed_float16")(FRAMES, iterations=1)
    assert flow.dtype == "float32"
    assert 0 < np.abs(flow - small(FRAMES, iterations=1)).mean() < 0.1


@pytest.mark.parametrize("frozen", [True, False])
def test_batch_statistics_move_in_training_unless_frozen(frozen):
    model = RAFT("large", iterations=1, freeze_batch_norm=frozen)
    model(FRAMES, training=True)
    assert np.any(model.context_encoder.stem.batch_norm.moving_mean.numpy()) != frozen


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (FRAMES[0], {}, "takes a pair"),
        ([f[0] for f in FRAMES], {}, "takes a pair"),
        ([f[..., :1] for f in FRAMES], {}, "each RGB"),
        ((FRAMES[0], FRAMES[1][:, :, :74]), {}, "differ in size: 75 x 64 and 74 x 64"),
        ((FRAMES[0], FRAMES[1][:1]), {}, "hold 2 and 1 frames"),
        ([f[:, :63] for f in FRAMES], {}, "too small"),
        (FRAMES, {"iterations": 0}, "`iterations` must be"),
        (FRAMES, {"initial_flow": TRUTH}, r"1/8 resolution.*\(None, 8, 10, 2\)"),
        (FRAMES, {"without": "colour"}, "`without` must be one of"),
    ],
)
def test_bad_input_is_explained(small, frames, options, message):
    with pytest.raises(ValueError, match=message):
        small(frames, **options)
