"""Turns the steps of a model that was trained with CTC (Graves et al. 2006) into labels."""

from collections.abc import Sequence

import numpy as np

from serving.errors import ModelError, ServingError
from serving.runtime.decoding.scores import are_probabilities, log_probabilities, take_best
from serving.runtime.records import describe_shape
from serving.signature import Tensor

# Records are searched together, up to about this many candidates a step.
CANDIDATES = 2**17
_MIX = np.uint64(0x9E3779B97F4A7C15)


def check_blank(output: Tensor, blank: int) -> int:
    """The blank's class, which if negative counts from the last."""
    if len(output.shape) != 2 or (output.shape[1] or 0) < 2:
        raise ModelError(
            f"CTC needs a score for each step and class, but output {output.name!r} is "
            f"{describe_shape(output)}. Set return_sequences=True, or choose another `output`."
        )
    classes = output.shape[1] or 0
    if not isinstance(blank, int | np.integer) or not -classes <= blank < classes:
        raise ServingError(f"blank must be a class from 0 to {classes - 1}, not {blank!r}.")
    return int(blank) % classes


def greedy(scores: np.ndarray, blank: int, before: int | None = None) -> tuple[np.ndarray, int]:
    """The labels of the likeliest path, and its last class. `before` is that of the chunk before."""
    path = np.concatenate([[blank if before is None else before], scores.argmax(1)]).astype(np.int64)
    return path[1:][(path[1:] != path[:-1]) & (path[1:] != blank)], int(path[-1])


def search(scores: Sequence[np.ndarray], beam_size: int, blank: int) -> list[np.ndarray]:
    """The likeliest labelling of each record that a search with so many beams finds."""
    if not scores:
        return []
    order = sorted(range(len(scores)), key=lambda index: -len(scores[index]))
    size, found = (
        max(CANDIDATES // (beam_size * max(scores[0].shape[1], beam_size)), 1),
        dict[int, np.ndarray](),
    )
    for group in (order[start : start + size] for start in range(0, len(order), size)):
        logs = [
            log_probabilities(scores[index], is_probability=are_probabilities(scores[index]))
            for index in group
        ]
        found |= dict(zip(group, _search(logs, beam_size, blank), strict=True))
    return [found[index] for index in range(len(scores))]


def _search(logs: Sequence[np.ndarray], width: int, blank: int) -> list[np.ndarray]:
    """Prefix beam search (Hannun et al. 2014), on records of falling length.

    A prefix has the probabilities of its paths that end in a blank and in its last label. It is known by a
    64-bit digest, so that one which is both kept and made anew from its parent counts once.
    """
    lengths, classes = np.array(list(map(len, logs))), logs[0].shape[1]
    joined, starts, shape = np.concatenate(logs), lengths.cumsum() - lengths, (len(logs), width)
    in_blank, in_label = np.full(shape, -np.inf), np.full(shape, -np.inf)
    last, digest, parent = np.full(shape, blank), np.zeros(shape, np.uint64), np.ones(shape, np.uint64)
    in_blank[:, 0], beams, history = 0, np.arange(width), []
    for step in range(lengths[0]):
        count = np.count_nonzero(lengths > step)
        now, lines = joined[starts[:count] + step], np.arange(count)[:, None]
        in_blank, in_label, last, digest, parent = (
            x[:count] for x in (in_blank, in_label, last, digest, parent)
        )
        total, repeat = np.logaddexp(in_blank, in_label), now[lines, last]
        grown = total[:, :, None] + now[:, None]
        grown[lines, beams, last] = in_blank + repeat  # a label follows itself only after a blank
        in_blank, in_label, is_live = total + now[:, blank, None], in_label + repeat, total > -np.inf
        is_child = (parent[:, :, None] == digest[:, None]) & is_live[:, :, None] & is_live[:, None]
        row, child, source = np.nonzero(is_child)
        again = row, source, last[row, child]
        in_label[row, child], grown[again] = np.logaddexp(in_label[row, child], grown[again]), -np.inf
        grown[:, :, blank] = np.logaddexp(in_blank, in_label)  # this column stands for staying as it is
        places, values = take_best(grown.reshape(count, -1), width)
        source, label = np.divmod(places, classes)
        stays, kept = (label == blank) & (values > -np.inf), (lines, source)
        in_blank, in_label = np.where(stays, in_blank[kept], -np.inf), np.where(stays, in_label[kept], values)
        mixed = (
            (digest[kept] ^ (digest[kept] >> np.uint64(29))) * _MIX + label.astype(np.uint64) + np.uint64(2)
        )
        last, parent = np.where(stays, last[kept], label), np.where(stays, parent[kept], digest[kept])
        digest = np.where(stays, digest[kept], mixed * _MIX)
        history.append((source, label))
    paths, beam = np.full((len(logs), lengths[0]), blank, np.int64), np.zeros(len(logs), int)
    for step, (source, label) in reversed(list(enumerate(history))):
        chosen = np.arange(len(source)), beam[: len(source)].copy()
        paths[: len(source), step], beam[: len(source)] = label[chosen], source[chosen]
    return [path[path != blank] for path in paths]
