"""From Keras through the exporter to each way of serving. The only tests here that need TensorFlow."""

import numpy as np
import pytest

from serving import Predictor
from tests.serving.client import infer, serve
from tests.serving.models import WIDTH, Export, assert_close, sequences
from tests.serving.tables import expected, run, write_parquet

keras = pytest.importorskip("keras")
kg = pytest.importorskip("keras_gated")


@pytest.fixture
def export(tmp_path):
    keras.utils.set_random_seed(0)

    def write(model, name="model", **options):
        def alone(*arrays):
            inputs = [np.asarray(array)[None] for array in arrays]
            return keras.tree.map_structure(
                lambda y: y.numpy()[0], model(inputs if inputs[1:] else inputs[0])
            )

        model.set_weights([w + np.random.default_rng(0).normal(0, 0.3, w.shape) for w in model.get_weights()])
        kg.export_onnx(model, tmp_path / f"{name}.onnx", **options)
        return Export(tmp_path / f"{name}.onnx", alone)

    return write


def test_a_bidirectional_tagger_in_memory_from_a_file_and_over_http(export, tmp_path):
    layers = [kg.Bidirectional(kg.GRU(6, return_sequences=True)), keras.layers.Dense(2)]
    tagger, records = export(keras.Sequential([keras.Input((None, WIDTH)), *layers])), sequences([7, 1, 12])
    predictor, wanted = Predictor(tagger.path), expected(tagger, "abc", records)
    assert_close(predictor.predict(records), list(wanted.values()))
    assert_close(run(tagger, write_parquet(tmp_path / "in.parquet", list("abc"), records)), wanted)
    (source,), (result,) = predictor.signature.inputs, predictor.signature.outputs
    with serve(tagger.path) as server:
        answer = infer(server.address, "model", {source.name: records[0][None]})
    assert_close(answer.as_numpy(result.name)[0], wanted["a"])


def test_streams_and_forecasts_of_a_stack(export):
    layers = [kg.LSTM(6, return_sequences=True), kg.GRU(4), keras.layers.Dense(WIDTH)]
    model = export(keras.Sequential([keras.Input((None, WIDTH)), *layers]), streaming=True)
    predictor, records = Predictor(model.path), sequences([7, 3])
    streams = [predictor.stream() for _ in records]
    predictor.push(streams, [records[0][:1], records[1][:2]])
    results = predictor.push(streams, [records[0][1:], records[1][2:]])
    assert_close(results, [model.reference(x) for x in records])
    for series, future in zip(records, predictor.forecast(records, 3), strict=True):
        assert_close(list(future), [model.reference([*series, *future[:step]]) for step in range(3)])


def test_a_decoder_that_takes_an_encoders_state_as_inputs(export):
    source, tokens, state = (
        keras.Input((None, WIDTH)),
        keras.Input((None,)),
        [keras.Input((6,)) for _ in "hc"],
    )
    encoder = export(keras.Model(source, list(kg.LSTM(6, return_state=True)(source)[1:])), "encoder")
    steps = kg.LSTM(6, return_sequences=True)(keras.layers.Embedding(9, 4)(tokens), initial_state=state)
    decoder = export(keras.Model([tokens, *state], keras.layers.Dense(9)(steps)), "decoder", streaming=True)
    sources = sequences([5, 2])
    prompts = [([1], h, c) for h, c in Predictor(encoder.path).predict(sources)]
    for x, text in zip(sources, Predictor(decoder.path).generate(prompts, 8), strict=True):
        scores = decoder.reference(np.float32([1, *text[:-1]]), *encoder.reference(x))
        np.testing.assert_array_equal(text, scores.argmax(1))
