import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving import ModelError, Predictor, RecordError, ServingError
from serving.runtime import batching
from serving.runtime.records import Record
from serving.signature import METADATA_KEY, Signature, Tensor
from tests.serving import models
from tests.serving.models import UNITS, WIDTH, assert_close, sequences

quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@quick
@given(lengths=st.lists(st.integers(1, 60), max_size=30), threads=st.integers(1, 3))
def test_each_record_gets_the_answer_it_would_get_alone(classifier, tagger, lengths, threads):
    records = sequences(lengths)
    for export in (classifier, tagger):
        results = Predictor(export.path, threads=threads).predict(records)
        assert_close(results, [export.reference(x) for x in records])


def test_a_row_is_unmoved_by_much_larger_neighbours(classifier):
    small, large = sequences([4, 9])
    assert_close(Predictor(classifier.path).predict([large * 1e30, small])[1], classifier.reference(small))


@pytest.mark.parametrize(
    "form", [np.array, iter, tuple, lambda r: [x.tolist() for x in r], lambda r: {"x": r}]
)
def test_forms_of_input(tagger, form):
    records = sequences([4] * 600)
    results = Predictor(tagger.path).predict(form(records))
    assert len(results) == 600
    assert_close(results[::97], [tagger.reference(x) for x in records[::97]])


def test_several_inputs_and_outputs(conditioned):
    xs, hs = sequences([3, 8, 1]), sequences([UNITS] * 3, shape=())
    expected = [conditioned.reference(x, h) for x, h in zip(xs, hs, strict=True)]
    predictor = Predictor(conditioned.path)
    assert_close(predictor.predict(zip(xs, hs, strict=True)), expected)
    assert_close(predictor.predict([{"h": h, "x": x} for x, h in zip(xs, hs, strict=True)]), expected)
    assert_close(predictor.predict({"x": xs, "h": np.array(hs)}), expected)
    with pytest.raises(RecordError, match=r"Record 0: the model has 2 inputs"):
        predictor.predict(xs)
    with pytest.raises(ServingError, match="different numbers of records"):
        predictor.predict({"x": xs, "h": hs[:2]})


def test_two_time_axes_and_other_types(time_axes):
    records = [
        (np.linspace(0, 1, t) + 1e-12, np.arange(t), np.arange(u) / 4) for t, u in [(2, 9), (7, 1), (4, 4)]
    ]
    predictor = Predictor(time_axes.path)
    for (ab, cc), record in zip(predictor.predict(records), records, strict=True):
        np.testing.assert_array_equal(ab, time_axes.reference(*record)[0])
        np.testing.assert_array_equal(cc, np.float16(2 * record[2]), strict=True)
    for bad, cause in [
        (([1, 2], [1], [1]), "'b' has 1 steps and 'a' has 2"),
        (([1], [1.5], [1]), "holds 1.5 .* int32"),
        (([1], [2**40], [1]), "does not fit"),
        (([1], [1], [1e6]), "float16"),
    ]:
        with pytest.raises(RecordError, match=cause):
            predictor.predict([records[0], bad])


def test_clips_of_mixed_lengths_and_frame_sizes(video):
    clips = sequences([2, 5, 3], shape=(4, 6)) + sequences([4, 1], shape=(3, 2))
    clips = [clips[i] for i in (0, 3, 1, 4, 2)]
    assert_close(Predictor(video.path).predict(clips), [video.reference(clip) for clip in clips])


def test_a_record_that_the_model_cannot_run_is_named(video):
    clips = sequences([2, 5], shape=(4, 6)) + sequences([4, 4], shape=(1, 1))
    with pytest.raises(RecordError, match="Record 2: the model cannot run"):
        Predictor(video.path).predict(clips)


@pytest.mark.parametrize("mode", ["equal", "single"])
def test_no_padding_or_sharing_where_it_would_change_the_answer(tmp_path, mode):
    export = models.mean(tmp_path / "mean.onnx", mode)
    records = sequences([3, 5, 3, 4, 5])
    assert_close(Predictor(export.path).predict(records), [x.mean() for x in records])


