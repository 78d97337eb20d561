"""Both beam searches against trying everything, on tiny vocabularies."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import serving
from serving.runtime.decoding import beams, ctc


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def labellings(probabilities, blank):
    totals = Counter()
    for path in itertools.product(range(probabilities.shape[1]), repeat=len(probabilities)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[labels] += probabilities[np.arange(len(path)), path].prod()
    return totals


def prefix_search(probabilities, width, blank):
    """The textbook's form."""
    kept = {(): (1.0, 0.0)}
    for now in probabilities:
        ends = [Counter(), Counter()]
        for (prefix, (in_blank, in_label)), label in itertools.product(kept.items(), range(len(now))):
            if label == blank:
                ends[0][prefix] += (in_blank + in_label) * now[label]
            elif prefix[-1:] == (label,):
                ends[1][prefix] += in_label * now[label]
                ends[1][(*prefix, label)] += in_blank * now[label]
            else:
                ends[1][(*prefix, label)] += (in_blank + in_label) * now[label]
        kept = {
            prefix: (ends[0][prefix], ends[1][prefix]) for prefix, _ in (ends[0] + ends[1]).most_common(width)
        }
    return next(iter(kept))


@given(st.integers(0, 999), st.integers(0, 2), st.booleans())
def test_a_wide_ctc_search_finds_the_likeliest_labelling(seed, blank, as_logits):
    random = np.random.default_rng(seed)
    logits = [random.normal(size=(steps, 3)) for steps in random.integers(0, 6, 3)]
    found = ctc.search(logits if as_logits else list(map(softmax, logits)), 70, blank)
    assert [tuple(own) for own in found] == [
        labellings(softmax(own), blank).most_common(1)[0][0] for own in logits
    ]


@given(st.integers(0, 999), st.integers(2, 9))
def test_a_narrow_ctc_search_is_the_textbook_s(seed, width):
    random = np.random.default_rng(seed)
    scores = [softmax(2 * random.normal(size=(steps, 4))) for steps in random.integers(1, 30, 3)]
    assert [tuple(own) for own in ctc.search(scores, width, 0)] == [
        prefix_search(own, width, 0) for own in scores
    ]


@given(st.integers(0, 999), st.sampled_from([None, 0, 2]), st.sampled_from([0, 0.6, 1.5]))
def test_a_wide_beam_finds_the_best_continuation(seed, stop, penalty):
    def scores(prefix):
        return np.random.default_rng([seed, len(prefix), *prefix]).normal(size=3) * 2

    def worth(prompt, tokens):
        return (
            sum(np.log(softmax(scores((prompt, *tokens[:i])))[t]) for i, t in enumerate(tokens))
            / len(tokens) ** penalty
        )

    rows = [(0,), (1,)]
    search = beams.search(np.array(list(map(scores, rows))), 27, 4, stop, penalty)
    with pytest.raises(StopIteration) as ended:
        move = next(search)
        while True:
            rows = [(*rows[source], token) for token, source in zip(*move, strict=True)]
            move = search.send(np.array(list(map(scores, rows))))
    found = ended.value.value
    every = (tokens for n in range(1, 5) for tokens in itertools.product(range(3), repeat=n))
    whole = [
        tokens for tokens in every if stop not in tokens[:-1] and (len(tokens) == 4 or tokens[-1] == stop)
    ]
    for prompt, own in enumerate(found):
        assert own.tolist() == [
            t for t in max(whole, key=lambda tokens, p=prompt: worth(p, tokens)) if t != stop
        ]


def test_a_search_does_not_depend_on_the_other_prompts(language):
    predictor, prompts = (
        serving.Predictor(language.path),
        [[*range(1 + i % 3), i % 5] for i in range(40)],
    )
    options = {"beam_size": 3, "stop_token": 0, "length_penalty": 1}
    for prompt, found in zip(prompts, predictor.generate(prompts, 9, **options), strict=True):
        assert found.tolist() == predictor.generate([prompt], 9, **options)[0].tolist()
    assert predictor.generate([], 3, beam_size=2) == predictor.decode_ctc([], 2) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.generate([[1]], 3, beam_size=0), "beam_size"),
        (lambda p: p.generate([[1]], 3, beam_size=2, top_k=2), "does not sample"),
        (lambda p: p.generate([[1]], 3, beam_size=2, length_penalty=-1), "length_penalty"),
        (lambda p: p.decode_ctc([[1]], blank=999), "blank must be a class"),
    ],
)
def test_bad_arguments(language, call, message):
    with pytest.raises(serving.ServingError, match=message):
        call(serving.Predictor(language.path))


def test_ctc_needs_steps(classifier):
    with pytest.raises(serving.ModelError, match="return_sequences"):
        serving.Predictor(classifier.path).decode_ctc([])
