"""Turns strings into the ids that a graph takes, as Keras's text layers do."""

import functools
import re
from collections.abc import Iterable, Sequence
from copy import replace
from itertools import chain, pairwise, repeat
from types import ModuleType
from typing import Any, cast

import numpy as np

from serving.errors import ModelError, RecordError
from serving.runtime import batching
from serving.runtime.records import Record, check_steps
from serving.signature import Tensor, Text

MAX_WORD = 1024  # the characters of a word where their number is free, as each word is padded to the longest


class TextEncoder:
    """Encodes the text inputs of one model. Records keep the strings that the feed `tokens` stands for."""

    def __init__(self, inputs: Sequence[Tensor], tokens: Tensor | None = None) -> None:
        self._feeds = [
            (position, tensor, feed.text and _Vocabulary(feed, feed.text), feed is tokens)
            for position, tensor in enumerate(inputs)
            for feed in tensor.ids or [tensor]
        ]

    def __call__(self, records: Sequence[Record]) -> None:
        """Give each checked record an array for each of the signature's `feeds`, or else a fault.

        Arrays after the model's inputs, such as a forecast's known future, stay at the end.
        """
        columns = []
        for position, tensor, vocabulary, has_tokens in self._feeds:
            given = [record.arrays[position] for record in records]
            columns.append(vocabulary.encode(tensor.name, given) if vocabulary else given)
            if vocabulary and has_tokens:
                for record, tokens in zip(records, vocabulary.tokens(given), strict=True):
                    record.tokens = tokens
        for record, arrays in zip(records, zip(*columns, strict=True), strict=True):
            record.fault = next((array.cause for array in arrays if isinstance(array, RecordError)), None)
            record.arrays = () if record.fault else (*arrays, *record.arrays[self._feeds[-1][0] + 1 :])


