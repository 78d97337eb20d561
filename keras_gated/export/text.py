"""Moves a model's text layers out of its graph and into its signature.

ONNX's operators cannot clean and split text as TensorFlow does, and few runtimes have even those. So the
graph takes ids, and the file's metadata has the vocabulary and the rules by which `serving` finds them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis.padded import describe
from keras_gated.analysis.stand_ins import original, routed, standing_in
from keras_gated.common.tensors import dimensions, merge_steps
from keras_gated.compat import private
from keras_gated.compat.op_creation import Attributes, Create
from keras_gated.export import cleaning, lookups
from keras_gated.export.inference import for_inference
from serving.signature import TEXT, Tensor, Text

_SELECTIONS = (
    *cleaning.RESHAPES,
    "StridedSlice",
    "Slice",
    "Unpack",
    "Split",
    "SplitV",
    "GatherV2",
    "Transpose",
)


@dataclasses.dataclass(frozen=True)
class Ids:
    """A graph input that stands for text.

    Attributes:
        source: The position of the model's input.
        layers: Those that read it.
        shape: That of one record's ids.
        is_passed: Whether the model is called with the ids, which all its `StringLookup`s of that input then
            read. Otherwise it is called with empty strings, and the one layer returns the ids.
        is_split: Whether the record has one string, which the layer cuts into tokens.
    """

    source: int
    layers: list[Any]
    text: Text
    shape: tuple[int | None, ...]
    is_passed: bool = False
    is_split: bool = False


def find_ids(model: keras.Model, structure: Any) -> list[Ids]:
    """What the text inputs among a model's nested specs are turned into, in their order."""
    specs = keras.tree.flatten(structure)
    if not any(spec.dtype == tf.string for spec in specs):
        return []
    calls: list[tuple[Any, tf.Tensor]] = []
    inputs: list[tf.Tensor] = []

    def note(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, result = len(calls), call(*args, **kwargs)
        if isinstance(layer, keras.layers.TextVectorization) or _finds_words(layer):
            calls[before:] = [(original(layer), (*args, *kwargs.values())[0])]  # without the lookup inside
        return result

    def trace(*flat: tf.Tensor) -> None:
        inputs[:] = flat
        with standing_in(model, for_inference, routed(note)) as stand_in:
            stand_in(keras.tree.pack_sequence_as(structure, flat))

    tf.function(trace, autograph=False).get_concrete_function(*specs)
    found: list[Ids] = []
    selected = [_selected_from(given) if _finds_words(layer) else None for layer, given in calls]
    origins = [
        cleaning.leading_to(given)[0] if x is None else x
        for x, (_, given) in zip(selected, calls, strict=True)
    ]
    for source, x in enumerate(inputs):
        readers = [index for index, origin in enumerate(origins) if origin is x]
        layers = [calls[index][0] for index in readers]
        if x.dtype == tf.string and not readers:
            raise ValueError(
                f"For ONNX, the text input {source} must be read by `TextVectorization` or `StringLookup`. "
                "Export a SavedModel instead."
            )
        if readers and all(selected[index] is x for index in readers):
            found.append(Ids(source, layers, _union(layers), tuple(x.shape[1:]), is_passed=True))
            continue
        uses = [
            (_looked_up if _finds_words(calls[i][0]) else _vectorized)(source, *calls[i], x) for i in readers
        ]
        if len({ids.is_split for ids in uses}) > 1 or len(set(map(id, layers))) < len(layers):
            raise ValueError(
                f"For ONNX, the text input {source} cannot be both split and looked up whole, or read twice "
                "by one layer. Give each use an input of its own, or export a SavedModel."
            )
        found += uses
    return found


def _finds_words(layer: Any) -> bool:
    return isinstance(layer, keras.layers.StringLookup) and not layer.invert


def _selected_from(x: Any) -> tf.Tensor | None:
    """The input from which some strings were taken unchanged, if they were."""
    while tf.is_symbolic_tensor(x) and x.op.type in _SELECTIONS:
        x = next(given for given in x.op.inputs if given.dtype == tf.string)
    return x if tf.is_symbolic_tensor(x) and x.op.type == "Placeholder" else None


def _looked_up(source: int, layer: Any, given: tf.Tensor, x: tf.Tensor) -> Ids:
    if layer.output_mode != "int":
        raise ValueError(
            f'For ONNX, the {describe(layer)} needs output_mode="int" where its text is cleaned first, or '
            "also read by `TextVectorization`. Follow it with `CategoryEncoding`, or export a SavedModel."
        )
    vocabulary = lookups.vocabulary_of(layer)
    words = _union([layer]).words
    text = Text(words, vocabulary.unknown, vocabulary.buckets, cleaning.leading_to(given)[1])
    return Ids(source, [layer], text, tuple(x.shape[1:]))


def _union(layers: Sequence[Any]) -> Text:
    """One vocabulary for several lookups. The first one's words keep their indices where they can."""
    vocabularies = list(map(lookups.vocabulary_of, layers))
    words: list[str | None] = [None] * layers[0].vocabulary_size()
    for word, index in vocabularies[0].indices.items():
        if index < len(words):
            words[index] = word
    known = set(words)
    words += dict.fromkeys(
        word for vocabulary in vocabularies for word in vocabulary.indices if word not in known
    )
    counts = [vocabulary.buckets for vocabulary in vocabularies if vocabulary.buckets]
    return Text(tuple(words), len(words), math.lcm(*counts) if counts else 0)


def _vectorized(source: int, layer: Any, given: tf.Tensor, x: tf.Tensor) -> Ids:
    config = layer.get_config()
    record = x.shape[1:].as_list()
    is_split = record in ([], [1])
    is_by_step = record[1:] in ([], [1]) and given.shape[-1] == 1 and config["split"] is not None
    if not (is_split or is_by_step) or config["ragged"] or config["sparse"]:
        raise ValueError(
            f"For ONNX, the {describe(layer)} must split one string for each record, or one for each step, "
            "and give a dense result. Export a SavedModel instead."
        )
    is_counted, sizes = config["output_mode"] != "int", config["ngrams"] or 1
    words = [str(word) for word in layer.get_vocabulary()]
    before, how = cleaning.of_split(config["split"])
    text = Text(
        tuple(None if index == (not is_counted) else word for index, word in enumerate(words)),
        int(not is_counted),
        cleaning=(*cleaning.leading_to(given)[1], *cleaning.of_standardize(config["standardize"]), *before),
        ngrams=tuple(range(1, sizes + 1) if isinstance(sizes, int) else sizes),
        is_counted=is_counted,
        **how,  # type: ignore[arg-type]
    )
    size = layer(tf.constant([["a"]])).shape[-1] if is_counted else config["output_sequence_length"]
    return Ids(source, [layer], text, (size,) if is_split else (record[0], size), is_split=is_split)


def _sizes_like(strings: tf.Tensor, ids: tf.Tensor) -> list[Any]:
    """The shape of some strings, found without them, from the ids that they were reshaped from."""
    free = [size for size, known in zip(dimensions(ids), ids.shape, strict=True) if known is None]
    rest = iter(free if strings.shape.as_list().count(None) == len(free) else [-1])
    return [known or next(rest) for known in strings.shape]


def passing_ids(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
) -> tf.Operation:
    """An `Interceptor` that keeps Keras from casting ids back to the type that the model declares."""
    is_to_text = kind == "Cast" and attributes["DstT"].type == tf.string
    return tf.identity(inputs[0]).op if is_to_text else create(inputs)


class TextInputs:
    """A model's flat inputs beside its graph's.

    Attributes:
        feeds: For each graph input, the position of the model's input, and its `Ids` if that is text.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec], ids: Sequence[Ids]) -> None:
        self._specs = specs
        self.feeds: list[tuple[int, Ids | None]] = []
        for source in range(len(specs)):
            self.feeds += [(source, found) for found in ids if found.source == source] or [(source, None)]
        self._given: Sequence[tf.Tensor] = ()
        self._inputs: dict[int, tf.Tensor] = {}

    def model_inputs(self, feeds: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What to call the model with. Categories pass through it as ids, and other text as empty strings."""
        self._given, self._inputs = feeds, (inputs := {})
        for (source, ids), x in zip(self.feeds, feeds, strict=True):
            sizes = zip(self._specs[source].shape, [*dimensions(x), 1], strict=False)
            is_fed = ids is None or ids.is_passed
            inputs[source] = x if is_fed else tf.fill([known or size for known, size in sizes], "")
        return list(inputs.values())

    def graph_inputs(
        self, free: Sequence[bool], unique_name: Callable[[str], str]
    ) -> tuple[list[tf.TensorSpec], list[bool], list[int]]:
        """Their specs, whether each has a free time axis, and a number that equally long ones share.

        `free` says which of the model's inputs have one.
        """
        specs, timed = [], []
        for source, ids in self.feeds:
            spec = self._specs[source]
            if ids:
                spec = tf.TensorSpec([None, *ids.shape], tf.int64, unique_name(f"{spec.name}_ids"))
            specs.append(spec)
            timed.append(ids.shape == (None,) if ids and ids.is_split else free[source])
        # The ids of one list of words have the same steps, and those of two splits of a text need not.
        sources = [None if ids and ids.is_split else source for source, ids in self.feeds]
        return specs, timed, [index if s is None else sources.index(s) for index, s in enumerate(sources)]

    def changes(self, layer: Any) -> dict[str, Any]:
        """Have the stand-in of a text or lookup layer do without strings and tables."""
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup) and layer.invert:
            return private.lookup_change(lambda x: lookups.find_values(original(layer), x))
        if isinstance(layer, keras.layers.IntegerLookup):
            return private.lookup_change(lambda x: lookups.find_integers(original(layer), x))
        read = [
            (index, ids) for index, (_, ids) in enumerate(self.feeds) if ids and original(layer) in ids.layers
        ]
        if not read:
            return {}
        texts = [ids.text for _, ids in read]
        if any(ids.is_passed for _, ids in read):
            if len(set(texts)) > 1:
                raise ValueError(
                    f"The {describe(layer)} reads several inputs, which other lookups read too. For ONNX, "
                    "give each input a lookup of its own."
                )
            words, size = texts[0].words, len(texts[0].words) + texts[0].buckets
            return private.lookup_change(lambda x: lookups.find_words(original(layer), words, size, x))
        return {"call": lambda inputs: self._ids_for(original(layer), inputs, [index for index, _ in read])}

    def _ids_for(self, layer: Any, given: tf.Tensor, positions: Sequence[int]) -> tf.Tensor:
        """A layer that several inputs share has a graph input for each."""
        strings = given
        while strings.op.type != "Fill":
            strings = next(x for x in strings.op.inputs if x.dtype == tf.string and x.op.type != "Const")
        ids = next(self._given[at] for at in positions if self._inputs[self.feeds[at][0]] is strings)
        if _finds_words(layer):
            return tf.reshape(ids, _sizes_like(given, ids))
        if ids.shape.rank == 3 and given.shape.rank == 2:  # as `TimeDistributed` gives it
            ids = merge_steps(ids)
        mode = layer.get_config()["output_mode"]
        if mode == "tf_idf":
            return tf.cast(ids, tf.float32) * private.idf_weights(layer)
        return tf.minimum(ids, 1) if mode == "multi_hot" else tf.identity(ids)

    def signature_inputs(self, feeds: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The model's inputs, from the description of the graph's."""
        inputs: dict[int, Tensor] = {}
        for (source, ids), feed in zip(self.feeds, feeds, strict=True):
            if ids is None:
                inputs[source] = feed
                continue
            tensor = Tensor(self._specs[source].name, TEXT, tuple(self._specs[source].shape[1:]))
            if not ids.is_split:
                tensor = replace(tensor, time_axis=feed.time_axis, min_steps=feed.min_steps)
            tensor = replace(tensor, is_whole=feed.is_whole)
            feed = replace(feed, text=ids.text, vocabulary=None)
            inputs[source] = replace(tensor, ids=(*inputs.get(source, tensor).ids, feed))
        return tuple(inputs.values())
