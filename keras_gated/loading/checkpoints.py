"""Reads Keras 2's SavedModels and TensorFlow's checkpoints as data. None of their functions is run."""

import json
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2

from keras_gated.compat import private, private_tf
from keras_gated.loading import stores
from keras_gated.loading.graphs import Builder

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class SavedModel:
    """A folder that Keras 2 saved.

    Attributes:
        config: The model's configuration, with the `keras_version` that saved it.
    """

    def __init__(self, folder: Path) -> None:
        saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        self._folder, self._graph = folder, saved.meta_graphs[0]
        self._objects = self._graph.object_graph_def.nodes
        if (folder / "keras_metadata.pb").exists():  # from TensorFlow 2.5 on
            metadata = private_tf.keras_metadata((folder / "keras_metadata.pb").read_bytes())
        else:
            metadata = self._objects[0].user_object.metadata if self._objects else ""
        if not metadata:
            raise ValueError(
                "it is a SavedModel without Keras layers, as `model.export` and `tf.saved_model.save` write "
                "them. Save a .keras or .h5 file from the model instead."
            )
        self.config = json.loads(metadata, object_hook=self._with_words)

    def _with_words(self, config: dict[str, Any]) -> dict[str, Any]:
        """A vocabulary that was given as a file has a copy among the assets."""
        if isinstance(name := config.get("vocabulary"), str):
            copy = self._folder / "assets" / PureWindowsPath(name).name  # either kind of slash
            if copy.is_file():
                config["vocabulary"] = copy.read_text("utf-8").removesuffix("\n").split("\n")
        return config

    def fill(self, builder: Builder) -> None:
        Checkpoint(self._folder / "variables" / "variables", self).fill(builder)

    def table(self, node: int) -> dict[Any, int]:
        """A fixed lookup table, whose keys and values are constants that its initializer is bound to."""
        (initializer,) = (c.node_id for c in self._objects[node].children if c.local_name == "_initialize")
        (name,) = self._objects[initializer].function.concrete_functions
        bound = self._graph.object_graph_def.concrete_functions[name].bound_inputs
        wanted = [self._objects[index].constant.operation for index in bound]
        constants = {
            op.name: op.attr["value"].tensor for op in self._graph.graph_def.node if op.name in wanted
        }
        arrays = [tf.make_ndarray(constants[name]).tolist() for name in wanted if name]
        return dict(zip(*arrays, strict=True)) if len(arrays) == 2 else {}


class Checkpoint:
    """A tree of objects. A layer's children are its variables, oldest first, and its layers."""

    def __init__(self, prefix: Path, saved_model: SavedModel | None = None) -> None:
        self._reader, self._saved_model = tf.train.load_checkpoint(str(prefix)), saved_model
        stored = self._reader.get_tensor(_OBJECT_GRAPH)
        self._nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(stored).nodes

    def fill(self, builder: Builder) -> None:
        filled = {id(weight) for weight in self._fill(builder, builder.model, 0)}
        stores.finish(builder.model, filled)

    def _fill(self, builder: Builder, layer: Any, node: int) -> Iterator[keras.Variable]:
        children = {child.local_name: child.node_id for child in self._nodes[node].children}
        if id(layer) in builder.parts:
            count = sum(name.startswith("layer-") for name in children)
            parts = builder.parts[id(layer)]
            # A Sequential model may leave its input out here, so the lists are matched from their ends.
            for index, part in enumerate(parts, count - len(parts)):
                if isinstance(part.layer, keras.Layer) and index >= 0:
                    yield from self._fill(builder, part.layer, children[f"layer-{index}"])
            return
        if "lookup_table" in children:
            self._fill_vocabulary(layer, children)
        elif weights := stores.direct_weights(layer):
            stores.assign(layer, weights, self._variables(children))
            yield from weights
        for name, child in children.items():
            inner = getattr(layer, name, None) if name not in ("layers", "variables") else None
            if isinstance(inner, keras.Layer) and inner in private.sublayers(layer):
                yield from self._fill(builder, inner, child)
            elif isinstance(inner, list) and inner and all(isinstance(x, keras.Layer) for x in inner):
                for each, stored in zip(inner, self._nodes[child].children, strict=True):
                    yield from self._fill(builder, each, stored.node_id)

    def _variables(self, children: dict[str, int]) -> list[np.ndarray]:
        attributes = (a for node in dict.fromkeys(children.values()) for a in self._nodes[node].attributes)
        keys = [attribute.checkpoint_key for attribute in attributes if attribute.name == "VARIABLE_VALUE"]
        return [np.asarray(self._reader.get_tensor(key)) for key in keys]

    def _fill_vocabulary(self, layer: Any, children: dict[str, int]) -> None:
        if layer.input_vocabulary is not None:
            return
        table = self._saved_model.table(children["lookup_table"]) if self._saved_model else {}
        if not table:
            raise ValueError(
                f"the vocabulary of its layer {layer.name!r} cannot be read from it. Save the model as a "
                ".keras file from Keras 2.13 or later."
            )
        indexed = {index: word for word, index in table.items()} if not layer.invert else table
        words = [indexed[index] for index in sorted(indexed)]
        layer.set_vocabulary([word.decode() if isinstance(word, bytes) else word for word in words])
