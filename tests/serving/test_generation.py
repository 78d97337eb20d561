import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving import ModelError, Predictor, ServingError
from serving.runtime.decoding.sampling import Sampler, record_seed
from tests.serving import models
from tests.serving.models import UNITS, VOCABULARY, WIDTH, assert_close, sequences

quick = settings(derandomize=True, deadline=None, max_examples=20, database=None)
tokens = st.integers(0, VOCABULARY - 1)
prompts = st.lists(st.lists(tokens, min_size=1, max_size=6), max_size=6)


def greedy(export, prompt, count, stop=None, h=None):
    """Read the whole text again for every token."""
    text = list(prompt)
    while len(text) < len(prompt) + count and (token := export.reference(text, h)[-1].argmax()) != stop:
        text.append(token)
    return text[len(prompt) :]


def lists(results):
    return [result.tolist() for result in results]


@quick
@given(prompts, st.none() | tokens)
def test_greedy_generation(language, prompts, stop):
    results = Predictor(language.path).generate(prompts, 7, stop_token=stop)
    assert lists(results) == [greedy(language, prompt, 7, stop) for prompt in prompts]


@quick
@given(prompts, st.none() | tokens)
def test_a_sample_depends_on_its_own_prompt_and_seed_only(language, prompts, stop):
    predictor, options = Predictor(language.path), {"temperature": 1.5, "top_k": 5, "stop_token": stop}
    together = predictor.generate(prompts, 70, seed=range(len(prompts)), **options)
    alone = [predictor.generate([prompt], 70, seed=seed, **options)[0] for seed, prompt in enumerate(prompts)]
    assert lists(together) == lists(alone)


def test_seeds_repeat_and_equal_prompts_differ(language):
    first, again, other = (lists(Predictor(language.path).generate([[1]] * 2, 40, seed=s)) for s in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (2.5, 3), (1e-60, None)])
def test_samples_follow_the_models_distribution(tmp_path, softmax, temperature, top_k):
    export = models.language(tmp_path / "language.onnx", softmax)
    logits = export.reference([3, 1])[-1]
    weights = np.exp((logits - logits.max()) / temperature) * (logits >= np.sort(logits)[-(top_k or 0)])
    drawn = Predictor(export.path).generate([[3, 1]] * 3000, 1, temperature=temperature, top_k=top_k, seed=0)
    shares = np.bincount(np.concatenate(drawn), minlength=VOCABULARY) / len(drawn)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.03)
    assert not shares[weights == 0].any()


def test_sampling_from_a_large_vocabulary():
    chances, logits = {0: 0.1, 127: 0.2, 128: 0.3, 130: 0.15, 999: 0.25}, np.full((3000, 1000), -np.inf, "f4")
    logits[:, list(chances)] = np.log(list(chances.values()))
    drawn, counts = np.unique(
        Sampler(1, None, [record_seed(0, row) for row in range(3000)])(logits, np.arange(3000)),
        return_counts=True,
    )
    assert drawn.tolist() == list(chances)
    np.testing.assert_allclose(counts / 3000, list(chances.values()), atol=0.03)


def test_a_decoder_starts_from_an_encoders_state(language, tagger):
    sources, encoder, decoder = sequences([5, 2, 9]), Predictor(tagger.path), Predictor(language.path)
    wanted = [greedy(language, [0], 6, h=tagger.reference(x)[-1]) for x in sources]
    assert lists(decoder.generate([[0]] * 3, 6, states=[y[-1] for y in encoder.predict(sources)])) == wanted
    streams = [encoder.stream() for _ in sources]
    encoder.push(streams, sources)
    assert lists(decoder.generate([[0]] * 3, 6, states=streams)) == wanted


def test_one_hot_input(forecaster):
    text = [2, 0]
    for _ in range(6):
        text.append(forecaster.reference(np.eye(WIDTH)[text]).argmax())
    assert lists(Predictor(forecaster.path).generate([np.eye(WIDTH)[text[:2]]], 6)) == [text[2:]]


def test_a_forecast_runs_on_its_own_outputs(forecaster):
    histories = sequences([4, 1, 9])
    for series, result in zip(histories, Predictor(forecaster.path).forecast(histories, 5), strict=True):
        for _ in range(5):
            series = [*series, forecaster.reference(series)]
        assert_close(result, np.array(series[-5:]))


def test_a_forecast_of_frames_of_different_sizes(video):
    clips = sequences([2], shape=(3, 4)) + sequences([3], shape=(2, 2))
    wanted = [np.array([clip.sum(0) * 2**step for step in range(3)]) for clip in clips]
    assert_close(Predictor(video.path).forecast(clips, 3), wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"stop_token": VOCABULARY}, "stop_token"),
        ({"seed": [1, 2]}, "seed"),
        ({"output": "z"}, "output="),
        ({"states": [np.zeros(UNITS)] * 2}, "2 states for 1 prompts"),
        ({"prompts": [[1], []]}, "Record 1: .*empty"),
        ({"prompts": [[VOCABULARY]]}, "Record 0: .*Tokens"),
    ],
)
def test_bad_options(language, options, cause):
    with pytest.raises(ServingError, match=cause):
        Predictor(language.path).generate(**{"prompts": [[1]], "max_tokens": 3, **options})


def test_models_that_cannot_be_fed_their_outputs(classifier, tagger):
    for export, method, cause in [
        (classifier, "generate", "a score for each token"),
        (tagger, "generate", "a score for each token"),
        (tagger, "forecast", "must be its next input"),
    ]:
        with pytest.raises(ModelError, match=cause):
            getattr(Predictor(export.path), method)(sequences([2]), 3)