def test_tokens(language):
    predictor = Predictor(language.path)
    assert_close(predictor.predict([[0, 6, 2], [3.0]]), [language.reference(x) for x in ([0, 6, 2], [3])])
    for token in (7, -1, 2.5):
        with pytest.raises(RecordError, match=rf"Record 1: .* holds {token} at \[1\].* from 0 to 6"):
            predictor.predict([[1], [2, token]])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (np.zeros((4, WIDTH + 1)), r"shape \(4, 4\), but the model takes \(steps, 3\)"),
        (np.zeros(WIDTH), "An axis is missing"),
        (np.zeros((0, WIDTH)), "is empty"),
        ([], "is empty"),
        ([[1, 2, 3], [1, np.nan, 3]], r"NaN at \[1, 1\]"),
        ([[1, 2, np.inf]], "holds inf"),
        ([[1, 2, 1e300]], "does not fit"),
        ([[1, 2, 3], [1, 2]], "differ in width"),
        ([["1", "2", "3"]], "holds text"),
        ([[1, None, 3]], "missing values"),
        (None, "missing values"),
        (np.ma.array([[1, 2, 3]], mask=[[0, 1, 0]]), "missing values"),
        ([[1j, 2, 3]], "complex"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(classifier, record, cause):
    with pytest.raises(RecordError, match=f"Record 2: .*{cause}") as caught:
        Predictor(classifier.path).predict([*sequences([2, 3]), record])
    assert caught.value.index == 2


@pytest.mark.parametrize("form", [np.array, list])
def test_the_first_bad_row_among_arrays_is_named(classifier, form):
    block = np.array(sequences([4] * 5))
    block[3, 2, 1] = block[4, 0, 0] = np.nan
    with pytest.raises(RecordError, match=r"Record 3: .*NaN at \[2, 1\]"):
        Predictor(classifier.path).predict(form(block))


def test_unusable_model_files(classifier, tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(ModelError, match="No such file"):
        Predictor(path)
    path.write_bytes(classifier.path.read_bytes()[:300])
    with pytest.raises(ModelError, match="damaged"):
        Predictor(path)
    model = onnx.load(classifier.path)
    signature = model.metadata_props[0].value
    for metadata, cause in [
        ({METADATA_KEY: '{"format": 99}'}, "Upgrade"),
        ({METADATA_KEY: signature.replace('"y"', '"z"')}, "graph lacks"),
    ]:
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
        with pytest.raises(ModelError, match=cause):
            Predictor(path)


def test_one_predictor_serves_several_threads(tagger):
    predictor = Predictor(tagger.path)
    jobs = [sequences(range(1, 60, 4), seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for results, records in zip(pool.map(predictor.predict, jobs), jobs, strict=True):
            assert_close(results, [tagger.reference(x) for x in records])


@quick
@given(st.lists(st.tuples(st.integers(1, 3000), st.sampled_from([8, 64])), min_size=1, max_size=200))
def test_batches_cover_every_record_once_and_fit_the_budget(shapes):
    clip = Tensor("x", "float32", (None, None, None), time_axis=0)
    clips = [np.broadcast_to(np.float32(0), (steps, side, side)) for steps, side in shapes]
    records = [Record([x], position=index) for index, x in enumerate(clips)]
    batches = batching.plan(Signature((clip,), (clip,), "padded"), records)
    assert sorted(record.position for batch in batches for record in batch) == list(range(len(clips)))
    for batch in batches:
        assert len({clips[record.position].shape[1:] for record in batch}) == 1
        assert (
            len(batch) == 1
            or len(batch) * max(clips[r.position].size for r in batch) <= batching.MAX_ELEMENTS
        )


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(chosen, expected):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | chosen
    code = "import os, sys, serving; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [expected, "False"]
