"""Turns the scores of classes into their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from serving.errors import ModelError, RecordError
from serving.signature import NEW_TIME_AXIS, TEXT, Signature, Tensor, Text

LABEL_SEPARATOR = "|"


def choose_output(signature: Signature, name: str | None) -> Tensor:
    """The output of this name, or else the only one, among those whose classes have names."""
    named = [tensor for tensor in signature.outputs if tensor.classes]
    fitting = [tensor for tensor in named if name in (None, tensor.name)]
    if not named:
        raise ModelError("The export does not name its classes. Export the model with `classes=`.")
    if len(fitting) != 1:
        raise ModelError(f"Say with `output=` which of {[tensor.name for tensor in named]} is meant.")
    return fitting[0]


def label_tensor(output: Tensor, name: str) -> Tensor:
    """The description of what `labels` returns."""
    if output.is_multilabel and len(output.shape) == 1:
        return Tensor(name, TEXT, (None,), NEW_TIME_AXIS)
    return Tensor(
        name, TEXT, output.shape[:-1], output.time_axis, resizes=output.resizes, targets=output.targets
    )


def labels(output: Tensor, scores: np.ndarray) -> np.ndarray:
    """`names` as an array of strings. The labels of one step among several are joined, to keep it regular."""
    if output.is_multilabel and scores.ndim > 1:
        lines = names(output, scores.reshape(-1, scores.shape[-1]))
        return np.array(list(map(LABEL_SEPARATOR.join, lines)), object).reshape(scores.shape[:-1])
    return np.array(names(output, scores), object)


def names(output: Tensor, scores: np.ndarray) -> Any:
    """The label or labels along the last axis, in nested lists. Raises RecordError if a score is NaN."""
    if np.isnan(scores).any():
        raise RecordError("the model's scores are NaN, so there is no likeliest class.")
    if output.is_multilabel and scores.ndim > 1:
        return [names(output, line) for line in scores]
    if output.is_multilabel:
        return [output.classes[index] for index in np.flatnonzero(scores > output.threshold)]
    best = (scores[..., 0] > output.threshold).astype(int) if scores.shape[-1] == 1 else scores.argmax(-1)
    return np.array([output.classes[index] for index in best.flat], object).reshape(best.shape).tolist()


def ranked(output: Tensor, scores: np.ndarray, count: int) -> np.ndarray:
    """The best `count` classes along the last axis, each as `score:index:name`, as Triton writes them."""
    if scores.shape[-1] == 1 and len(output.classes) == 2:  # one score for two classes
        scores = np.concatenate([2 * output.threshold - scores, scores], -1)
    best = np.argsort(-scores.astype(np.result_type(scores, np.float32)), -1, kind="stable")[..., :count]
    pairs = zip(np.take_along_axis(scores, best, -1).ravel().tolist(), best.ravel().tolist(), strict=True)
    texts = [
        f"{score:f}:{i}:{output.classes[i]}" if output.classes else f"{score:f}:{i}" for score, i in pairs
    ]
    return np.array(texts, object).reshape(best.shape)


@dataclass(frozen=True)
class Spelling:
    """How a sequence of tokens reads as text. Without `names`, it does not."""

    names: Sequence[str | None]
    separator: str

    @classmethod
    def of(cls, output: Tensor, text: Text | None = None, blank: int | None = None) -> Spelling:
        """By an output's class names, or else by the vocabulary of an input that takes the same tokens."""
        if text and not output.classes and len(text.words) >= (output.shape[-1] or 0):
            return cls(text.words, "" if text.split == "characters" else text.separator or " ")
        names = (name for index, name in enumerate(output.classes) if index != blank)
        are_words = any(len(name) > 1 and not name.startswith(("[", "<")) for name in names)
        return cls(output.classes, " " if are_words and " " not in output.classes else "")

    def name(self, token: int) -> str:
        name = self.names[token]
        return ("[UNK]" if token else "") if name is None else name

    def tensors(self, tokens: Tensor) -> Sequence[Tensor]:
        """The description of what `outputs` returns."""
        return [tokens, Tensor("text", TEXT, ())] if self.names else [tokens]

    def outputs(self, tokens: np.ndarray, *, is_continued: bool = False) -> Sequence[np.ndarray]:
        """With `is_continued`, the text follows that of earlier tokens."""
        if not self.names:
            return [tokens]
        names = list(map(self.name, tokens.tolist()))
        return [tokens, np.array(self.separator.join(["", *names] if is_continued else names), object)]