class _Vocabulary:
    def __init__(self, feed: Tensor, text: Text) -> None:
        self._feed, self._text = feed, text
        if text.buckets > 1:
            _farmhash()  # to miss it as the model loads, and not at its first unknown word
        self._is_split = text.split != "category" and len(feed.shape) == 1
        # TensorFlow splits at ASCII's whitespace alone, as `bytes.split` does.
        self._ids = {word.encode(): index for index, word in enumerate(text.words) if word is not None}

    def encode(self, name: str, arrays: Sequence[np.ndarray]) -> list[Any]:
        """For each array of strings, its ids or a RecordError."""
        strings = [string for array in arrays for string in array.flat]
        bounds = pairwise(np.cumsum([0, *(array.size for array in arrays)]).tolist())
        if len(self._feed.shape) > 1 and self._text.split != "category":
            return self._each_step(name, strings, bounds)
        words = clean(strings, self._text.cleaning)
        results: list[Any] = []
        for array, (start, stop) in zip(arrays, bounds, strict=True):
            try:
                if self._is_split:
                    results.append(self._vectorize(name, words[start]))
                else:
                    results.append(self._look_up(name, words[start:stop]).reshape(array.shape))
            except RecordError as error:
                results.append(error)
        return results

    def tokens(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each array of strings, the string of each of its steps, which is "" for padding."""
        if not self._is_split:
            return [array.ravel() for array in arrays]
        strings = clean([array.item() for array in arrays], self._text.cleaning)
        texts = [list(map(bytes.decode, self._words(string))) for string in strings]
        if size := self._feed.shape[0]:
            texts = [(words + [""] * size)[:size] for words in texts]
        return [np.array(words, object) for words in texts]

    def _each_step(self, name: str, strings: list[str], bounds: Iterable[tuple[int, int]]) -> list[Any]:
        """Each distinct string is split once. Where the width is free, it is that of a record's longest."""
        numbers: dict[str, int] = {}
        steps = np.array([numbers.setdefault(string, len(numbers)) for string in strings], int)
        cleaned, size = clean(list(numbers), self._text.cleaning), self._feed.shape[-1]
        if size and not self._text.is_counted:
            split = [self._words(string)[:size] for string in cleaned]
            table, lengths = np.zeros((len(split), size), np.int64), np.array(list(map(len, split)))
            table[np.arange(size) < lengths[:, None]] = self._look_up(name, list(chain.from_iterable(split)))
            return [table[steps[start:stop]] for start, stop in bounds]
        rows = [self._vectorize(name, string) for string in cleaned]
        results: list[Any] = []
        for start, stop in bounds:
            words = [rows[number] for number in steps[start:stop]]
            if (width := max(map(len, words))) > (size or MAX_WORD):
                cause = (
                    f"input {name!r} has a word of {width} tokens, over the limit of {MAX_WORD}. Split it."
                )
                results.append(RecordError(cause))
            else:
                results.append(batching.pad(words)[0])
        return results

    def _words(self, string: bytes) -> list[bytes]:
        words = _split(string, self._text)
        if self._text.ngrams == (1,):
            return words
        runs = (zip(*(words[start:] for start in range(n)), strict=False) for n in self._text.ngrams)
        return list(map(b" ".join, chain.from_iterable(runs)))

    def _vectorize(self, name: str, string: bytes) -> np.ndarray:
        words, size = self._words(string), self._feed.shape[-1]
        if self._text.is_counted:  # Keras counts no empty word
            words = list(filter(None, words))
            return np.bincount(self._look_up(name, words), minlength=size or 0).astype(self._feed.dtype)
        if size is None:
            if self._is_split:
                check_steps(self._feed, len(words), name)
            return self._look_up(name, words)
        ids = np.zeros(size, np.int64)
        ids[: len(words)] = self._look_up(name, words[:size])
        return ids

    def _look_up(self, name: str, words: Sequence[bytes]) -> np.ndarray:
        first, buckets = self._text.unknown, self._text.buckets
        default = repeat(first if buckets == 1 else -1)
        ids = np.fromiter(map(self._ids.get, words, default, strict=False), np.int64, len(words))
        for place in np.flatnonzero(ids < 0).tolist() if buckets != 1 else ():
            if not buckets:
                raise RecordError(
                    f"input {name!r} holds {words[place].decode()!r:.80}, which is not in the model's "
                    "vocabulary. It takes no unknown values, as its lookup has num_oov_indices=0."
                )
            ids[place] = first + fingerprint(words[place]) % buckets
        return ids


def fingerprint(word: bytes) -> int:
    """The hash by which Keras spreads unknown words over several ids."""
    return _farmhash().fingerprint64(word)


@functools.cache
def _farmhash() -> ModuleType:
    try:
        import farmhash
    except ImportError:
        raise ModelError(
            "A lookup with several ids for unknown words (num_oov_indices above 1) needs the package "
            "pyfarmhash. Install the `hashing` extra."
        ) from None
    return farmhash


def _split(string: bytes, text: Text) -> list[bytes]:
    if text.split == "characters":
        return list(map(str.encode, string.decode()))
    if text.split == "never":
        return [string]
    return string.split(text.separator.encode() or None)


def streams_in_pieces(feed: Tensor, string: str) -> bool:
    """Whether a text that is cut between its words gives the ids of the whole, piece by piece."""
    text = cast(Text, feed.text)
    joint = "" if text.split == "characters" else text.separator or " "
    words = string.split() or [string]
    pieces = [piece for piece in (words[:1], words[1:3], words[3:], words) if piece]
    strings = [(text.separator or " ").join(piece) + ("" if joint else " ") for piece in pieces]
    vocabulary = _Vocabulary(replace(feed, min_steps=0), replace(text, ngrams=(1,)))
    *parts, whole = vocabulary.encode("", [np.array(s, object) for s in (*strings, joint.join(strings))])
    return text.ngrams == (1,) and np.array_equal(np.concatenate(parts), whole)


def _first_only(pattern: str, replacement: str) -> tuple[str, str]:
    """A pattern that only its first match fits. Arrow's own limit matches anew without the text around."""
    shifted = re.sub(r"\\(.)", lambda m: f"\\{int(m[1]) + 2}" if m[1].isdigit() else m[0], replacement)
    return rf"\A((?s:.*?))({pattern})", rf"\1{shifted}"


def clean(strings: list[str], steps: Sequence[Sequence[Any]]) -> list[bytes]:
    """Apply `Text.cleaning`. Arrow's regular expressions are RE2's, as TensorFlow's are."""
    if not steps:
        return list(map(str.encode, strings))
    import pyarrow as pa
    import pyarrow.compute as pc

    column = pa.array(strings, pa.large_string())
    for kind, *given in steps:
        if kind == "replace":
            column = pc.replace_substring_regex(
                column, *(given[:2] if given[2] < 0 else _first_only(*given[:2]))
            )
        elif kind == "strip":
            column = pc.ascii_trim_whitespace(column)
        elif kind == "wrap":
            column = pa.array([given[0] + string + given[1] for string in column.to_pylist()], column.type)
        elif given[
            0
        ]:  # Arrow maps one character at a time, and TensorFlow and Python by Unicode's full rules
            cut = (
                string.partition("\0")[0] for string in column.to_pylist()
            )  # where TensorFlow stops reading
            column = pa.array(map(getattr(str, kind), cut), column.type)
        else:
            column = getattr(pc, f"ascii_{kind}")(column)
    return column.view(pa.large_binary()).to_pylist()
