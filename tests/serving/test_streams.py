import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving import ModelError, Predictor, RecordError, ServingError
from tests.serving import models
from tests.serving.models import UNITS, assert_close, sequences

quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)
STORED = Path(__file__).parent / "stored"


@quick
@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_any_chunking_gives_the_whole_result(tagger, forecaster, sizes):
    chunks = sequences(sizes)
    whole = np.concatenate(chunks)
    steps, last = Predictor(tagger.path).stream(), Predictor(forecaster.path).stream()
    assert_close(np.concatenate([steps.push(chunk) for chunk in chunks]), tagger.reference(whole))
    assert_close([last.push(chunk) for chunk in chunks][-1], forecaster.reference(whole))


@quick
@given(rounds=st.lists(st.dictionaries(st.integers(0, 5), st.integers(1, 4)), max_size=6))
def test_streams_advance_together_and_idle_ones_wait(forecaster, rounds):
    predictor = Predictor(forecaster.path)
    streams, seen = [predictor.stream() for _ in range(6)], [[] for _ in range(6)]
    for seed, sizes in enumerate(rounds):
        chunks = sequences(sizes.values(), seed)
        results = predictor.push([streams[i] for i in sizes], chunks)
        for i, chunk, result in zip(sizes, chunks, results, strict=True):
            seen[i].extend(chunk)
            assert_close(result, forecaster.reference(seen[i]))


def test_a_thousand_streams_from_a_block(tagger):
    predictor, block = Predictor(tagger.path), np.array(sequences([2] * 1000))
    streams = [predictor.stream() for _ in block]
    predictor.push(streams, block[:, :1])
    results = predictor.push(streams[::-1], block[::-1, 1:])[::-1]
    assert_close(results[::37], [tagger.reference(x)[1:] for x in block[::37]])


def test_new_and_running_streams_of_different_frame_sizes(video):
    predictor = Predictor(video.path)
    clips = sequences([5, 2], shape=(4, 6)) + sequences([3], shape=(2, 3))
    streams = [predictor.stream() for _ in clips]
    streams[0].push(clips[0][:3])
    results = predictor.push(streams, [clips[0][3:], *clips[1:]])
    assert_close([r[1] for r in results], [video.reference(clip)[1] for clip in clips])
    assert streams[2].state["sum"].shape == (2, 3)


def test_a_sensor_window_costs_one_call_however_long_the_stream(tagger, monkeypatch):
    """What keeps a push far below a 125 Hz sensor's 8 ms. The benchmark `streams` has the time."""
    stream, windows, sizes = Predictor(tagger.path).stream(), sequences([2] * 125), []
    run = onnxruntime.InferenceSession.run

    def counted(session, names, feeds):
        sizes.append(sum(block.size for block in feeds.values()))
        return run(session, names, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    outputs = [stream.push(window) for window in windows]
    assert sizes == [sizes[0]] * 125
    assert_close(np.concatenate(outputs), tagger.reference(np.concatenate(windows)))


def test_a_failed_push_changes_nothing(video):
    predictor, (clip,) = Predictor(video.path), sequences([4], shape=(3, 3))
    first, second = predictor.stream(), predictor.stream()
    predictor.push([first, second], [clip[:2], clip[:2]])
    for bad in (clip * np.nan, clip[:0], np.ones((1, 2, 5))):
        with pytest.raises(RecordError):
            first.push(bad)
        with pytest.raises(RecordError, match="Record 1"):
            predictor.push([first, second], [clip, bad])
    for stream in (first, second):
        assert_close(stream.push(clip[2:])[1], video.reference(clip)[1])


def test_mistakes_in_a_batched_push(tagger):
    predictor, chunks = Predictor(tagger.path), sequences([1, 1])
    stream = predictor.stream()
    for streams, cause in [
        ([stream, stream], "listed twice"),
        ([stream], "2 chunks for 1 streams"),
        ([stream, Predictor(tagger.path).stream()], "another Predictor"),
    ]:
        with pytest.raises(ServingError, match=cause):
            predictor.push(streams, chunks)


def test_a_state_set_by_hand_replaces_a_learned_one(forecaster):
    predictor, (x,), h = Predictor(forecaster.path), sequences([3]), np.linspace(-1, 1, UNITS)
    for state in ({"carried": h}, [h], h):
        assert_close(predictor.stream(state).push(x), forecaster.reference(x, h))
    assert_close(predictor.stream(predictor.stream().state).push(x), forecaster.reference(x))
    for state, cause in [
        ({"other": h}, "states are"),
        ([h[1:]], "shape"),
        ([h, h], "has 1"),
        (h * np.nan, "NaN"),
    ]:
        with pytest.raises(ServingError, match=cause):
            predictor.stream(state)


def test_copy_reset_and_state_share_nothing(tagger):
    stream, (x,) = Predictor(tagger.path).stream(), sequences([6])
    stream.push(x[:2])[:] = 0
    stream.state["h"][:] = 0
    twin = stream.copy()
    stream.reset()
    assert_close(stream.push(x), tagger.reference(x))
    assert_close(twin.push(x[2:]), tagger.reference(x)[2:])


def test_save_and_restore(forecaster, tagger, tmp_path):
    (x,), path = sequences([6]), tmp_path / "state"
    stream, later = Predictor(forecaster.path).stream(), Predictor(forecaster.path).stream()
    stream.push(x[:4])
    stream.save(path)
    later.restore(path)
    assert_close(later.push(x[4:]), forecaster.reference(x))
    with pytest.raises(ServingError, match="another model"):
        Predictor(tagger.path).stream().restore(path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ServingError, match="damaged"):
        later.restore(path)
    np.savez(tmp_path / "newer.npz", header=json.dumps({"format": 2}))
    with pytest.raises(ServingError, match=r"format 2.*Upgrade"):
        later.restore(tmp_path / "newer.npz")


def test_a_stored_state_of_format_1_opens(tmp_path):
    stream, (x,) = Predictor(STORED / "tagger.onnx").stream(), sequences([6])
    stream.restore(STORED / "stream-1.npz")
    assert_close(stream.push(x[4:]), models.tagger(tmp_path / "tagger.onnx").reference(x)[4:])


def test_a_plain_export_cannot_stream(classifier):
    with pytest.raises(ModelError, match="streaming=True"):
        Predictor(classifier.path).stream()
